"""JaxMARL's, Jumanji's and users' JAX environments, held to what their own methods give."""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxmarl
import jumanji
import numpy as np
import pytest
from jaxmarl.environments import spaces
from jaxmarl.environments.multi_agent_env import MultiAgentEnv
from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario
from jaxmarl.wrappers.baselines import JaxMARLWrapper, LogWrapper, SMAXLogWrapper
from jumanji.environments.routing import multi_cvrp
from jumanji.wrappers import Wrapper

import ma2rl
from ma2rl.core.errors import InputError
from ma2rl.envs import make_env
from ma2rl.envs.adapters.libraries import compiled
from ma2rl.envs.adapters.sides import Sides
from ma2rl.envs.adapters.user_jax import CheckedEnv

KEY = jax.random.key(0)


def adapted(game, team=""):
    return compiled("game", game, Sides(team))


def played(env, steps, actions=None):
    """The last observation and outcome, after some steps of one action."""
    actions = jnp.zeros(env.size.agents, int) if actions is None else actions

    def play():
        key = jax.random.key(0)
        state = env.reset(key)
        for _ in range(steps):
            state, outcome = env.step(key, state, actions)
        return env.observe(key, state), outcome

    return jax.jit(play)()


class Clock(NamedTuple):
    time: Any


class Relay(MultiAgentEnv):
    """Three steps. Agent i may not take action (i + time) % 4, and the last agent ends at once."""

    def __init__(self, info=lambda over: {}):
        super().__init__(3)
        self.action_spaces = {agent: spaces.Discrete(4) for agent in self.agents}
        self._info = info

    def reset(self, key):
        return dict.fromkeys(self.agents, jnp.zeros(2)), Clock(jnp.int32(0))

    def step_env(self, key, state, actions):
        over = state.time >= 2
        dones = dict.fromkeys([*self.agents, "__all__"], over) | {"agent_2": jnp.array(True)}
        rewards = dict.fromkeys(self.agents, 1.0)
        return self.reset(key)[0], Clock(state.time + 1), rewards, dones, self._info(over)

    def get_avail_actions(self, state):
        return {a: jnp.arange(4) != (i + state.time) % 4 for i, a in enumerate(self.agents)}


AFTER_ONE_STEP = np.array([[1, 0, 1, 1], [1, 1, 0, 1], [1, 1, 1, 0]], bool)


class Counted(JaxMARLWrapper):
    """Keeps its state in its own way."""

    def reset(self, key):
        observations, state = self._env.reset(key)
        return observations, {"count": jnp.int32(0), "game": (state,)}

    def step(self, key, state, actions):
        observations, inner, *rest = self._env.step(key, state["game"][0], actions)
        return observations, {"count": state["count"] + 1, "game": (inner,)}, *rest


def without_first(masks):
    return {agent: mask.at[0].set(False) for agent, mask in masks.items()}


class OfOwnState(LogWrapper):
    def get_avail_actions(self, state):
        return without_first(self._env.get_avail_actions(state.env_state))


class OfInnerState(LogWrapper):
    def get_avail_actions(self, state):
        return without_first(self._env.get_avail_actions(state))


class OtherName(JaxMARLWrapper):
    def get_legal_moves(self, state):
        return without_first(self._env.get_avail_actions(state))


def wrapped(wrappers, game):
    for wrapper in reversed(wrappers):
        game = wrapper(game)
    return game


@pytest.mark.parametrize(
    "wrappers",
    [
        [],
        [LogWrapper, LogWrapper],
        [SMAXLogWrapper, JaxMARLWrapper, Counted, LogWrapper, Counted],
        [OfOwnState],
        [OfInnerState],
        [Counted, LogWrapper, OfOwnState],
        [LogWrapper, OfInnerState, LogWrapper],
        [LogWrapper, OtherName],
    ],
    ids=lambda wrappers: "-".join(each.__name__ for each in wrappers),
)
def test_masks_come_through_any_wrappers(wrappers):
    expected = AFTER_ONE_STEP.copy()
    expected[:, 0] = not {OfOwnState, OfInnerState, OtherName} & {*wrappers}
    seen, _ = played(adapted(wrapped(wrappers, Relay())), 1)
    np.testing.assert_array_equal(seen.action_mask, expected)


