"""Paths as users type them, and files that are replaced whole."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from ma2rl.core.errors import InputError, TrainingError

PathLike = str | os.PathLike[str]
# A full disk, a quota, a limit on a file's size, and a broken disk
DISK_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def user_path(path: PathLike) -> Path:
    """With `~` expanded as a shell does it. `Path.expanduser` raises on an unknown `~name`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_output(path: PathLike, *suffixes: str) -> Path:
    """Refuse a wrong name before any work is done. The suffix also keeps a policy from harm."""
    if Path(path).suffix.lower() not in suffixes:
        raise InputError(f"The output must end in {' or '.join(suffixes)}, and {path} does not.")
    return user_path(path)


def write_atomically(
    path: Path, content: bytes, backup: Path | None = None, *, sync: bool = True
) -> None:
    """Leave the old file or the whole new one, whenever the process dies.

    The old file becomes the `backup`, if one is named, once the new one is on the disk.
    Without `sync` it is many times quicker, but a power failure may leave the file empty.
    """
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if backup and path.exists():
            path.replace(backup)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_failure(what: object, error: OSError) -> InputError | TrainingError:
    """A bad path is a mistake in the input, and a full disk is not."""
    kind = TrainingError if error.errno in DISK_FAILURES else InputError
    return kind(f"Cannot write {what}: {error.strerror}.")


@contextlib.contextmanager
def writing_output(path: Path) -> Iterator[None]:
    """For a path that the user chose: makes its folder, and explains a failure."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise write_failure(path, error) from error


def write_output(path: Path, content: bytes) -> None:
    with writing_output(path):
        write_atomically(path, content)
