"""A learned filter for each row: predict it a step ahead, and correct it whenever it is seen.

All rows share the weights, and each reads only a mean of the others, so the cost is linear in rows.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ma2rl.algorithms.tables import Row, Rows, as_offset, has_position, is_own, with_distances
from ma2rl.core.network import Losses
from ma2rl.core.types import Layout, NextSighting, View
from ma2rl.nn import Linear, Rng, masked_mean
from ma2rl.nn.layers import parameter
from ma2rl.nn.scaling import BOUND

# The logit that an entity exists when it is seen. It falls no lower than minus this.
CERTAIN = 5.0
# At first a velocity keeps tanh of this. Were it lost at once, a sighting that comes more than a
# chunk later could never teach the filter to keep it.
INITIAL_INERTIA = 1.5
# A row changes little in a step, so velocities are read enlarged, and pushed gently.
VELOCITY_GAIN, PUSH_GAIN = 3.0, 0.1
MAX_DOUBT = 4.0
# It keeps a track finite through any episode, where rows come in the task's own units.
UNSCALED_BOUND = 1e6
# Errors above this cost their size and not its square, so that what is predictable is learned
# exactly, however wrong the rest is.
TOLERANCE = 0.02
# The weight in the loss of a row that was never seen, about which little can be known.
UNSEEN_WEIGHT = 0.1

Column = Float[Array, "row 1"]
Beliefs = Float[Array, "row 2*feature+4"]
"""Each row's estimate, and then its cues."""


class Tracks(NamedTuple):
    """All zeros for a row that was never seen."""

    rows: Rows
    velocity: Rows
    """A step's change, apart from what the agent's own motion causes."""
    recency: Column
    """1 while in sight, then 1/2, 1/3 and so on."""
    doubt: Column
    """The expected distance from the truth: in the plane, if there is a geometry."""
    absence: Column
    """How far the logit of its existence has fallen since it was seen."""

    @staticmethod
    def blank(rows: int, features: int) -> "Tracks":
        return Tracks(*(jnp.zeros((rows, columns)) for columns in (features, features, 1, 1, 1)))

    @property
    def cues(self) -> list[Array]:
        """All but the rows, for a layer to read. They are zero for a still entity in sight."""
        age, never_seen = 1 - self.recency, (self.recency == 0).astype(float)
        return [VELOCITY_GAIN * self.velocity, age, never_seen, self.doubt, self.absence / CERTAIN]

    @property
    def beliefs(self) -> Beliefs:
        return jnp.concatenate([self.rows, *self.cues], axis=-1)

    def of_others(self) -> "Tracks":
        """No agent tracks itself."""
        own = is_own(self.rows.shape[0])[:, None]
        return Tracks(*(jnp.where(own, 0.0, part) for part in self))

    def corrected(self, view: View) -> "Tracks":
        """Of predicted tracks. A miss, spread over the steps unseen, was an error of velocity."""
        share = self.recency / (1 - self.recency)
        velocity = self.velocity + (view.entities - self.rows) * share
        velocity = jnp.where(self.recency > 0, velocity, 0.0)
        sighted: tuple[ArrayLike, ...] = view.entities, velocity, 1.0, 0.0, 0.0
        predicted = self._replace(absence=jnp.clip(self.absence, 0, 2 * CERTAIN))
        visible, present = view.visible[:, None], view.present[:, None]
        return Tracks(
            *(
                jnp.where(visible, seen, jnp.where(present, unseen, 0.0))
                for seen, unseen in zip(sighted, predicted, strict=True)
            )
        )


def doubt_of(beliefs: Beliefs) -> Float[Array, " row"]:
    return beliefs[:, -2]


def age_of(beliefs: Beliefs) -> Float[Array, " row"]:
    """From 0 in sight, to 1 for an entity that was never seen."""
    return beliefs[:, -4]


def existence_of(beliefs: Beliefs) -> Float[Array, " row"]:
    """The chance that each row's entity is still there."""
    return jax.nn.sigmoid(CERTAIN * (1 - beliefs[:, -1]))