def test_hanabis_legal_moves_come_through_two_wrappers():
    game = jaxmarl.make("hanabi")
    env = adapted(LogWrapper(LogWrapper(game)))

    def both():
        state = env.reset(KEY)
        theirs = game.get_legal_moves(state.inner.env_state.env_state)
        return env.observe(KEY, state).action_mask, [theirs[agent] for agent in game.agents]

    ours, theirs = jax.jit(both)()
    np.testing.assert_array_equal(ours, theirs)
    assert not ours.all()


def test_masks_may_be_one_array():
    class Stacked(Relay):
        def get_avail_actions(self, state):
            return jnp.stack(list(super().get_avail_actions(state).values()))

    np.testing.assert_array_equal(played(adapted(Stacked()), 1)[0].action_mask, AFTER_ONE_STEP)


class Misspelt(Relay):
    def get_avail_actions(self, state):
        return state.tiem


class ByNumber(Relay):
    def get_avail_actions(self, state):
        return dict(enumerate(super().get_avail_actions(state).values()))


class Remembering(JaxMARLWrapper):
    def reset(self, key):
        observations, state = self._env.reset(key)
        return observations, {"before": state, "now": state}


class Wide(Relay):
    def action_space(self, agent):
        return spaces.Box(0, 99, (), jnp.int32)


@pytest.mark.parametrize(
    "game, cause",
    [
        (Misspelt(), "no attribute 'tiem'"),
        (LogWrapper(LogWrapper(Misspelt())), "no attribute 'tiem'"),
        (ByNumber(), "dict by agent"),
        (Remembering(Relay()), "Remembering holds 2.*env_state"),
        (Wide(), "too many values"),
    ],
)
def test_masks_that_cannot_be_read_are_refused(game, cause):
    with pytest.raises(InputError, match=cause):
        adapted(game)


def test_a_subclasss_own_step_is_taken():
    class Doubled(Relay):
        def step(self, key, state, actions):
            observations, state, rewards, *rest = super().step(key, state, actions)
            return observations, state, {a: 2 * r for a, r in rewards.items()}, *rest

    _, outcome = played(adapted(Doubled()), 3)
    assert outcome.reward.tolist() == [2, 2, 2] and outcome.terminated


def test_an_agent_that_has_ended_is_still_present():
    seen, _ = played(adapted(Relay()), 1)
    assert seen.alive.tolist() == seen.visible[:, 0].tolist() == [True, True, False]
    assert seen.present.all()


def test_numbers_for_each_agent_are_averaged_over_the_team():
    game = Relay(lambda over: {"fuel": jnp.array([1, 2, 6]), "map": jnp.ones((3, 3)), "day": 7})
    for team, fuel in ("", 3), ("agent_[12]", 4):
        env = adapted(game, team)
        assert played(env, 1)[1].info == {"fuel": fuel, "day": 7}
        assert not env.has_wins


@pytest.mark.parametrize(
    "info",
    [
        lambda over: {"won": over & jnp.array([False, True, False])},
        lambda over: {"battle_won": {"agent_0": False, "agent_1": over}},
        lambda over: {"agent_0": {"won": False}, "agent_1": {"won": over}},
    ],
)
def test_a_win_is_that_of_the_teams_own_agents(info):
    winner, loser = (adapted(Relay(info), team) for team in ("agent_1", "agent_0"))
    assert winner.has_wins
    assert [played(winner, steps)[1].won for steps in (2, 3)] == [False, True]
    assert not played(loser, 3)[1].won


