"""A built-in task as most simulators would give it, with no values for what an agent cannot see."""

import dataclasses
from typing import Any

from jaxtyping import PRNGKeyArray

from ma2rl.core.players import Player
from ma2rl.core.types import Observation, Outcome
from ma2rl.envs.base import Env, State


class Unrevealed(Env[State]):
    def __init__(self, task: Env[State]) -> None:
        self.task, self.layout, self.size = task, task.layout, task.size
        self.has_wins, self.resets_rarely = task.has_wins, task.resets_rarely
        self.rewards_by_agent, self.adaptation = task.rewards_by_agent, task.adaptation
        self.other_side = task.other_side

    def reset(self, key: PRNGKeyArray) -> State:
        return self.task.reset(key)

    def observe(self, key: PRNGKeyArray, state: State) -> Observation:
        observation = self.task.observe(key, state)
        return dataclasses.replace(observation, entities=observation.masked().entities)

    def step(self, key: PRNGKeyArray, state: State, actions: Any) -> tuple[State, Outcome]:
        return self.task.step(key, state, actions)

    def against(self, opponent: Player) -> Env[State]:
        return Unrevealed(self.task.against(opponent))
