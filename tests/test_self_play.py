"""A policy as the opponent in SMAX, and `--opponent self` in any task with two sides."""

from dataclasses import replace
from pathlib import Path

import duel
import jax
import numpy as np
import pytest
from helpers import TINY, assert_trees_close, command, flags, metrics, weights
from safetensors.numpy import load_file

import ma2rl
from ma2rl.backend.runtime import jit
from ma2rl.core.players import Script
from ma2rl.envs import make_env
from ma2rl.envs.tasks.smax import LAYOUT
from ma2rl.training.self_play import NEWEST_SHARE, POOL_SIZE, initial_pool, next_opponent

pytestmark = pytest.mark.long

KEY = jax.random.key(0)
FILE = Path(duel.__file__)
QUICK = {"envs": 16, "horizon": 8, "chunk": 4, "minibatches": 2, "devices": 1, "progress": False}

JAX_AUCTION = """
import jax.numpy as jnp
from jaxmarl.environments import spaces
from jaxmarl.environments.multi_agent_env import MultiAgentEnv

class Auction(MultiAgentEnv):
    def __init__(self, rounds):
        self.last = rounds - 1
        super().__init__(2)
        self.agents = ["left", "right"]
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(3))

    def reset(self, key):
        return dict.fromkeys(self.agents, jnp.ones(1)), jnp.int32(0)

    def step_env(self, key, time, actions):
        lead = jnp.sign(actions["left"] - actions["right"]) * 1.0
        rewards, info = {"left": lead, "right": -lead}, {"their_bid": actions["right"]}
        seen = dict.fromkeys(self.agents, time + jnp.full(1, 2.0))
        return seen, time + 1, rewards, {"__all__": time == self.last}, info
"""


class Echo(Script):
    """Takes given actions, and keeps what it saw as its memory."""

    actions: tuple = ()

    def choose(self, observation, key):
        return jax.numpy.array(self.actions)

    def __call__(self, observation, memory, draws):
        return super().__call__(observation, memory, draws)[0], observation, None


def test_the_other_side_of_smax_sees_and_acts_as_the_first_would_in_a_mirror():
    own, other = make_env("smax:1m1s_vs_2z1h,sight=0.5"), make_env("smax:2z1h_vs_1m1s,sight=0.5")
    places = np.array([[14, 15], [13, 19], [17, 16], [19, 21], [16, 18]], np.float32)
    health, swap = np.array([20, 90, 150, 30, 70], np.float32), [2, 3, 4, 0, 1]

    def set_up(env, places, health):
        start = jit(env.reset)(KEY)
        return replace(start, state=replace(start.state, unit_positions=places, unit_health=health))

    right, up = map(LAYOUT.own_actions.index, ("right", "up"))
    at_the_stalker, waiting = len(LAYOUT.own_actions) + 1, np.full(2, 4)
    env = own.against(Echo(actions=(right, up, at_the_stalker)))
    after, _ = jit(env.step)(KEY, set_up(env, places, health), waiting)

    mirrored = set_up(other, places[swap] * [-1, 1] + [32, 0], health[swap])
    assert_trees_close(after.enemy_policy_state, jit(other.observe)(KEY, mirrored), 1e-6)
    assert np.sign(after.state.unit_positions - places)[2:4].tolist() == [[-1, 0], [0, 1]]
    assert (health - after.state.unit_health).tolist() == [0, 12, 0, 0, 0]


def test_a_policy_that_beats_the_script_has_no_edge_on_itself():
    def wins(opponent):
        return ma2rl.evaluate("pretrained:smax", "smax:3m", 64, opponent=opponent)[0].win_rate

    assert wins("") > 0.9 and wins("self") < 0.7


