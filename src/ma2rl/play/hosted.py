"""Playing a host simulator: Python steps it, and the team acts compiled.

`Copies.step` is the one place that steps it. An episode depends on its key, not on where it runs.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from ma2rl.backend import runtime
from ma2rl.backend.kernels import for_cpu
from ma2rl.backend.keys import as_key
from ma2rl.backend.placement import SHARED, Placement
from ma2rl.backend.programs import program
from ma2rl.core.network import Memory
from ma2rl.core.players import Move, Player, told
from ma2rl.core.settings import LearnSettings, RunSettings
from ma2rl.core.trees import host_zeros, take, zero_where
from ma2rl.core.types import Observation, Outcome, Rollout, Size
from ma2rl.envs.host import NO_EPISODE, SEED_LIMIT, HostEnv, VectorSimulator
from ma2rl.envs.records import unpacked
from ma2rl.envs.workers.processes import uses_workers
from ma2rl.envs.workers.simulators import Simulators
from ma2rl.play import base
from ma2rl.play.acting import Actor
from ma2rl.play.base import (
    Behaviour,
    Collector,
    Kept,
    Results,
    Source,
    Step,
    bare,
    episode_keys,
    never_ended,
)

# Enough to share a step's overhead among light simulators, and few enough for heavy ones.
COPIES = 8


def _move(
    size: Size,
    player: Player,
    observation: Observation,
    memory: Memory,
    restarted: Bool[Array, ""],
    scripted: Array,
    key: UInt32[Array, " 2"],
    time: Int[Array, ""] | None,
    perturbation: Float[Array, "agent score"] | None,
) -> Move:
    """`time` is for a key that serves a whole episode."""
    own = as_key(key) if time is None else jax.random.fold_in(as_key(key), time)
    draws = player.draw(own, size)
    if perturbation is not None:
        draws = dataclasses.replace(draws, perturbation=perturbation)
    return told(player, scripted)(observation, zero_where(restarted, memory), draws)


def _all_move(size: Size, *inputs: Any) -> Move:
    each = jax.vmap(functools.partial(_move, size), in_axes=(None, *[0] * 7))
    move: Move = for_cpu(each)(*inputs)
    return move


def _unwatched_move(size: Size, *inputs: Any) -> Move:
    decision, memory, _ = _all_move(size, *inputs)
    return decision, memory, None


class Copies:
    """A task's copies, under the axes `batch`, between steps."""

    def __init__(self, simulator: VectorSimulator, batch: tuple[int, ...], memory: Memory) -> None:
        self._simulator, self._memory = simulator, host_zeros(memory, *batch)
        self._records = np.zeros(batch, simulator.records.dtype)
        self._abandoned = np.zeros(batch, bool)
        self.seconds = 0.0
        """Spent waiting for the simulator."""

    def begin(self, seeds: Int[np.ndarray, "*batch"]) -> None:
        self._advance(np.zeros(seeds.shape), seeds)  # No copy is in an episode, so none acts.

    def situation(self) -> tuple[Observation, Memory, Any, np.ndarray]:
        seen, scripted = unpacked(Observation, self._records["next"]), self._records["scripted"]
        return seen, self._memory, self.outcome().done | self._abandoned, scripted

    def outcome(self) -> Outcome:
        return unpacked(Outcome, self._records["outcome"])

    def step(self, move: Any, seeds: Int[np.ndarray, "*batch"], abandon: Any = None) -> Step:
        """`move` answers the situation. A copy whose episode ends begins another from its seed."""
        observation, *rest = self.situation()
        decision, self._memory, output = move(observation, *rest)
        self._abandoned = np.zeros(seeds.shape, bool) if abandon is None else abandon
        info = self._advance(np.asarray(decision.action), seeds)
        outcome = dataclasses.replace(self.outcome(), info=info)
        successor = unpacked(Observation, self._records["successor"])
        return Step(Rollout(observation, decision, outcome, successor), output)

    def _advance(self, actions: np.ndarray, seeds: np.ndarray) -> dict[str, Any]:
        by_copy = actions.reshape(seeds.size, *actions.shape[seeds.ndim :])
        info: dict[str, np.ndarray] = {}
        began = perf_counter()
        reports = self._simulator.advance(by_copy, seeds.ravel(), self._abandoned.ravel())
        self.seconds += perf_counter() - began
        for copy, numbers in reports.items():
            for name, value in numbers.items():
                info.setdefault(name, np.full(seeds.size, np.nan))[copy] = value
        latest = self._simulator.records  # As bytes, they are copied in one piece.
        self._records = latest.view(np.uint8).copy().view(latest.dtype).reshape(seeds.shape)
        return {name: values.reshape(seeds.shape) for name, values in info.items()}


