"""From a rollout and a value function to advantages and value targets.

Values are normalised by task, as in MAPPO. No statistic has a floor or an epsilon, which would be
a unit: scaling the rewards changes nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ma2rl.backend.kernels import for_cpu
from ma2rl.backend.placement import ByEnv, mean_over_devices
from ma2rl.backend.slices import image_rows, in_slices
from ma2rl.core.network import Memory
from ma2rl.core.trees import host_zeros, take, zero_where
from ma2rl.learners.base import Batch, ByTask, Experience, Inputs, UpdateConfig, Values
from ma2rl.learners.groups import Group
from ma2rl.learners.returns import generalised_advantages
from ma2rl.nn.layers import parameter

ByStep = Float[Array, "time env task learner"]
ValueFunction = Callable[[Inputs, Memory], tuple[Values, Memory]]


class ValueNormaliser(eqx.Module):
    """Bias-corrected exponential averages of each task's returns."""

    mean: ByTask
    variance: ByTask
    weight: ByTask
    """Zero until a first update. The critic's outputs mean nothing yet, and count for nothing."""

    @staticmethod
    def initial(tasks: int) -> "ValueNormaliser":
        return ValueNormaliser(*[parameter(np.zeros(tasks))] * 3)

    def normalise(self, values: ByStep) -> ByStep:
        return _divided(values - self.mean[:, None], jnp.sqrt(self.variance))

    def restore(self, values: ByStep) -> ByStep:
        return values * jnp.sqrt(self.variance)[:, None] + self.mean[:, None]

    def updated(self, returns: ByStep, weights: ByStep, decay: float) -> "ValueNormaliser":
        mean = task_mean(returns, weights)
        variance = task_mean(jnp.square(returns - mean[:, None]), weights)
        weight = decay * self.weight + 1
        share, shift = 1 / weight, mean - self.mean
        pooled = (1 - share) * (self.variance + share * shift**2) + share * variance
        return ValueNormaliser(self.mean + share * shift, pooled, weight)


class AdvantageState(eqx.Module):
    """What one group of tasks takes from one update into the next."""

    normaliser: ValueNormaliser
    deviation: ByTask
    """Of the advantages, in the last rollout whose rewards had anything to teach."""
    memory: ByEnv
    """The value function's, under the axes `env task agent`."""

    @staticmethod
    def initial(group: Group, blank_memory: Callable[[int], Memory], envs: int) -> "AdvantageState":
        zeros, (agents, rows, _) = parameter(np.zeros(len(group.tasks))), group.size
        memory = host_zeros(jax.eval_shape(lambda: blank_memory(rows)), envs, len(zeros), agents)
        return AdvantageState(ValueNormaliser.initial(len(zeros)), zeros, ByEnv(memory))


def compute_advantages(
    config: UpdateConfig,
    value: ValueFunction,
    states: Sequence[AdvantageState],
    experience: Sequence[Experience],
) -> tuple[tuple[AdvantageState, ...], tuple[Batch, ...]]:
    """For each group, its next state, and its batch with advantages and value targets."""
    pairs = [_of_group(config, value, *each) for each in zip(states, experience, strict=True)]
    next_states, batches = zip(*pairs, strict=True)
    return next_states, batches


def _of_group(
    config: UpdateConfig, value: ValueFunction, state: AdvantageState, experience: Experience
) -> tuple[AdvantageState, Batch]:
    memories, outputs, following = evaluate(value, state.memory.value, experience)
    normaliser, returns, advantages = lambda_returns(
        config, state.normaliser, experience, outputs, following
    )
    advantages, deviation = standardised_advantages(advantages, experience, state.deviation)
    batch = replace(
        experience.batch,
        critic_memory=take(memories, slice(None, -1, config.settings.chunk)),
        advantage=advantages,
        value=outputs,
        value_target=normaliser.normalise(returns),
    )
    return AdvantageState(normaliser, deviation, ByEnv(take(memories, -1))), batch