def test_the_pool_is_an_even_sample_of_the_past():
    updates = 200

    def one_run(key):
        def step(pool, given):
            update, key = given
            pool, opponent = next_opponent(pool, update, update, key)
            return pool, update - opponent

        given = np.arange(updates), jax.random.split(key, updates)
        return jax.lax.scan(step, initial_pool(np.int32(0)), given)

    pools, met = jax.device_get(jit(jax.vmap(one_run))(jax.random.split(KEY, 40)))
    assert all(len(set(pool)) == POOL_SIZE for pool in pools)
    met, kept = met.ravel(), pools.ravel()
    assert min(met) == 0 and np.mean(np.equal(met, 0)) == pytest.approx(NEWEST_SHARE, abs=0.04)
    shares = np.bincount(np.array(kept) // (updates // 4)) / len(kept)
    np.testing.assert_allclose(shares, 0.25, atol=0.05)


@pytest.mark.parametrize("kind", ["workers", "compiled"])
def test_the_opponent_improves_with_the_learner_and_evaluation_keeps_the_default(kind, tmp_path):
    task = f"{FILE}:Auction,rounds=3..4"
    if kind == "compiled":
        pytest.importorskip("jaxmarl")
        (tmp_path / "auction.py").write_text(JAX_AUCTION)
        task = f"{tmp_path}/auction.py:Auction,rounds=3..4"
    how = {"team": "left", "opponent": "self", "eval_tasks": task, "eval_count": 1}
    policy = ma2rl.train(task, steps="4k", out=tmp_path / "run", workers=1, **how, **QUICK)
    lines = metrics(tmp_path / "run")
    bids = [each["info"]["their_bid"] for line in lines[1:] for each in line["train"].values()]
    assert bids[0] < 1.6 and np.median(bids[-10:]) > 1.8  # A few opponents are early policies.
    (scored,) = lines[-1]["eval"].values()
    assert scored["info"]["their_bid"] == pytest.approx(1, abs=0.25)
    (itself,) = ma2rl.evaluate(policy, task, 16, opponent="self", in_process=True)
    assert itself.info["their_bid"] > 1.8


def test_self_play_resumes_exactly_with_its_pool(tmp_path):
    how = TINY | {
        "opponent": "self",
        "steps": 32 * (POOL_SIZE + 8),
        "algo": "asn",
        "progress": False,
    }
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    ma2rl.train("smax:1..2m,reveal=false", out=whole, **how)
    ma2rl.train(
        "smax:1..2m,reveal=false", out=broken, callback=lambda update: update.steps > 300, **how
    )
    ma2rl.train("smax:1..2m,reveal=false", out=broken, **how)
    assert_trees_close(weights(broken), weights(whole))
    saved = [load_file(folder / "checkpoint.safetensors") for folder in (whole, broken)]
    assert_trees_close(*saved)
    members = max((x for name, x in saved[0].items() if name.startswith("0.pool.")), key=np.size)
    # The first update reads features that have no scale yet, and leaves this layer as it was.
    assert len(np.unique(members, axis=0)) >= POOL_SIZE - 1


@pytest.mark.parametrize(
    "task, how, words",
    [
        ("spread:2", {}, "has one side"),
        ("smax:2m,enemy=standard", {}, "both name the enemy"),
        ("smax:2m,enemy=hunted", {}, "hunter"),
        ("smax:2m", {"team": "ally_*"}, "takes no --team"),
        ("smax:2m", {"opponent": f"{FILE}:by_the_clock"}, "a policy, self or"),
        ("smax:2m", {"opponent": "pretrained:spread"}, "The side that pretrained:spread"),
        ("smax:2m_vs_3m", {"algo": "mappo"}, "depend on the task's size"),
        (f"{FILE}:Auction", {}, "--team"),
    ],
)
def test_an_opponent_that_cannot_play_is_refused(task, how, words, tmp_path, capsys):
    settings = {"opponent": "self", "steps": 1, "out": tmp_path / "run"} | how
    assert command("train", "--in-process", *flags(tasks=task, **settings)) != 0
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()
