"""The command of this ma2rl or of another, with compilation caches of its own."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from watch import Timing, watch

CORES = sorted(os.sched_getaffinity(0))


class Product:
    """Commands with the same `cache` share a compilation cache, which starts empty."""

    def __init__(self, name: str, folder: Path, checkout: Path | None = None) -> None:
        self.name, self._folder = name, folder / name
        self._source = {"PYTHONPATH": str(checkout.resolve() / "src")} if checkout else {}
        self._folder.mkdir()
        self.latest = self._folder

    def train(
        self, flags: str, *, cache: str, cores: Sequence[int] = CORES, stop_at: float | None = None
    ) -> Timing:
        self.latest = out = Path(tempfile.mkdtemp(prefix=f"{cache}-", dir=self._folder))
        log = out / ("seed-0" if "--seeds" in flags else "") / "metrics.jsonl"
        return self.run(f"train {flags} --out {out}", cache, log, cores=cores, stop_at=stop_at)

    def evaluate(self, flags: str, *, cache: str) -> float:
        """The whole command's seconds."""
        return self.run(f"eval {flags}", cache).seconds

    def run(self, words: str, cache: str, log: Path | None = None, **how: Any) -> Timing:
        variables = self._source | {"JAX_COMPILATION_CACHE_DIR": str(self._folder / cache)}
        command = [sys.executable, "-m", "ma2rl", *words.split()]
        return watch(command, log, _training_score, variables=variables, **how)


def train_peer(python: str, checkout: Path, log: Path, seed: int, envs: int, goal: float) -> Timing:
    """JaxMARL's script on `2s3z`, until its win rate meets `goal`."""
    command = [python, Path(__file__).with_name("peer.py"), checkout, log]
    command += ["--seed", str(seed), "--envs", str(envs)]
    return watch(command, log, lambda line: line["win_rate"], stop_at=goal)


def _training_score(line: dict[str, Any]) -> float | None:
    task, *_ = line["train"].values()
    score: float | None = task["return_mean"] if task["win_rate"] is None else task["win_rate"]
    return score
