"""The environment type for simulators that run on the host, outside compiled code."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ma2rl.core.types import Layout, Observation, Outcome, Size
from ma2rl.envs.base import Adaptation


@dataclass(frozen=True)
class Breach:
    """One way in which a simulator's answer breaks the contract."""

    agent: str | None
    problem: str
    fix: str


class Simulator(abc.ABC):
    """One live copy of a simulator. Its observations and outcomes hold NumPy arrays."""

    @abc.abstractmethod
    def reset(self, seed: int) -> Observation: ...

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> tuple[Observation, Outcome]:
        """Takes each agent's code. After the last step, the observation is of the final state."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def face(self, weights: Sequence[np.ndarray]) -> None:
        """Give the opponent these leaves. Only for two sides."""
        raise NotImplementedError

    def winners(self) -> np.ndarray | None:
        """Of the episode, if the simulator tells each agent whether it won."""
        return None

    def agent_name(self, index: int) -> str:
        return f"agent {index}"

    def take_breaches(self) -> list[Breach]:
        """Faults in its last answer that the arrays no longer show."""
        return []


@dataclass(frozen=True)
class HostEnv:
    """A task's shapes, and a way to start copies of its simulator in any process."""

    layout: Layout
    size: Size
    has_wins: bool
    start: Callable[[], Simulator]
    task: str = "The task"
    """Its name in messages, which `make_env` fills in."""
    rewards_by_agent: bool = False
    adaptation: Adaptation = field(default_factory=Adaptation)
