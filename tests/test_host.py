"""Host simulators on the trainer: what is collected, how it is scored, and that it is learned."""

import contextlib
import dataclasses
import functools
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import toys
from helpers import TINY, assert_trees_close, command, metrics, optimised, weights
from playing import HERE, evaluator

import ma2rl
from ma2rl.backend.keys import Stream, key_data
from ma2rl.core.settings import LearnSettings, RunSettings
from ma2rl.core.trees import stack
from ma2rl.envs import make_env
from ma2rl.envs.workers.simulators import Simulators
from ma2rl.play.acting import Actor
from ma2rl.play.base import Behaviour
from ma2rl.play.hosted import HostedCollector, HostedSource
from ma2rl.play.scripts import Random

pytestmark = pytest.mark.long

zoo = pytest.importorskip("zoo")

EXAMPLES = Path(__file__).parents[1] / "examples"
SEEDS, HORIZON, ENVS = 2, 4, 5


def collect_twice(run):
    """Eight steps of `Shift`, under the axes `seed time env`."""
    env = make_env("zoo:Shift", HERE)
    networks = stack(toys.Recurrent(2, 3, np.random.default_rng(seed)) for seed in range(SEEDS))
    behaviour = Behaviour(Actor(networks, None, env.layout, sample=True))
    learn = LearnSettings(horizon=HORIZON, chunk=1, truncation="bootstrap")
    keys = [
        np.stack([key_data(seed, Stream.HOST, update, count=ENVS) for seed in range(SEEDS)])
        for update in range(2)
    ]
    with contextlib.closing(Simulators([env], SEEDS * ENVS, run)) as simulators:
        collector = HostedCollector(simulators, 0, SEEDS, learn)
        shapes = collector.compile(behaviour, None, keys[0])
        rollouts = [collector(behaviour, None, each)[1] for each in keys]
    for leaf, like in zip(jax.tree.leaves(rollouts[0]), jax.tree.leaves(shapes), strict=True):
        assert (leaf.shape, leaf.dtype) == (like.shape, like.dtype)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis=1), *rollouts)


@pytest.fixture(scope="module")
def rollout():
    return collect_twice(HERE)


TIME = np.arange(2 * HORIZON) % 3  # Within the episode


def by_time(values):
    """Values for the three steps of an episode, laid over `seed time env`."""
    values = np.array(values)[TIME][None, :, None]
    return np.broadcast_to(values, (SEEDS, len(TIME), ENVS, *values.shape[3:]))


def test_agents_leave_and_join(rollout):
    alive = rollout.observation.alive
    assert (alive == by_time([[1, 1, 0], [1, 1, 1], [0, 1, 1]])).all()
    assert rollout.observation.members.all()
    paid = rollout.decision.action * alive + by_time([[0, 0, 100]] * 3) * ~alive
    assert (rollout.outcome.reward == paid).all()
    np.testing.assert_allclose(
        rollout.outcome.team_reward(rollout.observation.members, "mean"), paid.mean(-1), 1e-6
    )


def test_rows_are_padded_and_padding_is_no_target(rollout):
    seen = rollout.observation
    assert (seen.present[..., 1, :] == by_time(np.tri(3, 4))).all()
    assert (seen.action_mask[..., 1, :] == by_time([[1, 1, 0], [1, 1, 0], [1, 1, 1]])).all()
    chosen = np.take_along_axis(seen.action_mask, rollout.decision.action[..., None], -1)
    assert chosen[seen.alive].all()


def test_a_time_limit_keeps_its_final_state(rollout):
    assert (rollout.outcome.truncated == by_time([0, 0, 1])).all()
    assert not rollout.outcome.terminated.any()
    assert (rollout.observation.entities[..., 1, 0, 0] == by_time([0, 1, 2])).all()
    assert (rollout.successor.entities[..., 1, 0, 0] == by_time([1, 2, 3])).all()
    assert (rollout.successor.alive == by_time([[1, 1, 1], [0, 1, 1], [0, 1, 1]])).all()


def test_memory_lasts_through_an_episode_and_no_longer(rollout):
    remembers = rollout.decision.memory.any(-1)
    assert (remembers == by_time([[0, 0, 0], [1, 1, 0], [1, 1, 1]])).all()


def test_every_episode_has_its_own_seed(rollout):
    marks = rollout.observation.entities[:, TIME == 0, :, 1, 0, 1]
    assert len(np.unique(marks)) >= marks.size - 2  # A mark is a seed's last three digits.


