"""A user's own function as the policy."""

import json

import lamps
import numpy as np
import pytest
from helpers import command

import ma2rl
from ma2rl.core.players import Script
from ma2rl.data.reading import shards_in
from ma2rl.data.shards import read_frames
from ma2rl.play.scripts import SCRIPTS


class Up(Script):
    def choose(self, observation, key):
        return np.full(observation.alive.shape, 4)


def test_on_a_compiled_task_it_meets_the_episodes_that_any_policy_meets(monkeypatch):
    monkeypatch.setitem(SCRIPTS, "up", Up)
    (ours,), (compiled,) = (ma2rl.evaluate(x, "spread:2", 3) for x in (lambda *_: 4, "scripted:up"))
    assert ours.return_mean == pytest.approx(compiled.return_mean, rel=1e-5)
    assert ours.return_ci95 == pytest.approx(compiled.return_ci95, rel=1e-4)


def test_on_a_jaxmarl_task_it_gets_that_librarys_agents_and_observations():
    pytest.importorskip("jaxmarl")
    calls = set()

    def stay(agent, observation):
        calls.add((agent, observation.shape))
        return 4

    ma2rl.evaluate(stay, "jaxmarl:overcooked,max_steps=3", 1)
    assert calls == {("agent_0", (4, 5, 26)), ("agent_1", (4, 5, 26))}


@pytest.mark.parametrize("name", ["lamps:name_it", f"{lamps.__file__}:name_it"])
def test_the_command_takes_it_from_a_module_or_a_file(name, capsys):
    words = "--tasks", "lamps:Parallel", "--episodes", 3, "--json", "--in-process"
    assert command("eval", name, *words) == 0
    assert json.loads(capsys.readouterr().out)[0]["return_mean"] == lamps.STEPS


def test_a_recording_holds_what_it_meant_whatever_the_noise_played(tmp_path):
    ma2rl.record(lamps.name_it, "lamps:Parallel", 4, out=tmp_path, noise=0.9, in_process=True)
    (shard,) = shards_in([str(tmp_path)])
    frames = read_frames(shard.path, 3, 0, lamps.STEPS)
    np.testing.assert_array_equal(frames["action"], frames["entities"][:, :, 0].argmax(-1))
    assert frames["reward"].mean() < 1


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda *_: 7, ma2rl.InputError, "chose 7 for agent 'p0', and an action is one int64"),
        (lambda _, x: x["action_mask"].argmin(), ma2rl.InputError, "its action_mask forbids"),
        (lambda *_: 1 / 0, ma2rl.TrainingError, "<lambda> failed for agent 'p0': ZeroDivision"),
        ("lamps:name_id", ma2rl.InputError, "name_it"),
    ],
)
def test_a_mistake_in_it_is_named(function, error, message):
    with pytest.raises(error, match=message):
        ma2rl.evaluate(function, "lamps:Masked", 1, in_process=True)
