"""The beliefs of `--tracks false`.

An agent keeps each row as it last saw it. Its guess at a hidden row lies between that sighting and
what the decoder expects of any hidden row. One layer, shared by all rows, learns where.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ma2rl.algorithms.settings import TrackSettings
from ma2rl.algorithms.tables import as_offset, is_own, widened, with_distances
from ma2rl.core.types import Layout, View
from ma2rl.nn import Linear, Rng
from ma2rl.nn.layers import parameter

# As a logit. Until it learns better, an agent believes what it last saw.
INITIAL_TRUST = 3.0

# Each row as last seen, with offsets from the world's origin, and then the sighting's age: 1 while
# the row is in sight, and 0 if it never was. Any further columns are zero.
Sightings = Float[Array, "row column"]
# Sightings, with the recurrent state in row 0: an agent needs no belief about itself.
Packed = Float[Array, "row column"]


class Guess(NamedTuple):
    rows: Float[Array, "row feature"]
    doubt: Float[Array, "row 1"]
    """From 0, for a sighting taken as it stands, to 1, for the decoder's expectation alone."""


class Beliefs(eqx.Module):
    trust: Linear
    guess_tag: Float[Array, " width"]
    doubt_tag: Float[Array, " width"]
    layout: Layout = eqx.field(static=True)
    state_width: int = eqx.field(static=True)

    def __init__(self, layout: Layout, settings: TrackSettings, rng: Rng) -> None:
        self.layout, self.state_width = layout, settings.memory
        self.trust = Linear(len(layout.features) + 1, 1, rng=rng, gain=0.01)
        self.guess_tag, self.doubt_tag = (parameter(np.zeros(settings.width)) for _ in range(2))

    @property
    def columns(self) -> int:
        return max(self.state_width, len(self.layout.features) + 1)

    def pack(self, state: Float[Array, " memory"], sightings: Sightings) -> Packed:
        return jnp.where(
            is_own(sightings.shape[0])[:, None], widened(state, self.columns), sightings
        )

    def unpack(self, memory: Packed) -> tuple[Float[Array, " memory"], Sightings]:
        sightings = jnp.where(is_own(memory.shape[0])[:, None], 0.0, jax.lax.stop_gradient(memory))
        return memory[0, : self.state_width], sightings

    def sighted(self, view: View) -> Sightings:
        """What this step alone shows."""
        rows = widened(view.entities + self._own_place(view), self.columns) + self._is_age
        return jnp.where(view.visible[:, None], rows, 0.0)

    def updated(self, old: Sightings, new: Sightings) -> Sightings:
        """No weight takes part, so a sighting lasts far longer than gradients flow."""
        return jnp.where(self._age(new) > 0, new, old + (self._is_age & (old > 0)))

    def guess(self, sightings: Sightings, view: View, expected: Float[Array, "1 feature"]) -> Guess:
        rows, age = sightings[:, : len(self.layout.features)], self._age(sightings)
        rows = with_distances(self.layout, rows - self._own_place(view))
        cues = jnp.concatenate([rows, jnp.log(jnp.maximum(age, 1))], axis=-1)
        trust = jnp.where(age > 0, jax.nn.sigmoid(self.trust(cues) + INITIAL_TRUST), 0.0)
        return Guess(expected + trust * (rows - expected), 1 - trust)

    def tags(self, guess: Guess) -> Float[Array, "row width"]:
        """Added to a guess's embedding, so that attention can tell it from what is in sight."""
        return self.guess_tag + guess.doubt * self.doubt_tag

    @property
    def _is_age(self) -> np.ndarray:
        return np.arange(self.columns) == len(self.layout.features)

    def _age(self, sightings: Sightings) -> Float[Array, "row 1"]:
        column = len(self.layout.features)
        return sightings[:, column : column + 1]

    def _own_place(self, view: View) -> Float[Array, " feature"]:
        return as_offset(self.layout, view.entities[0], view.stretch)
