"""Who is who. Rows carry no names, so a teammate is known by standing where that agent stands."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

NOBODY = -1
# Two places are the same if they are nearer than this share of the picture.
SAME_PLACE = 3e-4

Places = Float[np.ndarray, "agent row 2"]
Rows = Bool[np.ndarray, "agent row"]


def find_agents(
    places: Places,
    exists: Rows,
    target_rows: Int[np.ndarray, "agent target"],
    *,
    span: float,
    egocentric: bool,
    viewers: Sequence[int],
) -> Int[np.ndarray, "agent row"]:
    """The agent in each row of one frame's tables, or NOBODY. Only `viewers` know their mates."""
    agent_in_row = np.full(exists.shape, NOBODY)
    living = np.flatnonzero(exists[:, 0])
    agent_in_row[living, 0] = living
    stands = (
        _stands_from_offsets(places, exists, target_rows)
        if egocentric
        else [np.broadcast_to(places[:, 0], (len(places), len(places), 2))]
    )
    for viewer in np.intersect1d(living, viewers):
        mates, rows = living[living != viewer], 1 + np.flatnonzero(exists[viewer, 1:])
        gaps = np.fmin.reduce([cdist(each[viewer, mates], places[viewer, rows]) for each in stands])
        same = gaps < SAME_PLACE * span
        # Among entities on one spot, prefer the usual order: itself, then its team in order.
        disorder = (rows - (mates + (mates < viewer))[:, None]) ** 2 / exists.size**2
        mate, row = linear_sum_assignment(np.where(same, disorder, 1))
        found = same[mate, row]
        agent_in_row[viewer, rows[row[found]]] = mates[mate[found]]
    return agent_in_row


def _stands_from_offsets(
    places: Places, exists: Rows, target_rows: Int[np.ndarray, "agent target"]
) -> list[Float[np.ndarray, "viewer agent 2"]]:
    """Where each agent may stand in each table, from points that two tables have in common.

    Those are the centre of all entities, if both list them all, and the targets that both list.
    """
    centres = np.einsum("ar,arx->ax", exists, places) / exists.sum(1, keepdims=True).clip(1)
    listed = np.take_along_axis(exists, target_rows, 1).astype(float)
    targets = np.take_along_axis(places, target_rows[..., None], 1)
    shared_targets = np.einsum("vt,at,vtx->vax", listed, listed, targets)
    shared_targets /= (listed @ listed.T).clip(1)[..., None]
    return [centres[:, None] - centres, shared_targets - shared_targets.swapaxes(0, 1)]
