"""`best.safetensors`: the policy whose evaluation scored highest."""

import contextlib
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ma2rl.core.errors import InputError
from ma2rl.store import Policy
from ma2rl.store.file import POLICY_FORMAT, load_policy, save_policy
from ma2rl.training.callbacks import Update

BEST_FILE = "best.safetensors"


class BestPolicy:
    """Ranks by the mean win rate over the tasks, and then by the mean return."""

    def __init__(self, folder: Path, *, resuming: bool) -> None:
        self._path, self._best = folder / BEST_FILE, list[float]()
        if resuming:
            with contextlib.suppress(InputError, KeyError):  # A missing or damaged one is replaced.
                self._best = POLICY_FORMAT.read_verified(self._path)[0]["score"]

    def __call__(self, update: Update) -> None:
        for key, samples in (("eval_sampled", True), ("eval", False)):
            if not (update.steps and (scores := update.metrics.get(key))):
                continue
            score = [
                statistics.fmean(each[name] or 0 for each in scores.values())
                for name in ("win_rate", "return_mean")
            ]
            if score >= self._best:
                members = update.policy.by_family.values()
                policy = Policy.joined(*(replace(each, samples=samples) for each in members))
                save_policy(policy, self._path, steps=update.steps, score=score)
                self._best = score

    def revise(self, revised: Callable[[Policy, int], Policy]) -> None:
        """Replace it, if there is one, by a function of it and of its steps."""
        if self._best:
            steps = POLICY_FORMAT.read_metadata(self._path)["steps"]
            policy = revised(load_policy(self._path), steps)
            save_policy(policy, self._path, steps=steps, score=self._best)