@pytest.mark.parametrize("wrappers", [[], [SMAXLogWrapper]], ids=["bare", "logged"])
def test_smax_has_won_when_its_last_step_pays_the_bonus_for_that(wrappers):
    # The bonus dwarfs the pay for damage, which adds up to 1 at most.
    game = HeuristicEnemySMAX(scenario=map_name_to_scenario("3m"), won_battle_bonus=10.0)
    env = adapted(wrapped(wrappers, game))
    assert env.has_wins

    def step(state, key):
        legal = env.observe(key, state).action_mask
        # Shoot the first enemy in range, or else advance.
        actions = jnp.where(legal[:, 5:].any(-1), 5 + legal[:, 5:].argmax(-1), 1)
        return env.step(key, state, actions)

    def episodes(key):  # The wrapper plays on, and still holds its last episode's verdict.
        return jax.lax.scan(step, env.reset(key), jax.random.split(key, 60))[1]

    outcome = jax.device_get(jax.jit(jax.vmap(episodes))(jax.random.split(KEY, 24)))
    ends = outcome.done if wrappers else outcome.done & (outcome.done.cumsum(-1) == 1)
    won = outcome.won[ends]
    np.testing.assert_array_equal(won, outcome.reward[ends][:, 0] >= 10)
    assert 0 < won.mean() < 1
    if wrappers:
        np.testing.assert_allclose(outcome.info["returned_won_episode"][ends], won, 1e-6)


@pytest.mark.parametrize("customers", [20, 100])
def test_each_of_multi_cvrps_vehicles_chooses_among_its_legal_nodes(customers):
    game = multi_cvrp.MultiCVRP(multi_cvrp.generator.UniformRandomGenerator(customers, 2))
    actions = jnp.array([3, customers])
    env = adapted(game)
    seen, outcome = played(env, 1, actions)

    def theirs():
        return game.step(game.reset(jax.random.key_data(KEY))[0], actions.astype("int16"))[1]

    timestep = jax.jit(theirs)()
    np.testing.assert_array_equal(seen.action_mask, timestep.observation.action_mask)
    assert not seen.action_mask[:, 3].any() and not env.has_wins
    np.testing.assert_allclose(outcome.reward, [timestep.reward] * 2, 1e-6)


def test_a_jumanji_game_may_report_a_win_in_its_extras():
    class Judged(Wrapper):
        def step(self, state, action):
            state, timestep = super().step(state, action)
            return state, timestep.replace(extras={"won_episode": timestep.last()})

    game = jumanji.make("Maze-v0", time_limit=1)
    assert not adapted(game).has_wins
    assert (env := adapted(Judged(game))).has_wins and played(env, 1)[1].won


class Verdict(ma2rl.Env):
    """Spread, with `won` a function of the outcome."""

    def __init__(self, won):
        self._spread, self._won = make_env("spread:2"), won
        self.layout, self.size = self._spread.layout, self._spread.size

    def reset(self, key):
        return self._spread.reset(key)

    def observe(self, key, state):
        return self._spread.observe(key, state)

    def step(self, key, state, actions):
        state, outcome = self._spread.step(key, state, actions)
        return state, dataclasses.replace(outcome, won=self._won(outcome))


NO = jnp.array(False)


@pytest.mark.parametrize(
    "won, has_wins",
    [
        (lambda _: False, False),
        (lambda _: 0.0, False),
        (lambda _: np.False_, False),
        (lambda _: NO, False),
        (lambda _: jnp.array(False), False),
        (lambda _: jnp.zeros((), bool), False),
        (lambda _: jnp.zeros(3, bool).any(), False),
        (lambda o: jnp.zeros_like(o.done), False),
        (lambda o: o.done & False, False),
        (lambda o: jax.jit(lambda done: jnp.where(done, NO, False))(o.done), False),
        (lambda o: jax.lax.cond(o.done, lambda: NO, lambda: False), False),
        (lambda o: jax.lax.scan(lambda c, _: (c, NO), o.done, length=2)[1][-1], False),
        (lambda _: True, True),
        (lambda _: ~NO, True),
        (lambda o: o.reward.sum() > 0, True),
        (lambda o: o.done | False, True),
        (lambda o: jax.lax.cond(o.done, lambda: True, lambda: False), True),
        (lambda o: jax.lax.scan(lambda c, _: (~c, c), NO, length=2)[1][-1], True),
    ],
)
def test_a_users_task_has_wins_unless_won_is_always_false(won, has_wins, caplog):
    env = Verdict(won)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        assert CheckedEnv("task", env).has_wins == has_wins
    assert "Compiling" not in caplog.text
