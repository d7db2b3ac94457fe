"""Agent ids that suit a team of any size: the binary digits of an agent's place in it.

Agents that share weights and see the same cannot learn to differ without them. Ids can also be
learned by heart, so a policy gets them only if its agents start out alike.
"""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ma2rl.core.types import Layout, Observation

ID_BITS = 10
ID_FEATURES = tuple(f"agent id, bit {bit}" for bit in range(ID_BITS))


def layout_with_ids(layout: Layout) -> Layout:
    return dataclasses.replace(layout, features=layout.features + ID_FEATURES)


def id_digits(ids: Int[Array, "*agent"]) -> Float[Array, "*agent bit"]:
    xp = ids.__array_namespace__()
    shifted = xp.floor(ids.astype(np.float32)[..., None] * np.float32(0.5 ** np.arange(ID_BITS)))
    digits: Array = shifted - 2 * xp.floor(shifted / 2)
    return digits


def append_ids(
    entities: Float[Array, "*batch agent row feature"], ids: Int[Array, " agent"]
) -> Float[Array, "*batch agent row wider"]:
    """In row 0, in NumPy or JAX."""
    xp = entities.__array_namespace__()
    own_row = (xp.arange(entities.shape[-2]) == 0)[:, None]
    columns = xp.where(own_row, id_digits(ids)[:, None], np.float32(0))
    columns = xp.broadcast_to(columns, (*entities.shape[:-1], ID_BITS))
    wider: Array = xp.concat([entities, columns], axis=-1)
    return wider


def with_ids(observation: Observation, ids: Int[Array, " agent"] | None = None) -> Observation:
    """Without `ids`, an agent's is its place along the axis `agent`."""
    places: Any = np.arange(observation.alive.shape[-1]) if ids is None else ids
    return dataclasses.replace(observation, entities=append_ids(observation.entities, places))


def any_alike(
    entities: Float[np.ndarray, "agent row feature"], visible: Bool[np.ndarray, "agent row"]
) -> bool:
    """Whether two agents see the same. Attention does not tell the order of the other rows."""
    views = set()
    for table, seen in zip(entities + 0.0, visible, strict=True):  # Adding turns -0 into 0.
        views.add((table[0].tobytes(), *sorted(row.tobytes() for row in table[1:][seen[1:]])))
    return len(views) < len(entities)
