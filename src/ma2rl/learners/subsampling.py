"""One living agent from each chunk, to stand for its team where a loss needs little data."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ma2rl.learners.base import Batch


def sample_agents(
    key: PRNGKeyArray, alive: Bool[Array, "time *chunk agent"]
) -> Int[Array, "*chunk"]:
    living = alive.any(0)
    return jnp.argmin(jax.random.uniform(key, living.shape) - living, axis=-1)


def of_agents(batch: Batch, agents: Int[Array, " chunk"]) -> Batch:
    """Their observations and decisions, weighted so that a sum over agents keeps its mean."""

    def own(leaf: Array) -> Array:
        return leaf[:, np.arange(len(agents))[:, None], agents[:, None]]

    team = batch.inputs.observation
    parts = replace(team, state=None), batch.decision, batch.weight, batch.next_sighting
    seen, decision, weight, next_sighting = jax.tree.map(own, parts)
    inputs = replace(batch.inputs, observation=replace(seen, state=team.state))
    weight *= team.alive.any(0).sum(-1, keepdims=True)
    return Batch(inputs, decision, batch.done, weight, weight, next_sighting, batch.offline)
