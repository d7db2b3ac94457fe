"""From a task's own units to columns of order one, which is what networks learn from."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ma2rl.core.types import View
from ma2rl.nn.layers import parameter

# How far out a marker is put: just past the usual values, whose spread is 1.
MARKER_DISTANCE = 2.5
# No input goes further out, whatever a column does after it was fitted.
BOUND = 20.0

Rows = Float[Array, "*row feature"]


class Scaling(eqx.Module):
    """Part of a policy, but no gradient moves it: `objectives/calibration.py` fits it."""

    origin: Float[Array, " feature"]
    gain: Float[Array, " feature"]
    """Zero for a column that has never varied, and so has no known unit."""
    marker: Float[Array, " feature"]
    """A lone value far from the rest, such as 0 for "none". It equals `origin` if there is none."""
    stretch: Float[Array, ""]
    """The gain of the geometry's offsets over that of its positions."""
    of_state: "Scaling | None" = None

    @staticmethod
    def uniform(features: int, gain: float = 1.0, state_size: int = 0) -> "Scaling":
        origin = parameter(np.zeros(features))
        stretch = parameter(np.ones(()))
        of_state = Scaling.uniform(state_size, gain) if state_size else None
        return Scaling(origin, parameter(np.full(features, gain)), origin, stretch, of_state)

    def __call__(self, view: View) -> View:
        """A hidden row of zeros stays zeros: it is masked, dead or unknown."""
        known, state = view.known, view.state
        if self.of_state is not None and state is not None:
            state = self.of_state._applied(state)
        return dataclasses.replace(
            view,
            entities=jnp.where(known[..., None], self._applied(view.entities), 0.0),
            stretch=jnp.broadcast_to(self.stretch, known.shape[:-1]),
            state=state,
        )

    def misreads(self, view: View) -> Bool[Array, ""]:
        """Whether a value is cut at the bound, or lost in a column that had never varied."""
        misread = (view.known[..., None] & self._lost(view.entities)).any()
        if self.of_state is not None and view.state is not None:
            misread |= self.of_state._lost(view.state).any()
        return misread

    def restore(self, scaled: Rows) -> Rows:
        return self.origin + scaled / jnp.where(self.gain > 0, self.gain, jnp.inf)

    def _applied(self, rows: Rows) -> Rows:
        marked = MARKER_DISTANCE * jnp.sign(self.marker - self.origin)
        bounded = jnp.minimum(jnp.maximum((rows - self.origin) * self.gain, -BOUND), BOUND)
        return jnp.where(rows == self.marker, marked, bounded)

    def _lost(self, rows: Rows) -> Bool[Array, "*row feature"]:
        distance = jnp.abs(rows - self.origin)
        lost = (distance * self.gain > BOUND) | ((distance > 0) & (self.gain == 0))
        return lost & (rows != self.marker)


def scaled(view: View, scaling: Scaling | None) -> View:
    """None is for a policy that reads rows as they come."""
    return view if scaling is None else scaling(view)
