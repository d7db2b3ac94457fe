"""Data parallelism: one program runs several seeds, with environments split over devices."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ma2rl.backend import runtime
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import take

ENV_AXIS = "env"
SHARED = PartitionSpec()
BY_ENV = PartitionSpec(ENV_AXIS)
BY_TIME_AND_ENV = PartitionSpec(None, ENV_AXIS)
BY_UPDATE_TIME_AND_ENV = PartitionSpec(None, None, ENV_AXIS)


class ByEnv(eqx.Module):
    """A part of a state whose leaves start with the axis `env`. Devices copy all other parts."""

    value: Any


def split_of(state: Any) -> Any:
    """How each part of a state is split over devices."""

    def is_by_env(part: Any) -> bool:
        return isinstance(part, ByEnv)

    return jax.tree.map(lambda x: BY_ENV if is_by_env(x) else SHARED, state, is_leaf=is_by_env)


@dataclass(frozen=True)
class Placement:
    devices: int
    seeds: int

    def jit(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        """Jit `function`, which is written for one seed and one device's environments.

        Its arguments and results gain a leading seed axis. `inputs` and `outputs` say how each
        is split, with the constants above.
        """

        def shardings(specs: Any) -> Any:
            return jax.tree.map(
                lambda spec: NamedSharding(self._mesh, PartitionSpec(None, *spec)), specs
            )

        placed = partial(self._placed, function, inputs, outputs)
        return runtime.jit(placed, in_shardings=shardings(inputs), out_shardings=shardings(outputs))

    @property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(jax.local_devices()[: self.devices]), (ENV_AXIS,))

    def _placed(self, function: Callable[..., Any], inputs: Any, outputs: Any, *given: Any) -> Any:
        def on_device(*arguments: Any) -> Any:
            return _hollowed(function(*_refilled(arguments)), outputs, lambda n: n * self.devices)

        mapped = jax.shard_map(
            on_device, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

        def one_seed(*arguments: Any) -> Any:
            if self.devices == 1:
                return function(*arguments)
            return _refilled(mapped(*_hollowed(arguments, inputs, lambda n: n // self.devices)))

        if self.seeds > 1:
            return jax.vmap(one_seed)(*given)
        # Mapping over one seed would turn every plain matrix product into a batched one.
        return take(one_seed(*jax.tree.map(lambda leaf: leaf.squeeze(0), given)), None)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Empty:
    """Stands for an array of size zero, on which the `shard_map` of JAX 0.11.2 crashes."""

    shape: tuple[int, ...]
    dtype: np.dtype


def _hollowed(tree: Any, specs: Any, resized: Callable[[int], int]) -> Any:
    """`resized` gives the length of a split axis on the far side of the `shard_map`."""

    def hollow(spec: PartitionSpec, leaf: jax.Array) -> Any:
        if leaf.size:
            return leaf
        axes = itertools.zip_longest(leaf.shape, spec)
        return _Empty(tuple(resized(n) if split else n for n, split in axes), leaf.dtype)

    return jax.tree.map(lambda spec, part: jax.tree.map(partial(hollow, spec), part), specs, tree)


def _refilled(tree: Any) -> Any:
    return jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, _Empty) else leaf,
        tree,
        is_leaf=lambda leaf: isinstance(leaf, _Empty),
    )


def mean_over_devices(values: Any) -> Any:
    return jax.lax.pmean(values, ENV_AXIS) if _is_split() else values


def sum_over_devices(values: Any) -> Any:
    return jax.lax.psum(values, ENV_AXIS) if _is_split() else values


def max_over_devices(values: Any) -> Any:
    return jax.lax.pmax(values, ENV_AXIS) if _is_split() else values


def gather_over_devices(values: jax.Array) -> jax.Array:
    """Joined along their last axis."""
    if not (_is_split() and values.size):
        return values
    return jax.lax.all_gather(values, ENV_AXIS, axis=-1, tiled=True)


def own_share(values: jax.Array) -> jax.Array:
    """This device's entries, of one for each environment."""
    if not _is_split():
        return values
    by_device = values.reshape(jax.lax.axis_size(ENV_AXIS), -1, *values.shape[1:])
    return by_device[jax.lax.axis_index(ENV_AXIS)]


def own_key(key: jax.Array) -> jax.Array:
    """One that differs from device to device."""
    return jax.random.fold_in(key, jax.lax.axis_index(ENV_AXIS)) if _is_split() else key


def _is_split() -> bool:
    return ENV_AXIS in jax.sharding.get_abstract_mesh().manual_axes


def device_count(learn: LearnSettings, tasks: int, most: int) -> int:
    """The most devices that get equal shares of the environments and of every minibatch."""
    envs = learn.envs_per_task(tasks)
    shares = math.gcd(envs, envs * learn.horizon // learn.chunk // learn.minibatches)
    allowed = len(jax.local_devices()[: most or None])
    return max(count for count in range(1, allowed + 1) if shares % count == 0)