def lambda_returns(
    config: UpdateConfig,
    normaliser: ValueNormaliser,
    experience: Experience,
    outputs: ByStep,
    successor_outputs: ByStep,
) -> tuple[ValueNormaliser, ByStep, ByStep]:
    """From normalised values: the next normaliser, and the raw returns and advantages."""
    settings = config.settings
    # With no scale yet, values are the stated `initial_value`, or else play no part.
    fresh, stated = normaliser.weight == 0, settings.initial_value != 0
    initial = settings.initial_value - experience.reward_offset
    normaliser = replace(normaliser, mean=jnp.where(fresh & stated, initial, normaliser.mean))
    gae_lambda = jnp.where(fresh & (settings.initial_value == 0), 1.0, settings.gae_lambda)

    values, successor_values = map(normaliser.restore, (outputs, successor_outputs))
    advantages = generalised_advantages(
        experience.outcome, values, successor_values, settings.gamma, gae_lambda[:, None]
    )
    returns = values + advantages
    normaliser = normaliser.updated(returns, experience.batch.value_weight, settings.value_decay)
    return normaliser, returns, advantages


def evaluate(
    value: Callable[..., tuple[Any, Memory]], memory: Memory, experience: Experience, *by_step: Any
) -> tuple[Memory, Any, Any]:
    """The memory before each step and after the last, each step's value, and its successor's.

    `value` also gets that step's part of `by_step`, and for a successor the next step's.
    """
    batch, successor = experience.batch, experience.successor
    time, envs, *table = batch.inputs.observation.visible.shape
    rows = math.prod(table) + image_rows(batch.inputs.observation.images, 2)
    value = in_slices(for_cpu(value), envs, rows)
    has_every_successor = len(successor.alive) == time

    def step(before: Memory, given: tuple) -> tuple[Memory, tuple]:
        inputs, done, further, successor = given
        output, after = value(inputs, before, *further)
        after = zero_where(~inputs.alive, after)
        following = None if successor is None else value(successor[0], after, *successor[1])[0]
        return zero_where(done, after), (before, output, following)

    def extended(steps: Any, more: Any) -> Any:
        return jax.tree.map(lambda some, last: jnp.concatenate([some, last[-1:]]), steps, more)

    if has_every_successor:
        later = take(extended(by_step, by_step), slice(1, None))
        last, (memories, outputs, following) = jax.lax.scan(
            step, memory, (batch.inputs, batch.done, by_step, (successor, later))
        )
        return extended(memories, take(last, None)), outputs, following
    # No episode is cut, so a successor that counts is the next step.
    steps = for_cpu(extended)((batch.inputs, batch.done, by_step), (successor, batch.done, by_step))
    _, (memories, outputs, _) = jax.lax.scan(step, memory, (*steps, None))
    return memories, take(outputs, slice(-1)), take(outputs, slice(1, None))


def standardised_advantages(
    advantages: ByStep, experience: Experience, earlier: ByTask
) -> tuple[ByStep, ByTask]:
    """Task by task, so that every task counts alike. Also gives `AdvantageState.deviation`.

    Where no reward came, advantages are mostly the critic's noise. Blown up to a deviation of 1,
    that would drive the policy away from exploring, so the `earlier` deviation is a floor.
    """
    weight = experience.batch.weight.reshape(*advantages.shape, -1).sum(-1)
    centred = advantages - task_mean(advantages, weight)[:, None]
    deviation = jnp.sqrt(task_mean(jnp.square(centred), weight))
    floor = jnp.where(experience.uneventful, earlier, deviation)
    return _divided(centred, jnp.where(floor > 0, jnp.maximum(deviation, floor), 0.0)), floor


def task_mean(values: ByStep, weights: ByStep | float = 1.0) -> ByTask:
    """Of the sum over learners."""
    mean: ByTask = mean_over_devices((weights * values).sum(-1).mean((0, 1)))
    return mean


def _divided(values: ByStep, deviation: ByTask) -> ByStep:
    return jnp.where(deviation[:, None] == 0, 0.0, values / deviation[:, None])
