"""A folder's lock where the file system has none: a claim file for each process that wants it.

A process holds the lock if it has made its claim and then finds no other. No name is used twice,
so two that clear away a dead process's claim at once cannot remove a live one.
"""

import contextlib
import hashlib
import os
import random
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

PREFIX = ".lock-"
BEAT_SECONDS = 1.0
# A claim from another machine lapses if it is not renewed for so long, as on NFS.
LEASE_SECONDS = 60.0
POLL_SECONDS = 0.1

# A process and not a thread, so that it goes on while the holder is stopped or keeps the GIL.
KEEPER = """
import os, signal, sys, time
claim, holder, beat = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
for number in signal.SIGINT, signal.SIGTERM:  # The holder still has to save.
    signal.signal(number, signal.SIG_IGN)
while os.getppid() == holder:
    try:
        with open(claim, "r+") as file:
            file.write(os.urandom(8).hex())
    except FileNotFoundError:  # The machine was frozen or cut off, and another has taken over.
        try:
            print(f"error: The lock {claim} is gone, so this run stops.", file=sys.stderr)
        finally:
            os.kill(holder, signal.SIGKILL)
    except OSError:
        pass
    time.sleep(beat)
try:
    os.unlink(claim)
except OSError:
    pass
"""


class ClaimedError(Exception):
    """A live process holds the folder."""


@contextlib.contextmanager
def claimed(folder: Path, wait_seconds: float) -> Iterator[None]:
    """However short the wait, it lasts until another machine's claim is renewed or lapses."""
    deadline, pid = time.monotonic() + wait_seconds, os.getpid()
    with contextlib.ExitStack() as cleanup:
        while True:
            if any(map(_outlives_a_watch, _claims(folder))):
                if time.monotonic() >= deadline:
                    raise ClaimedError
            else:
                name = f"{PREFIX}{_machine()}-{pid}-{_start_time(pid)}-{uuid.uuid4().hex}"
                cleanup.callback((claim := folder.absolute() / name).unlink, missing_ok=True)
                claim.touch(exist_ok=False)
                if [each.name for each in _claims(folder)] == [name]:
                    break
                cleanup.close()
            time.sleep(POLL_SECONDS * random.SystemRandom().random())  # So that rivals part.
        keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", KEEPER, claim, str(pid), str(BEAT_SECONDS)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Out of the reach of Ctrl-Z.
        )
        cleanup.enter_context(keeper)
        cleanup.callback(keeper.kill)
        yield


def _claims(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name.startswith(PREFIX)]


def _outlives_a_watch(claim: Path) -> bool:
    """Whether its process is alive. If not, the claim is removed."""
    match claim.name.removeprefix(PREFIX).split("-"):
        case [machine, pid, started, _] if machine == _machine():
            alive = _start_time(int(pid)) == started
        case _:
            alive = _is_renewed(claim)
    if not alive:
        claim.unlink(missing_ok=True)
    return alive


def _is_renewed(claim: Path) -> bool:
    """By its content, timed on this machine's clock, which need not agree with the other's."""
    with contextlib.suppress(FileNotFoundError):
        first = claim.read_bytes()
        for _ in range(round(LEASE_SECONDS / POLL_SECONDS)):
            time.sleep(POLL_SECONDS)
            if claim.read_bytes() != first:
                return True
    return False


def _machine() -> str:
    """The same for processes that can look each other up by id. Without `/proc`, none can."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        scope = os.uname().nodename, boot, Path("/proc/self/ns/pid").stat().st_ino, os.geteuid()
    except OSError:
        return uuid.uuid4().hex
    return hashlib.sha256(repr(scope).encode()).hexdigest()[:16]


def _start_time(pid: int) -> str | None:
    """It tells a process from a later one with its id. None for one that has ended."""
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, *fields = status.rpartition(b")")[2].decode().split()
    return None if state in "ZX" else fields[18]
