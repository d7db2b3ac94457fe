"""Final scores pooled over tasks, on which algorithms meet on equal terms."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ma2rl.study.report.statistics import Estimate, iqm, probability_of_improvement
from ma2rl.study.report.trials import Role, Trial, grouped


@dataclass(frozen=True)
class Pool:
    """Trials of one family, role and measure, with the same algorithms. Seeds are matched."""

    trials: Sequence[Trial]
    scores: Mapping[str, Estimate]
    """Each algorithm's IQM, from 0 to 1."""
    improvements: Mapping[tuple[str, str], Estimate]
    """The probability that the first algorithm beats the second."""


def make_pools(trials: Sequence[Trial]) -> list[Pool]:
    groups = grouped(
        (trial for trial in trials if trial.shared_seeds and trial.role is not Role.EVAL_ONLY),
        lambda trial: (trial.family, trial.role, trial.measure, frozenset(trial.scored_algos)),
    )
    pools = []
    for members in groups.values():
        algos = members[0].scored_algos
        if len(members) == len(algos) == 1:
            continue  # Nothing to pool, and nothing to compare.
        strata = {algo: [_scaled(trial, algo, trials) for trial in members] for algo in algos}
        improvements = {
            (first, second): probability_of_improvement(strata[first], strata[second])
            for first, second in itertools.combinations(algos, 2)
        }
        pools.append(Pool(members, {algo: iqm(strata[algo]) for algo in algos}, improvements))
    return pools


def _scaled(trial: Trial, algo: str, trials: Sequence[Trial]) -> Float[np.ndarray, " seed"]:
    """A win rate as it is. A return from the task's lowest to its highest, at any step."""
    finished = trial.entries[algo].finished
    scores = np.array([finished[seed].metrics[trial.metric][-1] for seed in trial.shared_seeds])
    if trial.metric == "win_rate":
        return scores
    alike = (each for each in trials if (each.task, each.sampled) == (trial.task, trial.sampled))
    seen = np.concatenate(
        [curve.metrics["return"] for each in alike for curve in each.curves(*each.entries)]
    )
    return (scores - seen.min()) / (np.ptp(seen) or 1)
