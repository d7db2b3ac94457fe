"""Scoring a policy on a run's `eval_tasks` while it trains."""

import contextlib
from collections.abc import Mapping

from ma2rl.core.settings import RunSettings
from ma2rl.envs import AnyEnv
from ma2rl.play.evaluate import Episodes, play_episodes
from ma2rl.play.sources import open_source
from ma2rl.store import Policy


class Evaluator:
    def __init__(
        self, envs: Mapping[str, AnyEnv], run: RunSettings, cleanup: contextlib.ExitStack
    ) -> None:
        self._run = run
        self._tasks = [
            (env, cleanup.enter_context(contextlib.closing(open_source(env, run))))
            for env in envs.values()
        ]

    def is_due(self, made: int, total: int) -> bool:
        """After `made` of `total` updates. It is at the start and at the end."""
        count = self._run.eval_count
        return made * count // total > (made - 1) * count // total

    def updates_until_due(self, made: int, total: int) -> int:
        count = self._run.eval_count
        return -(-(made * count // total + 1) * total // count) - made

    def play(self, policy: Policy, seed: int) -> dict[str, list[Episodes]]:
        """Each task's episodes, under the keys that the metrics give to each mode of play."""
        modes = {"eval": False} | ({"eval_sampled": True} if self._run.eval_sample else {})
        results: dict[str, list[Episodes]] = {name: [] for name in modes}
        for env, source in self._tasks:
            own = policy.fitted_to("A task to evaluate on", env.layout, env.size)
            for name, sample in modes.items():
                how = own.actor(sample=sample), self._run.eval_episodes, seed, own.reward
                results[name].append(play_episodes(source, *how, has_wins=env.has_wins))
            if len(self._tasks) > 1:  # Else each task's idle workers would stay in memory.
                source.close()
        return results
