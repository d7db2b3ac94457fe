"""What several test files share."""

from pathlib import Path

import pytest

from ma2rl.cli import main

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"

# One small run for every test that needs to train, so that it compiles once: 32 steps an update.
TINY = {"envs": 4, "horizon": 8, "chunk": 4, "minibatches": 2, "epochs": 1, "devices": 1}
TINY_FLAGS = [word for name, value in TINY.items() for word in (f"--{name}", str(value))]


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
