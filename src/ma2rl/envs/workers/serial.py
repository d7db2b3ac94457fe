"""Copies of a simulator that step one after another, and are checked on whole arrays."""

from collections.abc import Sequence

import numpy as np

from ma2rl.core.types import Observation, Outcome
from ma2rl.envs.checker.contract import CheckedSimulator, passes_quick_check
from ma2rl.envs.host import NO_EPISODE, Heartbeat, HostEnv, Reports, VectorSimulator
from ma2rl.envs.records import store, unpacked


class Serial(VectorSimulator):
    """A copy starts with its first episode, and shuts down when it stands idle."""

    def __init__(self, env: HostEnv, records: np.ndarray, heartbeat: Heartbeat) -> None:
        self._env, self.records, self._heartbeat = env, records, heartbeat
        self._running: dict[int, CheckedSimulator] = {}
        self._successor = unpacked(Observation, records["successor"])
        self._outcome = unpacked(Outcome, records["outcome"])

    def advance(self, actions: np.ndarray, seeds: np.ndarray, abandon: np.ndarray) -> Reports:
        records, running = self.records, dict(sorted(self._running.items()))
        if idle := [copy for copy in range(len(seeds)) if copy not in running]:
            records[idle] = np.zeros((), records.dtype)
        answers = {copy: each.step_unchecked(actions[copy]) for copy, each in running.items()}
        store(records["successor"], {copy: seen for copy, (seen, _) in answers.items()})
        store(records["outcome"], {copy: outcome for copy, (_, outcome) in answers.items()})
        if not passes_quick_check(self._env.layout.action_space, self._successor, self._outcome):
            for copy, answer in answers.items():
                running[copy].inspect(*answer)

        records["next"] = records["successor"]
        ended, firsts = np.flatnonzero(self._outcome.done).tolist(), {}
        for copy in sorted({*ended, *idle, *np.flatnonzero(abandon).tolist()}):
            if seeds[copy] != NO_EPISODE:
                if copy not in running:
                    self._running[copy] = CheckedSimulator(self._env, self._heartbeat)
                firsts[copy] = self._running[copy].reset(int(seeds[copy]))
            elif copy in running:
                self._running.pop(copy).close()
        store(records["next"], firsts)
        for copy, each in self._running.items() if self._env.script else ():
            records["scripted"][copy] = each.scripted(unpacked(Observation, records["next"][copy]))
        return {copy: answers[copy][1].info for copy in ended}

    def face(self, weights: Sequence[Sequence[np.ndarray]]) -> None:
        for copy, own in enumerate(weights):
            self._running[copy].face(own)

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()
