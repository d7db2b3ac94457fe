"""VMAS, MAgent2, MaMuJoCo, SUMO and JaxMARL's odd ones, against each library's own loop."""

import contextlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import TINY, metrics, optimised
from test_interfaces import HERE, QUICK

import ma2rl
from ma2rl.envs import make_env
from ma2rl.envs.workers.simulators import Simulators

pytestmark = pytest.mark.long
BRIEF = {"steps": 64, "progress": False, **TINY}


@pytest.mark.parametrize(
    "options",
    [{}, {"continuous_actions": False, "dict_spaces": True, "terminated_truncated": True}],
)
def test_a_vmas_batch_gives_what_its_own_loop_gives(options):
    vmas = pytest.importorskip("vmas")
    options |= {"num_envs": 5, "max_steps": 6, "n_agents": 3}
    env = make_env(",".join(["vmas:balance", *(f"{k}={x}" for k, x in options.items())]), HERE)
    space, rng = env.layout.action_space, np.random.default_rng(0)
    actions = (
        rng.uniform(-1, 1, (6, 5, 3, 2)).astype("f4") if space else rng.integers(9, size=(6, 5, 3))
    )
    with contextlib.closing(Simulators([env], 5, HERE)) as simulators:
        batch, ours = simulators[0], []
        for own in (actions[0], *actions):
            batch.advance(own, np.full(5, 7), np.zeros(5, bool))
            ours.append(batch.records.copy())

    def stacked(values):
        return np.stack(list(values.values() if isinstance(values, dict) else values), 1)

    theirs = vmas.make_env("balance", **options)
    np.testing.assert_array_equal(
        ours[0]["next"]["entities"][:, :, 0], stacked(theirs.reset(seed=7))
    )
    for own, records in zip(actions, ours[1:], strict=True):
        seen, rewards, *_ = theirs.step(list(own.swapaxes(0, 1)))
        np.testing.assert_allclose(
            records["successor"]["entities"][:, :, 0], stacked(seen), atol=1e-5
        )
        np.testing.assert_allclose(records["outcome"]["reward"], stacked(rewards), atol=1e-4)
    assert [each["outcome"]["truncated"].all() for each in ours[1:]] == [False] * 5 + [True]


def test_vmas_trains_in_workers_and_a_larger_team_plays():
    pytest.importorskip("vmas")
    task = "vmas:navigation,num_envs=2,max_steps=5,n_agents="
    policy = ma2rl.train(f"{task}2", **BRIEF)
    assert "vmas 1." in policy.history["versions"]
    assert ma2rl.evaluate(policy, f"{task}5", 3, in_process=True)[0].episodes == 3


def test_one_side_of_a_magent_battle_trains_on_its_grids_and_plays_a_larger_map():
    pytest.importorskip("magent2")
    task, script = "simulators:battle,max_cycles=40,map_size=", "simulators:attack_nearest"
    assert ma2rl.evaluate(script, f"{task}16", 4, team="red_*", in_process=True)[0].win_rate > 0.5
    policy = ma2rl.train(f"{task}16", team="red_*", opponent=script, in_process=True, **BRIEF)
    assert policy.layout.images == (ma2rl.Image("observation", (13, 13, 5), "float32"),)
    assert ma2rl.evaluate(policy, f"{task}28", 1, in_process=True)[0].win_rate == 0


def test_a_mamujoco_policy_scores_as_in_its_own_loop():
    pytest.importorskip("gymnasium_robotics")
    import simulators

    policy, seeds = ma2rl.train("simulators:mamujoco", in_process=True, **BRIEF), []

    def make():
        env = simulators.mamujoco(robot="HalfCheetah", max_episode_steps=30)
        reset = env.reset
        env.reset = lambda seed=None, options=None: seeds.append(seed) or reset(seed=seed)
        return env

    (score,) = ma2rl.evaluate(policy, make, 1, sample=False, in_process=True)
    team, total = policy.team(env := make(), sample=False), 0
    observations, _ = env.reset(seed=seeds[-1])
    while env.agents:
        observations, rewards, *_ = env.step(team.act(observations))
        total += rewards["agent_0"]
    assert total == pytest.approx(score.return_mean, rel=1e-3)


