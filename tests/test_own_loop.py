"""`policy.team` in a user's loop, which tells it nothing: it must hear episodes and masks."""

import copy
import pickle

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from test_endings import Story, Trio, Turns

import ma2rl
from ma2rl.core.players import Player
from ma2rl.core.types import Decision
from ma2rl.envs import make_env
from ma2rl.envs.adapters import libraries
from ma2rl.envs.adapters.sides import Sides
from ma2rl.envs.adapters.team import Team

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_own_loop")
KEY = jax.random.key(0)


class Counter(Player):
    """It remembers how often it has acted, and takes the last legal action."""

    def blank_memory(self, size):
        return jnp.zeros(size.agents)

    def __call__(self, observation, memory, draws):
        action = (observation.action_mask * jnp.arange(observation.action_mask.shape[-1])).argmax(
            -1
        )
        return Decision(memory, None, action, memory), memory + 1, None


class Chooser(Counter):
    def __call__(self, observation, memory, draws):
        return Decision(memory, None, jnp.zeros((len(memory), 1)), memory), memory + 1, None


def team_of(env, agents=""):
    def make_player(layout, size):
        return Counter() if layout.action_space is None else Chooser()

    return Team(libraries.translator(env, agents, rows=False), make_player)


def age(team):
    return int(team._memory.max())


def story():
    return Story(("ab", {}), ("ab", {}), ("a-b-", {}))


@pytest.mark.parametrize("make", [story, Trio])
def test_memory_ends_with_an_episode_whether_it_is_finished_or_not(make):
    team, ages = team_of(env := make()), []
    for steps in (3, 2, 3):
        observations, _ = env.reset()
        for _ in range(steps):
            observations, *_ = env.step(team.act(observations))
            ages.append(age(team))
    assert ages == [1, 2, 3, 1, 2, 1, 2, 3]


@pytest.mark.parametrize("cycles", [False, True])
def test_so_it_does_in_a_loop_of_turns_where_the_ended_pass(cycles):
    team, ages = team_of(env := Turns(cycles=cycles)), []
    for turns in (99, 3, 99):
        env.reset()
        for agent in env.agent_iter(turns):
            env.step(team.act({agent: env.last()[0]})[agent])
        ages.append(age(team))
    assert ages == ([3, 2, 3] if cycles else [6, 3, 6])


def test_an_environment_that_resets_itself_a_step_late_begins_an_episode():
    env = gymnasium.wrappers.Autoreset(gymnasium.make("CartPole-v1", max_episode_steps=2))
    team, ages = team_of(env), []
    observation, _ = env.reset(seed=0)
    for _ in range(5):
        observation, *_ = env.step(team.act(observation))
        ages.append(age(team))
    assert ages == [1, 2, 1, 1, 2]


def test_masks_are_heard_and_the_ended_get_a_filler():
    team = team_of(env := Trio(info={"action_mask": [[1, 1, 0]] * 3}))
    side = team_of(env, "agent_0")
    for _ in range(2):
        observations, sides = env.reset()[0], []
        for _ in range(3):
            sides.append(side.act(observations)["agent_0"])
            observations, *_ = env.step(team.act(observations))
        assert (env.actions, sides) == ([(1, 1, 1), (0, 1, 1), (0, 0, 1)], [1, 0, 0])


def test_a_team_that_finds_it_has_missed_a_mask_refuses():
    observations, _ = (env := Trio(info={"action_mask": [[1, 1, 0]] * 3})).reset()
    team = team_of(env)
    observations, *_ = env.step(team.act(observations))
    with pytest.raises(ma2rl.InputError, match=r"act\(observations, infos\)"):
        team.act(observations)


def test_a_team_made_after_the_reset_keeps_its_memory():
    observations, _ = (env := story()).reset()
    team = team_of(env)
    while env.agents:
        observations, *_ = env.step(team.act(observations))
    assert age(team) == 3


def test_another_environment_is_played_with_reset_and_not_silently_without():
    def play(team, env):
        observation, info = env.reset(seed=0)
        for _ in range(3):
            observation, *_, info = env.step(team.act(observation, info))

    team = team_of(given := gymnasium.make("CartPole-v1"))
    with pytest.warns(UserWarning, match=r"call team\.reset"):
        play(team, gymnasium.make("CartPole-v1"))
    for env in (given, gymnasium.make("CartPole-v1"), given):
        team.reset(0)
        play(team, env)
        assert age(team) == 3


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))]
)
def test_a_copy_of_the_environment_is_its_own_and_has_no_listener(copied):
    plain = set(vars(env := story())) | {"agents", "time"}
    team, reset = team_of(env), env.reset
    for _ in range(3):
        team_of(env)
    assert env.reset is reset
    observations, *_ = env.step(team.act(env.reset()[0]))
    (other := copied(env)).reset()
    team.act(observations)
    assert (set(vars(other)), other.time, env.time, age(team)) == (plain, 0, 1, 2)


