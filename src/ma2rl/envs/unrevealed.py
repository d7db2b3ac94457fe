"""A built-in task as most simulators would give it, with no values for what an agent cannot see."""

import dataclasses

from jaxtyping import PRNGKeyArray

from ma2rl.core.players import Player
from ma2rl.core.types import Observation
from ma2rl.envs.base import Env, State
from ma2rl.envs.wrapping import Wrapped


class Unrevealed(Wrapped[State]):
    def changed(self, key: PRNGKeyArray, observation: Observation) -> Observation:
        return dataclasses.replace(observation, entities=observation.masked().entities)

    def against(self, opponent: Player) -> Env[State]:
        return Unrevealed(self.task.against(opponent))
