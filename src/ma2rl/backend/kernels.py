"""Faster forms of the operations that XLA's CPU backend does badly at our sizes.

Models are written plainly, for one agent. `for_cpu` traces a function, gradient and all, and swaps
these operations for equal ones. Every algorithm gains alike, and a GPU never sees the change.

Barriers keep each operation a loop of its own. Fused with its neighbours, it would be computed
again for each of them, and without vector instructions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as core
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jaxtyping import Array, Float

from ma2rl.backend.runtime import rewrites_wanted

Axes = tuple[int, ...]

# A batched product is a loop of library calls, which pays only for matrices thicker than this.
THIN = 8
# Sums of up to this many terms are written out, and longer ones in blocks of this many.
UNROLLED = 16
# Little but a batch of images has this many axes.
IMAGE_AXES = 6


def for_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, rewritten if the backend is a CPU. Jits inside it stay as they are."""
    if not rewrites_wanted():
        return function

    def rewritten(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewritten(traced))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _rewritten(program: Any) -> Any:
    equations = [_rewrite(each) for each in program.jaxpr.eqns]
    return program.replace(jaxpr=program.jaxpr.replace(eqns=equations))


def _rewrite(equation: Any) -> Any:
    name, settings = equation.primitive.name, equation.params
    operands = [each.aval for each in equation.invars]
    kernel: Callable[..., Array]
    if name == "scan":
        return equation.replace(params=settings | {"jaxpr": _rewritten(settings["jaxpr"])})
    if name == "dot_general" and settings["dimension_numbers"][0][0]:
        kernel = functools.partial(_product, dimensions=settings["dimension_numbers"])
    elif name == "reduce_sum" and settings["axes"] and operands[0].ndim - 1 not in settings["axes"]:
        kernel = functools.partial(_outer_sum, axes=tuple(sorted(settings["axes"])))
    elif name == "concatenate":
        kernel = functools.partial(_join, axis=settings["dimension"])
    elif name in ("pad", "transpose") and operands[0].ndim >= IMAGE_AXES:
        kernel = jax.jit(functools.partial(_alone, equation.primitive, settings))
    elif name == "broadcast_in_dim" and len(operands) == 1 and operands[0].ndim > 1:
        kernel = functools.partial(
            _broadcast, shape=settings["shape"], axes=settings["broadcast_dimensions"]
        )
    else:
        return equation
    if any(each.dtype != jnp.float32 or each.size == 0 for each in operands):
        return equation
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
    (call,) = jax.make_jaxpr(kernel)(*shapes).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _alone(primitive: Any, settings: dict[str, Any], *operands: Array) -> Array:
    """Alone, it copies runs of pixels. Fused, it divides to find each one."""
    return barrier(primitive.bind(*barrier(operands), **settings))


@functools.partial(jax.jit, static_argnames=("shape", "axes"))
def _broadcast(x: Array, *, shape: Axes, axes: Axes) -> Array:
    """Without the barrier, `x` would be computed again for each of its copies."""
    return jax.lax.broadcast_in_dim(barrier(x), shape, axes)


@functools.partial(jax.jit, static_argnames="axis")
def _join(*parts: Array, axis: int) -> Array:
    """Alone, a concatenation is a block copy. Fused, it branches on every element."""
    return barrier(jnp.concatenate(barrier(parts), axis))


@functools.partial(jax.jit, static_argnames="axes")
def _outer_sum(x: Array, *, axes: Axes) -> Array:
    """A sum that keeps the last axis. XLA would walk down one column at a time."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    first, last = axes[0], axes[-1] + 1
    if any(x.shape[axis] > 1 for axis in range(first, last) if axis not in axes):
        return x.sum(axes)
    x = barrier(x).reshape(math.prod(x.shape[:first]), math.prod(x.shape[first:last]), -1)
    if len(x) == 1:  # As for the gradient of a bias
        return (jnp.ones(x.shape[1]) @ x[0]).reshape(kept)
    return _weighted_sums(jnp.ones((*x.shape[:2], 1)), x).reshape(kept)


@functools.partial(jax.jit, static_argnames="dimensions")
def _product(a: Array, b: Array, *, dimensions: tuple[tuple[Axes, Axes], ...]) -> Array:
    """`lax.dot_general`, with each operand's axes merged into at most three."""
    (a_summed, b_summed), (a_batch, b_batch) = dimensions
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    shape = [a.shape[axis] for axis in (*a_batch, *a_free)] + [b.shape[axis] for axis in b_free]

    if not a_batch:
        if a_summed[0] != 0:
            b = _merged(b, b_summed, b_free) if b_summed[0] == 0 else _merged(b, b_free, b_summed).T
            return (_merged(a, a_free, a_summed) @ b).reshape(shape)
        # As for a weight's gradient. The fast library takes no transposed left side, so copy one.
        a, b = _merged(a, a_summed, a_free), _merged(b, b_summed, b_free)
        thin, wide = sorted((a, b), key=jnp.size)
        result = barrier(barrier(thin.T) @ wide)
        return (result if thin is a else result.T).reshape(shape)

    along_memory = a.ndim - 1 in a_summed and b.ndim - 1 in b_summed
    a, b = barrier((a, b))
    a, b = _merged(a, a_batch, a_summed, a_free), _merged(b, b_batch, b_summed, b_free)
    if min(*a.shape[1:], b.shape[2]) > THIN:
        result = a.mT @ b
    elif along_memory:
        result = barrier((a.mT[:, :, None] * b.mT[:, None]).sum(-1))
    else:
        result = _weighted_sums(a, b) if a.shape[2] <= b.shape[2] else _weighted_sums(b, a).mT
    return result.reshape(shape)


def _merged(x: Array, *groups: Sequence[int]) -> Array:
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _weighted_sums(
    weights: Float[Array, "batch term sum"], terms: Float[Array, "batch term width"]
) -> Float[Array, "batch sum width"]:
    count = terms.shape[1]
    if count > UNROLLED**2:
        return weights.mT @ terms
    total: Any = 0
    for start in range(0, count, UNROLLED):
        block = range(start, min(start + UNROLLED, count))
        total = barrier(sum((weights[:, k, :, None] * terms[:, k, None] for k in block), total))
    return total
