"""Gymnasium's environments and PettingZoo's turn-based ones, with a `ParallelEnv`'s interface."""

import contextlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ma2rl.core.errors import InputError
from ma2rl.core.nested_masks import flat_mask
from ma2rl.core.spaces import as_space, decode, random_code
from ma2rl.core.user_code import kinds_of
from ma2rl.envs.adapters.gymnasium_state import GlobalState
from ma2rl.envs.adapters.reader import ByAgent, plain
from ma2rl.envs.adapters.team_actions import Agent
from ma2rl.envs.adapters.turns import InTurns

# As sb3-contrib and EPyMARL name them.
MASK_METHODS = ("action_masks", "get_avail_actions")


def is_turn_based(env: Any) -> bool:
    return hasattr(type(env), "agent_iter")  # A wrapper passes on any name, and its type does not.


def as_parallel(task: str, env: Any) -> Any:
    if is_turn_based(env):
        return InTurns(task, env)
    if "gymnasium.Env" in kinds_of(env):
        return GymnasiumTeam(task, env)
    if "gymnasium.VectorEnv" in kinds_of(env):
        raise InputError(f"{task} makes a vector environment. Make one: ma2rl runs the copies.")
    if not all(callable(getattr(env, name, None)) for name in ("reset", "step", "action_space")):
        raise InputError(
            f"{task} makes an object of type {type(env).__name__}. A factory must return an "
            "environment of PettingZoo, Gymnasium, JaxMARL or Jumanji, or a ma2rl.Env."
        )
    return env


class GymnasiumTeam:
    """Tuples of one length are a team's spaces, as in EPyMARL. Any others are one agent's."""

    def __init__(self, task: str, env: Any) -> None:
        from gymnasium.spaces import Tuple

        self._task, self._env = task, env
        observed, acted = env.observation_space, env.action_space
        self._is_team = isinstance(observed, Tuple) and isinstance(acted, Tuple)
        self._is_team = self._is_team and len(observed) == len(acted)
        count = len(acted) if self._is_team else 1
        self.agents = self.possible_agents = [f"agent_{index}" for index in range(count)]
        self.observation_space = self.by_agent("observation space", observed).__getitem__
        self.action_space = self.by_agent("action space", acted).__getitem__
        self.metadata = {**env.metadata, "name": type(env.unwrapped).__name__}
        self.close, self.is_gymnasium = env.close, True
        self._masks = _method(env, MASK_METHODS)
        self.state = GlobalState(env)
        self._latest_masks: dict[Agent, Any] = {}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self.agents = self.possible_agents
        answer = self._env.reset(seed=seed, **({} if options is None else {"options": options}))
        return self.named(*self._parts("reset", answer, "observation, info"))

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        answer = self._env.step(self.joined(actions))
        names = "observation, reward, terminated, truncated, info"
        observation, reward, *flags, info = self._parts("step", answer, names)
        acted = self.agents
        if self._is_team and not _is_listed(reward):  # The team's, and so the sum of theirs.
            reward = [reward / len(acted)] * len(self.possible_agents)
        # A tuple has a place for an agent that has ended, and what is in it means nothing.
        by_agent = self.by_agent("reward", reward), *map(self.flags, flags)
        rewards, terminated, truncated = ({a: each[a] for a in acted} for each in by_agent)
        self.agents = [agent for agent in acted if not (terminated[agent] or truncated[agent])]
        observations, infos = self.named(observation, info)
        return observations, rewards, terminated, truncated, infos

    def flags(self, given: Any) -> dict[Agent, bool]:
        """From a flag for each agent, or one for the team."""
        agents = self.possible_agents
        if _is_listed(given) and len(given) == len(agents):
            return {agent: bool(np.all(flag)) for agent, flag in zip(agents, given, strict=True)}
        return dict.fromkeys(agents, bool(np.all(given)))

    def named(self, observation: Any, info: Any) -> tuple[ByAgent, ByAgent]:
        """Observations and infos by agent."""
        info = info if isinstance(info, Mapping) else {}
        own = {name: values for name, values in info.items() if self._is_by_agent(values)}
        infos: dict[Agent, Any] = {
            agent: {**info, **{name: values[index] for name, values in own.items()}}
            for index, agent in enumerate(self.possible_agents)
        }
        masks = info.get("action_mask")
        if masks is None and self._masks:
            masks = self._masks()
        observations = self.by_agent("observation", observation)
        self._latest_masks = {} if masks is None else self.by_agent("action mask", masks)
        for agent, mask in self._latest_masks.items():
            infos[agent]["action_mask"] = mask
        self._latest_masks |= {
            agent: each["action_mask"]
            for agent, each in observations.items()
            if isinstance(each, Mapping) and "action_mask" in each
        }
        return observations, infos

    def joined(self, actions: ByAgent) -> Any:
        """As the environment takes them."""
        in_order = tuple(self.filled(actions, self.possible_agents).values())
        return in_order if self._is_team else in_order[0]

    def filled(self, actions: ByAgent, agents: Sequence[Agent]) -> dict[Agent, Any]:
        """The environment still needs an action of each agent that has ended."""
        acting = set(self.agents)
        return {a: actions[a] if a in acting else self._filler(a) for a in agents}

    def _filler(self, agent: Agent) -> Any:
        """The first legal option of each choice, and the middle of each range."""
        space = as_space(self.action_space(agent))
        legal = flat_mask(space, None)
        with contextlib.suppress(ValueError):  # Nothing vouches for such an agent's mask.
            legal = flat_mask(space, self._latest_masks.get(agent))
        code = random_code(space, legal[None], lambda shape: np.full(shape, 0.5))
        return jax.tree.map(lambda part: plain(part[0, ...]), decode(space, code))

    def _is_by_agent(self, values: Any) -> bool:
        """Whether an entry of an info holds one number for each agent."""
        if not isinstance(values, list | tuple) and getattr(values, "ndim", 0) != 1:
            return False
        return len(values) == len(self.possible_agents) and all(
            isinstance(each, numbers.Real) or getattr(each, "shape", None) == () for each in values
        )

    def by_agent(self, what: str, given: Any) -> dict[Agent, Any]:
        agents, values = self.possible_agents, given if self._is_team else [given]
        if not _is_listed(values) or len(values) != len(agents):
            raise InputError(
                f"{self._task} has Tuple spaces for a team of {len(agents)}, "
                f"so it needs one {what} for each."
            )
        return dict(zip(agents, values, strict=True))

    def _parts(self, method: str, answer: Any, names: str) -> Any:
        if not isinstance(answer, tuple) or len(answer) != len(names.split()):
            raise InputError(f"In {self._task}, {method}() must return {names}.")
        return answer


def _is_listed(value: Any) -> bool:
    return isinstance(value, Sequence) or bool(getattr(value, "ndim", 0))


def _method(env: Any, names: Sequence[str]) -> Any:
    found = (env.get_wrapper_attr(name) for name in names if env.has_wrapper_attr(name))
    return next(filter(callable, found), None)
