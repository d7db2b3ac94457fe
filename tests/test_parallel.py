"""Several devices, slices or seeds must compute what one would."""

import os

import numpy as np
import pytest
from helpers import TINY, assert_trees_close, metrics, python, train, trainer_for
from safetensors.numpy import load_file

import ma2rl
from ma2rl.backend import slices
from ma2rl.training.config import resolve

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("with_toys")]

# One minibatch: devices shuffle their own chunks, so only the whole batch is the same on both.
WHOLE = TINY | {"algo": "toy", "tasks": "spread:2", "steps": 160, "minibatches": 1}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, with_toys):
    return train(tmp_path_factory.mktemp("alone"), seed=7, **WHOLE)


def checkpoint(folder):
    """Weights, Adam's moments of the gradients, the normaliser and every episode's state."""
    return load_file(folder / "checkpoint.safetensors")


def learning_curves(folder):
    clocks = ("seconds", "steps_per_second")
    return [{k: v for k, v in line.items() if k not in clocks} for line in metrics(folder)]


def test_two_devices_play_the_same_episodes_and_average_their_gradients(alone, tmp_path):
    train(tmp_path, seed=7, **WHOLE | {"devices": 2})
    assert_trees_close(checkpoint(tmp_path), checkpoint(alone), 1e-4)
    assert_trees_close(learning_curves(tmp_path), learning_curves(alone), 1e-4)


def test_a_minibatch_taken_in_slices_gives_the_same_update(alone, tmp_path, retrace):
    retrace(slices, "SLICE_ROWS", 64)  # Two of the eight chunks
    train(tmp_path, seed=7, **WHOLE)
    assert_trees_close(checkpoint(tmp_path), checkpoint(alone), 1e-4)
    assert_trees_close(learning_curves(tmp_path), learning_curves(alone), 1e-4)


@pytest.mark.parametrize(("rows_per_chunk", "count"), [(1, 1), (8, 1), (9, 2), (20, 3), (500, 12)])
def test_slices_are_equal_and_as_few_as_fit(rows_per_chunk, count, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_ROWS", 100)
    assert slices.slice_count(12, rows_per_chunk) == count


def test_a_seed_repeats_bit_for_bit_on_two_devices(tmp_path):
    one, other = (train(tmp_path / name, **WHOLE | {"devices": 2}) for name in "ab")
    assert_trees_close(checkpoint(one), checkpoint(other), 0)


@pytest.mark.parametrize(
    ("changes", "devices"),
    [
        ({"devices": 0}, 2),
        ({"devices": 1}, 1),
        ({"devices": 2}, 2),
        ({"devices": 64}, 2),
        ({"devices": 2, "envs": 3}, 1),
        ({"devices": 2, "minibatches": 8}, 1),
    ],
)
def test_all_devices_are_used_that_can_get_equal_shares(changes, devices):
    assert trainer_for(resolve(WHOLE | changes)).devices == devices


def test_each_of_several_seeds_gets_its_folder_and_its_own_run(alone, tmp_path):
    train(tmp_path, seeds=[2, 7], **WHOLE | {"devices": 2})
    two, seven = tmp_path / "seed-2", tmp_path / "seed-7"

    assert sorted(tmp_path.iterdir()) == [two, seven]
    assert resolve({}, seven / "config.toml").run.seed == 7
    assert_trees_close(checkpoint(seven), checkpoint(alone), 1e-4)
    assert_trees_close(learning_curves(seven), learning_curves(alone), 1e-4)
    for name, array in checkpoint(two).items():
        if name.endswith(("head.weight", "landmarks")):
            assert not np.allclose(array, checkpoint(seven)[name], atol=0.05)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
@pytest.mark.parametrize(
    ("prelude", "expected"),
    [
        ("from ma2rl.backend import runtime; runtime.usable_cores = lambda: 3", 3),
        ("os.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=5'", 5),
    ],
)
def test_a_device_for_each_usable_core_unless_the_host_has_chosen(prelude, expected):
    code = f"""
import os
{prelude}
import jax
from ma2rl.backend import runtime
runtime.prepare()
print(len(jax.devices("cpu")))
"""
    assert int(python(code)) == expected


def test_importing_changes_no_jax_setting_and_starts_no_backend():
    code = f"""
import os
import jax
before = dict(jax.config.values), dict(os.environ)
import ma2rl, ma2rl.cli
for name in {ma2rl.__all__}:
    getattr(ma2rl, name)
from ma2rl.envs import families
from ma2rl.algorithms import BUILT_IN, find_algorithm
families(), list(map(find_algorithm, BUILT_IN))
assert before[0].items() <= jax.config.values.items()
assert before[1] == dict(os.environ)
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
print(len(jax.devices("cpu")))
"""
    assert int(python(code)) == 3
