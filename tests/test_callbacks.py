"""What happens after an update: a user's callback, the best policy, sampled scores and warnings."""

import itertools
import tempfile

import jax
import numpy as np
import pytest
from helpers import TINY, assert_trees_close, command, flags, metrics, weights

import ma2rl
from ma2rl.play.evaluate import Episodes
from ma2rl.store.file import POLICY_FORMAT
from ma2rl.study import sweep
from ma2rl.training.evaluator import Evaluator
from ma2rl.training.folder import RunFolder
from ma2rl.training.trainer import Trainer

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("with_toys")]

TOY = TINY | {"algo": "toy", "tasks": "toy:recall", "steps": 4 * 32, "checkpoint_seconds": 600}
SCORED = {"eval_tasks": "toy:recall", "eval_count": 4, "eval_episodes": 16}


def train(out, callback=None, **changes):
    return ma2rl.train(out=out, callback=callback, progress=False, **TOY | changes)


@pytest.fixture(scope="module")
def unbroken(with_toys, tmp_path_factory):
    """A run's folder, and all that its callback was given."""
    out, updates = tmp_path_factory.mktemp("unbroken"), []
    train(out, updates.append, eval_sample=True, **SCORED)
    return out, updates


def test_a_callback_gets_each_updates_steps_metrics_and_policy(unbroken):
    out, updates = unbroken
    assert [update.steps for update in updates] == [32, 64, 96, 128]
    assert [update.metrics for update in updates] == metrics(out)[1:]
    assert_trees_close(updates[-1].policy.networks, ma2rl.load(out).networks)


def test_scalars_are_the_metrics_numbers_under_flat_names(unbroken):
    line, scalars = unbroken[1][0].metrics, unbroken[1][0].scalars
    assert scalars["eval/toy:recall/return_mean"] == line["eval"]["toy:recall"]["return_mean"]
    assert scalars["value_loss"] == line["value_loss"]
    assert all(isinstance(value, int | float) for value in scalars.values())


def test_sampled_scores_are_those_of_evaluate(unbroken):
    out, _ = unbroken
    for key, sample in ("eval", False), ("eval_sampled", True):
        (score,) = ma2rl.evaluate(out, "toy:recall", episodes=16, sample=sample)
        logged = metrics(out)[-1][key]["toy:recall"]
        assert logged == {name: getattr(score, name) for name in logged}
    assert any(line["eval"] != line["eval_sampled"] for line in metrics(out))


def test_a_true_result_and_an_error_both_save_and_the_run_resumes_exactly(unbroken, tmp_path):
    out, updates = unbroken
    stopped = train(tmp_path, lambda update: update.steps == 64)
    assert_trees_close(stopped.networks, updates[1].policy.networks)

    with pytest.raises(ma2rl.TrainingError, match=r"callback .* step 96.*KeyError: 'los'") as error:
        train(tmp_path, lambda update: update.metrics["los"])
    assert isinstance(error.value.__cause__, KeyError)
    assert RunFolder(tmp_path).position().steps == 96

    train(tmp_path)
    assert_trees_close(weights(tmp_path), weights(out))
    assert not (tmp_path / "best.safetensors").exists()


def test_a_run_that_its_callback_stops_needs_no_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert isinstance(ma2rl.train(callback=lambda update: True, **TOY), ma2rl.Policy)
    said = capsys.readouterr().err
    assert "stopped the run at step 32" in said
    assert str(tmp_path) not in said
    assert not list(tmp_path.iterdir())


def test_a_callback_that_is_no_function_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ma2rl.InputError, match=r"callback must be a function, not \[<built-in"):
        train(tmp_path, [print])
    assert not list(tmp_path.iterdir())


def score_in_turn(monkeypatch, scores):
    """Evaluations give these, each as whether it won and its return."""
    episodes = (Episodes(np.array([total]), np.array([won])) for won, total in scores)
    monkeypatch.setattr(Evaluator, "play", lambda *_: {"eval": [next(episodes)]})


def best_steps(folder):
    return POLICY_FORMAT.read_metadata(folder / "best.safetensors")["steps"]


def test_the_best_policy_goes_by_wins_then_return_and_outlasts_a_resume(
    unbroken, tmp_path, monkeypatch
):
    score_in_turn(monkeypatch, [(False, 0), (True, 1), (True, 3), (True, 2), (False, 9)])
    train(tmp_path, lambda update: update.steps == 64, **SCORED)
    train(tmp_path, **SCORED)
    assert (best_steps(tmp_path), metrics(tmp_path)[-1]["steps"]) == (64, 128)
    best = ma2rl.load(tmp_path / "best.safetensors")
    assert_trees_close(best.networks, unbroken[1][1].policy.networks)


def test_weights_that_are_not_finite_never_become_the_best(tmp_path, monkeypatch):
    advance = Trainer.advance

    def poisoned(self, state, count):
        state, news = advance(self, state, count)
        if state.updates == 2:
            state = jax.tree.map(lambda x: x * np.nan if x.dtype == np.float32 else x, state)
        return state, news

    monkeypatch.setattr(Trainer, "advance", poisoned)
    score_in_turn(monkeypatch, ((True, total) for total in itertools.count()))
    with pytest.raises(ma2rl.TrainingError, match="not finite: weights"):
        train(tmp_path, **SCORED)
    assert best_steps(tmp_path) == 32


def test_a_best_policy_that_no_run_wrote_is_never_replaced(tmp_path):
    (tmp_path / "best.safetensors").write_bytes(b"mine")
    with pytest.raises(ma2rl.InputError, match=r"holds a best\.safetensors"):
        train(tmp_path, **SCORED)


def test_the_command_and_python_both_warn_of_an_unread_setting(unbroken, capsys):
    out, _ = unbroken
    assert command("train", *flags(out=out, skills=3)) == 0
    assert "warning: toy does not read the setting skills" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="toy does not read the setting epsilon"):
        train(out, epsilon=0.1)


def test_a_study_warns_of_an_unread_setting_once_for_each_algorithm(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweep, "find_pending", lambda *_, **__: [])
    shared = 'algos = ["ma2rl", "mappo"]\nseeds = [0, 1]\nskills = 3\n'
    (study := tmp_path / "study.toml").write_text(
        shared + '[[experiment]]\nname = "a"\ntasks = ["spread:2"]'
    )
    command("sweep", study, "--out", tmp_path / "out")
    said = capsys.readouterr().err
    assert said.count("does not read") == said.count("mappo does not read the setting skills") == 1
