"""What several test files share."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from ma2rl.cli import main
from ma2rl.envs import make_env
from ma2rl.training.job import Job
from ma2rl.training.trainer import Trainer

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"

# One small run for every test that needs to train, so that it compiles once: 32 steps an update.
TINY = {"envs": 4, "horizon": 8, "chunk": 4, "minibatches": 2, "epochs": 1, "devices": 1}


def flags(**settings):
    """Settings as the words of a command. A list gives its flag several values."""
    return [
        str(word)
        for name, value in settings.items()
        for word in ("--" + name.replace("_", "-"), *np.atleast_1d(value))
    ]


TINY_FLAGS = flags(**TINY)


@contextlib.contextmanager
def optimised():
    """Compiles as a user's run does. It decorates whatever trains long enough to learn."""
    jax.devices()  # XLA reads its flags once.
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("XLA_FLAGS")
        yield


def reference(name):
    path = REFERENCE / name
    if not path.exists():
        pytest.skip(f"the recorded trace {name} is not beside this checkout")
    return path


def command(*words):
    """Run the command in this process, and return its exit status."""
    try:
        main([str(word) for word in words])
    except SystemExit as stop:
        return stop.code
    return 0


def train(out, **settings):
    """Run `ma2rl train`, which must succeed, and return the run folder."""
    assert command("train", *flags(out=out, **settings)) == 0
    return out


def trainer_for(settings, updates=10):
    """For one seed of a run with these settings."""
    (job,) = Job.checked(settings, make_env, None).families.values()
    return Trainer(job, [0], updates)


def python(code, *arguments):
    """Run `code`, which must succeed, in a new interpreter, and return its standard output."""
    words = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return load_file(folder / "policy.safetensors")


def assert_trees_close(actual, expected, tolerance=0.0):
    """With no tolerance, equal bit for bit. NaN equals nothing."""

    def check(path, ours, theirs):
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        where = jax.tree_util.keystr(path)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, False, where)

    jax.tree.map_with_path(check, actual, expected)
