"""A folder's lock, on a file system that has no locks."""

import contextlib
import errno
import subprocess
import sys

import psutil
import pytest

from ma2rl.training import lock
from ma2rl.training.lock import FolderInUseError, locked

fcntl = pytest.importorskip("fcntl")

LEASE_SECONDS = 2
HOLDER = f"""
import errno, fcntl, pathlib, socket, sys

def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock = flock
if sys.argv[2] == "elsewhere":
    socket.gethostname = lambda: "elsewhere"
from ma2rl.training import lock

lock.LEASE_SECONDS = {LEASE_SECONDS}
with lock.locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def without_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "LEASE_SECONDS", LEASE_SECONDS)


@contextlib.contextmanager
def holding(folder, machine):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with psutil.Popen(
        [sys.executable, "-c", HOLDER, folder, machine], text=True, **pipes
    ) as holder:
        try:
            assert holder.stdout.readline(), holder.stderr.read()
            yield holder
        finally:
            if holder.poll() is None:
                holder.kill()


@pytest.mark.parametrize("machine", ["here", "elsewhere"])
def test_a_live_holder_keeps_its_lock_and_a_killed_one_loses_it(tmp_path, machine):
    (tmp_path / lock.LOCK_FILE).touch()  # As a file system with locks leaves it
    with holding(tmp_path, machine) as holder:
        with pytest.raises(FolderInUseError), locked(tmp_path):
            pass
        holder.kill()
        holder.wait()
        with locked(tmp_path):
            assert (tmp_path / lock.LEASE_FILE).exists()


def test_a_holder_that_froze_past_its_lease_stops_as_it_wakes(tmp_path):
    with holding(tmp_path, "elsewhere") as holder:
        holder.suspend()
        with locked(tmp_path):
            holder.resume()
            assert "has taken over" in holder.stderr.read()
            assert holder.wait() == 1
