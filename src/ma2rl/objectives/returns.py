"""From rewards to advantages, and to the returns of finished episodes."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ma2rl.core.network import Memory
from ma2rl.core.trees import zero_where
from ma2rl.core.types import Observation, Outcome, Rollout

Dials = Float[Array, "time *batch dial"]
Valuer = Callable[[Observation, Array, Memory], tuple[Float[Array, "*batch learner"], Memory]]


def estimate_values(
    value_of: Valuer, memory: Memory, rollout: Rollout, dials: tuple[Dials, Dials]
) -> tuple[Memory, tuple[Memory, Float[Array, "time *batch learner"], Array]]:
    """Scan `value_of` along a rollout, carrying its memory.

    Gives, for each step, the memory before it, its value and its successor's value. `dials` are
    the clock's, at each step and at its successor.
    """

    def step(before: Memory, inputs: tuple) -> tuple[Memory, tuple]:
        now, cut, (dials, next_dials) = inputs
        value, after = value_of(now.observation, dials, before)
        after = zero_where(~now.observation.alive, after)
        # Elsewhere the successor is the next step, so most steps skip this second pass.
        successor_value = jax.lax.cond(
            cut.any(),
            lambda: value_of(now.successor, next_dials, after)[0],
            lambda: jnp.zeros_like(value),
        )
        return zero_where(now.outcome.done, after), (before, value, successor_value)

    cut = jnp.asarray(rollout.outcome.truncated).at[-1].set(True)
    steps = rollout.remembering(None), cut, dials
    memory, (memories, values, at_cuts) = jax.lax.scan(step, memory, steps)
    following = jnp.where(cut[..., None], at_cuts, jnp.roll(values, -1, axis=0))
    return memory, (memories, values, following)


def generalised_advantages(
    outcome: Outcome,
    values: Float[Array, "time *batch"],
    successor_values: Float[Array, "time *batch"],
    gamma: float,
    gae_lambda: float | Float[Array, "*batch"],
) -> Float[Array, "time *batch"]:
    """GAE (Schulman et al. 2016, eq. 16).

    A cut episode bootstraps from its final state and an ended one from 0. Both stop the sum.
    """
    errors = outcome.reward + gamma * jnp.where(outcome.terminated, 0.0, successor_values) - values

    def step(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        error, done = inputs
        advantage = error + gamma * gae_lambda * jnp.where(done, 0.0, later)
        return advantage, advantage

    return jax.lax.scan(step, jnp.zeros_like(errors[0]), (errors, outcome.done), reverse=True)[1]


def credit_last_action(
    rewards: Float[Array, "time *batch agent"],
    alive: Bool[Array, "time *batch agent"],
    done: Bool[Array, "time *batch"],
    gamma: float,
) -> Float[Array, "time *batch agent"]:
    """Move what an agent is paid while it does not act to its last action, discounted."""

    def step(owed: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        reward, alive, done = inputs
        due = reward + gamma * jnp.where(done[..., None], 0.0, owed)
        return jnp.where(alive, 0.0, due), jnp.where(alive, due, 0.0)

    return jax.lax.scan(step, jnp.zeros_like(rewards[0]), (rewards, alive, done), reverse=True)[1]


class Tally(eqx.Module):
    """Sums over the episodes that ended within one rollout."""

    episodes: Float[Array, "*batch"]
    returns: Float[Array, "*batch"]
    wins: Float[Array, "*batch"]


def tally_episodes(
    earned: Float[Array, "*batch"], outcome: Outcome
) -> tuple[Float[Array, "*batch"], Tally]:
    """`earned` is each slot's reward so far in its episode, before the rollout and after it."""
    time = jnp.arange(len(outcome.reward)).reshape(-1, *[1] * earned.ndim)
    last_end = jnp.where(outcome.done, time, -1).max(0)
    unfinished = jnp.where(time > last_end, outcome.reward, 0.0).sum(0)
    finished = jnp.where(time <= last_end, outcome.reward, 0.0).sum(0)
    any_end = last_end >= 0
    tally = Tally(
        episodes=outcome.done.sum(0, dtype=earned.dtype),
        returns=finished + jnp.where(any_end, earned, 0.0),
        wins=(outcome.done & outcome.won).sum(0, dtype=earned.dtype),
    )
    return unfinished + jnp.where(any_end, 0.0, earned), tally
