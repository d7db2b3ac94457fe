"""How programs meet the machine: devices, the compilation cache, compiler options and keys."""

import contextlib
import enum
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt32

# XLA's YNNPACK fusions suit large tensors. Ours are small, and run faster without them.
CPU_COMPILER_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def prepare() -> None:
    """Ask JAX for a CPU device per core and a compilation cache, unless the host has chosen.

    Training and the command call this. Importing the package never does.
    """
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):  # JAX is running: its devices are fixed.
            jax.config.update("jax_num_cpu_devices", usable_cores())
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "ma2rl"))


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with the compiler options that suit small networks on this backend."""
    return jax.jit(function, compiler_options=_compiler_options(), **options)


@functools.cache
def _compiler_options() -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    try:
        jax.jit(lambda: 0, compiler_options=CPU_COMPILER_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:  # The option is experimental, and may go in a later XLA.
        return None
    return CPU_COMPILER_OPTIONS


class Stream(enum.IntEnum):
    """The independent uses of one seed."""

    WEIGHTS = 0
    ROLLOUT = 1
    UPDATE = 2
    EVALUATION = 3


def key_data(seed: int, stream: Stream, *path: int, count: int) -> UInt32[np.ndarray, "count 2"]:
    """Keys that depend only on their place in a run, so a checkpoint need not store any.

    The first keys are the same whatever the count.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(stream, *path))
    return sequence.generate_state(2 * count).astype(np.uint32).reshape(count, 2)


def as_key(data: UInt32[jax.Array, "*batch 2"]) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")
