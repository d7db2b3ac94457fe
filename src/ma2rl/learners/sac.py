"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905) for a team, with a central critic.

All agents follow the critic's gradient at their joint action, as in FACMAC (Peng et al. 2021).
Entropy is in the actor's loss and not in the targets (Ball et al. 2023), so it never pays a team to
end an episode early or late.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ma2rl.core.network import ActorCritic, Network
from ma2rl.core.spaces import blocks
from ma2rl.core.trees import take
from ma2rl.learners.base import Batch, Inputs, UpdateConfig, Values
from ma2rl.learners.imitation import imitation_loss
from ma2rl.learners.off_policy import OffPolicy, Scores
from ma2rl.learners.ppo import team_value, value_error
from ma2rl.learners.sgd import Loss, Parts
from ma2rl.learners.unroll import critic_scores, unroll_actor
from ma2rl.nn.actions import Distribution, distribution
from ma2rl.nn.layers import parameter

# Values have a deviation of 1, so these suit any unit of reward.
FIRST_TEMPERATURE = 0.01
ENTROPY_PER_ELEMENT = -0.5
# Targets take the least of their values, which offsets the bias of following their gradient.
CRITICS = 2
# An actor that follows the critic from its first steps keeps the first gait that earns anything.
RANDOM_STEPS = 6000
# A tanh reaches its bounds only at infinity, so actions there would outweigh all the others.
MOST_IMITATED = 0.95


@dataclass(frozen=True)
class SoftActorCritic(OffPolicy):
    actions, squashes, critic_outputs = "real", True, CRITICS

    def further_weights(self) -> Parts:
        return {"temperature": parameter(np.log(FIRST_TEMPERATURE))}

    def learning_starts(self, config: UpdateConfig) -> Any:
        is_new = (config.warmup_steps == 0) & (not any(each.offline for each in config.groups))
        return is_new * jnp.minimum(RANDOM_STEPS, config.total_steps // 5)

    def value(
        self,
        config: UpdateConfig,
        networks: ActorCritic,
        inputs: Inputs,
        scores: Scores,
        gumbel: Scores,
    ) -> Values:
        action = _policy(config, scores, inputs).sample(gumbel)
        return _action_values(config, networks.critic, inputs, action).min(0)

    def loss(self, config: UpdateConfig, parts: Parts, batch: Batch, key: PRNGKeyArray) -> Loss:
        inputs, critic, frozen = batch.inputs, parts["critic"], jax.lax.stop_gradient
        values = _action_values(config, critic, inputs, _within(config, batch, 1.0))
        value_loss = batch.mean_over_learners(value_error(values, batch).mean(0))  # Eq. 5

        scores, _ = unroll_actor(parts["actor"], batch, take(batch.decision.memory, 0))
        policy = _policy(config, scores, inputs)
        action = policy.sample(jax.random.gumbel(key, scores.shape))
        entropy = batch.mean_over_agents(-policy.log_probability(action))
        values = _action_values(config, frozen(critic), inputs, action, selfish=config.by_agent)
        temperature = frozen(jnp.exp(parts["temperature"]))
        policy_loss = -batch.mean_over_learners(values.min(0)) - temperature * entropy  # Eq. 9

        wanted = batch.mean_over_agents(jnp.full_like(action, ENTROPY_PER_ELEMENT).sum(-1))
        loss = value_loss + policy_loss + parts["temperature"] * frozen(entropy - wanted)  # Eq. 18
        metrics = {"value_loss": value_loss, "policy_loss": policy_loss}
        metrics |= {"entropy": entropy, "temperature": temperature}
        if not batch.offline:
            return loss, metrics
        taught = replace(batch.decision, action=_within(config, batch, MOST_IMITATED))
        imitation, terms = imitation_loss(config, policy, replace(batch, decision=taught))
        return loss + imitation, metrics | terms


def _within(config: UpdateConfig, batch: Batch, most: float) -> Array:
    """The actions that were played. A recorded one may have been written before its clipping."""
    assert config.space is not None
    bounded = [each.bounded for each in blocks(config.space) for _ in range(each.elements)]
    action = batch.decision.action
    return jnp.where(np.array(bounded), action.clip(-most, most), action)


def _policy(config: UpdateConfig, scores: Scores, inputs: Inputs) -> Distribution:
    return distribution(config.space, scores, inputs.observation.action_mask, squashed=True)


def _action_values(
    config: UpdateConfig, critic: Network, inputs: Inputs, action: Array, *, selfish: bool = False
) -> Float[Array, "critic *batch learner"]:
    scores = critic_scores(critic, replace(inputs.unmasked, action=action), selfish=selfish)
    return team_value(config, jnp.moveaxis(scores, -1, 0), inputs.alive)
