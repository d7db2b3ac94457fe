"""The environment type for simulators that run on the host, outside compiled code."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ma2rl.core.bots import Bot, BotFunction
from ma2rl.core.types import Layout, Observation, Outcome, Size
from ma2rl.envs.base import Adaptation

# Seeds fit an int32, which is all that some simulators take.
SEED_LIMIT = 2**31
NO_EPISODE = -1

Heartbeat = Callable[[], None]
"""Called whenever a simulator has answered, to show that it has not stalled."""
Reports = dict[int, dict[str, Any]]
"""By copy, the numbers that an episode gave as it ended."""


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

    def ask(self, function: BotFunction) -> np.ndarray | None:
        """The codes of what a user's function does now. None if it is to read entity rows."""
        return None

    def render(self) -> Any:
        """What the simulator's own `render()` gives."""
        return None

    def winners(self) -> np.ndarray | None:
        """Of the episode, if the simulator tells each agent whether it won."""
        return None

    def agent_name(self, index: int) -> str:
        return f"agent {index}"

    def take_breaches(self) -> list[Breach]:
        """Faults in its last answer that the arrays no longer show."""
        return []


class VectorSimulator(abc.ABC):
    """Copies of a simulator that step together: one by one, as a library's batch, or in workers."""

    records: np.ndarray
    """Each copy's latest answer, of `step_dtype`. The next call overwrites it."""

    @abc.abstractmethod
    def advance(
        self,
        actions: Float[np.ndarray, "copy agent *code"],
        seeds: Int[np.ndarray, " copy"],
        abandon: Bool[np.ndarray, " copy"],
    ) -> Reports:
        """A copy in an episode steps, to `outcome` and `successor`.

        If it then has no episode, or is to `abandon` it, it begins one from its seed, or stands
        idle on `NO_EPISODE`. `next` is what it must act on.
        """

    @abc.abstractmethod
    def close(self) -> None: ...

    def face(self, weights: Sequence[Sequence[np.ndarray]]) -> None:
        """From its next step, each copy's opponent has those leaves. All must have begun."""
        raise NotImplementedError


@dataclass(frozen=True)
class Batching:
    """How a simulator that is already batched runs as one."""

    copies: int
    restarts: bool
    """Whether a copy can abandon its episode."""
    start: Callable[["HostEnv", np.ndarray, Heartbeat], VectorSimulator]
    """Takes records for at most that many."""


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
    start_rendering: Callable[[], Simulator] | None = None
    """For a copy that draws itself."""
    batching: Batching | None = None
    gives_places: bool = False
    """Whether observations have `places`."""
    exclusive: bool = False
    """Whether a process can hold only one copy."""
    script: Bot | None = None
    """A user's function that plays the team."""
    own_scripts: Mapping[str, Callable[[], Simulator]] = field(default_factory=dict, hash=False)
    """By a script's name, for a copy that plays the team itself and ignores actions."""
