"""A policy plays in the way that scored better, wherever it plays."""

import base64
import dataclasses
import json
import re
import zlib

import jax.numpy as jnp
import numpy as np
import pytest
import toys
from helpers import TINY, command, metrics

import ma2rl
from ma2rl.training import play_mode
from ma2rl.training.play_mode import sampling_is_better

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("with_toys")]

SETTINGS = TINY | {"algo": "toy", "agent_ids": False, "steps": 32 * 100, "progress": False}
TASK = "test_play_mode:Doorway"


class Doorway(ma2rl.Env):
    """Two agents that see the same get through if exactly one goes or, `together`, if both do."""

    geometry = ma2rl.Geometry(("dx", "dy"))
    layout = ma2rl.Layout("doorway", ("dx", "dy"), ("wait", "go"), geometry=geometry)
    size = ma2rl.Size(agents=2, rows=1)

    def __init__(self, together=False, limit=4):
        self.needed, self.limit = 1 + together, limit

    def reset(self, key):
        return 0

    def observe(self, key, time):
        return ma2rl.Observation.of_team(jnp.zeros((2, 1, 2)), True)

    def step(self, key, time, actions):
        through = actions.sum() == self.needed
        reward = through / (time + 1)
        return time + 1, ma2rl.Outcome(reward, through, time + 1 == self.limit, won=through)


@pytest.fixture(scope="module")
def run(tmp_path_factory, with_toys):
    out = tmp_path_factory.mktemp("doorway")
    ma2rl.train(TASK, eval_tasks=TASK, eval_count=2, out=out, **SETTINGS)
    return out


def test_where_greedy_agents_block_each_other_a_policy_samples(run):
    for file in ("policy.safetensors", "best.safetensors"):
        (score,) = ma2rl.evaluate(run / file, Doorway)
        assert (score.mode, score.win_rate) == ("sampled", pytest.approx(15 / 16, abs=0.07))
    (score,) = ma2rl.evaluate(run, Doorway, sample=False)
    assert (score.mode, score.win_rate) == ("greedy", 0)
    assert metrics(run)[-1]["eval"][TASK]["win_rate"] == 0


def test_where_chance_only_costs_it_is_greedy():
    policy = ma2rl.train(lambda: Doorway(together=True), **SETTINGS)
    (score,) = ma2rl.evaluate(policy, lambda: Doorway(together=True))
    assert (score.mode, score.return_mean) == ("greedy", 1)


def test_it_samples_if_greedy_episodes_never_end(monkeypatch):
    monkeypatch.setattr(play_mode, "STEP_SHARE", 1)
    assert ma2rl.train(lambda: Doorway(limit=-1), **SETTINGS).samples


def test_a_run_too_short_to_tell_plays_as_it_trained():
    assert ma2rl.train(lambda: Doorway(together=True), **SETTINGS | {"steps": 32}).samples


def test_act_and_team_follow_the_policy_unless_told_otherwise(run):
    policy, seen = ma2rl.load(run), (np.zeros((50, 1, 2)), np.ones((50, 1)))
    greedy = dataclasses.replace(policy, samples=False)
    assert len(set(policy.act(*seen)[0])) == len(set(greedy.act(*seen, sample=True)[0])) == 2
    assert len(set(policy.act(*seen, sample=False)[0])) == len(set(greedy.act(*seen)[0])) == 1
    for sample, count in ((None, 2), (False, 1)):
        team = policy.team(env := Doorway(), sample=sample)
        firsts = {int(team.act(env.observe(None, env.reset(None)))[0]) for _ in range(40)}
        assert len(firsts) == count


@pytest.mark.parametrize(("flags", "mode"), [((), "sampled"), (("--greedy",), "greedy")])
def test_the_commands_follow_it_and_say_so(run, flags, mode, tmp_path, capsys):
    assert command("eval", run, "--tasks", TASK, "--json", *flags) == 0
    assert json.loads(capsys.readouterr().out)[0]["mode"] == mode
    assert command("eval", run, "--tasks", TASK, *flags) == 0
    assert mode in capsys.readouterr().out
    assert command("replay", run, "--task", TASK, "--out", tmp_path / "a.html", *flags) == 0
    packed = max(re.findall(r"[\w+/=]+", (tmp_path / "a.html").read_text()), key=len)
    assert json.loads(zlib.decompress(base64.b64decode(packed)))["sampled"] == (mode == "sampled")
    pytest.importorskip("onnx")
    assert command("export", run, "--out", tmp_path / "a.onnx", *flags) == 0
    assert f": {mode}," in capsys.readouterr().out


def test_both_flags_at_once_are_refused(run, capsys):
    assert command("eval", run, "--tasks", TASK, "--greedy", "--sample") == 2
    assert "not both" in capsys.readouterr().err


def test_a_run_that_fails_in_the_comparison_loses_nothing(run, tmp_path, monkeypatch):
    how = {"eval_tasks": TASK, "eval_count": 2, "out": tmp_path, **SETTINGS}
    with monkeypatch.context() as patch:
        patch.setattr(play_mode, "sampling_is_better", lambda pairs: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ma2rl.train(TASK, **how)
    ma2rl.train(TASK, callback=lambda update: pytest.fail("It trains again."), **how)
    assert (tmp_path / "policy.safetensors").read_bytes() == (
        run / "policy.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_sampling_must_lead_by_more_than_chance_in_any_units(scale):
    greedy, noise = np.arange(100.0), np.tile([-10.0, 10.0], 50)  # Its standard error is 1.
    for lead, better in ((-3, False), (0, False), (1.4, False), (1.6, True)):
        assert sampling_is_better([(scale * greedy, scale * (greedy + noise + lead))]) == better
    for unlucky in range(3):
        assert not sampling_is_better([(scale * (greedy >= unlucky), np.full(100, scale))])


def test_a_sampling_q_learner_keeps_the_epsilon_that_it_trained_with(tmp_path):
    algo = dataclasses.replace(toys.ALGORITHM, name="toy-q", objective=ma2rl.QLambda)
    ma2rl.train(Doorway, **SETTINGS | {"algo": algo, "steps": 32}, epsilon=0.6, out=tmp_path)
    seen = np.zeros((4000, 1, 2)), np.ones((4000, 1))
    actions, _ = ma2rl.load(tmp_path).act(*seen, rng=np.random.default_rng(0))
    assert min(np.bincount(actions)) / 4000 == pytest.approx(0.3, abs=0.03)
