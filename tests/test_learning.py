"""Whole runs of `ma2rl train`."""

import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    TINY,
    assert_trees_close,
    command,
    flags,
    metrics,
    optimised,
    python,
    train,
    weights,
)
from safetensors.numpy import load_file

import ma2rl
from ma2rl.backend.keys import Stream, key_data
from ma2rl.core.settings import LearnSettings
from ma2rl.learners import groups
from ma2rl.learners.base import UpdateConfig
from ma2rl.learners.sgd import learning_rates
from ma2rl.training import loop
from ma2rl.training.config import resolve

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("with_toys")]

# Five updates take each episode past its end, in the middle of a chunk.
SHORT = {"tasks": "spread:2", "steps": 160, "seed": 3, **TINY}
TOY = {"algo": "toy", "learning_rate": 0.03, **TINY}
EXTRAS = ["jaxmarl", "pettingzoo", "gymnasium", "onnx", "onnxruntime", "ray", "tensorboardX"]


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("short"), **SHORT)


@pytest.fixture(scope="module")
@optimised()
def default_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("default"), tasks="spread:2", steps="80k")


def test_a_short_run_learns_spread_and_plays_a_larger_team(default_run):
    two, three = ma2rl.evaluate(default_run, ["spread:2", "spread:3"], episodes=2000)
    # What walking to the nearest landmark scores, which is above all the paper's figures.
    assert two.return_mean > -101
    assert three.return_mean > -178


def test_the_quickstart_prints_a_row_for_each_size(default_run, monkeypatch, capsys):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "quickstart.py"))
    monkeypatch.setitem(example["main"].__globals__, "PAPER", {2: example["PAPER"][2]})
    monkeypatch.setattr(sys, "argv", ["quickstart.py", str(default_run)])
    example["main"]()
    agents, ours, _, _, greedy, _, _, paper = capsys.readouterr().out.splitlines()[-1].split()
    assert agents == "2"
    assert float(ours) > float(paper)
    assert float(greedy) == pytest.approx(-70.7, rel=0.05)


def test_a_team_learns_to_remember_and_its_win_rate_reaches_one(tmp_path):
    settings = TOY | {"envs": 32, "eval_tasks": "toy:recall,agents=5", "eval_count": 4}
    lines = metrics(train(tmp_path, tasks="toy:recall", steps=256 * 100, **settings))
    trained = [line["train"]["toy:recall"]["win_rate"] for line in lines if "train" in line]
    zero_shot = {line["steps"]: line["eval"] for line in lines if "eval" in line}

    assert trained[0] < 0.5
    assert trained[-1] > 0.95
    assert list(zero_shot) == [0, 6400, 12_800, 19_200, 25_600]
    assert zero_shot[25_600]["toy:recall,agents=5"]["win_rate"] == 1


def learned(folder, name):
    """A statistic of the run's only task."""
    saved = load_file(folder / "checkpoint.safetensors")
    (array,) = (array for path, array in saved.items() if path.endswith(f".{name}"))
    return array[0]


def test_an_endless_tasks_value_runs_on_through_cuts_and_a_death(tmp_path):
    endless = {"truncation": "bootstrap", "centre_rewards": False, "gamma": 0.8}
    policy = ma2rl.load(train(tmp_path, tasks="toy:wage", steps=32 * 300, **endless, **TOY))
    head = policy.networks.critic.arrays
    score = head["head.weight"][0] + head["head.bias"]  # Of the row [1, 0]
    value = learned(tmp_path, "mean") + score * np.sqrt(learned(tmp_path, "variance"))
    assert value == pytest.approx(2 / (1 - 0.8), rel=0.01)


HOPEFUL = TOY | {"tasks": "toy:wage", "steps": 32, "gamma": 0.5, "gae_lambda": 0}
HOPEFUL |= {"truncation": "bootstrap", "initial_value": 1000}


def test_the_first_value_targets_bootstrap_from_the_initial_value(tmp_path):
    train(tmp_path, **HOPEFUL)
    target = learned(tmp_path, "mean") + learned(tmp_path, "mean_reward") / (1 - 0.5)
    assert target == pytest.approx(2 + 0.5 * 1000, abs=0.01)


def test_a_fine_tune_keeps_its_critic_and_says_so(tmp_path, capsys):
    source = train(tmp_path / "source", **HOPEFUL)
    tuned = train(tmp_path / "tuned", init_from=source, **HOPEFUL)
    assert "initial_value has no effect" in capsys.readouterr().err
    assert learned(tuned, "mean") < 10


