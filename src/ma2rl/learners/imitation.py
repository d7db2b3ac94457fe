"""Learning from offline data: behaviour cloning, plain or weighted by advantage."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from ma2rl.learners.base import Batch, Metrics, UpdateConfig
from ma2rl.nn.actions import Distribution

MAX_WEIGHT = 20.0


def imitation_loss(
    config: UpdateConfig, policy: Distribution, batch: Batch
) -> tuple[Float[Array, ""], Metrics]:
    """The critic learns the value of the data, so an advantage is over the demonstrator's."""
    settings, nats = config.settings, -policy.log_probability(batch.decision.action)
    if batch.inputs.observation.ids is not None and config.space is None:
        # An action on a target that was cut from the table cannot be learned.
        legal, action = batch.inputs.observation.action_mask, batch.decision.action
        nats = jnp.where(jnp.take_along_axis(legal, action[..., None], axis=-1)[..., 0], nats, 0.0)
    loss = plain = batch.mean_over_agents(nats)
    if settings.imitation == "weighted":  # MARWIL (Wang et al. 2018)
        exponents = batch.advantage / settings.imitation_temperature
        weights = jnp.exp(jnp.minimum(exponents, math.log(MAX_WEIGHT)))
        total = jnp.maximum(batch.mean_over_agents(weights), 1e-9)
        loss = batch.mean_over_agents(weights * nats) / total
    return settings.imitation_weight * loss, {"imitation_loss": plain}