class HostedCollector(Collector):
    """It keeps its episodes between rollouts itself, since a checkpoint cannot hold a simulator."""

    def __init__(self, simulators: Simulators, task: int, seeds: int, learn: LearnSettings) -> None:
        self._simulator, self._learn = simulators[task], learn
        self._size, self._started = simulators.envs[task].size, False
        self._placement = Placement(1, seeds)  # A step is too little work to share among devices.

    def initial_state(self, actor: Actor, envs: int) -> None:
        return None

    def compile(self, behaviour: Behaviour, state: None, keys: np.ndarray) -> Rollout:
        actor, _, noise, _ = behaviour
        memory = jax.eval_shape(lambda: take(actor, 0).blank_memory(self._size))
        self._copies = Copies(self._simulator, keys.shape[:2], memory)
        observation, *rest = self._copies.situation()
        move = functools.partial(_unwatched_move, self._size)
        self._program = program(
            self._placement, move, SHARED, SHARED, actor, observation, *rest, keys, None, noise
        )
        step = Rollout(observation, self._program.shapes[0], self._copies.outcome(), observation)
        return self._joined([step] * self._learn.horizon, _stacked_shape)

    def __call__(self, behaviour: Behaviour, state: None, keys: np.ndarray) -> tuple[None, Rollout]:
        actor, opponent, noise, abandon = behaviour
        shape = (self._learn.horizon + 1, keys.shape[1], 3)
        generators = [np.random.default_rng(own.ravel()) for own in keys]
        draws = np.stack([rng.integers(2**32, size=shape, dtype="u4") for rng in generators], 1)
        step_keys, episode_seeds = draws[..., :2], draws[..., 2].astype(int) % SEED_LIMIT
        if not self._started:
            self._copies.begin(episode_seeds[-1])
            self._started = True
        if opponent is not None:
            by_seed = [jax.tree.leaves(take(opponent, seed)) for seed in range(len(keys))]
            self._simulator.face([own for own in by_seed for _ in keys[0]])
        move = self._program.compiled
        actor = jax.device_put(actor, move.input_shardings[0][0])
        steps, self._copies.seconds = [], 0.0
        for time in range(last := self._learn.horizon):
            step = self._copies.step(
                lambda *seen, key=step_keys[time]: move(actor, *seen, key, None, noise),
                episode_seeds[time],
                abandon if time == last - 1 else None,
            )
            steps.append(step.kept)
        # A step lacks the numbers that none of its episodes reported.
        missing = {n: np.full(keys.shape[:2], np.nan) for each in steps for n in each.outcome.info}
        steps = [step.reporting(missing | step.outcome.info) for step in steps]
        return None, self._joined(steps, lambda *leaves: np.stack(leaves, axis=1))

    @property
    def seconds(self) -> float:
        """That its simulators took over the last rollout."""
        return self._copies.seconds

    def _joined(self, steps: list[Rollout], stack: Callable[..., Any]) -> Rollout:
        """With the memories and successors that training keeps."""
        starts = (step.decision.memory for step in steps[:: self._learn.chunk])
        ends = (step.successor for step in steps[-self._learn.kept_successors :])
        omitted: Any = None
        lean = (dataclasses.replace(step.remembering(None), successor=omitted) for step in steps)
        rollout, memory, successor = (jax.tree.map(stack, *each) for each in (lean, starts, ends))
        whole: Rollout = dataclasses.replace(rollout.remembering(memory), successor=successor)
        return whole


