"""Times a trainer from outside, so that ours and a peer's are measured alike."""

import json
import math
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

POLL_SECONDS = 0.05
# Scores are averaged over this many steps: one update of JaxMARL's published settings.
SCORE_WINDOW = 16_384


class Update(NamedTuple):
    seconds: float
    """From the launch of the process."""
    steps: int
    score: float | None
    """Of the sampled training episodes that ended in this update."""
    resident_bytes: int
    own_seconds: float
    """What the update itself took, if the trainer says."""


@dataclass(frozen=True)
class Timing:
    updates: Sequence[Update]
    seconds: float
    peak_bytes: int

    @property
    def steps_per_second(self) -> float:
        """After the first update, which waits for the compiler."""
        first, last = self.updates[0], self.updates[-1]
        return (last.steps - first.steps) / (last.seconds - first.seconds)

    @property
    def memory_growth(self) -> int:
        """Bytes gained from the end of the first quarter of the run to the last update but one."""
        return self.updates[-2].resident_bytes - self.updates[len(self.updates) // 4].resident_bytes


def reaching(updates: Sequence[Update], goal: float) -> Update | None:
    """The first update at which the mean score over the last `SCORE_WINDOW` steps meets `goal`."""
    for index, update in enumerate(updates):
        recent = [each for each in updates[: index + 1] if each.steps > update.steps - SCORE_WINDOW]
        scores = [each.score for each in recent if each.score is not None]
        if update.steps >= SCORE_WINDOW and scores and sum(scores) / len(scores) >= goal:
            return update
    return None


def pinned(command: Sequence[object], cores: Sequence[int] | None) -> list[str]:
    pinning = ["taskset", "--cpu-list", ",".join(map(str, cores))] if cores else []
    return [*pinning, *map(str, command)]


def watch(
    command: Sequence[object],
    log: Path | None,
    score: Callable[[dict[str, Any]], float | None],
    *,
    variables: Mapping[str, str] | None = None,
    cores: Sequence[int] | None = None,
    stop_at: float | None = None,
) -> Timing:
    """Run `command`, which adds a JSON line to `log` for each update, to its end or `stop_at`."""
    began, updates = time.monotonic(), list[Update]()
    process = psutil.Popen(
        pinned(command, cores),
        env={**os.environ, **(variables or {})},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    stopped = False
    while True:
        time.sleep(POLL_SECONDS)
        resident = process.memory_info().rss
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        whole_lines = log.read_bytes().split(b"\n")[:-1] if log and log.exists() else []
        fresh = [json.loads(line) for line in whole_lines[len(updates) :]]
        now = time.monotonic() - began
        for line in fresh:
            steps = line["steps"] - (updates[-1].steps if updates else 0)
            own = steps / line.get("steps_per_second", math.inf)
            updates.append(Update(now, line["steps"], score(line), resident, own))
        if ended:
            break
        if fresh and len(updates) > 1 and stop_at is not None and reaching(updates, stop_at):
            process.kill()
            stopped = True
    if status and not stopped:
        raise SystemExit(f"This command failed: {' '.join(map(str, command))}")
    return Timing(updates, now, usage.ru_maxrss * 1024)
