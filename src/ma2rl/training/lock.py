"""The lock that keeps a second process out of a run's folder, or a study's."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from ma2rl.core.errors import InputError
from ma2rl.core.paths import write_failure

LOCK_FILE, LEASE_FILE = ".lock", ".lease"
# An NFS server keeps a dead machine's locks until its lease ends, by default after 90 seconds.
WAIT_SECONDS = 180
# From a file system that has no locks, such as Lustre mounted without `flock`.
NO_LOCKS = (errno.ENOSYS, errno.EOPNOTSUPP)
# There a lease stands in, which lapses unless its holder renews it within this time.
LEASE_SECONDS = 30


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
                held.enter_context(_lease(folder, wait_seconds))
        except filelock.Timeout:
            raise FolderInUseError(
                f"Another process is training or recording in {folder}. "
                "If its machine has just died, try again in a few minutes."
            ) from None
        except OSError as error:
            raise write_failure(f"to {folder}", error) from error
        yield


def _lease(folder: Path, wait_seconds: float) -> filelock.SoftFileLease:
    def stop(loss: object) -> None:
        print(f"error: Another process has taken over {folder}.", file=sys.stderr, flush=True)
        os._exit(1)  # From the renewing thread, and before anything more is written.

    return filelock.SoftFileLease(
        folder / LEASE_FILE,
        lease_duration=LEASE_SECONDS,
        on_compromise=stop,
        timeout=max(wait_seconds, 1.5 * LEASE_SECONDS),  # Long enough to see one lapse
    )


def wait_until_unlocked(folder: Path, note: Callable[[str], None]) -> None:
    """Make a folder, and outlast any lock that a dead machine has left on it."""
    with contextlib.suppress(FolderInUseError), locked(folder):
        return
    note(f"{folder} is locked. Waiting up to {WAIT_SECONDS} seconds, in case its machine died.")
    with locked(folder, WAIT_SECONDS):
        return
