"""QMIX (Rashid et al. 2018), for a team of any size.

The actor's scores are utilities. The critic is the hypernetwork: from each agent's view of the true
state, it gives that agent's weights in the mixing network, and its share of the others.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ma2rl.core.network import ActorCritic, Network
from ma2rl.core.trees import take
from ma2rl.learners.base import Batch, Inputs, UpdateConfig, Values
from ma2rl.learners.imitation import imitation_loss
from ma2rl.learners.off_policy import OffPolicy, Scores
from ma2rl.learners.ppo import value_error
from ma2rl.learners.q_lambda import UTILITY_UNIT, EpsilonGreedy, best_utility, taken_utility
from ma2rl.learners.sgd import Loss, Parts
from ma2rl.learners.unroll import critic_scores, unroll_actor
from ma2rl.nn import masked_mean
from ma2rl.nn.actions import distribution

MIXING_WIDTH = 16
MIXING_WEIGHTS = 3 * MIXING_WIDTH + 1

ByAgent = Float[Array, "*batch agent"]


@dataclass(frozen=True)
class QMix(EpsilonGreedy, OffPolicy):
    critic_outputs = MIXING_WEIGHTS

    def value(
        self,
        config: UpdateConfig,
        networks: ActorCritic,
        inputs: Inputs,
        scores: Scores,
        gumbel: Scores,
    ) -> Values:
        best = best_utility(scores, inputs.observation.action_mask)
        return _team_value(config, networks.critic, inputs, best)

    def loss(self, config: UpdateConfig, parts: Parts, batch: Batch, key: PRNGKeyArray) -> Loss:
        scores, _ = unroll_actor(parts["actor"], batch, take(batch.decision.memory, 0))
        taken = taken_utility(scores, batch.decision.action)
        value = _team_value(config, parts["critic"], batch.inputs, taken)
        loss = batch.mean_over_learners(value_error(value, batch))
        if not batch.offline:
            return loss, {"value_loss": loss}
        policy = distribution(None, scores, batch.inputs.observation.action_mask)
        imitation, metrics = imitation_loss(config, policy, batch)
        return loss + imitation, {"value_loss": loss} | metrics


def mixed(
    utilities: ByAgent,
    weights: Float[Array, "*batch agent weight"],
    alive: Bool[Array, "*batch agent"],
) -> Float[Array, "*batch"]:
    """It rises with each living agent's utility (eq. 5), so greedy agents make a greedy team."""
    first, bias, second = jnp.split(weights[..., :-1], 3, axis=-1)

    def pooled(values: Array) -> Array:
        return masked_mean(values.swapaxes(-1, -2), alive[..., None, :])

    total = jnp.where(alive[..., None], jnp.abs(first) * utilities[..., None], 0).sum(-2)
    hidden = jax.nn.elu(total + pooled(bias))
    return (pooled(jnp.abs(second)) * hidden).mean(-1) + masked_mean(weights[..., -1], alive)


def _team_value(
    config: UpdateConfig, critic: Network, inputs: Inputs, utilities: ByAgent
) -> Values:
    weights = critic_scores(critic, inputs.unmasked)
    utilities = UTILITY_UNIT * utilities
    if config.by_agent:  # Independent Q-learning. The bias knows the time left, as no agent does.
        return jnp.where(inputs.alive, utilities + weights[..., -1], 0.0)
    return mixed(utilities, weights, inputs.alive)[..., None]
