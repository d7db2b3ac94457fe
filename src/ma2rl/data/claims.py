"""Which shards are still being written. The system ends a claim when its process dies."""

import contextlib
import sys
from pathlib import Path
from typing import BinaryIO

# A process's locks keep out only other processes, and closing any copy of the file frees them.
_held: dict[str, BinaryIO] = {}


def claim(folder: Path, name: str) -> None:
    _held[name] = _path(folder, name).open("wb")
    with contextlib.suppress(OSError):  # Without locks it looks abandoned, so nothing is hidden.
        lock(_held[name])


def release(folder: Path, name: str) -> None:
    if file := _held.pop(name, None):
        with contextlib.suppress(OSError), file:
            _path(folder, name).unlink()


def claimed_by_another(folder: Path, name: str) -> bool:
    if name in _held:
        return False
    with contextlib.suppress(OSError), _path(folder, name).open("rb") as file:
        try:
            lock(file, only_try=True)
        except (BlockingIOError, PermissionError):
            return True
    return False


def lock(file: BinaryIO, *, only_try: bool = False) -> None:
    """Until the file is closed. Not `flock`, which a forked child would hold after our death."""
    if sys.platform != "win32":
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB if only_try else fcntl.LOCK_EX)


def _path(folder: Path, name: str) -> Path:
    return folder / f".{name}.lock"
