"""What a replay shows of a team that is too large for every table, or for any one of them."""

import numpy as np
from jaxtyping import Bool, Float, Int

# A page has every agent's table for a team of up to this many, and else that of the few.
SMALL_TEAM, FEW = 100, 24
# Places count as one if they are nearer than about this share of the picture.
GRAIN = 1e-3

Marks = Float[np.ndarray, "entity 3"]
"""Each one's x, y and kind."""


def followed_agents(
    stands: Float[np.ndarray, "agent 2"], alive: Bool[np.ndarray, " agent"], first: int
) -> list[int]:
    """Those whose views can be chosen: all, or the nearest to the `first`."""
    if len(stands) <= SMALL_TEAM:
        return list(range(len(stands)))
    distances = np.where(alive, np.linalg.norm(stands - stands[first], axis=-1), np.inf)
    distances[first] = -1
    return sorted(np.argsort(distances, kind="stable")[:FEW].tolist())


def everything_listed(
    places: Float[np.ndarray, "agent row 2"],
    kind: Int[np.ndarray, "agent row"],
    exists: Bool[np.ndarray, "agent row"],
    span: float,
) -> Marks:
    """Each entity that is in another's table at one frame, about once."""
    places, kind = places[:, 1:][exists[:, 1:]], kind[:, 1:][exists[:, 1:]]
    cells = np.round(places / (GRAIN * span))
    _, first = np.unique(np.column_stack([cells, kind]), axis=0, return_index=True)
    return np.column_stack([places[first], kind[first]])