class Tracker(eqx.Module):
    odometry: Linear | None
    """How the agent's own step shifts the rows, where no position says so."""
    read_track: Linear
    read_context: Linear
    changes: Linear
    sighting: Float[Array, " 1"]
    """The logit that a step makes a hidden row known, if its entity exists."""
    layout: Layout = eqx.field(static=True)

    def __init__(self, layout: Layout, actions: int, width: int, rng: Rng) -> None:
        self.layout, features = layout, len(layout.features)
        self.odometry = (
            None if has_position(layout) else Linear(features + actions, features, rng=rng, gain=0)
        )
        self.read_track = Linear(2 * features + 4, width, rng=rng)
        self.read_context = Linear(2 * features + actions, width, rng=rng, gain=0.5)
        self.changes = Linear(width, 2 * features + 2, rng=rng, gain=0.01)
        self.sighting = parameter(np.zeros(1))

    def shift(self, view: View, own_before: Row, action: Float[Array, " action"]) -> Row:
        """What the agent's own step adds to every other row."""
        if self.odometry is None:
            return as_offset(self.layout, own_before - view.entities[0], view.stretch)
        return self.odometry(jnp.concatenate([view.entities[0] - own_before, action]))

    def predicted(
        self, tracks: Tracks, view: View, own_before: Row, action: Float[Array, " action"]
    ) -> Tracks:
        """From the last step's tracks. It reads no other row of `view`: those are its targets."""
        own, features = view.entities[0], len(own_before)
        rows = with_distances(self.layout, tracks.rows + self.shift(view, own_before, action))

        just_seen = tracks.recency[:, 0] == 1
        if view.ids is None:
            just_seen &= view.present
        company = just_seen @ rows / jnp.maximum(just_seen.sum(), 1)
        hidden = jax.nn.relu(
            self.read_track(jnp.concatenate([rows, *tracks.cues], axis=-1))
            + self.read_context(jnp.concatenate([own, company, action]))
        )
        inertia, push, doubt, absence = jnp.split(
            self.changes(hidden), np.cumsum([features, features, 1]), axis=-1
        )
        velocity = jnp.tanh(inertia + INITIAL_INERTIA) * tracks.velocity + PUSH_GAIN * push
        bound = UNSCALED_BOUND if view.stretch is None else BOUND
        velocity = jnp.clip(velocity, -bound, bound)
        # A track does not drift past the bound, but keeps what it saw there.
        reach = jnp.maximum(jax.lax.stop_gradient(jnp.abs(tracks.rows)), bound)
        return Tracks(
            rows=with_distances(self.layout, jnp.clip(rows + velocity, -reach, reach)),
            velocity=velocity,
            recency=tracks.recency / (1 + tracks.recency),
            doubt=MAX_DOUBT * jax.nn.sigmoid(doubt - MAX_DOUBT / 2),
            absence=tracks.absence + absence,
        )

    def losses(self, predicted: Tracks, truth: View) -> Losses:
        """Against every row that is known: in sight, or hidden with its values given."""
        assert truth.next_sighting is not None
        others = truth.present & ~is_own(len(truth.present))
        known, errors = others & truth.known, predicted.rows - truth.entities
        weights = jnp.where(predicted.recency[:, 0] > 0, 1.0, UNSEEN_WEIGHT)
        sizes = weights * jnp.sqrt(jnp.square(errors) + TOLERANCE**2).sum(-1)
        if geometry := self.layout.geometry:
            errors = errors[:, self.layout.columns(geometry.offset)]
        misses = jnp.linalg.norm(jax.lax.stop_gradient(errors), axis=-1)
        surprise = self._surprise(CERTAIN - predicted.absence[:, 0], truth.next_sighting)
        return {
            "inference": masked_mean(sizes, known),
            "doubt": masked_mean(jnp.square(predicted.doubt[:, 0] - misses), known),
            "existence": masked_mean(surprise, others & ~truth.visible),
        }

    def _surprise(self, exists: Float[Array, " row"], later: NextSighting) -> Float[Array, " row"]:
        """The negative log-likelihood of a cure model (Boag 1949).

        A row that is never known again is either gone, or was missed at every step. So no task
        need say who has died.
        """
        sighting = CERTAIN * self.sighting[0]  # It has far to go, at Adam's pace.
        misses = jnp.maximum(later.wait - 1, 0)  # That it is hidden now is given.
        missed = log_sigmoid(exists) + misses * log_sigmoid(-sighting)
        never_found = jnp.logaddexp(log_sigmoid(-exists), missed)
        return -jnp.where(later.found, missed + log_sigmoid(sighting), never_found)
