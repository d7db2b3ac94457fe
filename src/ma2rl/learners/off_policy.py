"""What the learners with a replay buffer share.

An update gets segments of earlier rollouts. It runs today's networks along each, from the memory
that was stored with its first step, so earlier chunks are the burn-in of later ones (R2D2,
Kapturowski et al. 2019). That pass gives λ-returns (Peng and Williams 1996), which hold still for
the update's gradient steps, in place of a target network (Daley and Amato 2019).
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ma2rl.backend.placement import own_key
from ma2rl.core.messages import exchanged
from ma2rl.core.network import ActorCritic, Memory
from ma2rl.core.spaces import code_length
from ma2rl.core.trees import over, take
from ma2rl.core.types import Links
from ma2rl.learners.advantages import (
    ValueNormaliser,
    evaluate,
    lambda_returns,
    standardised_advantages,
)
from ma2rl.learners.base import Batch, Experience, Inputs, Learner, Metrics, UpdateConfig, Values
from ma2rl.learners.filtering import filter_of, fit_filter
from ma2rl.learners.settings import ReplaySettings
from ma2rl.learners.sgd import (
    Loss,
    Optimisers,
    Parts,
    initial_optimisers,
    learning_rates,
    minibatches,
    minimise,
)
from ma2rl.learners.unroll import step_without_noise

Scores = Float[Array, "*batch agent score"]
Targets = tuple[ValueNormaliser, Batch]


class OffPolicyState(eqx.Module):
    networks: ActorCritic
    further: Parts
    """Weights that are no part of the policy, such as a temperature."""
    optimisers: Optimisers
    normalisers: tuple[ValueNormaliser, ...]
    """By group of tasks."""
    filter_optimisers: Optimisers | None


@dataclass(frozen=True)
class OffPolicy(ReplaySettings, Learner):
    imitates = replays = True

    def further_weights(self) -> Parts:
        return {}

    def learning_starts(self, config: UpdateConfig) -> Any:
        """The steps for which only the critic learns."""
        return 0

    @abc.abstractmethod
    def value(
        self,
        config: UpdateConfig,
        networks: ActorCritic,
        inputs: Inputs,
        scores: Scores,
        gumbel: Scores,
    ) -> Values:
        """Of one step, if the team acts on these `scores` with these draws."""

    @abc.abstractmethod
    def loss(self, config: UpdateConfig, parts: Parts, batch: Batch, key: PRNGKeyArray) -> Loss:
        """On one minibatch."""

    def init(self, config: UpdateConfig, networks: ActorCritic, envs: int) -> OffPolicyState:
        further, weights = self.further_weights(), filter_of(networks.actor)
        return OffPolicyState(
            networks,
            further,
            initial_optimisers(vars(networks) | further),
            tuple(ValueNormaliser.initial(len(each.tasks)) for each in config.groups),
            None if weights is None else initial_optimisers({"filter": weights}),
        )

    def update(
        self,
        config: UpdateConfig,
        state: OffPolicyState,
        experience: Sequence[Experience],
        steps: Float[Array, ""],
        key: PRNGKeyArray,
    ) -> tuple[OffPolicyState, Metrics]:
        key, target_key = jax.random.split(key)
        groups = zip(state.normalisers, experience, strict=True)
        pairs = [self.targets(config, state.networks, *each, target_key) for each in groups]
        if any(group.offline for group in config.groups):
            pairs = _on_one_scale(pairs)
        normalisers, batches = zip(*pairs, strict=True)

        def loss(parts: Parts, batch: Batch, key: PRNGKeyArray) -> Loss:
            return self.loss(config, parts, batch, key)

        rates = learning_rates(config, steps)
        rates["actor"] *= steps >= self.learning_starts(config)
        rates |= dict.fromkeys(state.further, rates["actor"])
        parts, schedule = vars(state.networks) | state.further, minibatches(config, batches, key, 1)
        parts, optimisers, metrics = minimise(
            config, loss, parts, state.optimisers, rates, batches, schedule
        )
        if (for_filter := state.filter_optimisers) is not None:
            parts["actor"], for_filter, terms = fit_filter(
                config, parts["actor"], for_filter, rates["actor"], batches, key
            )
            metrics |= terms
        networks = ActorCritic(parts.pop("actor"), parts.pop("critic"))
        return OffPolicyState(networks, parts, optimisers, normalisers, for_filter), metrics

    def targets(
        self,
        config: UpdateConfig,
        networks: ActorCritic,
        normaliser: ValueNormaliser,
        experience: Experience,
        key: PRNGKeyArray,
    ) -> Targets:
        """The batch with value targets, and with the memories and beliefs of today's actor."""
        actor, batch = networks.actor, experience.batch

        def step(
            inputs: Inputs, memory: Memory, action: Array, gumbel: Array, links: Links | None
        ) -> tuple[Any, Memory]:
            memory = exchanged(actor, memory, links)
            output, memory = step_without_noise(actor, inputs.masked, memory)
            value = self.value(config, networks, inputs, output.scores, gumbel)
            return (value, output.belief), over(3, actor.after_action)(memory, action)

        made, draws = batch.decision, 2 * code_length(config.space) if config.space else 0
        gumbel = jax.random.gumbel(own_key(key), (*batch.weight.shape, draws))
        memories, (values, beliefs), (following, _) = evaluate(
            step, take(made.memory, 0), experience, made.action, gumbel, made.links
        )
        normaliser, returns, advantages = lambda_returns(
            config, normaliser, experience, values, following
        )
        starts = take(memories, slice(None, -1, config.settings.chunk))
        made = replace(made, memory=starts, belief=beliefs)
        advantage, _ = standardised_advantages(advantages, experience, normaliser.weight * 0)
        target = normaliser.normalise(returns)
        return normaliser, replace(batch, decision=made, advantage=advantage, value_target=target)


def _on_one_scale(pairs: Sequence[Targets]) -> list[Targets]:
    """Recorded and played steps teach one Q-function, so a state must have one value in both."""
    normalisers = (normaliser for normaliser, _ in pairs)
    every = jax.tree.map(lambda *each: jnp.concatenate(each), *normalisers)
    mean, variance = every.mean.mean(), every.variance.mean() + every.mean.var()

    def rescaled(own: ValueNormaliser, batch: Batch) -> Targets:
        shared = ValueNormaliser(0 * own.mean + mean, 0 * own.mean + variance, own.weight)
        assert batch.value_target is not None
        target = shared.normalise(own.restore(batch.value_target))
        return shared, replace(batch, value_target=target)

    return [rescaled(*each) for each in pairs]
