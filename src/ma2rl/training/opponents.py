"""From a run's `team` and `opponent` to the tasks that it plays."""

import functools
from collections.abc import Callable
from typing import Protocol

from ma2rl.core.bots import Bot
from ma2rl.core.errors import InputError
from ma2rl.core.players import Player
from ma2rl.core.settings import RunSettings
from ma2rl.core.types import Layout, Size
from ma2rl.envs import AnyEnv, make_env
from ma2rl.envs.adapters.sides import Sides, at_random
from ma2rl.play.scripts import SCRIPT_PREFIX
from ma2rl.store import Policy, load_policy

TaskOpener = Callable[[str, RunSettings, Sides], AnyEnv]


class EnvMaker(Protocol):
    def __call__(self, task: str, /, *, itself: Policy | None = None) -> AnyEnv:
        """As `Opener`."""


class Opener:
    """Opens a run's tasks, each once."""

    def __init__(self, run: RunSettings, open_task: TaskOpener = make_env) -> None:
        self._run, self._open_task = run, open_task
        self._opened: dict[str, AnyEnv] = {}

    def __call__(self, task: str, /, *, itself: Policy | None = None) -> AnyEnv:
        """`itself` is the policy that `--opponent self` means."""
        if itself is not None and self._run.self_play:
            sides = Sides(self._run.team, functools.partial(_sampling, "self", itself))
            return self._open_task(task, self._run, sides)
        if task not in self._opened:
            self._opened[task] = self.afresh(task)
        return self._opened[task]

    def afresh(self, task: str) -> AnyEnv:
        return self._open_task(task, self._run, self._sides)

    @functools.cached_property
    def _sides(self) -> Sides:
        return find_sides(self._run)


def find_sides(run: RunSettings) -> Sides:
    """For self-play, those of the task's default opponent: there is no policy yet."""
    name = run.opponent
    if not name or run.self_play:
        return Sides(run.team)
    if name == f"{SCRIPT_PREFIX}random":
        return Sides(run.team, at_random)
    if name.startswith(SCRIPT_PREFIX):
        raise InputError(
            f"{name} cannot be an opponent. Use a policy, self, file.py:NAME or scripted:random."
        )
    return Sides(run.team, Bot.named(name) or functools.partial(_sampling, name, load_policy(name)))


def opponent_policy(run: RunSettings) -> Policy | None:
    name = run.opponent
    stored = name and not (run.self_play or name.startswith(SCRIPT_PREFIX) or Bot.named(name))
    return load_policy(name) if stored else None


def _sampling(name: str, policy: Policy, layout: Layout, size: Size) -> Player:
    """As it played in training: a greedy opponent would be one pattern to learn by heart."""
    return policy.fitted_to(f"The side that {name} is to play", layout, size).actor(sample=True)
