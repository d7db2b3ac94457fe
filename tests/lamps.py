"""One small game in each library's interface.

Each of the agents sees a lamp, one of three, and is paid 1 for naming it. There are 5 steps.
"""

import fcntl
import tempfile

import numpy as np
from gymnasium import Env, spaces
from pettingzoo import AECEnv, ParallelEnv

STEPS = 5
SEEN, ACTED = spaces.Box(0, 1, (3,), np.float32), spaces.Discrete(3)


def name_it(agent, observation):
    """The best policy."""
    lamp = observation["observation"] if isinstance(observation, dict) else observation
    return int(np.argmax(lamp))


class Game:
    def __init__(self, n=2):
        self.n = n

    def begin(self, seed):
        self.rng, self.time = np.random.default_rng(seed), 0
        return self.look()

    def look(self):
        self.lamps = self.rng.integers(3, size=self.n)
        return list(np.eye(3, dtype=np.float32)[self.lamps])

    def play(self, actions):
        self.time += 1
        paid = (np.array(actions) == self.lamps).astype(float).tolist()
        return self.look(), paid, self.time == STEPS


class Parallel(ParallelEnv):
    """Its state grows with the team."""

    def __init__(self, n=2, render_mode=None):
        self.game, self.possible_agents = Game(n), [f"p{index}" for index in range(n)]
        self.metadata, self.render_mode = {"name": "lamps"}, render_mode

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return ACTED

    def state(self):
        return self.game.lamps.astype(np.float32)

    def named(self, values):
        return dict(zip(self.possible_agents, values, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return self.named(self.game.begin(seed)), {agent: {} for agent in self.agents}

    def step(self, actions):
        seen, paid, over = self.game.play([actions[agent] for agent in self.agents])
        self.agents = [] if over else self.agents
        flags = (dict.fromkeys(actions, each) for each in (over, False))
        return self.named(seen), self.named(paid), *flags, {agent: {} for agent in actions}

    def render(self):
        """A stripe for each lamp, in red, green or blue."""
        if self.render_mode == "rgb_array":
            return (255 * np.eye(3, dtype=np.uint8))[self.game.lamps][None]


class Masked(Parallel):
    """As in PettingZoo's tutorial, the space leaves out the mask. It forbids one wrong lamp."""

    def named(self, values):
        if np.ndim(values) == 1:
            return super().named(values)
        return super().named({"observation": x, "action_mask": np.roll(x, 1) == 0} for x in values)

    def step(self, actions):
        assert all(actions[a] != (x + 1) % 3 for a, x in zip(actions, self.game.lamps, strict=True))
        return super().step(actions)


class Lonely(Parallel):
    """A second copy in a process hangs, fails, or takes over the first one's game."""

    shared, lock_file, copies = Game(), tempfile.NamedTemporaryFile(), 0  # noqa: SIM115

    def __init__(self, how):
        super().__init__()
        Lonely.copies += 1
        if how == "hangs":
            self.lock = open(self.lock_file.name)  # noqa: PTH123, SIM115
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        assert how != "fails" or Lonely.copies == 1
        self.game = Lonely.shared

    def close(self):
        Lonely.copies -= 1
        vars(self).pop("lock", None)


class Turns(AECEnv):
    """An agent ends at its own last move, and its dead step comes at its next turn."""

    def __init__(self):
        self.metadata, self.possible_agents, self.render_mode = {"name": "turns"}, ["a", "b"], None

    observation_space, action_space = Parallel.observation_space, Parallel.action_space

    def observe(self, agent):
        return np.eye(3, dtype=np.float32)[self.lamps[agent]]

    def close(self):
        pass

    def reset(self, seed=None, options=None):
        self.rng, self.agents = np.random.default_rng(seed), self.possible_agents[:]
        for name, first in (("rewards", 0.0), ("_cumulative_rewards", 0.0), ("moves", 0)):
            setattr(self, name, dict.fromkeys(self.agents, first))
        self.terminations, self.truncations = ({"a": False, "b": False} for _ in range(2))
        self.infos, self.agent_selection = {"a": {}, "b": {}}, "a"
        self.lamps = dict(zip(self.agents, self.rng.integers(3, size=2), strict=True))

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[mover] = 0.0
        self._clear_rewards()
        self.rewards[mover] = float(action == self.lamps[mover])
        self._accumulate_rewards()
        self.lamps[mover], self.moves[mover] = self.rng.integers(3), self.moves[mover] + 1
        self.terminations[mover] = self.moves[mover] == STEPS
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]


def converted_turns():
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    return turn_based_aec_to_parallel(Turns())


class Team(Env):
    """Gymnasium's, with one reward. With `uneven`, an episode may end a step or two early."""

    def __init__(self, n=2, uneven=False):
        self.game, self.uneven = Game(n), uneven
        self.observation_space, self.action_space = (
            spaces.Tuple([SEEN] * n),
            spaces.Tuple([ACTED] * n),
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.length = STEPS - self.uneven * self.np_random.integers(3)
        return tuple(self.game.begin(self.np_random.integers(1000))), {}

    def step(self, actions):
        seen, paid, _ = self.game.play(actions)
        return (
            tuple(seen),
            sum(paid),
            False,
            self.game.time == self.length,
            {"time": self.game.time},
        )


def vector(copies=4, mode="NextStep", wrapped=False, processes=False, **options):
    from gymnasium import vector as vectors

    kind = vectors.AsyncVectorEnv if processes else vectors.SyncVectorEnv
    more = {"context": "spawn"} if processes else {}
    made = kind([lambda: Team(**options)] * copies, autoreset_mode=mode, **more)
    return vectors.VectorWrapper(made) if wrapped else made


def supersuit(copies=4, n=2):
    import supersuit as ss

    one = ss.pettingzoo_env_to_vec_env_v1(Parallel(n))
    return ss.concat_vec_envs_v1(one, copies) if copies > 1 else one


class Lists:
    """The old interface with no base class, and with spaces in plain lists."""

    def __init__(self):
        self.game, self.observation_space, self.action_space = Game(), [SEEN] * 2, [ACTED] * 2

    def seed(self, seed):
        self.latest_seed = seed

    def reset(self):
        return self.game.begin(self.latest_seed)

    def step(self, actions):
        assert isinstance(actions, list)
        seen, paid, over = self.game.play(actions)
        return seen, paid, [over] * 2, {}


def old_gym():
    import gym

    class OldLamps(Lists, gym.Env):
        def __init__(self):
            super().__init__()
            self.observation_space = gym.spaces.Tuple([gym.spaces.Box(0, 1, (3,))] * 2)
            self.action_space = gym.spaces.Tuple([gym.spaces.Discrete(3)] * 2)

    return OldLamps()


class PyMarl:
    def __init__(self):
        self.game = Game()

    def get_env_info(self):
        return {"obs_shape": 3, "n_actions": 3, "n_agents": 2, "episode_limit": STEPS}

    def reset(self):
        self.seen = self.game.begin(np.random.randint(1000))  # noqa: NPY002

    def step(self, actions):
        assert all(mask[x] for mask, x in zip(self.get_avail_actions(), actions, strict=True))
        self.seen, paid, over = self.game.play(actions)
        return sum(paid), over, {"battle_won": sum(paid) == 2, "episode_limit": over}

    def get_obs(self):
        return self.seen

    def get_state(self):
        return np.concatenate(self.seen)

    def get_avail_actions(self):
        return [np.roll(each, 1) == 0 for each in self.seen]


def rllib(style="by agent", in_turns=False):
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class RayLamps(MultiAgentEnv):
        def __init__(self):
            super().__init__()
            self.game, self.names = Game(), ["north", "south"]
            seen, acted = dict.fromkeys(self.names, SEEN), dict.fromkeys(self.names, ACTED)
            if style == "by agent":
                self.agents = self.possible_agents = self.names
                self.observation_spaces, self.action_spaces = seen, acted
            elif style == "dict":
                self.observation_space, self.action_space = spaces.Dict(seen), spaces.Dict(acted)
            else:
                self.observation_space, self.action_space = SEEN, ACTED

        def told(self):
            self.movers = [self.names[len(self.chosen)]] if in_turns else self.names
            return {name: self.seen[self.names.index(name)] for name in self.movers}

        def reset(self, *, seed=None, options=None):
            self.seen, self.chosen = self.game.begin(seed), []
            return self.told(), {}

        def step(self, actions):
            assert list(actions) == self.movers
            self.chosen, paid, over = [*self.chosen, *actions.values()], {}, False
            if len(self.chosen) == 2:
                (self.seen, paid, over), self.chosen = self.game.play(self.chosen), []
                paid = dict(zip(self.names, paid, strict=True))
            return self.told(), paid, {"__all__": over}, {"__all__": False}, {}

    return RayLamps()


class Echo(Parallel):
    """Every step pays the numbers in its options, added up."""

    def __init__(self, items=(), config=None):
        super().__init__()
        self.pay = sum(items) + (config or {}).get("inner", {}).get("pay", 0)

    def step(self, actions):
        seen, paid, *rest = super().step(actions)
        return seen, dict.fromkeys(paid, self.pay), *rest
