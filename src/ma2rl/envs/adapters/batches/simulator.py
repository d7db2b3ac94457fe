"""A library's batch as a `VectorSimulator`. It is read and checked in whole arrays."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ma2rl.core.spaces import decode, random_code
from ma2rl.core.trees import take
from ma2rl.core.types import Observation, Outcome
from ma2rl.core.user_code import blaming
from ma2rl.envs.adapters.batches.base import BatchedEnv, Seen
from ma2rl.envs.adapters.flat_reader import FlatReader
from ma2rl.envs.adapters.petting_zoo import open_reader, reported_numbers
from ma2rl.envs.adapters.reader import Shapes, given_mask
from ma2rl.envs.adapters.team_actions import named
from ma2rl.envs.asking import blamed
from ma2rl.envs.checker.contract import bad_values, broken, passes_quick_check
from ma2rl.envs.host import NO_EPISODE, Heartbeat, HostEnv, Reports, VectorSimulator
from ma2rl.envs.records import store, unpacked
from ma2rl.envs.workers.global_random import OwnGlobalRandom


class Batched(VectorSimulator):
    """Copies that stand idle, or that no record is wanted of, play on unseen.

    Where a library spends a step on a reset, that is a step in which no agent is alive.
    """

    def __init__(
        self,
        make: Callable[[], BatchedEnv],
        env: HostEnv,
        records: np.ndarray,
        heartbeat: Heartbeat,
    ) -> None:
        self._env, self.records, self._heartbeat = env, records, heartbeat
        with blaming(env.task, "as it started"):
            self._batch = make()
        heartbeat()
        self._random, copies = OwnGlobalRandom(), self._batch.copies
        self._all = np.zeros(copies, records.dtype)
        self._next: Any = unpacked(Observation, self._all["next"])
        self._playing, self._resetting = np.zeros((2, copies), bool)
        self._steps = np.zeros(copies, int)
        self._script: Any = env.script and blamed(env.script)

    def advance(self, actions: np.ndarray, seeds: np.ndarray, abandon: np.ndarray) -> Reports:
        seeds = np.pad(seeds, (0, len(self._all) - len(seeds)), constant_values=NO_EPISODE)
        played, wanted = self._playing, seeds != NO_EPISODE
        self._all["outcome"] = np.zeros((), self._all["outcome"].dtype)
        if played.any():
            reports, ended = self._step(actions)
            ended[: len(abandon)] |= abandon
            self._playing = played & (wanted | ~ended)
        else:  # A round begins, with every copy that has a seed.
            reports, ended, self._playing = Reports(), ~played, wanted
        if self._playing.any() and ended.any():
            self._begin(ended, seeds.clip(0), together=bool((ended | ~played).all()))
        idle = ~(played | self._playing)
        self.records[:] = self._all[: len(self.records)]
        self.records[idle[: len(self.records)]] = np.zeros((), self._all.dtype)
        self._heartbeat()
        return {copy: numbers for copy, numbers in reports.items() if played[copy]}

    def close(self) -> None:
        with contextlib.suppress(Exception):  # As for one copy
            self._batch.close()

    def _step(self, actions: np.ndarray) -> tuple[Reports, np.ndarray]:
        acted, outcome = self._next.alive.copy(), self._all["outcome"]
        self._steps += 1
        with blaming(self._env.task, "in a step of its batch"), self._random:
            seen, rewards, terminated, truncated = self._batch.step(self._native(actions))
        alive = (acted & ~(terminated | truncated)) | self._resetting[:, None]
        ended, self._resetting = ~alive.any(1), np.zeros_like(self._resetting)
        # Agents that were only cut short stay alive here, since their value goes on.
        cut = acted & truncated & ~terminated & ended[:, None]
        outcome["reward"] = np.where(acted, rewards, 0)
        outcome["terminated"], outcome["truncated"] = ended & ~cut.any(1), cut.any(1)
        self._read(seen, alive | cut, self._all["successor"], unpacked(Outcome, outcome))
        self._all["next"] = self._all["successor"]
        self._ask(seen, ~ended)
        infos = {copy: seen.infos(copy) for copy in np.flatnonzero(ended).tolist()}
        for copy, told in infos.items():
            outcome["won"][copy] = any(np.any(each.get("won")) for each in told.values())
        return {copy: reported_numbers(told) for copy, told in infos.items()}, ended

    def _begin(self, ended: np.ndarray, seeds: np.ndarray, *, together: bool) -> None:
        """`together` if no episode that counts is under way, so that all can be reset at once."""
        if together:
            ended, self._resetting[:] = np.ones_like(ended), False
            seed = int(seeds[0])
            with blaming(self._env.task, f"in reset(seed={seed})"), self._random.resetting(seed):
                seen: Seen | None = self._batch.reset(seeds)
        else:
            with blaming(self._env.task, "to reset part of its batch"), self._random:
                seen = self._batch.restart(ended, seeds)
        self._steps[ended] = 0
        if seen is None:
            self._resetting = ended
            self._next.alive[ended] = self._next.visible[ended] = False
            return
        firsts = np.zeros(len(ended), self._all["next"].dtype)
        outcome = unpacked(Outcome, np.zeros_like(self._all["outcome"]))
        self._read(seen, ended[:, None] & np.ones_like(self._next.alive), firsts, outcome)
        self._all["next"][ended] = firsts[ended]
        self._ask(seen, ended)

    def _read(self, seen: Seen, alive: np.ndarray, records: np.ndarray, outcome: Outcome) -> None:
        if not hasattr(self, "_reader"):
            self._open_reader(seen)
        reader, agents, team = self._reader, self._batch.agents, unpacked(Observation, records)
        if isinstance(reader, FlatReader) and not self._has_masks:
            reader.read_copies(seen.observations, alive, team)
        else:
            living = ([a for a, flag in zip(agents, own, strict=True) if flag] for own in alive)
            store(records, {c: reader.read(x, *seen.of_copy(c)) for c, x in enumerate(living)})
        for breach in reader.breaches:
            raise broken(self._env.task, breach, self._steps.max())
        if not passes_quick_check(space := self._env.layout.action_space, team, outcome):
            for copy in range(len(alive)):
                answer = take((team, outcome), copy)
                for breach in bad_values(lambda slot: named(agents[slot]), space, *answer):
                    raise broken(self._env.task, breach, self._steps[copy])

    def _open_reader(self, first: Seen) -> None:
        env, (observations, infos) = self._env, first.of_copy(0)
        self._reader = open_reader(
            env.task, self._batch, observations, Shapes(env.layout, env.size)
        )
        self._reader.begin_episode()
        self._reader.assign_slots(self._batch.agents)
        masks = (given_mask(each, infos.get(agent)) for agent, each in observations.items())
        self._has_masks = any(each is not None for each in masks)

    def _ask(self, seen: Seen, copies: np.ndarray) -> None:
        for copy in np.flatnonzero(copies & self._playing).tolist() if self._script else ():
            flags = zip(self._batch.agents, self._next.alive[copy], strict=True)
            agents = [agent for agent, alive in flags if alive]
            self._all["scripted"][copy] = self._reader.ask(
                self._script, agents, *seen.of_copy(copy)
            )

    def _native(self, actions: np.ndarray) -> dict[Any, Any]:
        """In the library's terms. An agent that no one plays gets its first legal action."""
        space, legal = self._env.layout.action_space, self._next.action_mask
        played = self._next.alive & self._playing[:, None]
        codes = actions
        if not played.all():
            halves = None if space is None else random_code(space, legal, _halves)
            codes = legal.argmax(-1) if halves is None else halves
            codes[played] = actions[played[: len(actions)]]
        by_agent = jax.tree.map(lambda each: each.swapaxes(0, 1), decode(space, codes))
        own, slots = self._reader.team_actions.own_action, self._reader.slots
        return {agent: own(agent, slot, by_agent) for agent, slot in slots.items()}


def _halves(shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, 0.5)
