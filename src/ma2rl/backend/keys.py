"""Random keys, each of which follows from a seed and its place in a run."""

import enum

import jax
import numpy as np
from jaxtyping import UInt32


class Stream(enum.IntEnum):
    """The independent uses of one seed."""

    WEIGHTS = 0
    TRAINING = 1
    HOST = 2
    EVALUATION = 3
    REPLAY = 4


def key_data(seed: int, stream: Stream, *path: int, count: int) -> UInt32[np.ndarray, "count 2"]:
    """Keys that depend only on their place in a run, so a checkpoint need not store any.

    The first keys are the same whatever the count.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, *path))
    return sequence.generate_state(2 * count).astype(np.uint32).reshape(count, 2)


def as_key(data: UInt32[jax.Array, "*batch 2"]) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")