def test_a_living_agent_without_a_legal_action_is_a_named_error(tmp_path, capsys):
    assert command("train", *flags(tasks="toy:stuck", steps=32, out=tmp_path, **TOY)) == 2
    assert "no legal action" in capsys.readouterr().err


def test_each_update_logs_its_losses_skills_and_episodes(short_run):
    lines = metrics(short_run)
    losses = ["policy", "value", "inference", "doubt", "existence"]
    assert [line["steps"] for line in lines] == [32, 64, 96, 128, 160]
    assert [line["train"]["spread:2"]["episodes"] for line in lines] == [0, 0, 0, 4, 0]
    for line in lines:
        assert {"seconds", "steps_per_second", *(f"{name}_loss" for name in losses)} <= set(line)
        assert 1 < line["entropy"] < np.log(5) + 1e-4
        assert sum(line["skill_use"]) == pytest.approx(1, abs=1e-4)


def test_a_seed_repeats_bit_for_bit_in_a_process_without_extras(short_run, tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))  # Importing any of them now fails.
from ma2rl.cli import main
main(sys.argv[1:])
"""
    assert python(code, "train", *flags(out=tmp_path, **SHORT)) == f"{tmp_path}\n"
    assert_trees_close(weights(tmp_path), weights(short_run))


def test_evaluating_leaves_training_identical_and_nothing_compiles_twice(short_run, tmp_path):
    compiled, totals = [], []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            compiled.append(event)

    class Counter(loop.Watcher):
        def __call__(self, update):
            totals.append(len(compiled))

    extra = {"eval_tasks": "spread:3", "eval_count": 5, "eval_episodes": 4, "checkpoint_seconds": 0}
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        loop.train(resolve(SHORT | extra), {SHORT["seed"]: tmp_path}, Counter())
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)

    assert all("eval" in line for line in metrics(tmp_path))
    assert_trees_close(weights(tmp_path), weights(short_run))
    assert 0 < totals[0] == len(compiled)


def test_seeds_streams_tasks_and_updates_share_no_key():
    keys = [
        tuple(key)
        for seed in (0, 1)
        for stream in Stream
        for path in ((), (0,), (1,), (0, 0), (0, 1), (1, 0))
        for key in key_data(seed, stream, *path, count=8)
    ]
    assert len(set(keys)) == len(keys)


@pytest.fixture(scope="module")
def fine_tuned(short_run, tmp_path_factory):
    """On a smaller and a larger team, padded into one batch, at a rate that changes no weight."""
    folder = tmp_path_factory.mktemp("fine")
    bare = folder / "bare.safetensors"
    bare.write_bytes((short_run / "policy.safetensors").read_bytes())
    changes = {"tasks": ["spread:1", "spread:3"], "steps": 128, "learning_rate": 0, "seed": 4}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "MAX_GROUPS", 1)
        return train(folder / "run", init_from=bare, **SHORT | changes)


def test_fine_tuning_carries_both_networks_and_the_scaling(short_run, fine_tuned):
    before, after = ma2rl.load(short_run), ma2rl.load(fine_tuned)
    assert_trees_close((after.networks, after.scaling), (before.networks, before.scaling))


def test_fine_tuning_restarts_the_optimisers(fine_tuned):
    state = load_file(fine_tuned / "checkpoint.safetensors")
    counts = [int(array) for name, array in state.items() if name.endswith(".count")]
    assert counts == [4 * TINY["minibatches"]] * 3  # The actor, the critic and the filter


def test_ppo_ratios_are_one_across_episodes_chunks_and_padding(fine_tuned):
    lines = metrics(fine_tuned)
    assert lines[-1]["train"]["spread:1"]["episodes"]
    assert max(abs(line["approximate_kl"]) for line in lines) < 1e-7


@pytest.mark.parametrize("steps_per_update", [100, 200])
def test_rates_fall_with_the_steps_and_a_fine_tuned_actor_waits_for_its_critic(steps_per_update):
    settings, steps = LearnSettings(learning_rate=0.1, final_rate=0.2), np.arange(0, 800, 200)

    def rates(warmup):
        counts = {"steps_per_update": steps_per_update, "total_steps": 800, "warmup_steps": warmup}
        return learning_rates(UpdateConfig(settings, ma2rl.PPO(), {}, **counts), steps)

    falling, rising = np.array([0.1, 0.08, 0.06, 0.04]), (steps + steps_per_update) / 400
    assert_trees_close(rates(0), {"actor": falling, "critic": falling}, 1e-6)
    assert_trees_close(rates(400), {"actor": falling * rising.clip(max=1), "critic": falling}, 1e-6)
