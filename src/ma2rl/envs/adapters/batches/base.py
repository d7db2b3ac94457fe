"""What a library's batch must do. Arrays have the axis `copy` first."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ma2rl.core.trees import take
from ma2rl.envs.adapters.reader import ByAgent
from ma2rl.envs.adapters.team_actions import Agent

MAX_COPIES = 65_536

Seeds = Int[np.ndarray, " copy"]
Flags = Bool[np.ndarray, "copy #agent"]


class Seen(NamedTuple):
    observations: ByAgent
    infos: Callable[[int], ByAgent]
    """One copy's. Most steps need none, so they are split only on demand."""

    def of_copy(self, copy: int) -> tuple[ByAgent, ByAgent]:
        return {agent: take(x, copy) for agent, x in self.observations.items()}, self.infos(copy)


class Stepped(NamedTuple):
    seen: Seen
    """Before any reset."""
    rewards: Float[np.ndarray, "copy agent"]
    terminated: Flags
    truncated: Flags


class BatchedEnv(abc.ABC):
    """It describes its agents as a `ParallelEnv` does. All of them begin every episode."""

    library: str
    env: Any
    copies: int
    restarts: bool
    """Whether `restart` also works on a copy whose episode has not ended."""
    metadata: Mapping[str, Any]
    observation_spaces: ByAgent
    action_spaces: ByAgent
    """Of one copy."""

    @property
    def agents(self) -> list[Agent]:
        return list(self.action_spaces)

    possible_agents = agents

    def observation_space(self, agent: Agent) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: Agent) -> Any:
        return self.action_spaces[agent]

    @abc.abstractmethod
    def reset(self, seeds: Seeds) -> Seen:
        """A library that takes one seed for all gets the first."""

    @abc.abstractmethod
    def step(self, actions: ByAgent) -> Stepped: ...

    @abc.abstractmethod
    def restart(self, ended: Bool[np.ndarray, " copy"], seeds: Seeds) -> Seen | None:
        """Begin those copies' next episodes. None if their next step does so, and nothing else."""

    @abc.abstractmethod
    def render(self) -> Any:
        """Of the first copy."""

    def close(self) -> None:
        self.env.close()


def with_finals(observations: Any, finals: Mapping[int, Any]) -> Any:
    """A batch of observations with some replaced, for a library that has already reset those."""
    if not finals:
        return observations
    if isinstance(observations, Mapping):
        parts = observations.items()
        return {key: with_finals(x, {i: y[key] for i, y in finals.items()}) for key, x in parts}
    if isinstance(observations, tuple):
        places = enumerate(observations)
        return tuple(with_finals(x, {i: y[at] for i, y in finals.items()}) for at, x in places)
    patched = np.array(observations)
    patched[list(finals)] = list(finals.values())
    return patched
