"""A built-in task whose observations are changed, and nothing else."""

import abc
from typing import Any

from jaxtyping import Array, Int, PRNGKeyArray

from ma2rl.core.types import Observation, Outcome
from ma2rl.envs.base import Board, Env, State


class Wrapped(Env[State]):
    def __init__(self, task: Env[State]) -> None:
        self.task, self.layout, self.size = task, task.layout, task.size
        self.has_wins, self.resets_rarely = task.has_wins, task.resets_rarely
        self.rewards_by_agent, self.adaptation = task.rewards_by_agent, task.adaptation
        self.other_side, self.gives_credit = task.other_side, task.gives_credit
        self.finds_neighbours, self.gives_places = task.finds_neighbours, task.gives_places

    @abc.abstractmethod
    def changed(self, key: PRNGKeyArray, observation: Observation) -> Observation: ...

    def reset(self, key: PRNGKeyArray) -> State:
        return self.task.reset(key)

    def observe(self, key: PRNGKeyArray, state: State) -> Observation:
        return self.changed(key, self.task.observe(key, state))

    def observe_near(self, key: PRNGKeyArray, state: State, rows: int) -> Observation:
        return self.changed(key, self.task.observe_near(key, state, rows))

    def step(self, key: PRNGKeyArray, state: State, actions: Any) -> tuple[State, Outcome]:
        return self.task.step(key, state, actions)

    def enemy_targets(self, state: State) -> Int[Array, " target"] | None:
        return self.task.enemy_targets(state)

    def board(self, state: State) -> Board | None:
        return self.task.board(state)
