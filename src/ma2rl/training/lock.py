"""The lock that keeps a second process out of a run's folder, or a study's."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from ma2rl.core.errors import InputError
from ma2rl.training import claims

LOCK_FILE = ".lock"
# An NFS server keeps a dead machine's locks until its lease ends, by default after 90 seconds.
WAIT_SECONDS = 180
# From a file system that has no locks, such as Lustre mounted without `flock`.
NO_LOCKS = (errno.ENOSYS, errno.EOPNOTSUPP)


class FolderInUseError(InputError):
    """Another process holds a folder's lock."""


@contextlib.contextmanager
def locked(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Make a folder and keep other processes out. The lock is freed if this one dies."""
    # filelock's own fallback outlives a holder that was killed on another host, or in a container.
    lock = filelock.FileLock(folder / LOCK_FILE, timeout=wait_seconds, fallback_to_soft=False)
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(lock)
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
                held.enter_context(claims.claimed(folder, wait_seconds))
        except (filelock.Timeout, claims.ClaimedError):
            raise FolderInUseError(
                f"Another process is training or recording in {folder}. "
                "If its machine has just died, try again in a few minutes."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
        yield


def wait_until_unlocked(folder: Path, note: Callable[[str], None]) -> None:
    """Make a folder, and outlast any lock that a dead machine has left on it."""
    with contextlib.suppress(FolderInUseError), locked(folder):
        return
    note(f"{folder} is locked. Waiting up to {WAIT_SECONDS} seconds, in case its machine died.")
    with locked(folder, WAIT_SECONDS):
        return
