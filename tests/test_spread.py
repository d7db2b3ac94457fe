import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, reference

from ma2rl import evaluate
from ma2rl.envs import make_env
from ma2rl.envs.tasks.spread import LAYOUT, SpreadState

KEY = jax.random.key(0)


def at_rest(agents, landmarks):
    agents, landmarks = np.float32(agents), np.float32(landmarks)
    return SpreadState(agents, np.zeros_like(agents), landmarks, np.int32(0))


def columns(observation, *names):
    return np.asarray(observation.entities)[..., list(LAYOUT.columns(names))]


@pytest.mark.parametrize("episode", range(5))
def test_replays_the_original_environment(episode):
    trace = json.loads(reference("spread_traces.json").read_text())[episode]
    env = make_env(f"spread:{len(trace['agents'])}")

    def step(state, actions):
        state, outcome = env.step(KEY, state, actions)
        return state, (state.positions, outcome)

    start = at_rest(trace["agents"], trace["landmarks"])
    _, (positions, outcome) = jax.lax.scan(step, start, np.array(trace["actions"]))

    np.testing.assert_allclose(positions, trace["positions"], atol=1e-4)
    np.testing.assert_allclose(outcome.reward, trace["rewards"], rtol=1e-4)
    assert outcome.truncated.tolist() == [False] * 24 + [True]
    assert not np.any(outcome.terminated)


def test_agents_on_one_spot_stay_finite_and_count_as_a_collision():
    state = at_rest([[0, 0], [0, 0]], [[0.3, 0.4], [0, 1]])
    after, outcome = jax.jit(make_env("spread:2").step)(KEY, state, np.zeros(2, int))
    np.testing.assert_array_equal(after.positions, state.positions)
    assert outcome.reward == pytest.approx(-(2 * (0.5 + 1) + 2 + 2))


def test_resets_fill_the_original_ranges():
    state = jax.jit(make_env("spread:1000").reset)(KEY)
    for places, limit in ((state.positions, 1), (state.landmarks, 0.8)):
        np.testing.assert_allclose(np.asarray(places).min(0), -limit, atol=0.02)
        np.testing.assert_allclose(np.asarray(places).max(0), limit, atol=0.02)
    assert not np.any(state.velocities)


def test_rows_are_the_agent_then_the_others_then_the_landmarks():
    positions, velocities, landmarks = np.random.default_rng(0).normal(size=(3, 3, 2))
    state = SpreadState(positions, velocities, landmarks, 0)
    seen = jax.jit(make_env("spread:3").observe)(KEY, state)

    for agent, position in enumerate(positions):
        offsets = np.vstack([position, np.delete(positions, agent, 0), landmarks]) - position
        geometry = np.column_stack([offsets, np.linalg.norm(offsets, axis=1)])
        motion = np.vstack([[*velocities[agent], *position], np.zeros((5, 4))])
        scaled = LAYOUT.geometry.offset_scale * geometry
        assert_trees_close(columns(seen, "dx", "dy", "distance")[agent], scaled, 1e-5)
        assert_trees_close(columns(seen, "vx", "vy", "x", "y")[agent], motion, 1e-6)
        kinds = columns(seen, "self", "agent", "landmark")[agent]
        np.testing.assert_array_equal(kinds, np.eye(3)[[0, 1, 1, 2, 2, 2]])
    assert np.all(seen.visible)


@pytest.mark.parametrize(("options", "limit"), [("", 25), (",time_limit=40", 40)])
def test_an_episode_is_cut_at_its_time_limit(options, limit):
    step, state = jax.jit(make_env(f"spread:1{options}").step), at_rest([[0, 0]], [[1, 1]])
    cut = []
    for _ in range(limit):
        state, outcome = step(KEY, state, np.zeros(1, np.int32))
        cut.append(bool(outcome.truncated))
    assert cut == [False] * (limit - 1) + [True]


def test_sight_hides_far_rows_from_the_actor_alone():
    state = at_rest([[0, 0], [0.79, 0]], [[0, 0.81], [1, 0.2]])
    seen = jax.jit(make_env("spread:2,sight=0.8").observe)(KEY, state)
    everything = jax.jit(make_env("spread:2").observe)(KEY, state).entities

    visible = np.array([[1, 1, 0, 0], [1, 1, 0, 1]], bool)
    np.testing.assert_array_equal(seen.visible, visible)
    np.testing.assert_array_equal(seen.masked().entities, visible[..., None] * everything)
    np.testing.assert_array_equal(seen.unmasked().entities, everything)


def test_flicker_hides_others_at_its_rate_and_independently():
    env, state = make_env("spread:2,flicker=0.8"), at_rest([[0, 0], [1, 0]], [[0, 1], [1, 1]])
    draw = jax.jit(jax.vmap(lambda key: env.observe(key, state).visible))
    visible = np.asarray(draw(jax.random.split(KEY, 4000)))

    others = visible[:, :, 1:].reshape(4000, -1)
    assert visible[:, :, 0].all()
    np.testing.assert_allclose(others.mean(0), 0.2, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(others.T), np.eye(6), atol=0.07)


def played(task, steps):
    """States and observations, with nobody pushing."""
    env = make_env(task)

    def step(state, _):
        after, _ = env.step(KEY, state, np.zeros(env.size.agents, int))
        return after, (state, env.observe(KEY, state))

    return jax.device_get(jax.lax.scan(step, env.reset(KEY), length=steps)[1])


def test_drifting_landmarks_follow_a_straight_line_folded_into_the_field():
    states, _ = played("spread:4,drift=0.6", 100)
    np.testing.assert_allclose(np.hypot(*states.courses[0].T), 0.6, rtol=1e-5)
    straight = states.landmarks[0] + 0.1 * np.arange(100)[:, None, None] * states.courses[0]
    folded = 0.8 - np.abs((straight + 0.8) % 3.2 - 1.6)
    np.testing.assert_allclose(states.landmarks, folded, atol=1e-4)
    assert np.abs(straight).max() > 3


def test_a_blackout_hides_all_others_between_glimpses():
    _, seen = played("spread:2,blackout=3", 11)
    lit = np.array([1, 1, 0, 0, 0, 1, 1, 0, 0, 0, 1], bool)
    assert seen.visible[..., 0].all()
    assert (seen.visible[..., 1:] == lit[:, None, None]).all()


def test_a_script_reads_the_truth_even_where_training_may_not():
    tasks = ["spread:2", "spread:2,flicker=0.8,reveal=false"]
    told, untold = evaluate("scripted:nearest", tasks, episodes=4)
    assert untold.return_mean == pytest.approx(told.return_mean)


def test_unrevealed_rows_are_zeros_and_nothing_else_changes():
    (_, told), (_, untold) = (
        played(f"spread:3,sight=0.8,reveal={reveal}", 3) for reveal in ("true", "false")
    )
    assert told.entities[~told.visible].any(-1).all()
    assert not told.visible.all()
    assert_trees_close(
        untold, replace(told, entities=told.entities * told.visible[..., None]), 1e-6
    )
