"""Recorded play as a source of experience. The actor follows along, to have its memory."""

import functools
import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from ma2rl.backend.kernels import for_cpu
from ma2rl.backend.keys import Stream, as_key, key_data
from ma2rl.backend.placement import BY_ENV, BY_TIME_AND_ENV, SHARED, Placement
from ma2rl.backend.programs import program
from ma2rl.backend.slices import in_slices
from ma2rl.core.network import Memory
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import host_zeros, merge_axes, over, stack, take, zero_where
from ma2rl.core.types import Decision, Observation, Outcome, Rollout, Size
from ma2rl.data.reading import Cursors, Recorded
from ma2rl.data.shards import RESULTS, Frames, observation_in
from ma2rl.play.acting import Actor
from ma2rl.play.base import Behaviour, Collector

# Each environment reads at least this many steps for a held-out loss.
HELD_OUT_STEPS = 128

RecordedSteps = tuple[Observation, Array, Bool[Array, "time env"]]
"""What was seen, what was done, and whether the episode then ended."""


class ReadState(eqx.Module):
    cursors: Cursors
    memory: Memory


class RecordedCollector(Collector):
    def __init__(self, data: Recorded, learn: LearnSettings, placement: Placement) -> None:
        self._data, self._learn, self._placement = data, learn, placement

    def initial_state(self, actor: Actor, envs: int) -> ReadState:
        memory = jax.eval_shape(lambda: actor.blank_memory(self._data.size))
        return ReadState(np.zeros((envs, 2), np.int32), host_zeros(memory, envs))

    def compile(self, behaviour: Behaviour, state: ReadState, keys: np.ndarray) -> Rollout:
        _, now, after = self._read(state, keys, held_out=False)
        self._program = program(
            self._placement,
            functools.partial(follow, self._data.size, self._learn.chunk),
            (SHARED, BY_ENV, BY_TIME_AND_ENV, BY_ENV),
            (BY_ENV, BY_TIME_AND_ENV),
            *(_as_it_imitates(behaviour.actor), state.memory, _script(now), keys),
        )
        return self._rollout(now, self._program.shapes[1], after)

    def __call__(
        self, behaviour: Behaviour, state: ReadState, keys: np.ndarray
    ) -> tuple[ReadState, Rollout]:
        return self._followed(behaviour.actor, state, keys, held_out=False)

    def held_out_losses(self, actor: Actor, state: ReadState) -> Float[np.ndarray, " seed"] | None:
        """The mean negative log-likelihood of a living agent's action, on the same steps always."""
        if not self._data.held_out:
            return None
        state, nats, counts = host_zeros(state), 0.0, 0
        seeds, envs, _ = state.cursors.shape
        for index in range(math.ceil(HELD_OUT_STEPS / self._learn.horizon)):
            keys = np.stack([key_data(0, Stream.EVALUATION, index, count=envs)] * seeds)
            state, rollout = self._followed(actor, state, keys, held_out=True)
            alive = np.asarray(rollout.observation.alive)
            nats -= np.where(alive, rollout.decision.log_probability, 0).sum((1, 2, 3))
            counts += alive.sum((1, 2, 3))
        return np.asarray(nats / np.maximum(counts, 1))

    def _followed(
        self, actor: Actor, state: ReadState, keys: np.ndarray, *, held_out: bool
    ) -> tuple[ReadState, Rollout]:
        cursors, now, after = self._read(state, keys, held_out=held_out)
        memory, decision = self._program(_as_it_imitates(actor), state.memory, _script(now), keys)
        return ReadState(cursors, memory), self._rollout(now, decision, after)

    def _rollout(self, now: Frames, decision: Decision, after: Frames) -> Rollout:
        results: Any = map(now.get, RESULTS)
        successor = take(observation_in(after), np.s_[:, -self._learn.kept_successors :])
        return Rollout(observation_in(now), decision, Outcome(*results), successor)

    def _read(self, state: ReadState, keys: np.ndarray, *, held_out: bool) -> Any:
        return stack(
            self._data.read(own, self._learn.horizon, np.random.default_rng(key), held_out=held_out)
            for own, key in zip(np.asarray(state.cursors), keys[:, 0], strict=True)
        )


def follow(
    size: Size,
    chunk: int,
    actor: Actor,
    memory: Memory,
    steps_read: RecordedSteps,
    keys: UInt32[Array, "env 2"],
) -> tuple[Memory, Decision]:
    """The recorded actions as if the actor had chosen them, and each chunk's first memory."""

    def step(memory: Memory, inputs: tuple[RecordedSteps, Any]) -> tuple[Memory, Decision]:
        (observation, action, done), draws = inputs
        decision, memory, _ = actor(observation, memory, draws, action)
        return zero_where(done, memory), replace(decision, memory=None)

    def follow_chunk(memory: Memory, inputs: Any) -> tuple[Memory, Any]:
        step_all = in_slices(for_cpu(jax.vmap(step)), len(keys), size.agents * size.rows)
        later, decisions = jax.lax.scan(step_all, memory, inputs)
        return later, replace(decisions, memory=take(memory, None))

    horizon = len(steps_read[1])
    split = jax.vmap(lambda key: jax.random.split(key, horizon), out_axes=1)
    draws = over(2, lambda key: actor.draw(key, size))(split(as_key(keys)))
    by_chunk = jax.tree.map(
        lambda leaf: leaf.reshape(horizon // chunk, chunk, *leaf.shape[1:]), (steps_read, draws)
    )
    memory, decisions = jax.lax.scan(follow_chunk, memory, by_chunk)
    return memory, merge_axes(decisions, 0)


def _as_it_imitates(actor: Actor) -> Actor:
    """A Q-learner's utilities are then logits, and not the ranks of ε-greedy play."""
    return replace(actor, exploration=None)


def _script(frames: Frames) -> Any:
    return observation_in(frames), frames["action"], frames["terminated"] | frames["truncated"]
