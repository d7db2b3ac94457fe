"""The tables of a report."""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np

from ma2rl.study.report.document import Cell, Table
from ma2rl.study.report.formats import ABSENT, estimate_cell, score_format, steps_text
from ma2rl.study.report.pools import Pool
from ma2rl.study.report.results import Result, scored_tasks
from ma2rl.study.report.statistics import Estimate
from ma2rl.study.report.transfer import Transfer
from ma2rl.study.report.trials import Role, Trial, grouped, source_of


def missing(results: Sequence[Result]) -> Table:
    """The runs that lack a final score."""

    def reason(result: Result) -> str:
        if result.status == "unfinished":
            return f"at {result.steps:,} of {result.run.settings.run.steps:,} steps"
        if not result.finished:
            return "its metrics file is damaged" if result.damaged else result.status
        unscored = [task for task in scored_tasks(result.run) if task not in result.curves]
        return f"no episode of {' or '.join(unscored)} ended" if unscored else ""

    groups = grouped(results, lambda each: (each.run.experiment, each.run.algo, reason(each)))
    rows = [
        [Cell(experiment), Cell(algo), Cell(_seeds(members)), Cell(state)]
        for (experiment, algo, state), members in groups.items()
        if state
    ]
    caption = "These have no final score, and count in no interval or band. Any curve is dotted."
    return Table(caption, ("experiment", "algorithm", "seeds", "state"), rows, labels=4)


def experiments(results: Sequence[Result]) -> Table:
    rows = []
    for name, members in grouped(results, lambda result: result.run.experiment).items():
        run = members[0].run.settings.run
        texts = (
            name,
            " + ".join(run.tasks),
            source_of(members[0].run) or "scratch",
            run.preset,
            _seeds(members),
            steps_text(run.steps),
            f"{run.eval_episodes:,}" if run.eval_tasks else ABSENT.text,
            f"{sum(result.finished for result in members)} of {len(members)}",
        )
        rows.append(list(map(Cell, texts)))
    header = ("experiment", "trains on", "from", "preset", "seeds", "steps", "episodes", "finished")
    caption = "Steps are summed over training tasks. Episodes are for each task and evaluation."
    return Table(caption, header, rows, labels=5)


def final_scores(trials: Sequence[Trial]) -> Table:
    algos = list(dict.fromkeys(algo for trial in trials for algo in trial.entries))
    rows = [
        [
            Cell(trial.experiment),
            Cell(trial.task, "" if trial.role is Role.TRAINED else trial.role),
            Cell(trial.measure),
            *(_score(trial, algo, mark_best=True) for algo in algos),
        ]
        for trial in trials
    ]
    caption = "Scores at the end of training, as the IQM over seeds."
    return Table(caption, ("experiment", "task", "measure", *algos), rows, labels=3)


def zero_shot(trials: Sequence[Trial]) -> Table:
    """Sources by targets, for greedy trials of one family and metric."""
    by_task = grouped(trials, lambda trial: trial.task)
    targets = sorted(by_task, key=_natural_order)

    def cell(trial: Trial | None, algo: str) -> Cell:
        if trial is None or (score := trial.final.get(algo)) is None:
            return ABSENT
        low, high = (0.0, 1.0) if trial.metric == "win_rate" else _extremes(by_task[trial.task])
        plain = _score(trial, algo, mark_best=True)
        return dataclasses.replace(
            plain,
            text=plain.text + ("†" if trial.role is Role.TRAINED else ""),
            shade=float(score.value - low) / (high - low) if high > low else None,
        )

    rows = []
    for name, members in grouped(trials, lambda trial: trial.experiment).items():
        source = Cell(name, f"on {' + '.join(members[0].example.settings.run.tasks)}")
        own = {trial.task: trial for trial in members}
        for algo in members[0].entries:
            rows.append([source, Cell(algo), *(cell(own.get(task), algo) for task in targets)])
    caption = f"Final {trials[0].measure} on each target, as the IQM over seeds."
    if any(trial.role is Role.TRAINED for trial in trials):
        caption += " † marks a task that the source trained on."
    return Table(caption, ("source", "algorithm", *targets), rows, labels=2)


