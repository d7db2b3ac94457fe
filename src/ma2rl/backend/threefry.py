"""Threefry-4x32 (Salmon et al. 2011), with the same keys and draws as JAX's `threefry4x32`.

With JAX's default generator, each draw on a CPU is a loop of its own, which doubles the cost of
a rollout. This one is plain arithmetic. But JAX splits a key by stacking the hash's four words, and
within a concatenation XLA's newer emitters compute a shared value again for each use. Over twenty
rounds that is thousands of times the work. So here a key's words are picked, and not stacked.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, UInt32

ORIGINAL = "threefry4x32"
ROUNDS = 20
ROTATIONS = np.array(
    [[10, 26], [11, 21], [13, 27], [23, 5], [6, 20], [17, 11], [25, 10], [18, 20]], np.uint32
)
PARITY = np.uint32(0x1BD11BDA)

Key = UInt32[Array, " 4"]


@jax.jit
def _child(key: Key, number: UInt32[Array, "*batch"]) -> UInt32[Array, "*batch 4"]:
    """The hash of the counter (0, 0, 0, number)."""
    shape = (*number.shape, 4)
    words = [jnp.broadcast_to(word, shape) for word in key]
    words.append(words[0] ^ words[1] ^ words[2] ^ words[3] ^ PARITY)
    state = [*words[:3], words[3] + number[..., None]]
    for turn in range(ROUNDS):
        pairs = ((0, 3), (2, 1)) if turn % 2 else ((0, 1), (2, 3))
        for (a, b), bits in zip(pairs, ROTATIONS[turn % 8], strict=True):
            state[a] += state[b]
            state[b] = state[a] ^ (state[b] << bits | state[b] >> (32 - bits))
        if turn % 4 == 3:
            injection = np.uint32(1 + turn // 4)
            state = [word + words[(injection + i) % 5] for i, word in enumerate(state)]
            state[3] += injection
    picked = jax.lax.select_n(jax.lax.broadcasted_iota(np.int32, shape, number.ndim), *state)
    return jax.lax.optimization_barrier(picked)  # Or a chain of splits fuses into one kernel.


def _split(key: Key, shape: tuple[int, ...]) -> UInt32[Array, "*shape 4"]:
    return _child(key, jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape))


def _fold_in(key: Key, number: Array | int) -> Key:
    return _child(key, jnp.asarray(number, np.uint32))


def _bits(key: Key, width: int, shape: tuple[int, ...]) -> Array:
    return jax.random.bits(jax.random.wrap_key_data(key, impl=ORIGINAL), shape, f"uint{width}")


def _seed(seed: Array) -> Key:
    return jax.random.key_data(jax.random.key(seed, impl=ORIGINAL))


GENERATOR = define_prng_impl(
    key_shape=(4,), seed=_seed, split=_split, random_bits=_bits, fold_in=_fold_in, name="ma2rl"
)
