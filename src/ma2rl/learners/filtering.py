"""Training an actor's filter, apart from its policy.

Every row of every step is a target, so a little data goes far: one epoch, on one living agent of
each chunk, or on as many rows of a team that talks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ma2rl.core.network import BeliefNetwork, Network
from ma2rl.core.trees import over, take
from ma2rl.core.types import NO_ID, NextSighting
from ma2rl.learners.base import Batch, Metrics, UpdateConfig
from ma2rl.learners.sgd import Loss, Optimisers, Parts, minibatches, minimise
from ma2rl.learners.unroll import unroll_filter

# Its rate over the actor's. It takes fewer steps, and its targets hold still.
RATE_FACTOR = 3.0


def filter_of(actor: Network) -> Any:
    """Its weights, if the actor has a filter."""
    return actor.filter_weights if isinstance(actor, BeliefNetwork) else None


def fit_filter(
    config: UpdateConfig,
    actor: BeliefNetwork,
    optimisers: Optimisers,
    rate: Float[Array, ""],
    batches: Sequence[Batch],
    key: PRNGKeyArray,
) -> tuple[BeliefNetwork, Optimisers, Metrics]:
    def loss(parts: Parts, batch: Batch, key: PRNGKeyArray) -> Loss:
        return filter_loss(config, actor.with_filter(parts["filter"]), batch)

    schedule = minibatches(config, batches, key, epochs=1, thinned=True)
    parts, rates = {"filter": actor.filter_weights}, {"filter": RATE_FACTOR * rate}
    parts, optimisers, metrics = minimise(config, loss, parts, optimisers, rates, batches, schedule)
    return actor.with_filter(parts["filter"]), optimisers, metrics


def filter_loss(config: UpdateConfig, actor: BeliefNetwork, batch: Batch) -> Loss:
    made, views = batch.decision, batch.inputs.masked
    belief = unroll_filter(
        actor, views, take(made.memory, 0), batch.forget, made.action, made.links
    )
    truth = replace(batch.inputs.unmasked, next_sighting=batch.next_sighting)
    terms = jax.tree.map(batch.mean_over_agents, over(3, actor.filter_losses)(belief.prior, truth))
    return config.weighted_sum(terms), {f"{name}_loss": term for name, term in terms.items()}


def next_sightings(
    known: Bool[Array, "time *batch row"],
    last: Bool[Array, "time *batch"],
    ids: Int[Array, "time *batch row"] | None = None,
) -> NextSighting:
    """`last` marks the steps after which an agent's record of its episode ends.

    With `ids`, an entity's record also ends when it leaves the table.
    """

    def step(later: NextSighting, inputs: tuple) -> tuple[NextSighting, NextSighting]:
        known, goes_on, ids, next_ids = inputs
        if ids is not None:
            same = (ids[..., None] == next_ids[..., None, :]) & (ids != NO_ID)[..., None]
            wait, found = (jnp.where(same, each[..., None, :], 0).sum(-1) for each in later)
            later = NextSighting(wait, found > 0)
        wait = jnp.where(known, 0.0, 1 + goes_on * later.wait)
        now = NextSighting(wait, known | (goes_on & later.found))
        return now, now

    beyond = NextSighting(jnp.zeros(known.shape[1:]), jnp.zeros_like(known[0]))
    next_ids = None if ids is None else jnp.roll(ids, -1, axis=0)
    return jax.lax.scan(step, beyond, (known, ~last[..., None], ids, next_ids), reverse=True)[1]
