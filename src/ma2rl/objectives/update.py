"""One update, from rollouts to new weights. It runs on each device's share of the environments."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PRNGKeyArray, UInt32

from ma2rl.backend.kernels import for_cpu
from ma2rl.backend.keys import as_key
from ma2rl.backend.placement import mean_over_devices
from ma2rl.core.agent_ids import with_ids
from ma2rl.core.network import ActorCritic, Network
from ma2rl.core.settings import LearnSettings
from ma2rl.core.spaces import can_act
from ma2rl.core.trees import host_zeros, merge_axes, over, take, zero_where
from ma2rl.core.types import Rollout
from ma2rl.nn import Scaling
from ma2rl.nn.layers import parameter
from ma2rl.objectives.base import Batch, Metrics, Recipe
from ma2rl.objectives.groups import Group, stack_group, task_order
from ma2rl.objectives.hindsight import hindsight
from ma2rl.objectives.levelling import Levels
from ma2rl.objectives.losses import minibatch_loss
from ma2rl.objectives.normaliser import Normaliser
from ma2rl.objectives.returns import Tally
from ma2rl.objectives.review import Carry, Estimates, History, agent_weights, review
from ma2rl.objectives.schedule import Share, schedule
from ma2rl.objectives.squads import Squads, narrowed

# The actor's, then the critic's.
Rates = Float[Array, " 2"]


class Learner(eqx.Module):
    """What learning changes. Every device holds the same copy."""

    networks: ActorCritic
    scaling: Scaling | None
    optimisers: tuple[Any, Any]
    histories: tuple[History, ...]
    """By group."""


class Report(eqx.Module):
    metrics: Metrics
    tally: Tally
    """By task."""
    stuck: Float[Array, ""]
    """Above zero if a living agent had no legal action."""
    misread: Float[Array, ""]
    """Above zero if the scaling lost a value."""


def optimiser(settings: LearnSettings) -> optax.GradientTransformation:
    """Adam without its rate, which is an argument of `update`: one program serves any schedule."""
    return optax.chain(
        optax.clip_by_global_norm(settings.max_gradient_norm), optax.scale_by_adam(eps=1e-5)
    )


def initial_learner(
    networks: ActorCritic,
    scaling: Scaling | None,
    groups: Sequence[Group],
    settings: LearnSettings,
    value: float = 0.0,
) -> Learner:
    """The critic will expect a return of `value`, unless that is 0."""

    def adam(network: Network) -> Any:
        return host_zeros(
            jax.eval_shape(lambda: optimiser(settings).init(ravel_pytree(network)[0]))
        )

    def history(group: Group) -> History:
        ranged = [task in group.ranged for task in group.tasks]
        levels = Levels.fresh(ranged, group.size.rows) if group.ranged else None
        zeros = parameter(np.zeros(len(ranged)))
        return History(Normaliser.fresh(len(ranged), value), zeros, zeros, levels)

    histories = tuple(map(history, groups))
    return Learner(networks, scaling, (adam(networks.actor), adam(networks.critic)), histories)


def initial_carry(recipe: Recipe, networks: ActorCritic, group: Group, envs: int) -> Carry:
    slots = (envs, len(group.tasks))
    memory = jax.eval_shape(lambda: recipe.objective.blank_memory(networks, group.size.rows))
    memory = host_zeros(memory, *slots, group.size.agents)
    size: Any = np.zeros(slots, np.int32) if group.ranged else None
    return Carry(memory, parameter(np.zeros(slots)), parameter(np.zeros(slots)), size)


def update(
    groups: Sequence[Group],
    recipe: Recipe,
    learner: Learner,
    carries: Sequence[Carry],
    rollouts: Sequence[Rollout],
    rates: Rates,
    keys: UInt32[Array, "env 2"],
    held: Bool[Array, " env"] | None = None,
    pay: Float[Array, " task"] | None = None,
) -> tuple[Learner, tuple[Carry, ...], Report]:
    settings, actor = recipe.settings, learner.networks.actor
    if recipe.reads_ids:
        rollouts = list(map(_with_ids, rollouts))
    stacked = [stack_group(group, rollouts, actor, recipe.reward) for group in groups]
    pays = [take(pay, np.array(group.tasks)) for group in groups]
    histories, next_carries, estimates, tallies = zip(
        *(
            review(recipe, learner.networks, learner.scaling, *each)
            for each in zip(learner.histories, carries, stacked, pays, strict=True)
        ),
        strict=True,
    )
    batches = [
        to_chunks(make_batch(*each, settings.chunk), settings.horizon // settings.chunk)
        for each in zip(stacked, estimates, strict=True)
    ]
    # A device's first environment lends it a key of its own.
    learner, metrics = optimise(recipe, groups, learner, batches, rates, as_key(keys[0]))

    metrics |= _statistics(actor, stacked)
    order = task_order(groups)
    if held is not None:  # A training score is of plain sampling.
        tallies = zero_where(held, tallies)
    tally = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1)[:, order].mean(0), *tallies)
    signs = jnp.array(
        [_signs(recipe, learner.scaling, rollout) for rollout in rollouts], float
    ).sum(0)
    learner = dataclasses.replace(learner, histories=histories)
    return learner, next_carries, mean_over_devices(Report(metrics, tally, *signs))


def make_batch(rollout: Rollout, estimates: Estimates, chunk: int) -> Batch:
    observation, done = rollout.observation, rollout.outcome.done
    last = done[..., None] | ~rollout.successor.alive
    return Batch(
        observation=observation,
        decision=rollout.decision,
        critic_memory=take(estimates.critic_memory, slice(None, None, chunk)),
        clock=estimates.dials,
        done=done,
        advantage=estimates.standardised,
        value=estimates.value,
        value_target=estimates.target,
        value_weight=estimates.weight,
        weight=agent_weights(observation.alive),
        hindsight=hindsight(observation.unmasked().known, last),
    )


def to_chunks(batch: Batch, count: int) -> Batch:
    """Cut `time env task` into `time chunk task`, with `count` chunks from each environment."""

    def cut(leaf: Array) -> Array:
        return leaf.reshape(count, len(leaf) // count, *leaf.shape[1:]).swapaxes(0, 1)

    return merge_axes(jax.tree.map(cut, batch), 1)


def optimise(
    recipe: Recipe,
    groups: Sequence[Group],
    learner: Learner,
    batches: Sequence[Batch],
    rates: Rates,
    key: PRNGKeyArray,
) -> tuple[Learner, Metrics]:
    settings = recipe.settings
    # As flat vectors, all weights take one exchange between devices and a few Adam kernels.
    actor, rebuild_actor = ravel_pytree(learner.networks.actor)
    critic, rebuild_critic = ravel_pytree(learner.networks.critic)

    def loss(networks: ActorCritic, share: Share) -> tuple[Array, Metrics]:
        parts = (
            _part(batch, share.chunks, squads, by_agent=recipe.by_agent)
            for batch, squads in zip(batches, share.squads, strict=True)
        )
        losses, metrics = zip(
            *(
                minibatch_loss(networks, part, key, recipe.of_group(group), learner.scaling)
                for group, part, key in zip(groups, parts, share.keys, strict=True)
            ),
            strict=True,
        )
        counts = [len(group.tasks) for group in groups]
        total: Any = sum(count * each for count, each in zip(counts, losses, strict=True))
        return total / sum(counts), mean_by_name(metrics, counts)

    def step(state: tuple, slices: Share) -> tuple[tuple, Metrics]:
        weights, optimisers = state
        networks = ActorCritic(rebuild_actor(weights[0]), rebuild_critic(weights[1]))

        def of_slice(share: Share) -> tuple[Array, Metrics]:
            gradient, metrics = for_cpu(jax.grad(loss, has_aux=True))(networks, share)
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

    (weights, optimisers), metrics = jax.lax.scan(
        step, ((actor, critic), learner.optimisers), schedule(recipe, batches, key)
    )
    networks = ActorCritic(rebuild_actor(weights[0]), rebuild_critic(weights[1]))
    networks = recipe.objective.after_update(networks, settings.epochs * settings.minibatches)
    learner = dataclasses.replace(learner, networks=networks, optimisers=optimisers)
    return learner, jax.tree.map(jnp.mean, metrics)


def mean_by_name(several: Sequence[Metrics], weights: Sequence[int]) -> Metrics:
    """Each metric's weighted mean, over those that have it."""

    def mean(name: str) -> Any:
        pairs = [(w, each[name]) for w, each in zip(weights, several, strict=True) if name in each]
        return sum(w * value for w, value in pairs) / sum(w for w, _ in pairs)

    return {name: mean(name) for each in several for name in each}