def test_workers_collect_what_this_process_does(rollout):
    assert_trees_close(collect_twice(RunSettings(workers=3)), rollout)


def test_evaluation_plays_the_same_episodes_with_any_number_of_copies():
    env = make_env("zoo:Lottery", HERE)
    results = []
    for copies in (1, 7):
        run = RunSettings(in_process=True, workers=copies)
        with evaluator(env, run) as play:
            results.append(play(Random(), 200, 3))
    one, many = results
    assert len(many.returns) == 200
    assert (many.returns == one.returns).all()
    assert (many.returns == np.where(many.wins, 1, 4)).all()
    assert 0.4 < many.wins.mean() < 0.6


def test_stepping_through_episodes_matches_their_scores():
    env = make_env("zoo:Pick", HERE)
    with evaluator(env) as play:
        returns = play(Random(), 10, 5).returns
    steps = [step.kept for step in HostedSource(env, HERE).steps(Random(), 10, 5)]
    rewards = [step.outcome.reward[step.observation.members].mean() for step in steps]
    np.testing.assert_allclose(np.reshape(rewards, (10, 3)).sum(-1), returns, 1e-6)
    assert len(set(returns)) > 2


@optimised()
def test_default_settings_learn_to_pick_and_keep_it_on_a_larger_team(tmp_path):
    policy = ma2rl.train(zoo.Pick, steps="60k", in_process=True)
    moved = shutil.copy(zoo.__file__, tmp_path / "renamed.py")
    tasks = [zoo.Pick, f"{moved}:Pick,n=9"]
    small, large = ma2rl.evaluate(policy, tasks, episodes=200, in_process=True)
    assert small.win_rate >= 0.95
    assert large.win_rate >= 0.95


@optimised()
def test_the_warehouse_example_learns_and_plays_a_larger_team(capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    warehouse = pytest.importorskip("warehouse")
    policy = ma2rl.train(warehouse.make, steps="20k", in_process=True, devices=1)
    warehouse.compare(policy, episodes=10)
    lines = capsys.readouterr().out.splitlines()
    few, scripted_few, many, scripted_many = (float(line.split()[3]) for line in lines)
    assert few > 0.75 * scripted_few  # Random play earns a third of the script's return.
    assert many > 0.75 * scripted_many


def test_tasks_of_two_sizes_train_and_resume_afresh(tmp_path, capsys):
    # With no action besides the targeted ones, and rows that differ in number between the tasks.
    tasks = [functools.partial(zoo.Lottery, n, own_actions=0) for n in (1, 2)]
    settings = TINY | {"algo": "ma2rl-no-mae", "in_process": True, "out": tmp_path}
    ma2rl.train(tasks, steps=64, **settings)
    before = weights(tmp_path)
    ma2rl.train(tasks, steps=96, **settings)

    assert "episodes start afresh" in capsys.readouterr().err
    assert any((before[name] != array).any() for name, array in weights(tmp_path).items())
    lines = metrics(tmp_path)
    assert [line["steps"] for line in lines] == [32, 64, 96]
    assert list(lines[0]["train"]) == [f"zoo:Lottery,0={n},own_actions=0" for n in (1, 2)]
    for got in (got for line in lines for got in line["train"].values()):
        # This would be more, were a lost episode's reward credited to a new one.
        assert got["return_mean"] == pytest.approx(4 - 3 * (got["win_rate"] or 0), abs=1e-4)


class Restless(toys.Toy):
    """Its state holds a typed key, a Python int that turns into a float, and a Python bool."""

    def reset(self, key):
        return {"key": key, "paid": 0, "fresh": True}

    def step(self, key, state, actions):
        following, own = jax.random.split(state["key"])
        state = {"key": following, "paid": state["paid"] + 0.25, "fresh": False}
        reward = 1 + 0 * jax.random.uniform(own)
        return state, ma2rl.Outcome(reward, False, state["paid"] >= 0.75, False)


@pytest.mark.usefixtures("with_toys")
def test_a_jax_state_with_keys_and_scalars_resumes_exactly(tmp_path):
    settings = TINY | {"algo": "toy", "in_process": True, "final_rate": 1}
    for folder, stops in (("whole", [96]), ("parts", [32, 96])):
        for steps in stops:
            ma2rl.train(lambda: Restless(2), steps=steps, out=tmp_path / folder, **settings)
    assert_trees_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    (got,) = metrics(tmp_path / "parts")[-1]["train"].values()
    assert got["return_mean"] == 3


def test_a_jax_environment_with_wrong_shapes_is_refused():
    class Narrow(Restless):
        def observe(self, key, state):
            return ma2rl.Observation.of_team(np.ones((2, 3, 1)), True, [True, True])

    with pytest.raises(ma2rl.InputError, match=r"entities has shape \[2, 3, 1\].*\[2, 3, 2\]"):
        ma2rl.evaluate("scripted:random", lambda: Narrow(2), in_process=True)


class Astray(Restless):
    layout = dataclasses.replace(toys.LAYOUT, targeted=True)

    def __init__(self):
        self.size = ma2rl.Size(agents=2, rows=3, targets=1)

    def observe(self, key, state):
        return ma2rl.Observation.of_team(np.ones((2, 3, 2)), True, [True] * 3, target_rows=[3])


class Overcounted(Astray):
    def enemy_targets(self, state):
        return [0, 1]


class Unpaid(Restless):
    def step(self, key, state, actions):
        return state, ma2rl.Outcome(np.nan, True, False, False)


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (Astray, "target_rows holds 3"),
        (lambda: Unpaid(2), "reward is NaN"),
        (Overcounted, r"enemy_targets has shape \[2\], where \[1\]"),
    ],
)
def test_a_jax_environment_with_wrong_values_is_refused(factory, cause):
    with pytest.raises(ma2rl.InputError, match=cause):
        ma2rl.evaluate("scripted:random", factory, in_process=True)