def transfer(transfer: Transfer, caption: str) -> Table:
    tuned, scratch = transfer.tuned, transfer.scratch
    sides = {"fine-tuned": tuned} | ({"scratch": scratch} if scratch else {})
    algos = list(tuned.entries)
    columns = {"fine-tuned, first score": [_score(tuned, algo, first=True) for algo in algos]}
    for side, trial in sides.items():
        budget = steps_text(trial.example.settings.run.steps)
        columns[f"{side}, after {budget}"] = [_score(trial, algo) for algo in algos]
    if transfer.threshold is not None:
        needed = [[transfer.steps_needed(each, algo) for algo in algos] for each in sides.values()]
        for side, steps in zip(sides, needed, strict=True):
            columns[f"{side}, steps to threshold"] = list(map(_median_steps, steps))
        if scratch:
            columns["speedup"] = list(map(_speed_up, *needed))
    rows = list(zip(map(Cell, algos), *columns.values(), strict=True))
    return Table(caption, ("algorithm", *columns), rows, labels=1)


def pool(pool: Pool, caption: str) -> Table:
    def improvement(first: str, second: str) -> Cell:
        if first == second:
            return Cell("")
        if (first, second) in pool.improvements:
            return estimate_cell(pool.improvements[first, second], ".2f")
        reverse = pool.improvements[second, first]
        interval = None if reverse.interval is None else 1 - reverse.interval[::-1]
        return estimate_cell(Estimate(1 - reverse.value, interval), ".2f")

    rivals = list(pool.scores) if pool.improvements else []
    rows = [
        [Cell(algo), estimate_cell(score, ".3f"), *(improvement(algo, rival) for rival in rivals)]
        for algo, score in pool.scores.items()
    ]
    header = ("algorithm", "IQM", *(f"P(beats {rival})" for rival in rivals))
    return Table(caption, header, rows, labels=1)


def _score(trial: Trial, algo: str, *, first: bool = False, mark_best: bool = False) -> Cell:
    if (score := (trial.first if first else trial.final).get(algo)) is None:
        return ABSENT
    low, high = _extremes([trial])
    cell = estimate_cell(score, score_format(trial.metric, max(-low, high)))
    entry = trial.entries[algo]
    if len(entry.finished) < entry.planned:
        shortfall = f"{len(entry.finished)} of {entry.planned} seeds"
        cell = dataclasses.replace(cell, detail=f"{cell.detail}\n{shortfall}".strip())
    return dataclasses.replace(cell, best=mark_best and bool(low < high == score.value))


def _extremes(trials: Sequence[Trial]) -> tuple[float, float]:
    """The lowest and the highest final score of any algorithm."""
    values = [float(score.value) for trial in trials for score in trial.final.values()]
    return min(values), max(values)


def _median_steps(steps: np.ndarray) -> Cell:
    if not steps.size:
        return ABSENT
    median, reached = np.median(steps), np.isfinite(steps).sum()
    text = steps_text(median) if math.isfinite(median) else "not reached"
    if reached < steps.size:
        return Cell(text, f"(reached by {reached} of {steps.size})" if reached else "")
    spread = f"({steps_text(steps.min())} to {steps_text(steps.max())})"
    return Cell(text, spread if np.ptp(steps) else "")


def _speed_up(tuned: np.ndarray, scratch: np.ndarray) -> Cell:
    medians = [np.median(steps) if steps.size else math.nan for steps in (tuned, scratch)]
    if not all(0 < median < math.inf for median in medians):
        return ABSENT
    return Cell(f"{medians[1] / medians[0]:.1f}×")


def _seeds(results: Sequence[Result]) -> str:
    return ", ".join(map(str, sorted({result.run.seed for result in results})))


def _natural_order(task: str) -> list[str]:
    """Puts spread:2 before spread:10."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", task)]