def test_a_team_is_heard_through_a_writer_that_watches_and_after_it(tmp_path):
    def play():
        observations, _ = env.reset()
        for _ in range(3):
            observations, *_ = env.step(team.act(observations))
        assert age(team) == 3

    team = team_of(env := Trio())
    with ma2rl.EpisodeWriter(tmp_path) as writer:
        writer.watch(env)
        play()
        play()
    play()


def clock_game(masked=True):
    from jaxmarl.environments import spaces
    from jaxmarl.environments.multi_agent_env import MultiAgentEnv

    class Clock(MultiAgentEnv):
        """Three steps. Only the action that is the time is legal."""

        def __init__(self):
            super().__init__(1)
            self.agents, self.action_spaces = ["a"], {"a": spaces.Discrete(3)}

        def reset(self, key):
            return {"a": jnp.zeros(1)}, jnp.int32(0)

        def step_env(self, key, state, actions):
            dones = dict.fromkeys(["a", "__all__"], state == 2)
            return {"a": jnp.full(1, state + 1.0)}, state + 1, {"a": 0.0}, dones, {}

        if masked:

            def get_avail_actions(self, state):
                return {"a": jnp.arange(3) == state}

    return Clock()


def play_clock(team, reset, step):
    """An episode and a half, and then another."""
    played = []
    for steps in (5, 2):
        observations, state = reset(KEY)
        for _ in range(steps):
            actions = team.act(observations)
            played.append((age(team), int(actions["a"])))
            observations, state, *_ = step(KEY, state, actions)
    return map(list, zip(*played, strict=True))


@pytest.mark.parametrize("compiled", [lambda method: method, jax.jit])
@pytest.mark.parametrize("wrapped", [False, True])
def test_jaxmarls_own_resets_and_its_masks_are_heard(compiled, wrapped):
    from jaxmarl.wrappers.baselines import LogWrapper

    team = team_of(env := LogWrapper(clock_game()) if wrapped else clock_game())
    ages, actions = play_clock(team, compiled(env.reset), compiled(env.step))
    assert (ages, actions) == ([1, 2, 3, 1, 2, 1, 2], [0, 1, 2, 0, 1, 0, 1])


def test_jaxmarl_that_was_jitted_first_is_followed_and_unknown_masks_are_refused():
    env = clock_game(masked=False)
    methods = jax.jit(env.reset), jax.jit(env.step)
    ages, _ = play_clock(team_of(env), *methods)
    assert ages == [1, 2, 3, 1, 2, 1, 2]

    observations, _ = (env := clock_game()).reset(KEY)
    team = team_of(env)
    with pytest.raises(ma2rl.InputError, match="has action masks"):
        team.act(observations)
    assert team.act(observations, {"a": {"action_mask": np.array([0, 1, 0])}}) == {"a": 1}


def test_batches_and_training_make_no_calls_to_the_host():
    team = team_of(env := clock_game())
    batched = jax.jit(jax.vmap(jax.jit(env.step), (None, 0, None)))
    assert "callback" not in batched.lower(KEY, jnp.arange(4), {"a": 0}).as_text()
    trained = libraries.compiled("clock", env, Sides())
    assert "callback" not in jax.jit(trained.reset).lower(KEY).as_text()
    assert "callback" in jax.jit(env.reset).lower(KEY).as_text()
    del team


@pytest.mark.parametrize("whole", [True, False])
def test_jumanji_begins_episodes_by_its_timesteps(whole):
    from jumanji.environments import Snake
    from jumanji.wrappers import AutoResetWrapper

    team, ages = team_of(env := AutoResetWrapper(Snake(time_limit=2))), []
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    for steps in (3, 2):
        state, timestep = reset(jax.random.PRNGKey(steps))
        for _ in range(steps):
            state, timestep = step(state, team.act(timestep if whole else timestep.observation))
            ages.append(age(team))
    assert ages == [1, 2, 1, 1, 2]


@pytest.mark.parametrize("compiled", [lambda method: method, jax.jit])
def test_our_own_environment_is_followed_past_calls_that_belong_to_no_game(compiled):
    team, ages = team_of(env := make_env("spread:2")), []
    reset, observe, step = map(compiled, (env.reset, env.observe, env.step))
    for seed in range(2):
        state = reset(jax.random.key(seed))
        for _ in range(2):
            state, _ = step(KEY, state, team.act(observe(KEY, state)))
            reset(jax.random.key(9))  # As a loop that selects between both does
            ages.append(age(team))
    assert ages == [1, 2, 1, 2]


def test_a_filler_suits_any_space():
    own = spaces.Dict(push=spaces.Box(1, 3, (2,)), gear=spaces.Discrete(2, start=4))
    env = Trio()
    env.action_space = spaces.Tuple([own] * 3)
    whole = libraries.hosted("trio", env, Sides())
    whole.agents = []
    assert env.action_space.contains(whole.joined({}))
