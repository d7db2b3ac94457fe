"""`for_cpu` changes how operations are computed, and must not change what they give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close

from ma2rl.backend import runtime
from ma2rl.backend.kernels import for_cpu
from ma2rl.backend.runtime import jit


def check(operation, *shapes):
    """Compare values and gradients with JAX's own. Small integers make every sum exact."""
    rng = np.random.default_rng(0)

    def integers(shape):
        return rng.integers(-4, 5, shape).astype(np.float32)

    def value_and_gradients(operands, cotangent):
        value, pull_back = jax.vjp(operation, *operands)
        return value, pull_back(cotangent)

    operands = [integers(shape) for shape in shapes]
    cotangent = integers(jax.eval_shape(operation, *operands).shape)
    expected = jax.jit(value_and_gradients)(operands, cotangent)
    assert_trees_close(jit(for_cpu(value_and_gradients))(operands, cotangent), expected)


@pytest.mark.parametrize("seed", range(16))
def test_products_with_axes_in_any_order(seed):
    rng = np.random.default_rng(seed)
    batch, summed, left, right = (
        list(letters[: rng.integers(least, 3)])
        for letters, least in (("ab", 0), ("cd", 1), ("ef", 0), ("gh", 0))
    )
    sizes = dict(
        zip("abcdefgh", [*rng.choice([1, 2, 3], 2), *rng.choice([1, 3, 9], 6)], strict=True)
    )
    a, b = (rng.permutation(batch + summed + free).tolist() for free in (left, right))
    dimensions = [[tuple(map(side.index, axes)) for side in (a, b)] for axes in (summed, batch)]
    product = functools.partial(jax.lax.dot_general, dimension_numbers=dimensions)
    check(product, *([sizes[axis] for axis in side] for side in (a, b)))


@pytest.mark.parametrize(
    ("rows", "terms", "columns"), [(2, 1, 3), (3, 16, 2), (2, 17, 3), (3, 300, 2), (9, 10, 11)]
)
def test_batched_products_on_both_sides_of_each_threshold(rows, terms, columns):
    check(jnp.matmul, (4, rows, terms), (4, terms, columns))


def test_operations_inside_a_scan():
    def scanned(weight, steps):
        def step(state, x):
            return jnp.concatenate([state[:, 1:], x.sum(0)[:, None]], 1), state @ weight

        return jax.lax.scan(step, steps[0].T, steps)[1]

    check(scanned, (3, 2), (4, 3, 5))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        *(((2, length, 3), (1,)) for length in (1, 16, 17, 300)),
        ((17, 3), (0,)),
        ((2, 3, 4, 5), (0, 1)),
        ((2, 3, 4, 5), (2, 1)),
        ((2, 3, 4, 5), (0, 2)),
        ((2, 1, 4, 5), (0, 2)),
        ((2, 3, 4, 5), (1,)),
        ((2, 3, 4), (1, 2)),
        ((2, 0, 3), (1,)),
    ],
)
def test_sums(shape, axes):
    check(lambda x: x.sum(axes), shape)


@pytest.mark.parametrize(
    ("axis", "shapes"), [(0, [(2, 3), (1, 3)]), (1, [(2, 3, 4), (2, 0, 4), (2, 5, 4)])]
)
def test_concatenations(axis, shapes):
    check(lambda *parts: jnp.concatenate(parts, axis), *shapes)


def test_broadcasts():
    check(lambda x: jax.lax.broadcast_in_dim(x, (2, 5, 4, 3), (0, 2, 3)), (2, 1, 3))


REWRITTEN = {
    "product": jnp.matmul,
    "sum": lambda a, b: a.sum(1),
    "concatenation": lambda a, b: jnp.concatenate([a, b], 1),
    "broadcast": lambda a, b: jax.lax.broadcast_in_dim(a, (2, 5, 3, 3), (0, 2, 3)),
}
on_a_cpu = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="rewrites are for CPUs")


def has_barriers(function):
    """Each rewrite leaves one in the program, and plain JAX leaves none."""
    operand = jax.ShapeDtypeStruct((2, 3, 3), np.float32)
    return "optimization_barrier" in jax.jit(function).lower(operand, operand).as_text()


@on_a_cpu
@pytest.mark.parametrize("operation", REWRITTEN.values(), ids=REWRITTEN)
def test_each_rewrite_takes_place_unless_switched_off(operation, monkeypatch):
    monkeypatch.delenv("MA2RL_CPU_REWRITES", raising=False)
    assert has_barriers(for_cpu(operation))
    assert not has_barriers(operation)
    monkeypatch.setenv("MA2RL_CPU_REWRITES", "0")
    assert not has_barriers(for_cpu(operation))


@on_a_cpu
@pytest.mark.parametrize(("switch", "expected"), [("1", runtime.CPU_COMPILER_OPTIONS), ("0", {})])
def test_xla_takes_every_compiler_option_unless_switched_off(switch, expected, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    runtime._compiler_options()  # Found out once, with the real `jax.jit`
    monkeypatch.setenv("MA2RL_CPU_REWRITES", switch)
    monkeypatch.setattr(jax, "jit", lambda function, compiler_options: compiler_options)
    assert jit(jnp.sin) == expected
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=2")
    assert set(jit(jnp.sin)) == set(expected) - {"xla_backend_optimization_level"}
