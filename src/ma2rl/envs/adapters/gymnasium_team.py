"""An environment of Gymnasium, the old Gym or PyMARL, with a `ParallelEnv`'s interface."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ma2rl.core.errors import InputError
from ma2rl.core.spaces import as_space
from ma2rl.envs.adapters.dialects import Dialect
from ma2rl.envs.adapters.gymnasium_state import GlobalState, attribute
from ma2rl.envs.adapters.observation_spaces import LEAVES, kind_of
from ma2rl.envs.adapters.reader import ByAgent, filler, is_mapping
from ma2rl.envs.adapters.rllib import EVERYONE
from ma2rl.envs.adapters.team_actions import Agent

# As sb3-contrib and EPyMARL name them.
MASK_METHODS = ("action_masks", "get_avail_actions")
AGENT_KEY = re.compile(r"((agent|player)[-_ ]?)?\d+", re.IGNORECASE)


def team_keys(observed: Any, acted: Any) -> dict[Agent, Any]:
    """Each agent's place in a team's spaces: Tuples of one length, or Dicts by agent.

    Any other spaces are one agent's, and give none.
    """
    if kind_of(observed) == kind_of(acted) == "Tuple" and len(observed) == len(acted):
        return {f"agent_{index}": index for index in range(len(acted))}
    if is_mapping(observed) and is_mapping(acted) and set(observed) == set(acted):
        # One robot may observe and move an "arm" and a "base".
        return (
            {key: key for key in acted} if all(AGENT_KEY.fullmatch(str(x)) for x in acted) else {}
        )
    return {}


class GymnasiumTeam:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect, self.library, self._task = dialect, dialect.library, dialect.task
        self._env = env = dialect.env
        observed, acted = dialect.spaces()
        keys = team_keys(observed, acted)
        self._is_team, self._is_keyed = bool(keys), bool(keys) and is_mapping(acted)
        self._takes_lists = self.library != "Gymnasium" or isinstance(acted, list)
        self.agents = self.possible_agents = [*keys] or ["agent_0"]
        self.observation_space = lambda agent: observed[keys[agent]] if keys else observed
        self.action_space = lambda agent: acted[keys[agent]] if keys else acted
        name = type(getattr(env, "unwrapped", env)).__name__
        self.metadata = {**(getattr(env, "metadata", None) or {}), "name": name}
        self.close, self.render = getattr(env, "close", lambda: None), getattr(env, "render", None)
        self._masks = next(filter(callable, (attribute(env, name) for name in MASK_METHODS)), None)
        self.state = GlobalState(env)
        self._latest: tuple[ByAgent, ByAgent] = {}, {}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self.agents = self.possible_agents
        return self.named(*self.dialect.after_reset(self.dialect.reset(seed, options)))

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        answer = self._env.step(self.joined(actions))
        observation, reward, terminated, truncated, info = self.dialect.after_step(answer)
        acted = self.agents
        if self._is_team and not (_is_listed(reward) or is_mapping(reward)):
            # The team's, and so the sum of theirs.
            reward = [reward / len(acted)] * len(self.possible_agents)
        told = self.by_agent("reward", reward), self.flags(terminated), self.flags(truncated)
        if self._some_ended:  # What a list holds for those is void.
            told = tuple({agent: each.get(agent) for agent in acted} for each in told)  # type: ignore[assignment]
        rewards, terminated, truncated = told
        if any(terminated.values()) or any(truncated.values()):
            self.agents = [agent for agent in acted if not (terminated[agent] or truncated[agent])]
        observations, infos = self.named(observation, info)
        return observations, rewards, terminated, truncated, infos

    @property
    def _some_ended(self) -> bool:
        return len(self.agents) < len(self.possible_agents)

    def flags(self, given: Any) -> dict[Agent, bool]:
        """From a flag for each agent, or one for the team."""
        agents = self.possible_agents
        if isinstance(given, (bool, np.bool_)):
            return dict.fromkeys(agents, bool(given))
        if is_mapping(given):
            return {agent: bool(given.get(agent) or given.get(EVERYONE)) for agent in agents}
        if _is_listed(given) and len(given) == len(agents):
            return {agent: bool(np.all(flag)) for agent, flag in zip(agents, given, strict=True)}
        return dict.fromkeys(agents, bool(np.all(given)))

    def named(self, observation: Any, info: Any) -> tuple[ByAgent, ByAgent]:
        """Observations and infos by agent."""
        self.count(observation)
        info, personal = self._split(info)
        own = {name: values for name, values in info.items() if self._is_by_agent(values)}
        infos: dict[Agent, Any] = {a: {**info, **personal.get(a, {})} for a in self.possible_agents}
        for name, values in own.items():
            for each, value in zip(infos.values(), values, strict=True):
                each[name] = value
        masks = info.get("action_mask")
        if masks is None and self._masks:
            masks = self._masks()
        observations = self.by_agent("observation", observation)
        if masks is not None:
            for agent, mask in self.by_agent("action mask", masks).items():
                infos[agent]["action_mask"] = mask
        self._latest = observations, infos
        return self._latest

    def count(self, observation: Any) -> None:
        """Sample Factory's teams declare one agent's spaces, so only a list of these shows one."""
        if self._is_team or not isinstance(observation, list | tuple) or not observation:
            return
        space = self.observation_space("agent_0")
        if kind_of(space) == "Dict" or (
            kind_of(space) in LEAVES and np.shape(observation)[1:] == space.shape
        ):
            self._is_team = self._takes_lists = True
            self.possible_agents[:] = [f"agent_{index}" for index in range(len(observation))]
            self.agents = self.possible_agents

    def _split(self, info: Any) -> tuple[ByAgent, ByAgent]:
        """What is for everyone, and any agent's own info."""
        agents = self.possible_agents
        if not is_mapping(info):
            listed = _is_listed(info) and len(info) == len(agents) and all(map(is_mapping, info))
            return {}, dict(zip(agents, info, strict=True)) if listed else {}
        return info, {agent: info[agent] for agent in agents if is_mapping(info.get(agent))}

    def joined(self, actions: ByAgent) -> Any:
        """As the environment takes them."""
        if self._some_ended:
            actions = self.filled(actions, self.possible_agents)
        in_order = [actions[agent] for agent in self.possible_agents]
        if not self._is_team:
            return in_order[0]
        if self._is_keyed:
            return dict(zip(self.possible_agents, in_order, strict=True))
        return in_order if self._takes_lists else tuple(in_order)

    def filled(self, actions: ByAgent, agents: Sequence[Agent]) -> dict[Agent, Any]:
        """The environment still needs an action of each agent that has ended."""
        acting = set(self.agents)
        return {a: actions[a] if a in acting else self._filler(a) for a in agents}

    def _filler(self, agent: Agent) -> Any:
        return filler(as_space(self.action_space(agent)), agent, *self._latest)

    def _is_by_agent(self, values: Any) -> bool:
        """Whether an entry of an info holds one number for each agent."""
        if not isinstance(values, list | tuple) and getattr(values, "ndim", 0) != 1:
            return False
        return len(values) == len(self.possible_agents) and all(
            isinstance(each, numbers.Real) or getattr(each, "shape", None) == () for each in values
        )

    def by_agent(self, what: str, given: Any) -> dict[Agent, Any]:
        agents, values = self.possible_agents, given if self._is_team else [given]
        if self._is_keyed and is_mapping(given):  # It may leave out an agent that has ended.
            return {agent: given[agent] for agent in agents if agent in given}
        if not _is_listed(values) or len(values) != len(agents):
            raise InputError(
                f"{self._task} has spaces for a team of {len(agents)}, "
                f"so it needs one {what} for each."
            )
        return dict(zip(agents, values, strict=True))


def _is_listed(value: Any) -> bool:
    return isinstance(value, (tuple, list, Sequence)) or bool(getattr(value, "ndim", 0))
