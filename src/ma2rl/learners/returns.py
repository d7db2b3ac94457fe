"""Discounted sums of rewards."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ma2rl.core.types import Outcome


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


def annuity(steps: Float[Array, "*batch"], gamma: float) -> Float[Array, "*batch"]:
    """The value of a reward of 1 at each of so many steps."""
    return jnp.where(gamma == 1, steps, (1 - gamma**steps) / (1 - gamma))