def _with_ids(rollout: Rollout) -> Rollout:
    now, following = with_ids(rollout.observation), with_ids(rollout.successor)
    return dataclasses.replace(rollout, observation=now, successor=following)


def _part(batch: Batch, chunks: Array, squads: Squads | None, *, by_agent: bool) -> Batch:
    """Those chunks of every task, under the axes `time chunk`."""
    part = merge_axes(take(batch, (slice(None), chunks)), 1)
    return part if squads is None else narrowed(part, merge_axes(squads, 0), by_agent=by_agent)


def _statistics(actor: Network, rollouts: Sequence[Rollout]) -> Metrics:
    """Means over the steps of living agents."""

    def summed(rollout: Rollout) -> tuple[Metrics, Array]:
        alive = rollout.observation.alive
        numbers = over(4, lambda _, noise: actor.statistics(noise))(alive, rollout.decision.noise)
        totals = jax.tree.map(lambda each: each.sum((0, 1, 2, 3)), zero_where(~alive, numbers))
        return totals, alive.sum(dtype=float)

    totals, steps = mean_over_devices(jax.tree.map(lambda *x: sum(x), *map(summed, rollouts)))
    return {name: total / jnp.maximum(steps, 1e-6) for name, total in totals.items()}


def _signs(recipe: Recipe, scaling: Scaling | None, rollout: Rollout) -> tuple[Any, ...]:
    """Of trouble, in the order of `Report`."""
    seen = rollout.observation
    stuck = (seen.alive & ~can_act(recipe.space, seen.action_mask)).any()
    misread = scaling is not None and scaling.misreads(seen.unmasked())
    return stuck, misread
