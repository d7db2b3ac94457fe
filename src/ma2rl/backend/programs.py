"""Programs that are traced at once, and compiled in the background while the next is traced."""

import functools
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.stages import Compiled, Lowered

from ma2rl.backend import runtime
from ma2rl.backend.placement import Placement

# A process that trains again, as a tuner does, finds this many programs ready.
KEPT_PROGRAMS = 64


class Program:
    def __init__(self, lowered: Lowered) -> None:
        self.shapes = lowered.out_info
        self._future = _compilers().submit(lowered.compile)

    @property
    def compiled(self) -> Compiled:
        if self._future.exception():  # The cause may pass, as a lack of memory does.
            forget()
        return self._future.result()

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)


def program(
    placement: Placement, function: functools.partial[Any], inputs: Any, outputs: Any, *given: Any
) -> Program:
    """`Placement.jit`, for arguments like those `given`. The partial's own must be hashable."""
    leaves, structure = jax.tree.flatten((inputs, outputs, given))
    kinds = (jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "shape") else x for x in leaves)
    switches = runtime.on_cpu(), runtime.rewrites_wanted(), os.environ.get("XLA_FLAGS")
    mode = switches, tuple(jax.config.values.items())
    return _program(placement, function.func, function.args, structure, tuple(kinds), str(mode))


def forget() -> None:
    """For when code may have changed since it was traced."""
    _program.cache_clear()


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(runtime.usable_cores())


@functools.lru_cache(KEPT_PROGRAMS)
def _program(
    placement: Placement, function: Any, static: Any, structure: Any, leaves: Any, mode: str
) -> Program:
    inputs, outputs, given = jax.tree.unflatten(structure, leaves)
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)  # Tracing makes many objects and little garbage.
    try:
        jitted = placement.jit(functools.partial(function, *static), inputs, outputs)
        return Program(jitted.lower(*given))
    finally:
        gc.set_threshold(*thresholds)
