"""Tracks as a message holds them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ma2rl.algorithms.association import Ids
from ma2rl.algorithms.tables import Row, is_own
from ma2rl.algorithms.tracks import Tracks
from ma2rl.core.messages import MOST_TRACKS, TRACK_EXTRAS
from ma2rl.core.neighbours import FAR, lengths
from ma2rl.core.types import NO_ID, Layout

# Among tracks that are equally fresh, this puts the nearer first.
NEARNESS_WEIGHT = 1e-3


class Sent(NamedTuple):
    """The first is the agent itself. One with a recency of 0 says nothing."""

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
        recency, doubt, absence, ids = (table[..., column] for column in range(-TRACK_EXTRAS, 0))
        return Sent(table[..., :-TRACK_EXTRAS], recency, doubt, absence, ids.astype(int))

    @property
    def table(self) -> Float[Array, "track column"]:
        columns = (each[:, None].astype(float) for each in self[1:])
        return jnp.where(self.recency[:, None] > 0, jnp.concatenate([self.rows, *columns], -1), 0.0)

    def freshest(self, layout: Layout) -> Float[Array, "track column"]:
        """The table of as many as fit in a message, in their own order."""
        table = jax.lax.stop_gradient(self.table)
        if isinstance(table.shape[0], int) and len(table) <= MOST_TRACKS:
            return table
        table = jnp.pad(table, [(0, MOST_TRACKS), (0, 0)])  # For any number of rows
        nearness = NEARNESS_WEIGHT / (1 + lengths(layout, table))
        urgency = jnp.where(is_own(table.shape[0]), FAR, Sent.from_table(table).recency + nearness)
        chosen = jax.lax.top_k(urgency, MOST_TRACKS)[1]
        return table[-jax.lax.top_k(-chosen, MOST_TRACKS)[0]]
