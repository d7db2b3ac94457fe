"""Classical controllers of traffic signals. They read the same detectors as a learned one does."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ma2rl.core.players import Script
from ma2rl.core.types import Observation
from ma2rl.signals import FEATURES

# A vehicle that is still on its way counts as so many that stand.
DUE_WEIGHTS = {"due_5": 1.2, "due_10": 0.3}
# A change costs seconds of yellow, so another phase must be better by this share.
HYSTERESIS = 0.25
# Vehicles a second, for a lane whose detector has failed.
ASSUMED_ARRIVALS = 0.03
EXIT_WEIGHT = 0.5

ByPhase = Float[Array, "signal phase"]


class LongestQueue(Script):
    """The phase that serves the most vehicles."""

    def choose(self, observation: Observation, key: PRNGKeyArray) -> Array:
        return _best_phase(observation, _queues(observation))


class MaxPressure(Script):
    """The same, less the queues that those vehicles would join (Varaiya 2013)."""

    def choose(self, observation: Observation, key: PRNGKeyArray) -> Array:
        onward = EXIT_WEIGHT * _amount(observation, "exit_halted")
        return _best_phase(observation, _queues(observation) - onward)


def _column(observation: Observation, name: str) -> ByPhase:
    values = observation.entities[..., FEATURES.index(name)]
    return jnp.take_along_axis(values, observation.target_rows, axis=1)


def _amount(observation: Observation, name: str) -> ByPhase:
    return jnp.expm1(_column(observation, name))


def _queues(observation: Observation) -> ByPhase:
    """A queue that does not move at green is no reason to stay."""
    stalled = _column(observation, "green") * _amount(observation, "stalled")
    due = sum(weight * _amount(observation, name) for name, weight in DUE_WEIGHTS.items())
    unseen = ASSUMED_ARRIVALS * _amount(observation, "failed_red")
    return _amount(observation, "halted") - stalled + due + unseen


def _best_phase(observation: Observation, values: ByPhase) -> Int[Array, " signal"]:
    shown = (_column(observation, "green") * values).sum(1, keepdims=True)
    keeping = shown + HYSTERESIS * jnp.maximum(shown, 0) + 1e-3
    return jnp.where(observation.action_mask, jnp.hstack([keeping, values]), -jnp.inf).argmax(1)
