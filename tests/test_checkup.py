"""The check-up's quickest cases, and the warning for a run that unlearns."""

import checkup_tasks
import jax
import numpy as np
import pytest
from helpers import TINY, command, flags, optimised

import ma2rl
from ma2rl.training import loop
from ma2rl.training.decline import declines

pytestmark = pytest.mark.long

SIZES = {"devices": 1, "in_process": True, "progress": False}


@pytest.mark.parametrize(
    ("name", "steps", "chance"),
    [
        ("follow", "150k", -14),
        ("huge-units", "60k", 2e11 - 140e6),
        ("hurry", "60k", -37),
        ("homeward", "60k", -140),
        ("windfall", "20k", 350),
        ("crowd", "30k", 1.7),
        ("twins", "40k", 2.7),
    ],
)
@optimised()
def test_the_defaults_end_near_the_best_return(name, steps, chance, recwarn):
    task = checkup_tasks.TASKS[name]
    policy = ma2rl.train(task, steps=steps, **SIZES)
    (score,) = ma2rl.evaluate(policy, lambda: task().for_scoring(), in_process=True)
    assert (score.return_mean - chance) / (task().best - chance) > 0.95
    assert not [each for each in recwarn if "peak" in str(each.message)]


@optimised()
def test_a_cue_that_comes_only_in_the_last_fifth_of_a_run_is_learned():
    policy = ma2rl.train(lambda: checkup_tasks.Late(quiet=1250), steps="100k", **SIZES)
    (score,) = ma2rl.evaluate(policy, lambda: checkup_tasks.Late(quiet=0), in_process=True)
    assert score.return_mean == 1


class Lucky(checkup_tasks.Follow):
    def move(self, key, state, actions):
        assert jax.random.key_impl(key) == jax.random.key_impl(jax.random.key(0))
        return {}, jax.random.poisson(key, 3.0), False

    def start(self, key):
        return super().start(key) | {"luck": jax.random.poisson(key, 1.0)}


def test_a_users_task_gets_keys_that_every_distribution_takes():
    (score,) = ma2rl.evaluate("scripted:random", Lucky, in_process=True)
    assert score.return_mean == pytest.approx(3 * 20, abs=2)
    assert score.return_ci95 == pytest.approx(1.97 * np.sqrt(60 / 256), rel=0.2)


def curve(returns):
    return [
        {"steps": 100 * step, "train": {"task": {"episodes": step % 5, "return_mean": value}}}
        for step, value in enumerate(returns, 1)
    ]


@pytest.mark.parametrize(("scale", "origin"), [(1, 0), (1e-6, 0), (1e3, -1e7)])
@pytest.mark.parametrize(
    ("corners", "warned"),
    [
        ([-14, -2, -2, -2, -16], True),
        ([-14, -2, -2, -3, -6.3], True),
        ([5, 4, 3, 2, 1], True),
        ([-14, -2, -9, -2, -2], False),
        ([-14, -2, -2, -2.5, -3], False),
        ([0, 0, 0, 0, 0], False),
    ],
)
def test_only_a_real_and_lasting_fall_is_reported(corners, warned, scale, origin):
    trend = np.interp(np.arange(250), [0, 20, 150, 230, 249], corners)
    for noise in np.random.default_rng(0).normal(0, 0.3, (20, 250)):
        assert bool(list(declines(curve(scale * (trend + noise) + origin)))) == warned


@pytest.mark.usefixtures("with_toys")
def test_the_command_and_python_both_pass_the_warning_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "read_metrics", lambda folder: curve([0] * 20 + [9] * 60 + [1] * 20))
    settings = TINY | {"algo": "toy", "tasks": "toy:wage", "steps": 32}
    assert command("train", *flags(out=tmp_path, **settings)) == 0
    assert "ended at 1, far below its peak of 9" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="far below its peak"):
        ma2rl.train(progress=False, **settings)
