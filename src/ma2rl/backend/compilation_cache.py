"""JAX's cache of compiled programs, on disk."""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '(.+?)':")


def enable() -> None:
    """In a folder of our own, unless the host has chosen one."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "ma2rl"))
    if not isinstance(warnings.showwarning, _Healer):
        warnings.showwarning = _Healer(warnings.showwarning)


@dataclass(frozen=True)
class _Healer:
    """JAX never replaces an entry that a full disk or a kill has cut short. It only warns.

    It does so just before it compiles, so an entry that is deleted then is written anew.
    """

    show: Callable[..., None]

    def __call__(self, message: Warning | str, *details: Any, **more: Any) -> None:
        unreadable = UNREADABLE_ENTRY.match(str(message))
        if not (unreadable and forget(program=unreadable[1])):
            self.show(message, *details, **more)


def forget(program: str) -> bool:
    """Delete all entries of that name. True if any went."""
    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    with contextlib.suppress(OSError):
        entries = list(folder.glob(f"{glob.escape(program)}-*-cache"))
        for entry in entries:
            entry.unlink(missing_ok=True)
        return bool(entries)
    return False
