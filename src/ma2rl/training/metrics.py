"""The lines of `metrics.jsonl`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ma2rl.core.trees import take
from ma2rl.learners.sgd import mean_by_name
from ma2rl.play.evaluate import Episodes, mean_info
from ma2rl.training.job import Job
from ma2rl.training.trainer import Result


def update_metrics(job: Job, results: Sequence[Result]) -> dict[str, Any]:
    """One seed's losses, and for each task the sampled episodes that ended in this update."""
    losses = mean_by_name([report.metrics for report, _ in results], [1] * len(results))
    line: dict[str, Any] = {name: _rounded(value) for name, value in losses.items()}
    line["train"] = {}
    for family, (report, outcomes) in zip(job.families.values(), results, strict=True):
        for index, (task, env) in enumerate(family.envs.items()):
            totals = take(report.episodes, index)
            ended, wins = totals.episodes, totals.wins
            line["train"][task] = {
                "episodes": round(ended),
                "return_mean": _rounded(totals.returns / ended) if ended else None,
                "win_rate": _rounded(wins / ended) if ended and (env.has_wins or wins) else None,
            }
            if info := mean_info([outcomes[index]]):
                line["train"][task]["info"] = info
    return line


def data_metrics(held_out_losses: Mapping[str, Any]) -> dict[str, Any]:
    by_task = {
        task: {"held_out_loss": None if loss is None else _rounded(loss)}
        for task, loss in sorted(held_out_losses.items())
    }
    return {"data": by_task} if by_task else {}


def evaluation_metrics(tasks: Sequence[str], results: Sequence[Episodes]) -> dict[str, Any]:
    scores = (episodes.score(task) for task, episodes in zip(tasks, results, strict=True))
    return {
        score.task: {
            name: value
            for name, value in vars(score).items()
            if name not in ("task", "mode") and value != {}
        }
        for score in scores
    }


class WinRates:
    """A task may speak of a win only when there is one. From then on, silence means a loss."""

    def __init__(self, earlier: Iterable[dict[str, Any]]) -> None:
        self._tasks: set[str] = set()
        for line in earlier:
            self.fill_in(line)

    def fill_in(self, line: dict[str, Any]) -> None:
        for kind in ("train", "eval", "eval_sampled"):
            for task, score in line.get(kind, {}).items():
                if score["win_rate"] is not None:
                    self._tasks.add(task)
                elif score["episodes"] and task in self._tasks:
                    score["win_rate"] = 0.0


def _rounded(value: Any) -> Any:
    """To the digits that float32 holds, which keeps the file readable."""
    if np.ndim(value):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}")
