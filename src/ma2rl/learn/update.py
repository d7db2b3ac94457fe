"""One update, from rollouts to new weights. It runs on each device's share of the environments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from ma2rl.kernels import for_cpu
from ma2rl.learn.groups import Group, stack_group
from ma2rl.learn.losses import Batch, Metrics, minibatch_loss
from ma2rl.learn.returns import (
    CriticMemory,
    Tally,
    estimate_values,
    generalised_advantages,
    tally_episodes,
)
from ma2rl.models import ActorCritic
from ma2rl.nn import Normaliser
from ma2rl.placement import mean_over_devices
from ma2rl.runtime import as_key
from ma2rl.settings import LearnSettings
from ma2rl.trees import merge_axes, take
from ma2rl.types import Rollout

# The actor's, then the critic's.
Rates = Float[Array, " 2"]

# A CPU takes a large minibatch in slices of about this many rows, whose activations stay in cache.
SLICE_ROWS = 2**13


class Learner(eqx.Module):
    """What learning changes. Every device holds the same copy."""

    networks: ActorCritic
    optimisers: tuple[Any, Any]
    normaliser: Normaliser


class Carry(eqx.Module):
    """What a group's episodes take from one update into the next. All zeros at the start."""

    critic_memory: Float[Array, "env task agent ..."]
    earned: Float[Array, "env task"]


class Report(eqx.Module):
    metrics: Metrics
    tally: Tally
    """By task."""
    stuck: Float[Array, ""]
    """Above zero if a living agent had no legal action."""


class Estimates(NamedTuple):
    critic_memory: CriticMemory
    value: Float[Array, "time env task"]
    advantage: Float[Array, "time env task"]


def optimiser(settings: LearnSettings) -> optax.GradientTransformation:
    """Adam without its rate, which is an argument of `update`: one program serves any schedule."""
    return optax.chain(
        optax.clip_by_global_norm(settings.max_gradient_norm), optax.scale_by_adam(eps=1e-5)
    )


def initial_optimisers(networks: ActorCritic, settings: LearnSettings) -> tuple[Any, Any]:
    adam = optimiser(settings)
    return adam.init(ravel_pytree(networks.actor)[0]), adam.init(ravel_pytree(networks.critic)[0])


def initial_carry(networks: ActorCritic, group: Group, envs: int) -> Carry:
    memory = networks.critic.blank_memory(group.size.rows)
    slots = (envs, len(group.tasks))
    return Carry(jnp.zeros((*slots, group.size.agents, *memory.shape)), jnp.zeros(slots))


def update(
    groups: Sequence[Group],
    settings: LearnSettings,
    learner: Learner,
    carries: Sequence[Carry],
    rollouts: Sequence[Rollout],
    rates: Rates,
    keys: UInt32[Array, "env 2"],
) -> tuple[Learner, tuple[Carry, ...], Report]:
    stacked = [stack_group(group, rollouts, learner.networks.actor) for group in groups]
    next_carries, estimates, tallies = zip(
        *(_review(settings, learner, *each) for each in zip(carries, stacked, strict=True)),
        strict=True,
    )
    targets = jnp.concatenate([each.value + each.advantage for each in estimates], axis=-1)
    mean = mean_over_devices(targets.mean())
    variance = mean_over_devices(jnp.square(targets - mean).mean())
    normaliser = learner.normaliser.updated(mean, variance, settings.value_decay)

    batches = [
        _without_later_memory(
            to_chunks(make_batch(*each, learner.normaliser, normaliser), settings.chunk)
        )
        for each in zip(stacked, estimates, strict=True)
    ]
    # A device's first environment lends it a key of its own.
    learner, metrics = optimise(settings, learner, batches, rates, as_key(keys[0]))

    metrics["skill_use"] = _skill_use(stacked)
    task_order = jnp.argsort(jnp.array([task for group in groups for task in group.tasks]))
    tally = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1)[:, task_order].mean(0), *tallies)
    seen = [each.observation for each in stacked]
    stuck = jnp.stack([(o.alive & ~o.action_mask.any(-1)).any() for o in seen]).sum(dtype="float32")
    learner = Learner(learner.networks, learner.optimisers, normaliser)
    return learner, next_carries, mean_over_devices(Report(metrics, tally, stuck))


def _review(
    settings: LearnSettings, learner: Learner, carry: Carry, rollout: Rollout
) -> tuple[Carry, Estimates, Tally]:
    memory, (memories, values, successor_values) = estimate_values(
        learner.networks.critic, carry.critic_memory, rollout
    )
    values, successor_values = map(learner.normaliser.restore, (values, successor_values))
    advantages = generalised_advantages(
        rollout.outcome, values, successor_values, settings.gamma, settings.gae_lambda
    )
    earned, tally = tally_episodes(carry.earned, rollout.outcome)
    return Carry(memory, earned), Estimates(memories, values, advantages), tally


