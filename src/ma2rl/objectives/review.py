"""Judging one group's rollout: the critic's values, and each step's advantage."""

import math
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ma2rl.backend.kernels import for_cpu
from ma2rl.backend.placement import max_over_devices
from ma2rl.backend.slices import in_slices
from ma2rl.core.network import ActorCritic, Memory
from ma2rl.core.settings import LearnSettings
from ma2rl.core.types import Observation, Outcome, Rollout
from ma2rl.nn import Scaling
from ma2rl.objectives.base import Recipe, Seen
from ma2rl.objectives.clock import ENDLESS, Clock, count_steps
from ma2rl.objectives.levelling import Levels, starting_sizes
from ma2rl.objectives.normaliser import ByStep, ByTask, Normaliser, over_spread, task_mean
from ma2rl.objectives.returns import (
    Dials,
    Tally,
    credit_last_action,
    estimate_values,
    generalised_advantages,
    tally_episodes,
)


class Carry(eqx.Module):
    """What a group's episodes take from one update into the next. All zeros at the start."""

    critic_memory: Memory
    """Under the axes `env task agent`."""
    earned: Float[Array, "env task"]
    elapsed: Float[Array, "env task"]
    size: Int[Array, "env task"] | None = None
    """Where a task is a range."""


class History(eqx.Module):
    """What a group's tasks have shown so far. Every device holds the same copy."""

    normaliser: Normaliser
    longest: Float[Array, " task"]
    """The most steps in one episode."""
    lesson: ByTask
    """The spread of the advantages, in the last rollout whose rewards had anything to teach."""
    levels: Levels | None = None
    """Where a task is a range."""


class Estimates(NamedTuple):
    critic_memory: Memory
    dials: Dials
    value: ByStep
    """As the networks gave it."""
    target: ByStep
    """What they should have given, under the new normaliser."""
    advantage: ByStep
    standardised: ByStep
    """The advantage, as the actor learns from it."""
    weight: ByStep
    """Of each learner's step, in its task's statistics and in the value loss."""


def review(
    recipe: Recipe,
    networks: ActorCritic,
    scaling: Scaling | None,
    history: History,
    carry: Carry,
    rollout: Rollout,
    pay: ByTask | None = None,
) -> tuple[History, Carry, Estimates, Tally]:
    """The rollout's rewards have the axis `learner`. Each nat of an agent's surprise adds `pay`."""
    settings, given = recipe.settings, rollout.outcome
    earned, tally = tally_episodes(carry.earned, replace(given, reward=given.reward.sum(-1)))
    elapsed, steps = count_steps(carry.elapsed, given.done)
    longest = jnp.maximum(history.longest, max_over_devices(steps.max((0, 1))) + 1)
    if settings.truncation == "end":
        given = replace(given, terminated=given.done, truncated=jnp.zeros_like(given.done))
        clock = Clock(steps, longest)
        dials = clock.dials(), clock.ticked().dials()
    else:
        clock = Clock(jnp.zeros_like(steps), jnp.full_like(longest, ENDLESS))
        dials = clock.dials(), clock.dials()

    def value_of(observation: Observation, dials: Array, memory: Memory) -> tuple[Array, Memory]:
        seen = Seen.of(observation, scaling, dials)
        return recipe.objective.values(networks, seen, memory, by_agent=recipe.by_agent)

    _, envs, *table = rollout.observation.visible.shape
    valuer = in_slices(for_cpu(value_of), envs, math.prod(table))
    memory, (memories, outputs, successor_outputs) = estimate_values(
        valuer, carry.critic_memory, replace(rollout, outcome=given), dials
    )
    outcome, weight = _by_learner(given, rollout, settings.gamma, by_agent=recipe.by_agent)
    levels, size = history.levels, carry.size
    if levels is not None and size is not None:
        size, sizes = starting_sizes(size, rollout.observation.present, steps == 0)
        timed = outcome.reward, _durations(settings.gamma, outcome.terminated, clock)
        levels, reward = levels.levelled(sizes, *timed, weight, settings.value_decay)
        outcome = replace(outcome, reward=reward)
    if pay is not None:
        outcome = replace(
            outcome, reward=outcome.reward + pay[:, None] * _surprise(recipe, rollout)
        )
    normaliser = history.normaliser
    if settings.centre_rewards:
        normaliser, outcome = _centred(settings, normaliser, outcome, weight, clock)
    values, successor_values = map(normaliser.restore, (outputs, successor_outputs))
    # With no scale yet there are no values, so a first update learns from plain returns.
    informed = (normaliser.weight > 0) | (normaliser.mean != 0)
    gae_lambda = jnp.where(informed, settings.gae_lambda, 1.0)[:, None]
    advantages = generalised_advantages(
        outcome, values, successor_values, settings.gamma, gae_lambda
    )
    normaliser = normaliser.with_returns(values + advantages, weight, settings.value_decay)
    targets = normaliser.normalise(values + advantages)
    early = rollout.outcome.terminated | (given.terminated & (steps + 1 < longest))
    uneventful = _uneventful(rollout.outcome.reward, early)
    standardised, lesson = _standardised(advantages, rollout, history.lesson, uneventful)
    estimates = Estimates(memories, dials[0], outputs, targets, advantages, standardised, weight)
    history = History(normaliser, longest, lesson, levels)
    return history, Carry(memory, earned, elapsed, size), estimates, tally


