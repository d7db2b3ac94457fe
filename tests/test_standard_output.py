"""Standard output holds a command's results, and nothing that a user's code writes."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import command, python

from ma2rl.cli import commands, streams

pytestmark = pytest.mark.skipif(os.name != "posix", reason="calls libc")

CHATTER = """
import ctypes, os, subprocess, sys
import gymnasium

print("by print")
os.write(1, b"by descriptor\\n")
ctypes.CDLL(None).printf(b"by libc\\n")
subprocess.run(["echo", "by a child"])
sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
print("by a reset stream")

def make():
    return gymnasium.make("CartPole-v1", max_episode_steps=2)
"""
LATE = """
import atexit, io, threading
sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
print("by a new stream")
atexit.register(print, "by an exit hook")
threading.Thread(target=lambda: (threading.main_thread().join(), print("by a thread"))).start()
"""
WAYS = ["by print", "by descriptor", "by libc", "by a child", "by a reset stream"]


@pytest.fixture
def task(tmp_path):
    (tmp_path / "chatter.py").write_text(CHATTER)
    return f"{tmp_path}/chatter.py:make"


def run(*words, stdout=subprocess.PIPE):
    # Python would unbuffer C's streams too.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    line = [sys.executable, "-m", "ma2rl", *words]
    return subprocess.run(line, stdout=stdout, stderr=subprocess.PIPE, text=True, env=env)


def scoring(task):
    return ["eval", "scripted:random", "--tasks", task, "--episodes", "1", "--json"]


@pytest.mark.parametrize("where", [["--in-process"], ["--workers", "1"]])
def test_json_parses_whatever_a_simulator_prints(where, task, tmp_path):
    (tmp_path / "chatter.py").write_text(CHATTER + LATE)
    result = run(*scoring(task), *where)
    assert json.loads(result.stdout)[0]["return_mean"] == 2
    for way in [*WAYS, "by a new stream", "by an exit hook", "by a thread"]:
        assert way in result.stderr


def test_a_program_that_calls_the_command_gets_its_streams_back(task):
    code = """
import os, sys
from ma2rl.cli import main
print("before")
main(sys.argv[1:])
print("after", flush=True)
os.write(1, b"at last")
"""
    first, *result, after, last = python(code, *scoring(task), "--in-process").splitlines()
    assert (first, after, last) == ("before", "after", "at last")
    assert json.loads("".join(result))


@pytest.mark.parametrize(
    ("line", "first"),
    [
        ("check-env {task} --episodes 1", "family"),
        ("eval scripted:random --tasks {task} --episodes 1", "task"),
        ("record scripted:random --tasks {task} --episodes 1 --out {out}", "{out}"),
    ],
)
def test_each_command_prints_only_its_results(line, first, task, tmp_path, capfd):
    names, before = {"task": task, "out": tmp_path / "out"}, (sys.stdout, sys.__stdout__)
    assert command(*line.format(**names).split(), "--in-process") == 0
    out, err = capfd.readouterr()
    assert out.split()[0] == first.format(**names)
    assert [way for way in WAYS if way in out or way not in err] == []
    assert (sys.stdout, sys.__stdout__) == before


def test_every_command_prints_through_the_one_stream():
    for module in {sys.modules[each.__module__] for each in commands.COMMANDS.values()}:
        assert " print(" not in inspect.getsource(module) or module.print is streams.print


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_results_that_find_no_room_are_an_error(task):
    with Path("/dev/full").open("w") as full:
        result = run(*scoring(task), "--in-process", stdout=full)
    assert result.returncode == 1
    assert "error: Cannot write to standard output: No space left" in result.stderr
