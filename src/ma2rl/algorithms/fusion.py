"""Sending tracks, and fusing those that are heard with an agent's own.

The paper multiplies Gaussians (eq. 4). Across agents, that would count one sighting again each time
that it came back round a loop. Covariance intersection (Julier and Uhlmann 1997) does not. With one
doubt for each track, its best weights give everything to the most certain, so fusing is choosing.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ma2rl.algorithms.association import Ids, picked
from ma2rl.algorithms.tables import Row, as_offset, has_position, is_own, with_distances
from ma2rl.algorithms.tracks import Tracks
from ma2rl.core.messages import MOST_TRACKS
from ma2rl.core.neighbours import FAR, lengths
from ma2rl.core.trees import merge_axes, zero_where
from ma2rl.core.types import NO_ID, Layout
from ma2rl.nn import Linear, Rng

# Among tracks that are equally fresh, this puts the nearer first.
NEARNESS_WEIGHT = 1e-3
# Where rows change their order, so many unknown entities get a track in one step: the nearest.
MOST_NEW = 6


class Sent(NamedTuple):
    """Tracks as a message holds them. One with a recency of 0 says nothing."""

    rows: Float[Array, "*track feature"]
    recency: Float[Array, "*track"]
    doubt: Float[Array, "*track"]
    absence: Float[Array, "*track"]
    ids: Int[Array, "*track"]

    @staticmethod
    def of(own: Row, tracks: Tracks, ids: Ids) -> "Sent":
        """All that an agent knows: itself, as if in sight, and the tracks that have an id."""
        first = is_own(ids.shape[0])
        recency = jnp.where(first, 1.0, tracks.recency[:, 0])
        # An agent that has yet to take a step has no row of its own.
        recency = jnp.where((ids != NO_ID) & (ids[0] != NO_ID) & own.any(), recency, 0.0)
        rows = jnp.where(first[:, None], own, tracks.rows)
        return Sent(rows, recency, tracks.doubt[:, 0], tracks.absence[:, 0], ids)

    @staticmethod
    def from_table(table: Float[Array, "*track column"]) -> "Sent":
        recency, doubt, absence, ids = (table[..., column] for column in range(-4, 0))
        return Sent(table[..., :-4], recency, doubt, absence, ids.astype(int))

    @property
    def table(self) -> Float[Array, "track column"]:
        columns = (each[:, None].astype(float) for each in self[1:])
        return jnp.where(self.recency[:, None] > 0, jnp.concatenate([self.rows, *columns], -1), 0.0)


class Fusion(eqx.Module):
    as_teammate: Linear
    """How a sender's own row differs from its row in another's table. The filter's loss fits it."""
    layout: Layout = eqx.field(static=True)

    def __init__(self, layout: Layout, rng: Rng) -> None:
        self.layout, features = layout, len(layout.features)
        self.as_teammate = Linear(features, features, rng=rng, gain=0)

    def to_send(self, known: Sent) -> Float[Array, "track column"]:
        """The agent's own row, and then its freshest tracks."""
        table = jax.lax.stop_gradient(known.table)
        if isinstance(table.shape[0], int) and len(table) <= MOST_TRACKS:
            return table
        table = jnp.pad(table, [(0, MOST_TRACKS), (0, 0)])  # For any number of rows
        nearness = NEARNESS_WEIGHT / (1 + lengths(self.layout, table))
        urgency = jnp.where(is_own(table.shape[0]), FAR, Sent.from_table(table).recency + nearness)
        chosen = jax.lax.top_k(urgency, MOST_TRACKS)[1]
        return table[-jax.lax.top_k(-chosen, MOST_TRACKS)[0]]  # In their own order

    def __call__(
        self,
        tracks: Tracks,
        known: Sent,
        inbox: Float[Array, "sender track column"],
        stretch: Float[Array, ""],
        *,
        fixed_rows: bool,
    ) -> tuple[Tracks, Ids, Bool[Array, " row"]]:
        """The tracks, their ids, and which were taken from a teammate. All are of the last step."""
        moved = jax.vmap(lambda table: self._in_own_frame(known, Sent.from_table(table), stretch))
        heard = merge_axes(moved(inbox), 0)
        tracks, ids = (
            (tracks, known.ids) if fixed_rows else self._with_room(tracks, known.ids, heard)
        )

        # A sighting that is no later than the agent's own can only be one that it has had.
        news = (ids[:, None] == heard.ids) & (heard.recency > tracks.recency)
        doubts = jnp.where(news & ~is_own(ids.shape[0])[:, None], heard.doubt, FAR)
        taken = doubts.min(1) < jnp.where(tracks.recency > 0, tracks.doubt, FAR)[:, 0]
        theirs = Sent.from_table(picked(_least(doubts), heard.table))

        # As after a sighting: a miss, spread over the steps between the two, was one of velocity.
        recency, known_before = theirs.recency[:, None], tracks.recency > 0
        share = recency * tracks.recency / jnp.where(taken[:, None], recency - tracks.recency, 1)
        velocity = jnp.where(known_before, tracks.velocity + (theirs.rows - tracks.rows) * share, 0)
        new = Tracks(theirs.rows, velocity, recency, theirs.doubt[:, None], theirs.absence[:, None])
        return jax.tree.map(lambda *both: jnp.where(taken[:, None], *both), new, tracks), ids, taken

    def _in_own_frame(self, known: Sent, sent: Sent, stretch: Float[Array, ""]) -> Sent:
        assert self.layout.geometry is not None
        is_offset = np.isin(self.layout.features, self.layout.geometry.offset)
        sender, aligned, error = sent.rows[0], known.recency[0] > 0, jnp.zeros(())
        if has_position(self.layout):
            shift = as_offset(self.layout, sender - known.rows[0], stretch)
        else:  # The surest entity that both know, which may be either of the two, joins the frames.
            common = (known.ids[:, None] == sent.ids) & (known.recency[:, None] * sent.recency > 0)
            errors = jnp.where(common, _in_quadrature(known.doubt[:, None], sent.doubt), FAR)
            ours = _least(errors.min(1))
            theirs = _least(jnp.where(ours[:, None], errors, FAR).min(0))
            shift = picked(ours, known.rows) - picked(theirs, sent.rows)
            aligned, error = aligned & common.any(), jnp.where(common.any(), errors.min(), 0.0)
        change = jnp.where(is_own(len(sent.ids))[:, None], self.as_teammate(sender), 0.0)
        rows = with_distances(self.layout, sent.rows + jnp.where(is_offset, shift, change))
        recency, doubt = jnp.where(aligned, sent.recency, 0.0), _in_quadrature(sent.doubt, error)
        return sent._replace(rows=rows, recency=recency, doubt=doubt)

    def _with_room(self, tracks: Tracks, ids: Ids, heard: Sent) -> tuple[Tracks, Ids]:
        """An entity without a track gets a blank one, or that of a further one out of sight."""
        said, recency, rows = heard.recency > 0, tracks.recency[:, 0], jnp.arange(ids.shape[0])
        listed = (ids[:, None] == heard.ids) & said
        spare = (rows > 0) & (recency < 1) & ((recency > 0) | ~listed.any(1))
        near, far = jax.lax.stop_gradient([lengths(self.layout, x.rows) for x in (heard, tracks)])
        near = jnp.where(said & ~listed.any(0), near, FAR)
        far, before = jnp.where(spare, jnp.where(recency > 0, far, FAR), 0.0), ids
        for _ in range(MOST_NEW):
            new = jnp.where(_least(near), heard.ids, 0).sum()
            moves = _least(-far) & (near.min() < far.max())
            ids, far = jnp.where(moves, new, ids), jnp.where(moves, 0.0, far)
            near = jnp.where(heard.ids == new, FAR, near)
        return zero_where(ids != before, tracks), ids


def _least(values: Float[Array, "*batch item"]) -> Bool[Array, "*batch item"]:
    """One-hot."""
    return values.argmin(-1)[..., None] == jnp.arange(values.shape[-1])


def _in_quadrature(one: Array, other: Array) -> Array:
    one, other = jax.lax.stop_gradient((one, other))
    return jnp.sqrt(one * one + other * other)
