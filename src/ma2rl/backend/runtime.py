"""How programs meet the machine: devices, the compilation cache and compiler options."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import proclimits

from ma2rl.backend import compilation_cache

REWRITES_VARIABLE = "MA2RL_CPU_REWRITES"
# Given to each program, so they touch no global state.
CPU_COMPILER_OPTIONS = {
    # YNNPACK multiplies matrices well. Its fusions suit larger tensors than ours.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Higher levels unroll short inner loops and then vectorise across them, which is slow to
    # compile and slow to run.
    "xla_backend_optimization_level": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_multi_thread_eigen": False,  # Every core already has a device to run.
    "xla_disable_hlo_passes": ",".join(
        [
            "cse_barrier_expander",  # It would remove the barriers of `kernels` before fusion.
            "small-while-loop-hoisting",  # It fails on a loop that holds a barrier.
            "cpu-parallel-task-assigner",  # Every core already has a device to run.
        ]
    ),
    # Reusing buffers keeps a device's work in its core's cache.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def usable_cores() -> int:
    """The cores that this process may run on, or as many as its container or job has time for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, proclimits.get_cpu_limit() or math.inf))


def prepare() -> None:
    """Ask JAX for a CPU device per core and a compilation cache, unless the host has chosen.

    Training and the command call this. Importing the package never does.
    """
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):  # JAX is running: its devices are fixed.
            jax.config.update("jax_num_cpu_devices", usable_cores())
    # Else a CPU queues all programs, and an actor could not play while another thread learns.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    compilation_cache.enable()


def on_cpu() -> bool:
    """Every choice between a CPU's way and an accelerator's is made by this."""
    return jax.default_backend() == "cpu"


def rewrites_wanted() -> bool:
    """Our kernels and compiler options lean on JAX's insides, so they can be off."""
    switch = os.environ.get(REWRITES_VARIABLE, "").strip().lower()
    return on_cpu() and switch not in ("0", "false", "off")


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with compiler options that suit small networks, unless the host has chosen."""
    ours, chosen = _compiler_options() if rewrites_wanted() else {}, os.environ.get("XLA_FLAGS", "")
    left_to_us = {name: value for name, value in ours.items() if name not in chosen}
    return jax.jit(function, compiler_options=left_to_us, **options)


@functools.cache
def _compiler_options() -> dict[str, Any]:
    """Those that this XLA accepts: they are not a stable interface, and none is essential."""

    def accepted(options: dict[str, Any]) -> bool:
        try:
            jax.jit(jax.lax.optimization_barrier, compiler_options=options).lower(0.0).compile()
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in CPU_COMPILER_OPTIONS.items() if accepted({name: value})}
