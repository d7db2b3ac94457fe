"""The seam between whatever wants episodes and wherever they run: compiled, or in workers."""

import abc
import dataclasses
from collections.abc import Generator
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from ma2rl.backend.keys import Stream, key_data
from ma2rl.core.errors import InputError
from ma2rl.core.network import Output
from ma2rl.core.players import Player
from ma2rl.core.types import Decision, Outcome, Rollout
from ma2rl.envs.base import Board
from ma2rl.play.acting import Actor

MAX_EPISODE_STEPS = 100_000


class Step(eqx.Module):
    """All that training keeps of a step, and what only a replay shows."""

    kept: Rollout
    output: Output | None
    enemy_targets: Int[Array, "*batch target"] | None = None
    boards: tuple[Board | None, Board | None] = (None, None)
    """Before the step, and after it."""


class Results(NamedTuple):
    """Steps of several episodes, in NumPy arrays under one axis."""

    episode: Int[np.ndarray, " step"]
    members: Bool[np.ndarray, "step agent"]
    outcome: Outcome


Kept = tuple[Int[np.ndarray, " step"], Rollout]
"""Each step's episode, and the steps: with the actions meant, and no memory, noise or `info`."""


class Source(abc.ABC):
    """Plays one task's episodes. Each has its own key and is played to its end."""

    @abc.abstractmethod
    def results(self, player: Player, episodes: int, seed: int) -> Generator[Results, None, None]:
        """Every step of every episode once, many at a time."""

    @abc.abstractmethod
    def steps(self, player: Player, episodes: int, seed: int) -> Generator[Step, None, None]:
        """The same episodes one after another, whole, in NumPy arrays."""

    @abc.abstractmethod
    def experience(self, player: Player, episodes: range, seed: int) -> Generator[Kept, None, None]:
        """As `results`, with all that can be learned from, and few episodes under way at once."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stop any simulators. They start again if they are needed."""


class Behaviour(NamedTuple):
    """How one rollout is played."""

    actor: Actor
    opponent: Actor | None = None
    """It replaces the task's own, and must have its shapes."""
    perturbation: Float[Array, "env agent score"] | None = None
    abandon: Bool[Array, " env"] | None = None
    """The episodes that start again after it."""


class Collector(abc.ABC):
    """Makes one task's rollouts on the host. Its arguments have a leading seed axis."""

    @abc.abstractmethod
    def initial_state(self, actor: Actor, envs: int) -> Any:
        """For one seed, what a checkpoint keeps of the episodes under way."""

    @abc.abstractmethod
    def compile(self, behaviour: Behaviour, state: Any, keys: np.ndarray) -> Rollout:
        """Get ready, and give a rollout's shapes."""

    @abc.abstractmethod
    def __call__(
        self, behaviour: Behaviour, state: Any, keys: UInt32[np.ndarray, "seed env 2"]
    ) -> tuple[Any, Rollout]:
        """Advance every episode by a horizon. Leaves come under the axes `seed time env`."""


def bare(rollout: Rollout, player: Player) -> Rollout:
    decision = Decision(
        None, None, player.meant(rollout.decision), rollout.decision.log_probability
    )
    return dataclasses.replace(rollout.reporting({}), decision=decision)


def episode_keys(seed: int, episodes: int) -> np.ndarray:
    return key_data(seed, Stream.EVALUATION, count=episodes)


def never_ended(task: str) -> InputError:
    return InputError(
        f"An episode of {task} has not ended after {MAX_EPISODE_STEPS:,} steps, "
        "so it cannot be scored. Truncate episodes at a time limit."
    )