def agent_weights(alive: Bool[Array, "time env task agent"]) -> Float[Array, "time env task agent"]:
    """A step's sum to 1 on average, whatever the task's size."""
    return alive / jnp.maximum(task_mean(alive), 1e-6)[:, None]


def _surprise(recipe: Recipe, rollout: Rollout) -> ByStep:
    """At each learner's actions. A density can pass 1, but to live must cost nothing."""
    nats = jnp.where(rollout.observation.alive, -rollout.decision.log_probability, 0.0).clip(0)
    return nats if recipe.by_agent else nats.sum(-1, keepdims=True)


def _standardised(
    advantages: ByStep, rollout: Rollout, lesson: ByTask, uneventful: Bool[Array, " task"]
) -> tuple[ByStep, ByTask]:
    """Task by task, so that every task counts alike. Also gives the new `History.lesson`.

    Where no reward came, advantages are mostly the critic's noise. Blown up to a spread of 1, that
    would drive the policy away from exploring, so they keep the scale of the last real lesson.
    """
    weight = agent_weights(rollout.observation.alive).reshape(*advantages.shape, -1).sum(-1)
    centred = advantages - task_mean(advantages, weight)[:, None]
    spread = jnp.sqrt(task_mean(jnp.square(centred), weight))
    lesson = jnp.where(uneventful, lesson, spread)
    return over_spread(centred, jnp.where(lesson > 0, jnp.maximum(spread, lesson), 0.0)), lesson


def _uneventful(rewards: ByStep, ended_early: Bool[Array, "time env task"]) -> Bool[Array, " task"]:
    """Whether all rewards were the same, and no episode gained or lost by ending early."""
    highest, lowest = (sign * max_over_devices((sign * rewards).max((0, 1, 3))) for sign in (1, -1))
    ended = task_mean(ended_early[..., None]) > 0
    return (highest == lowest) & ((highest == 0) | ~ended)


def _by_learner(
    outcome: Outcome, rollout: Rollout, gamma: float, *, by_agent: bool
) -> tuple[Outcome, ByStep]:
    """With each learner's weight. An agent's own return ends when it leaves."""
    terminated, truncated, won = (
        flag[..., None] for flag in (outcome.terminated, outcome.truncated, outcome.won)
    )
    if not by_agent:
        return Outcome(outcome.reward, terminated, truncated, won), jnp.ones_like(outcome.reward)
    terminated |= ~rollout.successor.alive
    alive = rollout.observation.alive
    reward = credit_last_action(outcome.reward, alive, outcome.done, gamma)
    return Outcome(reward, terminated, truncated, won), agent_weights(alive)


def _centred(
    settings: LearnSettings, normaliser: Normaliser, outcome: Outcome, weight: ByStep, clock: Clock
) -> tuple[Normaliser, Outcome]:
    """Take the same from every step up to the limit, whether or not the episode lasts that long.

    An early end pays for all the steps that it skips. Every return then falls by a function of
    time alone, so the best policy stays the best (Ng et al. 1999), even in a game of survival.
    """
    durations = _durations(settings.gamma, outcome.terminated, clock)
    normaliser = normaliser.with_rewards(outcome.reward, durations, weight, settings.value_decay)
    origin = normaliser.reward_origin
    # A new critic's `initial_value` was given in the task's own terms.
    stated = (normaliser.weight == 0) & (normaliser.mean != 0)
    to_the_limit = task_mean(_durations(settings.gamma, True, clock), weight)
    mean = normaliser.mean - jnp.where(stated, origin * to_the_limit, 0.0)
    rewards = outcome.reward - origin[:, None] * durations
    return replace(normaliser, mean=mean), replace(outcome, reward=rewards)


def _durations(gamma: float, terminated: Array | bool, clock: Clock) -> ByStep:
    """The discounted steps that each stands for: itself, and any that its end skips."""
    later = gamma * clock.ticked().discounted_left(gamma)[..., None]
    return 1 + jnp.where(terminated, later, 0.0)