def test_the_flat_wrapper_gives_mpe2s_true_offsets():
    pytest.importorskip("mpe2")
    task = f"{EXAMPLES / 'mpe_spread.py'}:make,n=4"
    env = make_env(task, HERE)
    with contextlib.closing(env.start()) as simulator:
        simulator.reset(1)
        seen, _ = simulator.step(np.array([1, 2, 3, 4]))
        world = simulator._env.unwrapped.world
    own = world.agents[1]
    others = [*world.landmarks, *(agent for agent in world.agents if agent is not own)]

    def columns(*names):
        return seen.entities[1][:, env.layout.columns(names)]

    offsets = [other.state.p_pos - own.state.p_pos for other in others]
    np.testing.assert_allclose(columns("dx", "dy"), [[0, 0], *offsets], atol=1e-6)
    np.testing.assert_allclose(columns("vx", "vy")[0], own.state.p_vel, atol=1e-6)
    assert columns("self", "landmark", "agent").argmax(-1).tolist() == [0, 1, 1, 1, 1, 2, 2, 2]
    assert env.layout == make_env(task.replace("n=4", "n=1"), HERE).layout
    assert command("check-env", task, "--in-process", "--episodes", 1) == 0


class Flat(zoo.Pick):
    def observation_space(self, agent):
        box, mask = zoo.spaces.Box(0, 9, (6,)), zoo.spaces.MultiBinary(3)
        return zoo.spaces.Dict(observation=box, action_mask=mask)

    def observe(self):
        return {"a0": {"observation": np.array([0, 0, 0, 3, 4, 9]), "action_mask": [1, 0, 1]}}


def test_the_flat_wrapper_hides_zero_rows_and_marks_targets():
    own = ma2rl.Rows("self", slice(0, 1), ["health"])
    foes = ma2rl.Rows("foe", slice(1, 5), ["range", "health"], hidden_if_zero=True, targets=True)
    env = ma2rl.EntityWrapper(Flat(1), own, foes)
    seen = env.reset(seed=0)[0]["a0"]
    assert env.metadata["features"] == ["self", "foe", "health", "range"]
    assert env.metadata["target_rows"] == [1, 2]
    assert seen["entities"].tolist() == [[1, 0, 0, 0], [0, 0, 0, 0], [0, 1, 4, 3]]
    assert seen["visible"].tolist() == [True, False, True]
    assert seen["action_mask"] == [1, 0, 1]
    unnamed = ma2rl.Rows("self", slice(1)), ma2rl.Rows("foe", slice(1, 5), 2)
    table = ma2rl.EntityWrapper(Flat(1), *unnamed).reset(seed=0)[0]["a0"]["entities"]
    assert table.tolist() == [[1, 0, 0, 0, 0], [0, 1, 0, 0, 0], [0, 1, 0, 3, 4]]
    for where, message in ((slice(1, 4), "do not divide"), (slice(1, 7), "has 6 values")):
        with pytest.raises(ma2rl.InputError, match=message):
            ma2rl.EntityWrapper(Flat(1), own, ma2rl.Rows("foe", where, ["range", "health"]))
