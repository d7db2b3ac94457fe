"""The report's statistics, against worked examples, plain loops and SciPy."""

import itertools
import math

import numpy as np
import pytest
import scipy.stats

from ma2rl.study.report.results import Curve
from ma2rl.study.report.statistics import iqm, probability_of_improvement
from ma2rl.study.report.transfer import steps_to_reach


def strata(*rows):
    return [np.array(row, float) for row in rows]


def test_iqm_of_worked_examples():
    assert iqm(strata([0, 1, 2, 3, 100])).value == 2
    assert iqm(strata([0, 1, 8])).value == 3  # Under four entries, the mean.
    assert iqm(strata([100, 1], [3, 0, 2])).value == 2  # Tasks are pooled before trimming.


def test_iqm_and_its_interval_match_scipy():
    scores = list(np.random.default_rng(1).normal(size=(3, 7)) + np.arange(3)[:, None])

    def trimmed(*samples, axis):
        return scipy.stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    expected = scipy.stats.bootstrap(
        scores, trimmed, n_resamples=50_000, method="percentile", random_state=2
    )
    estimate = iqm(scores)
    assert estimate.value == pytest.approx(trimmed(*scores, axis=0))
    assert estimate.interval == pytest.approx(np.array(expected.confidence_interval), abs=0.015)
    assert (iqm(scores).interval == estimate.interval).all()


def test_tasks_are_not_redrawn():
    assert iqm(strata([0, 0, 0], [1, 1, 1])).interval.tolist() == [0.5, 0.5]


def test_one_seed_gives_no_interval():
    assert iqm(strata([1], [2], [3])).interval is None
    assert iqm(strata([1, 2], [3])).interval is None
    assert probability_of_improvement(strata([1, 2]), strata([0])).interval is None


def test_each_point_of_a_curve_has_its_own_interval():
    points = np.random.default_rng(0).normal(size=(3, 5))
    expected = np.column_stack([iqm([point]).interval for point in points])
    assert iqm([points]).interval == pytest.approx(expected)


def test_probability_of_improvement_of_worked_examples():
    assert probability_of_improvement(strata([1, 2]), strata([2, 0])).value == 0.625
    two_tasks = probability_of_improvement(strata([1, 2], [5]), strata([2, 0], [6, 7, 8]))
    assert two_tasks.value == 0.625 / 2


def test_the_interval_of_improvement_redraws_both_sides_independently():
    first, second = [1, 3, 5], [0, 2, 4]  # Redrawn in pairs, the first would never fall to 2/9.
    every_draw = [
        np.mean([ours > theirs for ours in these for theirs in those])
        for these in itertools.product(first, repeat=3)
        for those in itertools.product(second, repeat=3)
    ]
    estimate = probability_of_improvement(strata(first), strata(second))
    assert estimate.interval == pytest.approx(np.percentile(every_draw, [2.5, 97.5]))


@pytest.mark.parametrize(
    ("threshold", "steps"), [(-5, 0), (1, 0), (2, 50), (3, 100), (4, 275), (5, 300), (6, math.inf)]
)
def test_steps_to_the_first_crossing(threshold, steps):
    curve = Curve(np.array([0, 100, 200, 300]), np.ones(4), {"return": np.array([1, 3, 1, 5.0])})
    assert steps_to_reach(threshold, curve, "return") == steps
