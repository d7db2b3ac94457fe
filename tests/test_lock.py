"""A folder's lock, on a file system that has no locks."""

import contextlib
import errno
import subprocess
import sys
import time

import psutil
import pytest
from processes import is_gone, until

from ma2rl.training import claims
from ma2rl.training.lock import LOCK_FILE, FolderInUseError, locked

fcntl = pytest.importorskip("fcntl")

PRELUDE = """
import errno, fcntl, os, pathlib, sys, time

def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock = flock
from ma2rl.training import claims
from ma2rl.training.lock import locked

folder, claims.BEAT_SECONDS = pathlib.Path(sys.argv[1]), 0.05
if sys.argv[2] == "elsewhere":
    claims._machine = lambda: "elsewhere"
"""
HOLD = """
with locked(folder):
    print(flush=True)
    sys.stdin.read()
"""
COUNT = """
print(flush=True)
sys.stdin.read()
for _ in range(5):
    with locked(folder, 600):
        count = int((folder / "count").read_text())
        time.sleep(0.02)
        (folder / "count").write_text(str(count + 1))
"""
anywhere = pytest.mark.parametrize("machine", ["here", "elsewhere"])


@pytest.fixture(autouse=True)
def without_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)


@contextlib.contextmanager
def started(code, folder, machine="here"):
    words = [sys.executable, "-c", PRELUDE + code, folder, machine]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with psutil.Popen(words, text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def kill_with_its_keeper(holder):
    """As a job's end does. The holder is left a zombie."""
    family = [*holder.children(), holder]
    for process in family:
        process.kill()
    until(lambda: all(map(is_gone, family)))


def assert_refused(folder):
    with pytest.raises(FolderInUseError), locked(folder):
        pass


@anywhere
def test_a_killed_holders_lock_is_taken_over(tmp_path, machine, monkeypatch):
    with started(HOLD, tmp_path, machine) as holder:
        assert_refused(tmp_path)
        kill_with_its_keeper(holder)
        if machine == "elsewhere":
            monkeypatch.setattr(claims, "LEASE_SECONDS", 0.5)
        began = time.monotonic()
        with locked(tmp_path):
            assert time.monotonic() - began < 30
            assert_refused(tmp_path)
    assert set(tmp_path.iterdir()) <= {tmp_path / LOCK_FILE}


def test_a_holder_that_is_killed_alone_frees_its_lock_for_other_machines_at_once(tmp_path):
    with started(HOLD, tmp_path, "elsewhere") as holder:
        (keeper,) = holder.children()
        holder.kill()
        until(lambda: is_gone(keeper))
    assert set(tmp_path.iterdir()) <= {tmp_path / LOCK_FILE}


@anywhere
def test_a_stopped_holder_keeps_its_lock(tmp_path, machine, monkeypatch):
    monkeypatch.setattr(claims, "LEASE_SECONDS", 2)
    with started(HOLD, tmp_path, machine) as holder:
        holder.suspend()
        with pytest.raises(FolderInUseError), locked(tmp_path, wait_seconds=3):
            pass


def test_a_holder_whose_machine_froze_past_its_lease_stops_as_it_wakes(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "LEASE_SECONDS", 0.5)
    with started(HOLD, tmp_path, "elsewhere") as holder:
        (keeper,) = holder.children()
        keeper.suspend()
        until(lambda: keeper.status() == psutil.STATUS_STOPPED)
        with locked(tmp_path):
            keeper.resume()
            assert "is gone, so this run stops" in holder.stderr.read()
            assert holder.wait() != 0


def test_a_folder_from_a_file_system_with_locks_is_free(tmp_path):
    (tmp_path / LOCK_FILE).touch()
    with locked(tmp_path):
        pass


def test_rivals_for_a_dead_holders_lock_get_it_one_at_a_time(tmp_path):
    (tmp_path / "count").write_text("0")
    with contextlib.ExitStack() as stack:
        kill_with_its_keeper(stack.enter_context(started(HOLD, tmp_path)))
        rivals = [stack.enter_context(started(COUNT, tmp_path)) for _ in range(4)]
        for rival in rivals:
            rival.stdin.close()
        assert [rival.wait() for rival in rivals] == [0] * 4
    assert (tmp_path / "count").read_text() == "20"
