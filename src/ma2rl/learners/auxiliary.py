"""The losses that networks add to a learner's own."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ma2rl.core.network import ActorCritic, Losses
from ma2rl.core.trees import over, take
from ma2rl.core.types import View
from ma2rl.learners.base import Batch, Metrics, UpdateConfig


def auxiliary_loss(
    config: UpdateConfig,
    networks: ActorCritic,
    batch: Batch,
    recalled: tuple[Any, Any],
    key: PRNGKeyArray,
) -> tuple[Float[Array, ""], Metrics]:
    """Their weighted sum, and each by name. `recalled` is the actor's, then the critic's."""
    views, truth = (
        batch.inputs.masked,
        replace(batch.inputs.unmasked, next_sighting=batch.next_sighting),
    )
    # Neighbouring steps are much alike, so a few of each chunk may estimate these losses well.
    length, start = len(batch.done), jax.random.key_data(key)[0] >> 8
    count = min(config.loss_steps or length, length)
    steps = slice(None) if count == length else (start + jnp.arange(count)) % length
    keys = jax.random.split(key, (2, count, *batch.weight.shape[1:]))

    def means(role: int, own_views: View) -> Losses:
        network = (networks.actor, networks.critic)[role]
        inputs = take((own_views, truth, recalled[role]), steps)
        terms = over(3, network.losses)(*inputs, keys[role])
        return {name: batch.mean_over_agents(each, steps) for name, each in terms.items()}

    actors, critics = means(0, views), means(1, batch.inputs.unmasked)
    metrics = {f"{name}_loss": term for name, term in actors.items()}
    metrics |= {f"critic_{name}_loss": term for name, term in critics.items()}
    return config.weighted_sum(actors) + config.weighted_sum(critics), metrics
