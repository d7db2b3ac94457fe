"""JAX's cache of compiled programs, on disk."""

import contextlib
import glob
import os
import re
import stat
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
        if make_private(folder := caches / "ma2rl"):
            jax.config.update("jax_compilation_cache_dir", str(folder))
        elif folder.is_dir():
            message = f"Others can write to {folder}, so compiled programs are not kept."
            warnings.warn(f"{message} Set XDG_CACHE_HOME to a folder of your own.", stacklevel=1)
    if not isinstance(warnings.showwarning, _Healer):
        warnings.showwarning = _Healer(warnings.showwarning)


def make_private(folder: Path) -> bool:
    """Make a folder, or close one of this user's to others. False if they can still write to it.

    Whoever can write an entry can have this process run their code.
    """
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (_is_ours(folder.lstat()) and _is_ours(before := folder.stat())):
            return False
        if before.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            with contextlib.suppress(OSError):  # One that is read-only may yet be safe.
                folder.chmod(0o700)
            for entry in folder.glob("*-cache"):  # JAX would load these whoever wrote them.
                with contextlib.suppress(FileNotFoundError):
                    if not is_trusted(entry.lstat()):
                        entry.unlink()
        return is_trusted(folder.stat())
    return False


def is_trusted(status: os.stat_result) -> bool:
    """Whether only this user can write to it. Windows has no such modes, and private homes."""
    shared = os.name != "nt" and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return _is_ours(status) and not shared


def _is_ours(status: os.stat_result) -> bool:
    return os.name == "nt" or status.st_uid == os.geteuid()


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
