"""Paths as users type them, and files that are replaced whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ma2rl.core.errors import InputError

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    """With `~` expanded as a shell does it. `Path.expanduser` raises on an unknown `~name`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write_atomically(path: Path, content: bytes, backup: Path | None = None) -> None:
    """Leave the old file or the whole new one, whenever the process dies.

    The old file becomes the `backup`, if one is named, once the new one is on the disk.
    """
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if backup and path.exists():
            path.replace(backup)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing_output(path: Path) -> Iterator[None]:
    """For a path that the user chose: makes its folder, and explains a failure."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def write_output(path: Path, content: bytes) -> None:
    with writing_output(path):
        write_atomically(path, content)
