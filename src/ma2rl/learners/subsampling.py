"""Agent subsampling: an epoch learns from a few of a large team's living agents in each chunk."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ma2rl.learners.base import Batch, UpdateConfig


class AgentSample(NamedTuple):
    members: Int[Array, "*chunk member"]
    stands_for: Float[Array, "*chunk"]
    """How many living agents each member represents."""


def sample_agents(
    key: PRNGKeyArray, alive: Bool[Array, "time *chunk agent"], count: int, epochs: int
) -> AgentSample:
    """Under a first axis for the epochs. No agent has a second turn until all have had one."""
    living = alive.any(0)
    queue = jnp.argsort(jax.random.uniform(key, living.shape) - living)
    waiting = jnp.maximum(living.sum(-1, keepdims=True), count)
    turns = np.arange(epochs * count).reshape(epochs, *[1] * (living.ndim - 1), count) % waiting
    members = jnp.take_along_axis(queue[None], turns, axis=-1)
    return AgentSample(members, jnp.broadcast_to(waiting[..., 0] / count, members.shape[:-1]))


def of_agents(config: UpdateConfig, batch: Batch, sample: AgentSample) -> Batch:
    """The members' part of `batch`, weighted so that a sum over agents keeps its mean."""

    def of_members(leaf: Array) -> Array:
        return leaf[:, np.arange(len(sample.members))[:, None], sample.members]

    team, scale = batch.inputs.observation, sample.stands_for[:, None]
    own = replace(team, state=None), batch.decision, batch.critic_memory, batch.next_sighting
    seen, decision, critic_memory, next_sighting = jax.tree.map(of_members, own)
    learned = batch.advantage, batch.value, batch.value_target, batch.value_weight
    if config.by_agent:
        learned, share = jax.tree.map(of_members, learned), scale
    else:  # The members give the team's value, at the steps that any of them lives to see.
        # Fitting their mean also pulls their values together.
        living = team.alive.sum(-1, keepdims=True).clip(1)
        share = scale * seen.alive.sum(-1, keepdims=True) / living
    advantage, value, value_target, value_weight = learned
    return replace(
        batch,
        inputs=replace(batch.inputs, observation=replace(seen, state=team.state)),
        decision=decision,
        weight=scale * of_members(batch.weight),
        value_weight=share * value_weight,
        next_sighting=next_sighting,
        critic_memory=critic_memory,
        advantage=advantage,
        value=value,
        value_target=value_target,
    )