def make_batch(rollout: Rollout, estimates: Estimates, old: Normaliser, new: Normaliser) -> Batch:
    """Weights and advantages are scaled task by task, so every task counts alike."""

    def task_mean(values: Float[Array, "time env task"]) -> Float[Array, " task"]:
        return mean_over_devices(values.mean((0, 1)))

    alive, advantage = rollout.observation.alive, estimates.advantage
    weight = alive / jnp.maximum(task_mean(alive.sum(-1)), 1e-6)[:, None]
    centred = advantage - task_mean(weight.sum(-1) * advantage)
    deviation = jnp.sqrt(task_mean(weight.sum(-1) * jnp.square(centred)))
    return Batch(
        observation=rollout.observation,
        decision=rollout.decision,
        critic_memory=estimates.critic_memory,
        done=rollout.outcome.done,
        advantage=centred / (deviation + 1e-5),
        value=old.normalise(estimates.value),
        value_target=new.normalise(estimates.value + advantage),
        weight=weight,
    )


def to_chunks(batch: Batch, length: int) -> Batch:
    """Cut `time env task` into `time chunk task`, with `length` steps in a chunk."""

    def cut(leaf: Array) -> Array:
        return leaf.reshape(len(leaf) // length, length, *leaf.shape[1:]).swapaxes(0, 1)

    return merge_axes(jax.tree.map(cut, batch), 1)


def _without_later_memory(chunks: Batch) -> Batch:
    """A loss reads only the memory that a chunk starts with, so minibatches need copy no more."""

    def memories(batch: Batch) -> tuple[Array, Array]:
        return batch.decision.memory, batch.critic_memory

    trimmed: Batch = eqx.tree_at(memories, chunks, replace_fn=lambda memory: memory[:1])
    return trimmed


def minibatch_order(
    key: PRNGKeyArray, chunks: int, settings: LearnSettings
) -> Int[Array, "gradient_step chunk"]:
    """Every chunk appears once in each epoch."""
    shuffled = jnp.argsort(jax.random.bits(key, (settings.epochs, chunks)))
    return shuffled.reshape(settings.epochs * settings.minibatches, -1)


def slice_count(chunks: int, rows_per_chunk: int) -> int:
    """The fewest equal slices of `chunks` that each keep to `SLICE_ROWS`, or hold one chunk."""
    if jax.default_backend() != "cpu":
        return 1
    most = max(1, SLICE_ROWS // rows_per_chunk)
    return chunks // max(size for size in range(1, most + 1) if chunks % size == 0)


def optimise(
    settings: LearnSettings,
    learner: Learner,
    batches: Sequence[Batch],
    rates: Rates,
    key: PRNGKeyArray,
) -> tuple[Learner, Metrics]:
    # As flat vectors, all weights take one exchange between devices and a few Adam kernels.
    actor, rebuild_actor = ravel_pytree(learner.networks.actor)
    critic, rebuild_critic = ravel_pytree(learner.networks.critic)
    task_counts = [batch.done.shape[2] for batch in batches]

    def loss(networks: ActorCritic, chunks: Array, keys: PRNGKeyArray) -> tuple[Array, Metrics]:
        results = [
            minibatch_loss(networks, merge_axes(take(batch, (slice(None), chunks)), 1), k, settings)
            for batch, k in zip(batches, keys, strict=True)
        ]
        return jax.tree.map(
            lambda *terms: (
                sum(n * t for n, t in zip(task_counts, terms, strict=True)) / sum(task_counts)
            ),
            *results,
        )

    def step(state: tuple, slices: tuple[Array, PRNGKeyArray]) -> tuple[tuple, Metrics]:
        weights, optimisers = state
        networks = ActorCritic(rebuild_actor(weights[0]), rebuild_critic(weights[1]))

        def of_slice(inputs: tuple[Array, PRNGKeyArray]) -> tuple[Array, Metrics]:
            gradient, metrics = for_cpu(jax.grad(loss, has_aux=True))(networks, *inputs)
            return ravel_pytree(gradient)[0], metrics

        gradient, metrics = jax.tree.map(lambda each: each.mean(0), jax.lax.map(of_slice, slices))
        gradients = jnp.split(mean_over_devices(gradient), [len(actor)])
        directions, optimisers = zip(
            *map(optimiser(settings).update, gradients, optimisers), strict=True
        )
        weights = tuple(w - r * d for w, r, d in zip(weights, rates, directions, strict=True))
        metrics["actor_gradient_norm"], metrics["critic_gradient_norm"] = map(
            jnp.linalg.norm, gradients
        )
        return (weights, optimisers), metrics

    order_key, loss_key = jax.random.split(key)
    order = minibatch_order(order_key, batches[0].done.shape[1], settings)
    rows_per_chunk = sum(batch.observation.visible[:, 0].size for batch in batches)
    order = order.reshape(len(order), slice_count(order.shape[1], rows_per_chunk), -1)
    keys = jax.random.split(loss_key, (*order.shape[:2], len(batches)))
    (weights, optimisers), metrics = jax.lax.scan(
        step, ((actor, critic), learner.optimisers), (order, keys)
    )
    networks = ActorCritic(rebuild_actor(weights[0]), rebuild_critic(weights[1]))
    return Learner(networks, optimisers, learner.normaliser), jax.tree.map(jnp.mean, metrics)


def _skill_use(rollouts: Sequence[Rollout]) -> Float[Array, " skill"]:
    """The share of living agents' steps spent in each skill."""
    counts = sum(
        jnp.where(each.observation.alive[..., None], each.decision.noise.skill, 0).sum((0, 1, 2, 3))
        for each in rollouts
    )
    total = mean_over_devices(counts)
    return total / jnp.maximum(total.sum(), 1e-6)
