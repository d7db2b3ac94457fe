"""A step's update, for a learner with a replay buffer: keep the rollout, and learn from a sample.

The buffers are on the host, outside the state, so that no step copies them and no save rewrites
them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from ma2rl.backend.keys import Stream
from ma2rl.backend.placement import BY_TIME_AND_ENV, SHARED, split_of
from ma2rl.backend.programs import Program
from ma2rl.core.errors import InputError
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import stack, take
from ma2rl.learners.base import Metrics, UpdateConfig
from ma2rl.learners.preprocess import preprocess
from ma2rl.learners.segments import Segments
from ma2rl.learners.settings import ReplaySettings
from ma2rl.store.buffer import ReplayBuffer, bytes_of
from ma2rl.training.limits import GIB
from ma2rl.training.step import TrainState, update

Learned = tuple[Any, Metrics]


def rounds_and_segments(learn: LearnSettings, copies: int, devices: int) -> tuple[int, int]:
    """An update's rounds, each with fresh targets, and a round's segments of each task.

    So an update learns from `epochs` times as many steps as it plays, as PPO's does.
    """
    rounds = math.gcd(copies // devices, learn.minibatches)
    return rounds, learn.epochs * copies // rounds


def replay(
    rounds: int,
    config: UpdateConfig,
    state: TrainState,
    sample: Sequence[Segments],
    index: Int[Array, ""],
) -> Learned:
    """One round. Its segments are normalised as the newest rollout was."""
    statistics = [each.statistics(x) for each, x in zip(sample, state.statistics, strict=True)]
    _, experience = preprocess(config, state.scaling, statistics, [x.rollout for x in sample])
    learn, envs = config.settings, experience[0].batch.done.shape[1]
    learn = replace(learn, envs=envs, minibatches=learn.epochs * learn.minibatches // rounds)
    return update(replace(config, settings=learn), state, experience, index)


class Replaying:
    def __init__(
        self,
        config: UpdateConfig,
        seeds: Sequence[int],
        sizes: tuple[int, int],
        state: TrainState,
        shapes: Sequence[Segments],
        compile_: Callable[..., Program],
    ) -> None:
        """`sizes` are from `rounds_and_segments`, and `shapes` are those of a step's segments."""
        self._seeds, (self._rounds, self._segments), self._groups = seeds, sizes, config.groups
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), shapes)
        played = bytes_of(
            [x for x, group in zip(own, self._groups, strict=True) if not group.offline]
        )
        capacity = _capacity(config, played)
        self.most_bytes = (
            len(seeds) * played * min(capacity, config.total_steps // config.steps_per_update)
        )
        # Recorded play is read afresh for each update, so all of it serves from the start.
        capacities = [1 if each.offline else capacity for each in self._groups]
        self._buffers = [list(map(ReplayBuffer, own, capacities)) for _ in seeds]
        self._thread = ThreadPoolExecutor(1)
        self._begun: Future[Learned] | None = None

        def sampled(like: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*like.shape[:2], sizes[1], *like.shape[3:]), like.dtype)

        self._program = compile_(
            functools.partial(replay, self._rounds),
            (SHARED, split_of(state), BY_TIME_AND_ENV, SHARED),
            (split_of(state.learner), SHARED),
            *(state, jax.tree.map(sampled, shapes), np.zeros(len(seeds), np.int32)),
        )

    def kept(self, seed_index: int) -> list[ReplayBuffer]:
        """The buffers that a checkpoint needs."""
        pairs = zip(self._buffers[seed_index], self._groups, strict=True)
        return [buffer for buffer, group in pairs if not group.offline]

    def begin(self, config: UpdateConfig, state: TrainState) -> None:
        """Learn from the earlier rollouts, while simulators play this one."""
        if all(len(buffer) for own in self._buffers for buffer in own):
            self._begun = self._thread.submit(self._learned, config, state)

    def __call__(
        self, config: UpdateConfig, state: TrainState, segments: Sequence[Segments]
    ) -> Learned:
        begun, self._begun = self._begun, None
        learned, segments = begun and begun.result(), jax.device_get(segments)
        for index, own in enumerate(self._buffers):
            for buffer, each in zip(own, segments, strict=True):
                buffer.add(_updates(state), take(each, index))
        return learned or self._learned(config, state)

    def close(self) -> None:
        self._thread.shutdown()

    def _learned(self, config: UpdateConfig, state: TrainState) -> Learned:
        rngs = [np.random.default_rng([x, Stream.REPLAY, _updates(state)]) for x in self._seeds]
        results = []
        for index in range(self._rounds):
            sample = stack(
                tuple(buffer.sample(self._segments, rng) for buffer in own)
                for own, rng in zip(self._buffers, rngs, strict=True)
            )
            learner, metrics = self._program(config, state, sample, np.full(len(rngs), index, "i4"))
            state = replace(state, learner=learner)
            results.append(jax.device_get(metrics))
        return state.learner, jax.tree.map(lambda each: each.mean(0), stack(results))


def _capacity(config: UpdateConfig, rollout_bytes: int) -> int:
    """In rollouts."""
    settings = config.learner
    assert isinstance(settings, ReplaySettings)
    if (fitting := int(settings.buffer_gib * GIB / rollout_bytes)) == 0:
        raise InputError(
            f"One rollout takes {rollout_bytes / GIB:.2g} GiB, and buffer_gib is "
            f"{settings.buffer_gib:g}. Raise that, or lower envs or horizon."
        )
    return min(math.ceil(settings.buffer_steps / config.steps_per_update), fitting)


def _updates(state: TrainState) -> int:
    return int(np.asarray(state.updates)[0])
