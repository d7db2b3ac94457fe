"""Minibatch gradient descent on a rollout, with Adam, for a few epochs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ma2rl.backend.kernels import for_cpu
from ma2rl.backend.placement import mean_over_devices, own_key
from ma2rl.backend.slices import image_rows, slice_count
from ma2rl.core.trees import merge_axes
from ma2rl.learners.base import Batch, Metrics, UpdateConfig
from ma2rl.learners.subsampling import of_agents, sample_agents

# Adam without its rate, which follows a schedule.
ADAM = optax.scale_by_adam(eps=1e-5)

Parts = dict[str, Any]
"""Pytrees of weights, by name. Each has its own Adam, rate and gradient clip."""
Optimisers = dict[str, optax.ScaleByAdamState]
Loss = tuple[Float[Array, ""], Metrics]


class Minibatch(NamedTuple):
    chunks: Int[Array, " chunk"]
    agents: list[Int[Array, "chunk task"] | None]
    """By group. None where the whole team learns."""
    key: PRNGKeyArray


def initial_optimisers(parts: Parts) -> Optimisers:
    def initial(part: Any) -> optax.ScaleByAdamState:
        zeros = np.zeros(sum(leaf.size for leaf in jax.tree.leaves(part)), np.float32)
        return optax.ScaleByAdamState(np.zeros((), np.int32), zeros, zeros)

    return {name: initial(part) for name, part in parts.items()}


def minimise(
    config: UpdateConfig,
    loss: Callable[[Parts, Batch, PRNGKeyArray], Loss],
    parts: Parts,
    optimisers: Optimisers,
    rates: Mapping[str, Array],
    batches: Sequence[Batch],
    schedule: Minibatch,
) -> tuple[Parts, Optimisers, Metrics]:
    """A gradient step for each minibatch. Each group's batch has the axes `time env task`."""
    settings = config.settings
    # As vectors, all weights take one exchange between devices and a few Adam kernels.
    flat = {name: ravel_pytree(part) for name, part in parts.items()}

    def rebuilt(vectors: dict[str, Array]) -> Parts:
        return {name: flat[name][1](vector) for name, vector in vectors.items()}

    def mean_loss(parts: Parts, minibatch: Minibatch) -> Loss:
        """Every task counts alike."""
        results = []
        for batch, agents in zip(batches, minibatch.agents, strict=True):
            part = merge_axes(chunks_of(batch, minibatch.chunks, settings.chunks_per_env), 1)
            part = part if agents is None else of_agents(part, merge_axes(agents, 0))
            total, metrics = loss(parts, part, minibatch.key)
            results.append(metrics | {"loss": total})
        metrics = mean_by_name(results, [len(group.tasks) for group in config.groups])
        return metrics.pop("loss"), metrics

    def gradient_step(state: tuple, slices: Minibatch) -> tuple[tuple, Metrics]:
        vectors, optimisers = state
        parts = rebuilt(vectors)

        def of_slice(minibatch: Minibatch) -> tuple[dict[str, Array], Metrics]:
            gradient, metrics = for_cpu(jax.grad(mean_loss, has_aux=True))(parts, minibatch)
            return {name: ravel_pytree(each)[0] for name, each in gradient.items()}, metrics

        gradients, metrics = jax.tree.map(lambda x: x.mean(0), jax.lax.map(of_slice, slices))
        for name, gradient in mean_over_devices(gradients).items():
            metrics[f"{name}_gradient_norm"] = norm = jnp.linalg.norm(gradient)
            gradient *= settings.max_gradient_norm / jnp.maximum(norm, settings.max_gradient_norm)
            direction, optimisers[name] = ADAM.update(gradient, optimisers[name])
            vectors[name] -= rates[name] * direction
        return (vectors, optimisers), metrics

    start = {name: vector for name, (vector, _) in flat.items()}, optimisers
    (vectors, optimisers), metrics = jax.lax.scan(gradient_step, start, schedule)
    return rebuilt(vectors), optimisers, mean_over_devices(jax.tree.map(jnp.mean, metrics))


def learning_rates(config: UpdateConfig, steps: Float[Array, ""]) -> dict[str, Array]:
    """After so many steps. They fall linearly over the run.

    A critic from another task misjudges this one at first, so in a fine-tune the actor warms up.
    """
    settings = config.settings
    rate = settings.learning_rate * (1 - (1 - settings.final_rate) * steps / config.total_steps)
    made = steps + config.steps_per_update
    return {"actor": rate * made / jnp.maximum(made, config.warmup_steps), "critic": rate}


def minibatches(
    config: UpdateConfig,
    batches: Sequence[Batch],
    key: PRNGKeyArray,
    epochs: int,
    *,
    thinned: bool = False,
) -> Minibatch:
    """Under the axes `gradient_step slice`. Every chunk appears once in each epoch.

    If `thinned`, a chunk holds one agent. A team that talks stays whole, in as many fewer chunks.
    """
    settings, gradient_steps = config.settings, epochs * config.settings.minibatches
    chunks = batches[0].done.shape[1] * settings.chunks_per_env
    each_step, alone = chunks // settings.minibatches, thinned and not batches[0].decision.links
    counts = [1 if alone else each.size.agents for each in config.groups]
    each_step = math.ceil(each_step / max(counts)) if thinned else each_step
    rows_per_chunk = settings.chunk * sum(
        len(group.tasks) * count * (group.size.rows + image_rows(x.inputs.observation.images, 4))
        for group, count, x in zip(config.groups, counts, batches, strict=True)
    )
    slices = slice_count(each_step, rows_per_chunk)
    # The first keys are the same whatever the count, so slices change no minibatch.
    keys = jax.random.split(own_key(key), len(batches) + 1 + gradient_steps * slices)
    order = jnp.argsort(jax.random.bits(keys[len(batches)], (epochs, chunks)))
    order = order.reshape(gradient_steps, -1)[:, :each_step].reshape(gradient_steps, slices, -1)

    def sample(group: int, alive: Array) -> Array | None:
        if counts[group] == alive.shape[-1]:
            return None
        alive = chunks_of(alive, jnp.arange(chunks), settings.chunks_per_env)
        return sample_agents(keys[group], alive)[order]

    samples = [sample(group, batch.inputs.alive) for group, batch in enumerate(batches)]
    return Minibatch(order, samples, keys[len(batches) + 1 :].reshape(order.shape[:2]))


def chunks_of(batch: Any, chunks: Int[Array, " chunk"], per_env: int) -> Any:
    """From the axes `time env` to `time chunk`. An environment's steps make `per_env` chunks."""
    env, place = divmod(chunks, per_env)

    def gathered(leaf: Array) -> Array:
        length = len(leaf) // per_env
        times = place * length + np.arange(length)[:, None]
        return leaf.at[times, env].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(gathered, batch)


def mean_by_name(several: Sequence[Metrics], weights: Sequence[int]) -> Metrics:
    """Each metric's weighted mean, over those that have it."""

    def mean(name: str) -> Any:
        pairs = [(w, each[name]) for w, each in zip(weights, several, strict=True) if name in each]
        return sum(w * value for w, value in pairs) / sum(w for w, _ in pairs)

    if len(several) == 1:
        return several[0]
    return {name: mean(name) for each in several for name in each}
