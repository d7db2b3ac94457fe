"""A built-in task in which each agent sees all that its team sees: a baseline for messages."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ma2rl.core.players import Player
from ma2rl.core.types import Observation
from ma2rl.envs.base import Env, State, own_row_first
from ma2rl.envs.wrapping import Wrapped


class SharedSight(Wrapped[State]):
    """For a task whose rows are in the order of `own_row_first`."""

    def __init__(self, task: Env[State]) -> None:
        super().__init__(task)
        self.finds_neighbours = False

    def changed(self, key: PRNGKeyArray, observation: Observation) -> Observation:
        order, alive = own_row_first(*observation.visible.shape), observation.alive[:, None]
        by_entity = jnp.take_along_axis(observation.visible & alive, np.argsort(order), axis=1)
        return replace(observation, visible=by_entity.any(0)[order] & observation.present & alive)

    def observe_near(self, key: PRNGKeyArray, state: State, rows: int) -> Observation:
        return self.observe(key, state)

    def against(self, opponent: Player) -> Env[State]:
        return SharedSight(self.task.against(opponent))
