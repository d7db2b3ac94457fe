"""Telling a Gymnasium environment's global state from a snapshot that shares its method's name."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

# As PettingZoo and EPyMARL name them.
STATE_METHODS = ("state", "get_state")
SIZES = ("state_space", "get_state_size", "state_size")
EPYMARL_METHODS = ("get_avail_actions", "get_env_info")
RESTORING_METHODS = ("set_state", "restore_state", "load_state", "reset_to_state", "restore")


class GlobalState:
    """`state()`, as PettingZoo has it. Its first call must follow a reset."""

    def __init__(self, env: Any) -> None:
        self._env, self._searched = env, False
        self._read: Callable[[], np.ndarray] | None = None

    def __call__(self) -> np.ndarray:
        if not self._searched:
            self._read, self._searched = self._search(), True
        if self._read is None:
            raise NotImplementedError
        return self._read()

    def _search(self) -> Callable[[], np.ndarray] | None:
        for name in STATE_METHODS:
            with contextlib.suppress(Exception):  # A snapshot may need arguments, or hold anything.
                if callable(self._find(name)) and self._is_global(name):
                    return lambda: self._numbers(name)
        return None

    def _is_global(self, name: str) -> bool:
        """It has the size that is declared, or else the usual name and no way to be restored."""
        if sizes := [size for size in map(self._find, SIZES) if size is not None]:
            return len(self._numbers(name)) in map(_length, sizes)
        usual = name == "state" or any(map(self._find, EPYMARL_METHODS))
        if not usual or any(map(self._find, RESTORING_METHODS)):
            return False
        return np.asarray(self._find(name)()).dtype.kind in "biuf"

    def _numbers(self, name: str) -> np.ndarray:
        from gymnasium import spaces

        state, space = self._find(name)(), self._find("state_space")
        if isinstance(space, spaces.Dict | spaces.Tuple):
            state = spaces.flatten(space, state)
        if (numbers := np.asarray(state)).dtype.kind not in "biuf":
            raise TypeError(f"{name}() must give numbers.")
        return numbers.astype(np.float32).ravel()

    def _find(self, name: str) -> Any:
        return attribute(self._env, name)


def attribute(env: Any, name: str) -> Any:
    """Through any wrappers. None if there is none."""
    if hasattr(env, "has_wrapper_attr"):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None)


def _length(declared: Any) -> int:
    """From a space, a shape, a number, or a method that gives one."""
    from gymnasium import spaces

    declared = declared() if callable(declared) else declared
    if isinstance(declared, spaces.Dict | spaces.Tuple):
        return spaces.flatdim(declared)
    if isinstance(declared, spaces.Space):
        return math.prod(declared.shape or ())
    return int(np.prod(declared))
