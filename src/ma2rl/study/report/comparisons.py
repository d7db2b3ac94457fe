"""Who competes on each task. Two settings of one algorithm are rivals, and are never pooled."""

import collections
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ma2rl.study.report.results import Curve
from ma2rl.study.report.trials import Trial, grouped
from ma2rl.study.variants import variant_text

WITH_MESSAGES = "with messages"


@dataclass(frozen=True)
class Contender:
    algo: str
    settings: str = ""
    """What sets it apart from others of its algorithm: a variant, or an experiment's name."""
    talks: bool = False

    @property
    def detail(self) -> str:
        unsaid = self.talks and "messages=true" not in self.settings
        return ", ".join(filter(None, (self.settings, WITH_MESSAGES * unsaid)))

    @property
    def name(self) -> str:
        return f"{self.algo}, {self.detail}" if self.detail else self.algo


@dataclass(frozen=True)
class Comparison:
    """Finished runs on one task, of the seeds that every contender has finished."""

    example: Trial
    """Any of the contenders' trials, for what they all share."""
    seeds: Sequence[int]
    curves: Mapping[Contender, Sequence[Curve]]
    """In the order of `seeds`."""
    leaves_out_seeds: bool


def make_comparisons(trials: Sequence[Trial]) -> list[Comparison]:
    """In the study's order."""
    scored = [trial for trial in trials if trial.scored_algos]
    return [each for members in grouped(scored, _problem).values() for each in _compare(members)]


def _problem(trial: Trial) -> Hashable:
    """Training on other tasks is another problem, unless the study tries them as variants."""
    run = trial.example
    training = run.experiment if {"tasks", "data"} & run.variant.keys() else run.sources
    return trial.task, trial.role, trial.measure, tuple(trial.metrics), training


def _compare(trials: Sequence[Trial]) -> Iterator[Comparison]:
    """Trials of one problem meet if they have an algorithm in common, and a seed."""
    entries = collections.Counter(algo for trial in trials for algo in trial.entries)
    rivals = {}
    for trial in trials:
        if any(entries[algo] > 1 for algo in trial.entries):
            rivals[trial.name] = trial
        else:
            yield from _on_shared_seeds({variant_text(trial.example.variant): trial})
    if len({trial.example.experiment for trial in rivals.values()}) == 1:
        rivals = {variant_text(trial.example.variant): trial for trial in rivals.values()}
    if together := _on_shared_seeds(rivals):
        yield from together
    else:
        for settings, trial in rivals.items():
            yield from _on_shared_seeds({settings: trial})


def _on_shared_seeds(trials: Mapping[str, Trial]) -> list[Comparison]:
    """One comparison, or none if no seed is shared."""
    finished = {
        Contender(algo, settings, trial.entries[algo].talks): trial.entries[algo].finished
        for settings, trial in trials.items()
        for algo in trial.scored_algos
    }
    every_seed = sorted({seed for curves in finished.values() for seed in curves})
    seeds = [seed for seed in every_seed if all(seed in each for each in finished.values())]
    if not seeds:
        return []
    curves = {contender: [own[seed] for seed in seeds] for contender, own in finished.items()}
    return [Comparison(next(iter(trials.values())), seeds, curves, seeds != every_seed)]
