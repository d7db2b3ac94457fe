"""What a replay shows of a team that is too large for every table, or for any one of them."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.ndimage import uniform_filter1d

# A page has every agent's table for a team of up to this many, and else that of the few.
SMALL_TEAM, FEW = 100, 24
# Places count as one if they are nearer than about this share of the picture.
GRAIN = 1e-3
# From so many rows on, a battle is too dense to read unless the picture closes in on the fighting.
DENSE_ROWS = 20
# It does so over about this many frames, so that it does not jump.
STEADY_FRAMES = 5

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


def fighting(
    places: Float[np.ndarray, "frame agent row 2"],
    exists: Bool[np.ndarray, "frame agent row"],
    target_rows: Int[np.ndarray, "frame agent target"],
    targets: Int[np.ndarray, "step agent"],
) -> Float[np.ndarray, "frame 3"]:
    """The centre and the side of a square around those who fight, or else around everyone.

    `targets` is negative where an agent acts on none.
    """
    steps, agents = np.nonzero(targets >= 0)
    rows = target_rows[steps, agents, targets[steps, agents]]
    real = exists[steps, agents, rows]
    ends = np.stack([places[steps, agents, 0], places[steps, agents, rows]], axis=1)
    squares = []
    for frame, (table, listed) in enumerate(zip(places, exists, strict=True)):
        points = ends[real & (abs(steps - frame) <= STEADY_FRAMES)].reshape(-1, 2)
        points = points if len(points) else table[listed] if listed.any() else places[exists]
        squares.append([*(points.min(0) + points.max(0)) / 2, np.ptp(points, axis=0).max()])
    return np.asarray(uniform_filter1d(squares, STEADY_FRAMES, axis=0, mode="nearest"))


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
