"""Data association: which track belongs to which row, where rows change their order.

A pairing is a matrix of flags with at most one in each line and column. It needs no sorting, so it
exports to ONNX, and its cost is small for the few dozen rows that an agent reads.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ma2rl.algorithms.tables import Rows, is_own
from ma2rl.algorithms.tracks import CERTAIN, Tracks
from ma2rl.core.neighbours import FAR, lengths
from ma2rl.core.types import NO_ID, Layout, NextSighting, View

# Without an id, a row can continue a track that lies within this distance of it, plus so many
# times the track's doubt. Columns are scaled to a spread of 1.
GATE, DOUBTS = 0.75, 3.0
# Each round pairs at least the nearest couple of every cluster.
ROUNDS = 4
# A track displaces a visible row only within this share of its distance. One that is barely nearer
# has most likely just been cut itself.
NEARER = 0.75

Ids = Int[Array, " row"]
Pairing = Bool[Array, "row track"]


def reordered(
    layout: Layout, tracks: Tracks, ids: Ids, view: View
) -> tuple[Tracks, Ids, Bool[Array, " row"]]:
    """The tracks in the order of the view's rows, their ids, and the rows that lost their place.

    A track that no row continues moves to a row that shows nothing, the freshest first. Any that
    finds none is dropped. In a table that was cut, it may displace a visible row further away.
    """
    assert view.ids is not None and view.beyond is not None
    others = ~is_own(ids.shape[0])
    pairs = paired(tracks, ids, view.entities, view.ids, view.visible)
    claimed, lost = view.visible | (view.ids != NO_ID), others & ~pairs.any(0)
    # A hidden target without a track gets what is expected of any entity that was never seen.
    blank = others & (tracks.recency[:, 0] == 0)
    pairs |= (claimed & ~pairs.any(1))[:, None] & blank & (blank.astype(int).cumsum() == 1)
    near, far = (_distances(layout, rows) for rows in (tracks.rows, view.entities))

    # Without a target's legality, any target counts as one.
    aimed_at = (jnp.arange(ids.shape[0])[:, None] == view.target_rows).any(-1)
    yields = others & view.visible & ~aimed_at & (view.beyond[-1] > 0)
    turns = _ranks(others & (~claimed | yields), ~claimed, view.present, far)
    queue = _ranks(lost, tracks.recency[:, 0], -near)
    believed = (tracks.recency[:, 0] > 0) & (tracks.absence[:, 0] < CERTAIN)
    wins = ~claimed[:, None] | (believed & (near < NEARER * far[:, None]))
    moves = (turns[:, None] == queue) & lost & wins

    moved = moves.any(1)
    pairs = jnp.where(moved[:, None], moves, pairs)
    ids = jnp.where(moved, jnp.where(moves, jnp.where(blank, NO_ID, ids), 0).sum(1), view.ids)
    return Tracks(*(picked(pairs, part) for part in tracks)), ids, moved & view.visible


def truth_by_track(tracks: Tracks, ids: Ids, truth: View) -> View:
    """The true row of each track's entity. One that is not in the table counts as absent."""
    assert truth.ids is not None and truth.next_sighting is not None
    known = truth.known & truth.present
    pairs = paired(tracks, ids, truth.entities, jnp.where(truth.present, truth.ids, NO_ID), known)
    # A blank track stands for an entity that was never seen, as the one in its own row may be.
    unseen = (tracks.recency[:, 0] == 0) & ~pairs.any(1) & ~truth.visible
    pairs = (pairs | jnp.diag(unseen)).T
    entities, visible, present, wait, found = (
        picked(pairs, part)
        for part in (truth.entities, truth.visible, truth.present, *truth.next_sighting)
    )
    sighting = NextSighting(wait, found > 0)
    return View(entities, visible > 0, present > 0, truth.target_rows, next_sighting=sighting)


def paired(
    tracks: Tracks, ids: Ids, rows: Rows, row_ids: Ids, known: Bool[Array, " row"]
) -> Pairing:
    """By id or, where neither has one, greedily by distance within a gate."""
    others = ~is_own(ids.shape[0])
    possible = others[:, None] & (tracks.recency[:, 0] > 0) & (row_ids[:, None] == ids)
    pairs = possible & (ids != NO_ID)

    places = jax.lax.stop_gradient(tracks.rows)
    costs = jnp.sqrt(jnp.square(rows[:, None] - places).sum(-1))
    within = costs < GATE + DOUBTS * tracks.doubt[:, 0]
    costs = jnp.where(possible & ~pairs & known[:, None] & within, costs, FAR)
    index = jnp.arange(ids.shape[0])
    for _ in range(ROUNDS):
        mutual = (costs.argmin(1)[:, None] == index) & (index[:, None] == costs.argmin(0))
        pairs |= mutual & (costs < FAR)
        costs = jnp.where(pairs.any(1)[:, None] | pairs.any(0), FAR, costs)
    return pairs


def _distances(layout: Layout, rows: Rows) -> Float[Array, " row"]:
    if layout.geometry is None:
        return jnp.zeros(rows.shape[0])
    return lengths(layout, jax.lax.stop_gradient(rows))


def _ranks(among: Bool[Array, " row"], *keys: Array) -> Int[Array, " row"]:
    """From 0, for the highest first key. Later keys break ties. The rest get -1."""
    index = jnp.arange(among.shape[0])
    ahead = index < index[:, None]
    for key in reversed(keys):
        key = key.astype(float)
        ahead = (key > key[:, None]) | (ahead & (key == key[:, None]))
    return jnp.where(among, (ahead & among).sum(1), -1)


def picked(pairs: Pairing, values: Array) -> Array:
    """Zeros where there is no partner. A GPU's usual product would round the values."""
    return jnp.matmul(pairs.astype(float), values.astype(float), precision="highest")
