"""Recurrent MAPPO (arXiv 2103.01955): decentralised actors, and a centralised critic."""

from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ma2rl.core.network import ActorCritic, Memory
from ma2rl.core.trees import take
from ma2rl.nn import masked_mean
from ma2rl.nn.actions import distribution
from ma2rl.objectives.base import (
    Batch,
    Loss,
    Objective,
    Recipe,
    Seen,
    Values,
    unroll,
    unroll_critic,
    without_noise,
)
from ma2rl.objectives.settings import PPOSettings

HUBER_DELTA = 10.0
MAX_LOG_RATIO = 10.0


@dataclass(frozen=True)
class PPO(PPOSettings, Objective):
    @property
    def by_squads(self) -> bool:
        return not self.clip_value  # A squad's value would be clipped against the whole team's.

    @property
    def breaks_out(self) -> bool:
        return self.breakout

    def blank_memory(self, networks: ActorCritic, rows: int) -> Memory:
        return networks.critic.blank_memory(rows)

    def values(
        self, networks: ActorCritic, seen: Seen, memory: Memory, *, by_agent: bool
    ) -> tuple[Values, Memory]:
        judged, memory = without_noise(networks.critic, seen.truth, memory)
        return pooled(judged.scores[..., 0], seen.observation.alive, by_agent=by_agent), memory

    def loss(
        self, networks: ActorCritic, seen: Seen, batch: Batch, recipe: Recipe, key: PRNGKeyArray
    ) -> Loss:
        decision, alive = batch.decision, batch.observation.alive
        start, critic_start = take((decision.memory, batch.critic_memory), 0)
        acted, recalled = unroll(
            networks.actor, seen.views, decision.noise, start, batch.forget, decision.action
        )
        policy = distribution(recipe.space, acted.scores, batch.observation.action_mask)
        log_ratio = policy.log_probability(decision.action) - decision.log_probability
        log_ratio = jnp.where(alive, log_ratio, 0.0)
        if recipe.space is not None:  # Unlike a probability, a density has no bound.
            log_ratio = jnp.minimum(log_ratio, MAX_LOG_RATIO)
        ratio = jnp.exp(log_ratio)

        judged, critic_recalled = unroll_critic(networks.critic, seen, critic_start, batch)
        value = pooled(judged, alive, by_agent=recipe.by_agent)
        value_clip = self.clip if self.clip_value else None
        metrics = {
            "policy_loss": batch.per_living_agent(
                clipped_surrogate(ratio, batch.advantage, self.clip)
            ),
            "value_loss": batch.per_learner(
                value_error(value, batch.value, batch.value_target, value_clip)
            ),
            "entropy": batch.per_living_agent(policy.entropy()),
            "approximate_kl": batch.per_living_agent(ratio - 1 - log_ratio),
            "clip_fraction": batch.per_living_agent(jnp.abs(ratio - 1) > self.clip),
        }
        loss = metrics["policy_loss"] + metrics["value_loss"]
        loss -= self.entropy_weight * metrics["entropy"]
        return Loss(loss, metrics, (recalled, critic_recalled))


def pooled(
    scores: Float[Array, "*batch agent"], alive: Bool[Array, "*batch agent"], *, by_agent: bool
) -> Values:
    """A team's value is the mean over its living agents."""
    return jnp.where(alive, scores, 0.0) if by_agent else masked_mean(scores, alive)[..., None]


def clipped_surrogate(ratio: Array, advantage: Array, clip: float) -> Array:
    """PPO's objective (Schulman et al. 2017, eq. 7), as a loss."""
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def value_error(value: Array, old: Array, target: Array, clip: float | None) -> Array:
    error = optax.huber_loss(value, target, delta=HUBER_DELTA)
    if clip is None:
        return error
    clipped = old + jnp.clip(value - old, -clip, clip)
    return jnp.maximum(error, optax.huber_loss(clipped, target, delta=HUBER_DELTA))
