"""Cutting each agent's table down to its nearest rows, so that a step is linear in the team."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ma2rl.core.trees import over
from ma2rl.core.types import NO_ID, Layout, Observation, Size

# Further than any distance, and finite.
FAR = 1e30
# The gap between two ranks of rows. Within a rank, distances are squeezed to between 0 and 1.
RANK = 2.0


def size_as_read(size: Size, neighbours: int) -> Size:
    return size._replace(rows=min(size.rows, neighbours or size.rows))


def lengths(layout: Layout, rows: Float[Array, "*row feature"]) -> Float[Array, "*row"]:
    """Of their offsets."""
    assert layout.geometry is not None
    dx, dy = (rows[..., column] for column in layout.columns(layout.geometry.offset))
    return jnp.sqrt(dx * dx + dy * dy)


def in_reach(seen: Observation, layout: Layout, neighbours: int) -> Observation:
    """What a policy reads of a task's rows: at most `neighbours`, or all for 0.

    The result has both `ids` and `beyond`, or neither.
    """
    if seen.ids is None and layout.row_order == "any":
        seen = replace(seen, ids=jnp.full(seen.visible.shape, NO_ID))
    if 0 < neighbours < seen.visible.shape[-1]:
        return nearest(seen, layout, neighbours)
    if seen.ids is None or seen.beyond is not None:
        return seen
    return replace(seen, beyond=jnp.zeros((*seen.alive.shape, 2, len(layout.counted) + 1)))


def nearest(seen: Observation, layout: Layout, count: int) -> Observation:
    """Row 0, then legal targets, then visible rows, and then hidden ones, each by distance.

    So a hidden row's values never decide what the actor gets. A target that is cut is illegal.
    """

    def of_agent(own: Observation) -> Observation:
        kept = _kept_rows(own, layout, count)
        ids = jnp.arange(own.visible.shape[0]) if own.ids is None else own.ids
        flags = jnp.stack([own.visible & own.present, own.present])
        whole = _totals(layout, own.entities, flags)
        entities = own.entities[kept]
        visible, present = own.visible[kept], own.present[kept]
        places = own.target_rows[:, None] == kept
        others = own.action_mask.shape[0] - own.target_rows.shape[0]
        return replace(
            own,
            entities=entities,
            visible=visible,
            present=present,
            ids=ids[kept],
            beyond=whole - _totals(layout, entities, jnp.stack([visible & present, present])),
            target_rows=jnp.where(places, jnp.arange(count), 0).sum(-1),
            action_mask=own.action_mask & jnp.concatenate([jnp.ones(others, bool), places.any(-1)]),
        )

    cut = over(seen.alive.ndim, of_agent)(replace(seen, state=None, images={}))
    whole: Observation = replace(cut, state=seen.state, images=seen.images)
    return whole


def _kept_rows(own: Observation, layout: Layout, count: int) -> Int[Array, " kept"]:
    rows, visible = jnp.arange(own.visible.shape[0]), own.visible & own.present
    distances = lengths(layout, own.entities)
    targeted = own.targeted_rows
    # A hidden target is placed without its distance. Nor has a row of zeros or NaN any.
    placed = visible | (own.present & ~targeted & (distances > 0) & (distances < FAR))
    distances = jnp.where(placed, distances, 0.0)
    # In units of the longest one in its rank, so that no unit of length loses digits.
    longest = jnp.where(visible, (visible * distances).max(), distances.max())
    nearness = jnp.where(placed, -distances / jnp.maximum(longest, np.float32(1 / FAR)), -1.0)
    rank = sum(each.astype(float) for each in (own.present, visible, targeted, targeted))
    return jax.lax.top_k(jnp.where(rows == 0, FAR, RANK * rank + nearness), count)[1]


def _totals(
    layout: Layout, entities: Float[Array, "row feature"], rows: Float[Array, "reader row"]
) -> Float[Array, "reader total"]:
    flags = [entities[:, column] > 0 for column in layout.columns(layout.counted)]
    return jnp.stack([*((rows & each).sum(-1) for each in flags), rows.sum(-1)], -1).astype(float)