def junctions():
    """Four signals, through libsumo."""
    import sumo_data

    os.environ.update(SUMO_HOME=sumo_data.__path__[0], LIBSUMO_AS_TRACI="1")
    import sumo_rl
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    folder = Path(sumo_rl.__file__).parent / "nets" / "2x2grid"

    class Signals(MultiAgentEnv):
        def __init__(self):
            super().__init__()
            files = {"net_file": f"{folder}/2x2.net.xml", "route_file": f"{folder}/2x2.rou.xml"}
            self.city = city = sumo_rl.SumoEnvironment(
                **files, num_seconds=100, sumo_warnings=False
            )
            self.observation_space, self.action_space = city.observation_space, city.action_space

        def reset(self, *, seed=None, options=None):
            return self.city.reset(seed=seed), {}

        def step(self, actions):
            observations, rewards, dones, _ = self.city.step(actions)
            return observations, rewards, {}, dones, {}

    return Signals()


def test_libsumo_gets_a_process_for_each_copy_and_scores_do_not_depend_on_their_number():
    for module in ("sumo_data", "lz4"):
        pytest.importorskip(module)
    task = "test_real_simulators:junctions"
    assert make_env(task).exclusive
    one, two = (ma2rl.evaluate("scripted:random", task, 2, workers=count) for count in (1, 2))
    assert one == two
    assert one[0].return_ci95 > 0


@pytest.mark.parametrize("name", ["storm", "storm_2p", "storm_np"])
def test_storm_gives_each_agent_its_own_grid(name):
    jaxmarl = pytest.importorskip("jaxmarl")
    env, key = make_env(f"jaxmarl:{name},num_inner_steps=5,num_outer_steps=1"), jax.random.key(0)
    given, _ = jaxmarl.make(name).reset(key)
    grids = {
        "storm": lambda: given["observations"],
        "storm_2p": lambda: [given[agent]["observation"] for agent in range(2)],
        "storm_np": lambda: given,
    }[name]()
    (ours,) = env.observe(key, env.reset(key)).images.values()
    np.testing.assert_array_equal(ours[:2], np.asarray(grids)[:2])
    ma2rl.train(f"jaxmarl:{name},num_inner_steps=5,num_outer_steps=1", team="*", **BRIEF)


def test_overcookeds_shaped_reward_is_shaping_and_in_no_score():
    pytest.importorskip("jaxmarl")
    env, key = make_env("jaxmarl:overcooked,layout=cramped_room"), jax.random.key(0)

    def step(state, key):
        return env.step(key, state, jax.random.randint(key, (2,), 0, 6))

    _, outcomes = jax.lax.scan(step, env.reset(key), jax.random.split(key, 399))
    assert outcomes.shaping.sum() > 0
    assert set(np.unique(outcomes.reward)) <= {0, 20}
    assert not outcomes.info


class Hinted(ma2rl.Env):
    """The hint favours action 0, and the reward, by less, action 1."""

    layout, size = ma2rl.Layout("hinted", ("self",), ("hinted", "paid")), ma2rl.Size(1, 1)

    def reset(self, key):
        return 0

    def observe(self, key, state):
        return ma2rl.Observation.of_team(jax.random.normal(key, (1, 1, 1)), True)

    def step(self, key, state, actions):
        return state, ma2rl.Outcome(actions[0], True, False, False, shaping=3 * (1 - actions[0]))


@optimised()
def test_shaping_leads_at_first_and_has_faded_by_half_way(tmp_path):
    task = "test_real_simulators:Hinted"
    ma2rl.train(task, steps=128 * 60, out=tmp_path, entropy_weight=0.3, **QUICK)
    returns = [line["train"][task]["return_mean"] for line in metrics(tmp_path)]
    assert 0 <= min(returns) <= returns[12] < 0.2 < 0.8 < returns[-1]
