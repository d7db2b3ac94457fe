"""A built-in task as a sensor would give it, with its rows in a new order at every step."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from ma2rl.core.players import Player
from ma2rl.core.types import Observation
from ma2rl.envs.base import Env, State, own_row_first
from ma2rl.envs.wrapping import Wrapped


class Shuffled(Wrapped[State]):
    def __init__(self, task: Env[State], *, ids: bool) -> None:
        super().__init__(task)
        self.layout = replace(task.layout, row_order="ids" if ids else "any")

    def changed(self, key: PRNGKeyArray, observation: Observation) -> Observation:
        draws = jax.random.uniform(jax.random.fold_in(key, 1), observation.visible.shape)
        order = jnp.argsort(draws.at[:, 0].set(-1))
        given = own_row_first(*order.shape) if observation.ids is None else observation.ids
        entities, visible, present, ids = jax.tree.map(
            lambda rows: jax.vmap(lambda own, picks: own[picks])(rows, order),
            (observation.entities, observation.visible, observation.present, jnp.asarray(given)),
        )
        return replace(
            observation,
            entities=entities,
            visible=visible,
            present=present,
            target_rows=jnp.take_along_axis(jnp.argsort(order), observation.target_rows, axis=1),
            ids=None if self.layout.row_order == "any" else ids,
        )

    def against(self, opponent: Player) -> Env[State]:
        return Shuffled(self.task.against(opponent), ids=self.layout.row_order == "ids")
