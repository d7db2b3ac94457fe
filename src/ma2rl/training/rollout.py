"""Collecting experience from a compiled task, and the statistics of its episodes."""

import functools
from dataclasses import fields, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ma2rl.backend.keys import as_key
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import host_zeros, merge_axes, take
from ma2rl.core.types import Outcome, Rollout
from ma2rl.envs import Env
from ma2rl.play.acting import Actor
from ma2rl.play.compiled import Keys, Runner, first_runner, observed, play

KEYS_PER_STEP = len(fields(Keys))


def initial_runners(env: Env[Any], actor: Actor, envs: int) -> Runner:
    """Zeros, which stand for episodes that have yet to start."""
    key: Any = np.zeros(2, np.uint32)
    runners: Runner = host_zeros(
        jax.eval_shape(lambda: first_runner(env, actor, as_key(key))), envs
    )
    return runners


def rollout(
    env: Env[Any],
    settings: LearnSettings,
    actor: Actor,
    runners: Runner,
    keys: PRNGKeyArray,
    perturbation: Float[Array, "env agent score"] | None = None,
) -> tuple[Runner, Rollout]:
    """Advance each episode by a horizon. One that ends starts again.

    `keys` have the axes `env use time`. Of the memory, it keeps what each chunk starts with, and
    an update recomputes the rest.
    """
    bootstraps = settings.truncation == "bootstrap"

    def play_chunk(runners: Runner, keys: Keys) -> tuple[Runner, Rollout]:
        after, steps = play(env, actor, runners, keys, perturbation, successors=bootstraps)
        return after, steps.kept.remembering(take(runners.memory, None))

    by_use = Keys(*keys.transpose(1, 2, 0).reshape(KEYS_PER_STEP, -1, settings.chunk, len(keys)))
    runners, chunks = jax.lax.scan(play_chunk, runners, by_use)
    steps: Rollout = merge_axes(chunks, 0)
    if bootstraps:
        return runners, steps
    observe = jax.vmap(functools.partial(observed, env, actor))
    last = observe(by_use.successor[-1, -1], runners.env_state)
    return runners, replace(steps, successor=take(last, None))


class EpisodeStatistics(eqx.Module):
    """Sums over the episodes that ended within one rollout."""

    episodes: Float[Array, "*batch"]
    returns: Float[Array, "*batch"]
    wins: Float[Array, "*batch"]


def episode_statistics(
    earned: Float[Array, "*batch"], outcome: Outcome
) -> tuple[Float[Array, "*batch"], EpisodeStatistics]:
    """`earned` is each episode's reward so far, before the rollout and after it."""
    time = jnp.arange(len(outcome.reward)).reshape(-1, *[1] * earned.ndim)
    last_end = jnp.where(outcome.done, time, -1).max(0)
    unfinished = jnp.where(time > last_end, outcome.reward, 0.0).sum(0)
    finished = jnp.where(time <= last_end, outcome.reward, 0.0).sum(0)
    any_end = last_end >= 0
    statistics = EpisodeStatistics(
        episodes=outcome.done.sum(0, dtype=earned.dtype),
        returns=finished + jnp.where(any_end, earned, 0.0),
        wins=(outcome.done & outcome.won).sum(0, dtype=earned.dtype),
    )
    return unfinished + jnp.where(any_end, 0.0, earned), statistics
