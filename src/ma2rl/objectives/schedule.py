"""What each gradient step of an update learns from."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from ma2rl.backend.slices import slice_count
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import take
from ma2rl.objectives.base import Batch, Recipe
from ma2rl.objectives.squads import Squads, draw_squads


class Share(NamedTuple):
    """One slice of one minibatch."""

    chunks: Int[Array, " chunk"]
    squads: list[Squads | None]
    """By group, under the axes `chunk task`. None where the whole team learns."""
    keys: PRNGKeyArray
    """By group."""


def schedule(recipe: Recipe, batches: Sequence[Batch], key: PRNGKeyArray) -> Share:
    """Under the axes `gradient_step slice`. The batches have the axes `time chunk task`."""
    settings, (order_key, loss_key) = recipe.settings, jax.random.split(key)
    order = minibatch_order(order_key, batches[0].done.shape[1], settings)
    shapes = [batch.observation.visible.shape for batch in batches]
    rows_per_chunk = sum(
        time * tasks * recipe.squad_size(agents) * rows for time, _, tasks, agents, rows in shapes
    )
    order = order.reshape(len(order), slice_count(order.shape[1], rows_per_chunk), -1)
    epoch = np.arange(len(order))[:, None, None] // settings.minibatches

    def squads(group: int, alive: Array) -> Squads | None:
        if (size := recipe.squad_size(alive.shape[-1])) == alive.shape[-1]:
            return None
        own_key = jax.random.fold_in(order_key, group)
        return take(draw_squads(own_key, alive, size, settings.epochs), (epoch, order))

    return Share(
        order,
        [squads(group, batch.observation.alive) for group, batch in enumerate(batches)],
        jax.random.split(loss_key, (*order.shape[:2], len(batches))),
    )


def minibatch_order(
    key: PRNGKeyArray, chunks: int, settings: LearnSettings
) -> Int[Array, "gradient_step chunk"]:
    """Every chunk appears once in each epoch."""
    shuffled = jnp.argsort(jax.random.bits(key, (settings.epochs, chunks)))
    return shuffled.reshape(settings.epochs * settings.minibatches, -1)
