"""What a study's runs need on a cluster, and a sweep on two real Ray nodes, both on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import Future
from pathlib import Path

import jax
import psutil
import pytest
import tomli_w
from helpers import TINY, assert_trees_close, command, metrics, weights
from processes import assert_on_loopback, is_gone, until

from ma2rl.core.errors import InputError
from ma2rl.study import sweep as sweeping
from ma2rl.study import worker
from ma2rl.study.expansion import read_study
from ma2rl.study.plan import plan_as_json
from ma2rl.study.ray_pool import this_machine_only
from ma2rl.training import lock

pytestmark = pytest.mark.long

SETTINGS = TINY | {"algo": "mappo", "steps": 64, "eval_episodes": 2, "eval_count": 1}

# On the doomed node, this task stops for good just after its first checkpoint, so that the node
# dies in mid-run however slow the test is. First it tells the test what its process is like.
TASK = """
import json, os, sys, threading
from pathlib import Path
from toys import Wage as make

def at_first_policy(event, arguments):
    if event == "os.rename" and Path(arguments[1]).name == "policy.safetensors":
        facts = {
            "folder": str(Path(arguments[1]).parent),
            "preallocate": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"),
            "share": os.environ.get("XLA_CLIENT_MEM_FRACTION"),
            "stdin_is_empty": os.path.samestat(os.fstat(0), os.stat(os.devnull)),
        }
        Path("facts.partial").write_text(json.dumps(facts))
        Path("facts.partial").rename("facts.json")
        threading.Event().wait()

if "DOOMED" in os.environ:
    sys.addaudithook(at_first_policy)
"""

# Each node has a core and a GPU that exists only in Ray's accounts.
CLUSTER = """
import os, sys
from ray._common.usage.usage_lib import _usage_stats_report_url, usage_stats_enabled
from ray._private.ray_constants import ENABLE_RAY_CLUSTER
from ray.cluster_utils import Cluster