def _stacked_shape(first: Any, *others: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((first.shape[0], 1 + len(others), *first.shape[1:]), first.dtype)


class HostedSource(Source):
    """Its workers last until `close`, and its simulators for one call."""

    def __init__(self, env: HostEnv, run: RunSettings) -> None:
        self._env, self._run = env, run
        self._move = runtime.jit(functools.partial(_all_move, env.size))
        self._simulators: Simulators | None = None

    def results(self, player: Player, episodes: int, seed: int) -> Generator[Results, None, None]:
        for episode, step in self._rounds(self._own_simulators(episodes), player, episodes, seed):
            kept: Any = (episode, step.kept.observation.members, step.kept.outcome)
            yield Results(*take(kept, episode < episodes))

    def experience(self, player: Player, episodes: range, seed: int) -> Generator[Kept, None, None]:
        simulators = self._own_simulators(len(episodes))
        for episode, step in self._rounds(simulators, player, episodes.stop, seed, episodes.start):
            yield take((episode, jax.device_get(bare(step.kept, player))), episode < episodes.stop)

    def steps(self, player: Player, episodes: int, seed: int) -> Generator[Step, None, None]:
        with contextlib.closing(Simulators([self._env], 1, self._run)) as simulators:
            for _, step in self._rounds(simulators, player, episodes, seed):
                yield take(jax.device_get(step), 0)

    def close(self) -> None:
        if self._simulators is not None:
            self._simulators.close()
            self._simulators = None

    def _own_simulators(self, episodes: int) -> Simulators:
        if self._simulators is None:
            env, run = self._env, self._run
            copies = env.batching.copies if env.batching else run.workers or COPIES
            copies = 1 if env.exclusive and not uses_workers(run) else copies
            self._simulators = Simulators([env], min(copies, episodes), run)
        return self._simulators

    def _rounds(
        self, simulators: Simulators, player: Player, episodes: int, seed: int, first: int = 0
    ) -> Generator[tuple[Int[np.ndarray, " copy"], Step], None, None]:
        """Each step, with each copy's episode. That is past the last if the copy stands idle.

        A library's batch is reset as a whole, or its starts would depend on the policy.
        """
        length = simulators.copies if self._env.batching else episodes
        for start in range(first, episodes, length):
            stop = min(start + length, episodes)
            for episode, step in self._in_turn(simulators, player, stop, seed, start):
                yield np.where(episode < stop, episode, episodes), step

    def _in_turn(
        self, simulators: Simulators, player: Player, episodes: int, seed: int, first: int
    ) -> Generator[tuple[Int[np.ndarray, " copy"], Step], None, None]:
        """Of n copies, copy c plays episodes c, c + n, c + 2n and so on, and then stands idle."""
        count, player = simulators.copies, jax.device_put(player)
        keys = episode_keys(seed, episodes + 2 * count)
        seeds = np.where(
            np.arange(len(keys)) < episodes, keys[:, 0].astype(int) % SEED_LIMIT, NO_EPISODE
        )
        memory = jax.eval_shape(lambda: player.blank_memory(self._env.size))
        copies = Copies(simulators[0], (count,), memory)
        episode, time = first + np.arange(count), np.zeros(count, np.int32)
        copies.begin(seeds[episode])

        def move(*situation: Any) -> Any:
            return self._move(player, *situation, keys[episode], time, None)

        while (episode < episodes).any():
            step = copies.step(move, seeds[episode + count])
            yield episode, step
            done = np.asarray(step.kept.outcome.done)
            episode = episode + count * done
            time = np.where(done | (episode >= episodes), 0, time + 1)
            if time.max() >= base.MAX_EPISODE_STEPS:
                raise never_ended(self._env.task)
