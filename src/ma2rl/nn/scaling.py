"""From a task's own units to columns of order one, which is what networks learn from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ma2rl.core.images import Image
from ma2rl.core.types import View
from ma2rl.nn.layers import parameter

# How far out a marker is put: just past the usual values, whose spread is 1.
MARKER_DISTANCE = 2.5
# Beyond this, an input grows as a logarithm: it keeps its order, and cannot swamp a network.
BOUND = 20.0

Rows = Float[Array, "*row feature"]


class Scaling(eqx.Module):
    """Part of a policy, but no gradient moves it: `learners/normalisation.py` fits it."""

    origin: Float[Array, " feature"]
    gain: Float[Array, " feature"]
    """Zero for a column that has never varied, and so has no known unit."""
    marker: Float[Array, " feature"]
    """A lone value far from the rest, such as 0 for "none". It equals `origin` if there is none."""
    own_origin: Float[Array, " feature"]
    own_gain: Float[Array, " feature"]
    """For row 0, in a column that means something else there. Zero in every other column."""
    stretch: Float[Array, ""]
    """The gain of the geometry's offsets over that of its positions."""
    tail: Float[Array, ""]
    """The weight of that logarithm. It is 0 in a policy that trained on inputs cut at `BOUND`."""
    of_state: "Scaling | None" = None
    image_gains: dict[str, Array] = eqx.field(default_factory=dict)
    """For each channel of each image. Zero for one that has never been anything but zero."""

    @staticmethod
    def uniform(
        features: int, gain: float = 1.0, state_size: int = 0, images: Sequence[Image] = ()
    ) -> "Scaling":
        zeros, one = parameter(np.zeros(features)), parameter(np.ones(()))
        gains = parameter(np.full(features, gain))
        of_state = Scaling.uniform(state_size, gain) if state_size else None
        of_images = {x.name: parameter(np.full(x.channel_shape, gain)) for x in images}
        return Scaling(zeros, gains, zeros, zeros, zeros, one, one, of_state, of_images)

    def __call__(self, view: View) -> View:
        """A hidden row of zeros stays zeros: it is masked, dead or unknown."""
        known, state = view.known, view.state
        if self.of_state is not None and state is not None:
            state = self.of_state._applied(state[..., None, :])[..., 0, :]
        return dataclasses.replace(
            view,
            entities=jnp.where(known[..., None], self._applied(view.entities), 0.0),
            stretch=jnp.broadcast_to(self.stretch, known.shape[:-1]),
            state=state,
            images=scaled_images(view.images, self.image_gains),
        )

    def restore(self, scaled: Rows) -> Rows:
        """For rows of other entities."""
        bounded = _bounded(scaled)
        excess = jnp.sign(scaled) * jnp.expm1(self.tail * jnp.abs(scaled - bounded))
        linear = jnp.where(self.tail > 0, bounded + excess, scaled)
        return self.origin + linear / jnp.where(self.gain > 0, self.gain, jnp.inf)

    def _applied(self, rows: Rows) -> Rows:
        origin, gain, marker = self._by_row(rows.shape[-2])
        linear = (rows - origin) * gain
        bounded = _bounded(linear)
        # Finite, even where the product has overflowed.
        excess = jnp.minimum(jnp.abs(linear - bounded), np.finfo(np.float32).max)
        squashed = bounded + self.tail * jnp.sign(linear) * jnp.log(1 + excess)
        return jnp.where(rows == marker, MARKER_DISTANCE * jnp.sign(marker - origin), squashed)

    def _by_row(self, rows: int) -> tuple[Rows, Rows, Rows]:
        """Each cell's origin, gain and marker."""
        own = (jnp.arange(rows) == 0)[:, None] & (self.own_gain > 0)
        return (
            jnp.where(own, self.own_origin, self.origin),
            jnp.where(own, self.own_gain, self.gain),
            jnp.where(own, self.own_origin, self.marker),
        )


def scaled_images(images: Mapping[str, Array], gains: Mapping[str, Any]) -> dict[str, Array]:
    return {
        name: _bounded(pixels.astype(jnp.float32) * gains[name]) if gains else pixels
        for name, pixels in images.items()
    }


def _bounded(values: Rows) -> Rows:
    return jnp.minimum(jnp.maximum(values, -BOUND), BOUND)


def scaled(view: View, scaling: Scaling | None) -> View:
    """None is for a policy that reads rows as they come."""
    return view if scaling is None else scaling(view)