assert not ENABLE_RAY_CLUSTER  # Which means loopback only.
assert not usage_stats_enabled() and "://" not in _usage_stats_report_url()
node = dict(num_cpus=1, num_gpus=1, resources={"TPU": 0}, include_dashboard=False, wait=False)
soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
cluster = Cluster(enable_token_auth=False)
cluster.add_node(**node, no_monitor=True, _system_config=soon)
os.environ["DOOMED"] = "1"
doomed = cluster.add_node(**node)
print(cluster.address, doomed.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def family(*words, **options):
    """A Python process, killed on leaving with all that it has started."""
    with psutil.Popen([sys.executable, *words], text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill([process, *process.children(recursive=True)])


def kill(processes):
    """All at once, as when a machine dies: none sees another go."""
    for action in psutil.Process.suspend, psutil.Process.kill:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)
    until(lambda: all(map(is_gone, processes)))


@pytest.fixture
def two_nodes(monkeypatch):
    """The cluster's process, its address, and the process that leads its second node."""
    pytest.importorskip("ray")
    # Ray's home is a new one, and runs should still find the compilation cache.
    monkeypatch.setenv("XDG_CACHE_HOME", os.getenv("XDG_CACHE_HOME", str(Path.home() / ".cache")))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for name in "XLA_PYTHON_CLIENT_PREALLOCATE", *worker.GPU_SHARE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    # Ray's sockets need a shorter path than `tmp_path`.
    with this_machine_only(), tempfile.TemporaryDirectory() as sockets:
        monkeypatch.setenv("RAY_TMPDIR", sockets)
        with family("-c", CLUSTER, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
            address, raylet = cluster.stdout.readline().split()
            assert address.startswith("127.0.0.1:")
            yield cluster, address, psutil.Process(int(raylet))


def test_a_run_whose_node_dies_waits_for_its_lock_and_goes_on_elsewhere(tmp_path, two_nodes):
    cluster, address, doomed_node = two_nodes
    twins = [{"name": name, "tasks": ["task.py:make,agents=2"]} for name in "ab"]
    (tmp_path / "study.toml").write_text(tomli_w.dumps(SETTINGS | {"experiment": twins}))
    (tmp_path / "task.py").write_text(TASK)
    words = "-m", "ma2rl", "sweep", "study.toml", "--out", "out", "--ray", address, "--gpus", "0.5"

    with family(*words, cwd=tmp_path, stderr=subprocess.PIPE) as sweep:

        def wait_for(condition):
            until(lambda: condition() or sweep.poll() is not None)
            assert condition(), sweep.stderr.read()

        wait_for((tmp_path / "facts.json").exists)
        facts = json.loads((tmp_path / "facts.json").read_text())
        lost = Path(facts["folder"])
        assert (facts["preallocate"], facts["share"]) == ("false", "0.5")
        assert facts["stdin_is_empty"]
        assert_on_loopback([sweep, *cluster.children(recursive=True)])

        # The test takes over the dead run's lock, as an NFS server would keep it.
        sweep.suspend()
        kill([doomed_node, *doomed_node.children(recursive=True)])
        with lock.locked(lost, wait_seconds=900):
            sweep.resume()
            wait_for(lambda: "is locked. Waiting" in (lost / "log.txt").read_text())
        notes = sweep.stderr.read()
        assert sweep.wait() == 0, notes

    assert f"Lost {lost.relative_to(tmp_path / 'out')}" in notes
    assert f"Resuming {lost} at step 32." in (lost / "log.txt").read_text()
    (unbroken,) = set(tmp_path.glob("out/mappo/*/seed-0")) - {lost}
    assert_trees_close(weights(lost), weights(unbroken))
    assert [line["steps"] for line in metrics(lost)] == [0, 32, 64]


def test_a_lock_that_outlasts_the_wait_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "WAIT_SECONDS", 0.1)
    notes = []
    lock.wait_until_unlocked(tmp_path, notes.append)
    assert not notes
    with lock.locked(tmp_path), pytest.raises(InputError, match="Another process is training"):
        lock.wait_until_unlocked(tmp_path, notes.append)
    assert len(notes) == 1


def test_a_sweep_on_a_cluster_waits_for_the_last_sweeps_lock(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(lock, "WAIT_SECONDS", 0.1)
    study = tmp_path / "study.toml"
    study.write_text(tomli_w.dumps({"experiment": [{"name": "a", "tasks": ["spread:2"]}]}))
    (tmp_path / "plan.json").write_text(plan_as_json(read_study(study)))
    with lock.locked(tmp_path), socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert command("sweep", study, "--out", tmp_path, "--ray", address) == 2
    waiting, refusal = capsys.readouterr().err.splitlines()
    assert "Waiting up to" in waiting
    assert "Another process is training" in refusal


@pytest.mark.parametrize(
    ("gpus", "own", "expected"),
    [
        (None, {}, (False, None)),
        (0.25, {}, (False, 0.25)),
        (2, {}, (False, None)),
        (0.25, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2"}, (False, 0.2)),
        (1, {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, (True, None)),
    ],
)
def test_jax_takes_no_more_of_a_gpu_than_the_runs_share(monkeypatch, gpus, own, expected):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", own)
        order = worker.Order({"devices": 1}, "", "", "", cpus=1, environment={}, gpus=gpus)
        patch.setattr(os, "environ", worker._environment(order))
        options = generate_pjrt_gpu_plugin_options()
    assert (options["preallocate"], options.get("memory_fraction")) == expected


@pytest.mark.parametrize(
    ("flags", "hidden"),
    [
        ("", False),
        ("--gpus 0", True),
        ("--ray local", True),
        ("--ray local --gpus 0", True),
        ("--ray local --gpus 1", False),
    ],
)
def test_a_run_sees_no_gpu_that_is_not_for_it(tmp_path, monkeypatch, flags, hidden):
    seen = []

    class Pool:
        capacity, close = 1, lambda self: None

        def submit(self, order):
            seen.append(worker._environment(order))
            (finished := Future()).set_result(None)
            return finished

    monkeypatch.setattr(sweeping, "_open_pool", lambda *_: Pool())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    study, before = tmp_path / "study.toml", jax.config.values["jax_platforms"]
    study.write_text(
        tomli_w.dumps(SETTINGS | {"experiment": [{"name": "a", "tasks": ["spread:2"]}]})
    )
    assert command("sweep", study, "--out", tmp_path / "out", *flags.split()) == 0
    own = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", before)
    (variables,) = seen
    expected = ("", "cpu", "cpu") if hidden else ("3", "cuda,cpu", before)
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["JAX_PLATFORMS"], own) == expected


# Ray knows `uv run` by an ancestor's command line, and would start its workers with that.
UNDER_UV = """
import contextlib, sys, psutil
from ma2rl.study.ray_pool import RayPool
from ma2rl.study.worker import Order

with contextlib.closing(RayPool(sys.argv[1], 1, 1, 0)) as pool:
    assert psutil.Process().parent().cmdline()[:2] == ["uv", "run"]
    assert not pool._ray.get_runtime_context().runtime_env
    print(pool.submit(Order({}, "", "no-plan", "", 1, {})).result(600).reason)
"""


@pytest.mark.parametrize("where", ["local", "address"])
def test_ray_works_under_uv_run(tmp_path, monkeypatch, request, where):
    pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", raising=False)
    address = "local" if where == "local" else request.getfixturevalue("two_nodes")[1]
    (tmp_path / "run").write_text('"$@"; exit')
    words = ["uv", "run", sys.executable, "-c", UNDER_UV, address]
    said = subprocess.check_output(words, executable="/bin/sh", cwd=tmp_path, text=True)
    assert "cannot see no-plan" in said
