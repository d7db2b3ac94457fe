"""A step's update, for a learner with a replay buffer: keep the rollout, and learn from a sample.

The buffers are on the host, outside the state, so that no step copies them and no save rewrites
them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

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
from ma2rl.training.step import TrainState, shaped, update

Learned = tuple[Any, Metrics]


class Rounds(NamedTuple):
    """An update learns from `epochs` times as many steps as it plays, as PPO's does.

    A large one does so in rounds, each with a sample and targets of its own.
    """

    number: int
    segments: int
    """Of each task, in one round."""
    gradient_steps: int

    @staticmethod
    def of(learn: LearnSettings, copies: int, devices: int) -> "Rounds":
        number = math.gcd(copies // devices, learn.minibatches)
        return Rounds(number, *(learn.epochs * x // number for x in (copies, learn.minibatches)))


def replay(
    rounds: Rounds,
    config: UpdateConfig,
    state: TrainState,
    sample: Sequence[Segments],
    index: Int[Array, ""],
) -> Learned:
    """One round. Its segments are shaped and normalised as the newest rollout is."""
    statistics = [each.statistics(x) for each, x in zip(sample, state.statistics, strict=True)]
    rollouts = shaped(config, state, [each.rollout for each in sample])
    _, experience = preprocess(config, state.scaling, statistics, rollouts)
    one_pass = {"envs": rounds.segments, "epochs": 1, "minibatches": rounds.gradient_steps}
    config = replace(config, settings=replace(config.settings, **one_pass))  # type: ignore[arg-type]
    return update(config, state, experience, index)


class Replaying:
    def __init__(
        self,
        config: UpdateConfig,
        seeds: Sequence[int],
        rounds: Rounds,
        state: TrainState,
        shapes: Sequence[Segments],
        compile_: Callable[..., Program],
    ) -> None:
        """`shapes` are those of a step's segments, by group."""
        self._seeds, self._rounds = seeds, rounds
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), shapes)
        rollout_bytes = bytes_of(self._shapes)
        self._capacity = _capacity(config, rollout_bytes)
        self.most_bytes = len(seeds) * self._capacity * rollout_bytes
        self._thread = ThreadPoolExecutor(1)
        self._begun: Future[Learned] | None = None

        def sampled(like: Any) -> jax.ShapeDtypeStruct:
            seed, time, _, *rest = like.shape
            return jax.ShapeDtypeStruct((seed, time, rounds.segments, *rest), like.dtype)

        self._program = compile_(
            functools.partial(replay, rounds),
            (SHARED, split_of(state), BY_TIME_AND_ENV, SHARED),
            (split_of(state.learner), SHARED),
            *(state, jax.tree.map(sampled, shapes), np.zeros(len(seeds), np.int32)),
        )

    def kept(self, seed_index: int) -> list[ReplayBuffer]:
        return self._buffers[seed_index]

    def begin(self, config: UpdateConfig, state: TrainState) -> None:
        """Learn from the earlier rollouts, while simulators play this one."""
        if all(len(buffer) for own in self._buffers for buffer in own):
            self._begun = self._thread.submit(self._learned, config, state)

    def __call__(
        self, config: UpdateConfig, state: TrainState, segments: Sequence[Segments]
    ) -> Learned:
        if self._begun is None:
            self._add(state, segments)
            return self._learned(config, state)
        learned, self._begun = self._begun.result(), None
        self._add(state, segments)
        return learned

    def close(self) -> None:
        self._thread.shutdown()

    @functools.cached_property
    def _buffers(self) -> list[list[ReplayBuffer]]:
        """By seed and group."""
        return [[ReplayBuffer(x, self._capacity) for x in self._shapes] for _ in self._seeds]

    def _add(self, state: TrainState, segments: Sequence[Segments]) -> None:
        segments = jax.device_get(segments)
        for index, own in enumerate(self._buffers):
            for buffer, each in zip(own, segments, strict=True):
                buffer.add(_updates(state), take(each, index))

    def _learned(self, config: UpdateConfig, state: TrainState) -> Learned:
        rngs = [np.random.default_rng([x, Stream.REPLAY, _updates(state)]) for x in self._seeds]
        results = []
        for index in range(self._rounds.number):
            sample = stack(
                tuple(buffer.sample(self._rounds.segments, rng) for buffer in own)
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
    steps = min(settings.buffer_steps, config.total_steps)
    return min(math.ceil(steps / config.steps_per_update), fitting)


def _updates(state: TrainState) -> int:
    return int(np.asarray(state.updates)[0])
