"""Ctrl-C at awkward moments."""

import gc
import signal
import sys
import tempfile
import time

import pytest
from helpers import TINY, command, metrics

import ma2rl
from ma2rl.cli.tasks import Tasks
from ma2rl.training.run_writer import RunWriter

pytestmark = pytest.mark.long

TOY = TINY | {"tasks": "toy:recall", "algo": "toy", "steps": 64}


def press(*_):
    signal.raise_signal(signal.SIGINT)


def in_the_garbage_collector():
    def once(phase, info):
        gc.callbacks.remove(once)
        press()

    gc.callbacks.append(once)
    gc.collect(0)


def in_a_finaliser():
    type("Doomed", (), {"__del__": press})()


def in_a_library_that_is_loading():
    try:
        press()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None


@pytest.mark.parametrize(
    "moment", [in_the_garbage_collector, in_a_finaliser, in_a_library_that_is_loading]
)
def test_ctrl_c_stops_a_command_wherever_it_lands(moment, monkeypatch, capsys):
    def run(self):
        moment()
        for _ in range(6000):
            time.sleep(0.01)
        print("It went on.")

    monkeypatch.setattr(Tasks, "run", run)
    before = signal.getsignal(signal.SIGINT), sys.unraisablehook
    assert command("tasks") == 130
    assert capsys.readouterr() == ("", "")
    assert (signal.getsignal(signal.SIGINT), sys.unraisablehook) == before


@pytest.mark.usefixtures("with_toys")
def test_a_run_without_a_folder_is_kept_only_if_it_stops_early(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    start = ma2rl.train(progress=False, **TOY)
    with pytest.raises(ma2rl.InputError):
        ma2rl.train("spred:3", progress=False)
    assert not list(tmp_path.iterdir())

    with monkeypatch.context() as patch:
        log = RunWriter.__call__
        patch.setattr(RunWriter, "__call__", lambda *given: (log(*given), press()))
        with pytest.warns(UserWarning, match="kept") as said, pytest.raises(KeyboardInterrupt):
            ma2rl.train(init_from=start, progress=False, **TOY)
    (kept,) = tmp_path.iterdir()
    assert f"out={str(kept)!r} in place of init_from" in str(said[-1].message)

    (first,) = metrics(kept)
    ma2rl.train(out=kept, progress=False, **TOY)
    assert metrics(kept)[0] == first
    assert metrics(kept)[-1]["steps"] == 64
