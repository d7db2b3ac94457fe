"""`camar:` tasks, against CAMAR's own step and observation."""

import jax
import pytest
from helpers import TINY, command, train
from numpy.testing import assert_allclose

from ma2rl.core.errors import InputError
from ma2rl.envs import make_env

pytest.importorskip("camar")
KEY = jax.random.key(0)
CROWDED = "camar:random_grid,agents=10,side=6,obstacles=0.3"


@pytest.fixture(scope="module")
def episode():
    """Robots head straight for their goals. Each step is taken by us and by CAMAR."""
    env = make_env(CROWDED)

    def step(state, key):
        way = state.goal_pos - state.physical_state.agent_pos
        actions = (10 * way).clip(-1, 1)
        ours, outcome = env.step(key, state, actions)
        return ours, (ours, outcome, env.observe(key, ours), env.world.step(key, state, actions))

    return env, jax.device_get(jax.lax.scan(step, env.reset(KEY), jax.random.split(KEY, 80))[1])


def test_leaving_out_far_circles_changes_no_step(episode):
    _, (ours, outcome, _, (_, theirs, reward, _, _)) = episode
    assert theirs.is_collision.mean() > 0.2
    assert_allclose(ours.physical_state.agent_pos, theirs.physical_state.agent_pos, atol=1e-5)
    assert_allclose(outcome.reward, reward[..., 0], atol=1e-4)


def test_a_robot_sees_what_camar_shows_it(episode):
    env, (_, _, seen, (theirs, *_)) = episode
    heading = seen.entities[:, :, 0, list(env.layout.columns(["goal_x", "goal_y"]))]
    assert_allclose(heading, theirs[..., :2], atol=1e-3)
    shown = theirs[..., 2:].reshape(*theirs.shape[:2], -1, 2).any(-1)
    assert (seen.visible[..., 2 : 2 + shown.shape[-1]] == shown).all()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("camar:maze", "Unknown CAMAR map"),
        ("camar:random_grid,agents=200", "no room for 200"),
        ("camar:random_grid,side=2.5", "whole number"),
    ],
)
def test_a_map_that_cannot_be_built_is_refused(task, message):
    with pytest.raises(InputError, match=message):
        make_env(task)


@pytest.mark.long
def test_it_trains_and_plays_a_larger_team(tmp_path):
    run = train(tmp_path / "run", tasks="camar:random_grid,agents=2,side=4", steps=64, **TINY)
    task = f"{CROWDED},time_limit=10"
    assert command("replay", run, "--task", task, "--out", tmp_path / "a.html") == 0
