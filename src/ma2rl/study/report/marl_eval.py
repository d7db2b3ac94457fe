"""`marl_eval.json`, nested by environment, task, algorithm, run and evaluation.

Its reader needs all tasks of an environment to have the same algorithms, runs, evaluations and
metrics. So each environment here is one such block of finished runs.
"""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ma2rl.study.report.results import Curve
from ma2rl.study.report.trials import Role, Trial, grouped


def render(trials: Sequence[Trial]) -> str:
    blocks = grouped((trial for trial in trials if trial.shared_seeds), _shape)
    environments: dict[str, Any] = {}
    for members in sorted(blocks.values(), key=len, reverse=True):
        environments[_unused(_environment(members[0]), environments)] = _tasks(members)
    return json.dumps(environments, indent=1) + "\n"


def _environment(trial: Trial) -> str:
    role = [] if trial.role is Role.TRAINED else [trial.role]
    return " ".join([trial.family, *role, *(["sampled"] if trial.sampled else [])])


def _shape(trial: Trial) -> tuple[object, ...]:
    return _environment(trial), frozenset(trial.scored_algos), *trial.shared_seeds, *trial.metrics


def _tasks(trials: Sequence[Trial]) -> dict[str, Any]:
    points = min(len(curve.steps) for trial in trials for curve in trial.curves(*trial.entries))
    by_task = grouped(trials, lambda trial: trial.task)
    tasks: dict[str, Any] = {}
    for trial in trials:
        name = trial.task.removeprefix(f"{trial.family}:")
        if len(by_task[trial.task]) > 1:
            name += f" ({trial.experiment})"
        tasks[_unused(name, tasks)] = {
            algo: {
                f"seed_{seed}": _evaluations(
                    trial.entries[algo].finished[seed], trial.metrics, points
                )
                for seed in trial.shared_seeds
            }
            for algo in trial.scored_algos
        }
    return tasks


def _evaluations(curve: Curve, names: Sequence[str], points: int) -> dict[str, Any]:
    """A longer curve is thinned evenly, and keeps its end."""

    def metrics(index: int) -> dict[str, list[float]]:
        return {name: [float(curve.metrics[name][index])] for name in names}

    kept = np.linspace(len(curve.steps) - 1, 0, points).round().astype(int)[::-1]
    steps = {
        f"step_{number}": {"step_count": int(curve.steps[index]), **metrics(index)}
        for number, index in enumerate(kept, 1)
    }
    return steps | {"absolute_metrics": metrics(-1)}


def _unused(name: str, taken: Iterable[str]) -> str:
    """The reader lower-cases keys, so they must differ by more than case."""
    lowered = {key.lower() for key in taken}
    names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(each for each in names if each.lower() not in lowered)
