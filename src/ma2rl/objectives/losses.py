"""The loss on one minibatch: the objective's, plus whatever the networks add."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ma2rl.core.network import ActorCritic
from ma2rl.core.trees import over, take
from ma2rl.nn import Scaling
from ma2rl.objectives.base import Batch, Metrics, Recipe, Seen


def minibatch_loss(
    networks: ActorCritic, batch: Batch, key: PRNGKeyArray, recipe: Recipe, scaling: Scaling | None
) -> tuple[Float[Array, ""], Metrics]:
    seen = Seen.of(batch.observation, scaling, batch.clock)
    loss, metrics, (recalled, critic_recalled) = recipe.objective.loss(
        networks, seen, batch, recipe, jax.random.fold_in(key, 1)
    )

    # Neighbouring steps are much alike, so a few of each chunk may estimate these losses well.
    length = len(batch.done)
    count = min(recipe.loss_steps or length, length)
    keys = jax.random.split(key, (2, count, *batch.weight.shape[1:]))
    steps: Array | slice = slice(None)
    if recipe.loss_steps is not None:
        steps = (jax.random.key_data(key)[0] % length + jnp.arange(count)) % length
    truth = replace(seen.truth, hindsight=batch.hindsight)
    for prefix, network, inputs, network_keys in (
        ("", networks.actor, (seen.views, truth, recalled), keys[0]),
        ("critic_", networks.critic, (seen.truth, truth, critic_recalled), keys[1]),
    ):
        for name, values in over(3, network.losses)(*take(inputs, steps), network_keys).items():
            metrics[f"{prefix}{name}_loss"] = term = batch.per_living_agent(values, steps)
            loss += recipe.loss_weights.get(name, 1.0) * term
    return loss, metrics
