"""Study files, the schedule, and real sweeps on local processes and on Ray."""

import contextlib
import shutil
import socket
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest
import tomli_w
from helpers import TINY, assert_trees_close, command, metrics, python, weights
from processes import assert_on_loopback, is_gone, until

from ma2rl.study.expansion import read_study
from ma2rl.study.local_pool import share_out
from ma2rl.study.pending import PendingRun
from ma2rl.study.plan import read_plan
from ma2rl.study.sweep import Schedule
from ma2rl.study.worker import Failure, Order, carry_out

pytestmark = pytest.mark.long

SHARED = tomli_w.dumps(TINY | {"algo": "mappo", "steps": 64, "eval_episodes": 2, "eval_count": 1})
TUNED = '[[experiment]]\nname = "tuned"\ninit_from = "source"\ntasks = ["spread:2"]\n'
SOURCE = '[[experiment]]\nname = "source"\ntasks = ["spread:2"]\n'
STUDY = SHARED + TUNED + SOURCE
FOLDERS = [Path("mappo", name, "seed-0") for name in ("source", "tuned")]


def study_file(folder, text):
    (folder / "study.toml").write_bytes(text.encode())
    return folder / "study.toml"


def test_an_experiment_overrides_the_study_and_a_fine_tune_follows_its_source(tmp_path):
    top = 'algos = ["ma2rl", "updet"]\nseeds = [0, 1]\nwidth = 8\nsteps = "1M"\n'
    tuned = TUNED + 'algos = ["updet"]\nseed = 1\nsteps = "2k"\neval-tasks = ["spread:5"]\n'
    runs = read_study(study_file(tmp_path, top + tuned + SOURCE + "width = 4\n"))
    assert [(run.experiment, run.algo, run.seed, run.settings.run.steps) for run in runs] == [
        ("tuned", "updet", 1, 2000),
        *(("source", algo, seed, 10**6) for algo in ("ma2rl", "updet") for seed in (0, 1)),
    ]
    assert {run.settings.own["width"] for run in runs} == {4}
    assert runs[0].source_folder == runs[-1].folder
    assert runs[0].settings.run.eval_tasks == ("spread:2", "spread:5")


def test_a_study_saved_on_windows_gives_the_same_runs(tmp_path):
    clean = read_study(study_file(tmp_path, STUDY + "steps = 1000000\n"))
    for steps in '"1M"', "1e6":
        text = "\ufeff" + f"{STUDY}steps = {steps}\n".replace("\n", "\r\n")
        assert read_study(study_file(tmp_path, text)) == clean


def test_every_name_gets_its_own_folder_inside_the_study(tmp_path):
    names = [
        "a-b",
        "a b",
        "a/b",
        "../../a",
        "..",
        "/tmp/a",
        "C:\\a",
        "<b>",
        "=1+1",
        "实验",
        "a" * 300,
    ]
    tables = [{"name": name, "tasks": ["spread:2"]} for name in names]
    runs = read_study(study_file(tmp_path, tomli_w.dumps({"experiment": tables})))
    assert [run.experiment for run in runs] == names
    assert len({run.folder for run in runs}) == len(names)
    for run in runs:
        (tmp_path / run.folder).mkdir(parents=True)
        assert (tmp_path / run.folder).resolve().parents[2] == tmp_path.resolve()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TUNED + SOURCE + 'init_from = "tuned"', "cycle"),
        (SOURCE + 'init_from = "source"', "cycle"),
        (TUNED.replace('"source"', '"sorce"') + SOURCE, "Did you mean 'source'"),
        (SOURCE + 'init_from = "runs/absent"', "no policy"),
        (TUNED + "seeds = [7]\n" + SOURCE, "seed 7"),
        (TUNED + "hidden = 7\n" + SOURCE, "hidden = 7"),
        (TUNED.replace("spread:2", "spread:3") + "algo = 'mappo'\n" + SOURCE, "no run of mappo"),
        ("algo = 'mappo'\n" + TUNED.replace("spread:2", "spread:3") + SOURCE, "task's size"),
        ("seeeds = [0]\n" + SOURCE, "Did you mean 'seeds'"),
        ("seeds = 3\n" + SOURCE, "must be a list"),
        ("seeds = [1, 1]\n" + SOURCE, "twice"),
        ("algos = ['updat']\n" + SOURCE, "Did you mean 'updet'"),
        (SOURCE + "gamma = 2", "gamma must be"),
        (SOURCE + TUNED.replace("spread", "spred"), "Did you mean 'spread'"),
        (SOURCE + TUNED.replace(":2", ":1000000"), "10,000 members"),
        (SOURCE + SOURCE.replace("source", "Source"), "Two experiments"),
        ("[experiment]\nname = 'a'", "double brackets"),
        ("[[experiment]]\ntasks = ['spread:2']", "needs a name"),
        (f"seeds = {list(range(10_001))}\n" + SOURCE, "at most 10,000"),
        ("format = 2\n" + SOURCE, "Upgrade"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_study_is_refused_before_anything_starts(tmp_path, capsys, text, cause):
    assert command("sweep", study_file(tmp_path, text), "--out", tmp_path / "out") == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_schedule_orders_retries_and_goes_on_past_a_failure():
    killed, broken = Failure("killed", killed=True), Failure("broken")
    script = {"tuned": [None], "flaky": [killed, killed, None], "doomed": [killed] * 3}
    script |= {"broken": [broken], "child": [], "grandchild": [], "last": [None]}
    sources = {"tuned": Path("flaky"), "child": Path("broken"), "grandchild": Path("child")}
    started = []

    class Pool:
        capacity = 1

    def submit(run):
        started.append(run.folder.name)
        future = Future()
        future.set_result(script[run.folder.name].pop(0))
        return future

    pending = [PendingRun(Path(name), None, sources.get(name)) for name in script]
    failures = Schedule(pending, 2, print).run(Pool(), submit)
    assert started == [*["flaky"] * 3, *["doomed"] * 3, "broken", "last", "tuned"]
    assert {folder.name for folder in failures} == {"doomed", "broken", "child", "grandchild"}


def test_workers_get_their_own_cores():
    assert share_out([0, 2, 4, 6, 8], 2) == [[0, 2], [4, 6, 8]]
    assert share_out([3], 2) == [[3], [3]]


def test_a_machine_that_cannot_see_the_study_writes_nothing(tmp_path):
    order = Order({}, str(tmp_path / "run"), str(tmp_path / "plan.json"), str(tmp_path), 1, {})
    assert "shared file system" in carry_out(order).reason
    assert not (tmp_path / "run").exists()


@contextlib.contextmanager
def sweep_at_its_second_run(study, out, *words):
    """Yields a sweep's process, and the one that has just begun its fine-tune."""
    words = [sys.executable, "-m", "ma2rl", "sweep", study, "--out", out, *words]
    with psutil.Popen(words, stderr=subprocess.PIPE, text=True) as sweep:

        def trainer():
            assert sweep.poll() is None, sweep.stderr.read()
            if (out / FOLDERS[1] / "log.txt").exists():
                for child in sweep.children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        if "ma2rl.study.worker" in child.cmdline():
                            return child
            return None

        try:
            yield sweep, until(trainer)
        finally:
            if sweep.poll() is None:
                sweep.kill()


def policy_time(folder):
    return (folder / "policy.safetensors").stat().st_mtime_ns


def test_a_killed_sweep_and_a_killed_ray_worker_lose_nothing_and_agree(tmp_path, capsys):
    """One test, since each real run costs seconds. The steps are marked."""
    study, local = study_file(tmp_path, STUDY), tmp_path / "local"

    # Killing the sweep takes its child along, and keeps the finished run.
    with sweep_at_its_second_run(study, tmp_path / "first") as (sweep, trainer):
        sweep.kill()
    until(lambda: is_gone(trainer))
    assert not (tmp_path / "first" / FOLDERS[1] / "policy.safetensors").exists()
    finished_at = policy_time(tmp_path / "first" / FOLDERS[0])
    assert command("sweep", study, "--out", tmp_path / "first") == 0

    # The folder can move.
    shutil.move(tmp_path / "first", local)
    capsys.readouterr()
    assert command("sweep", study, "--out", local) == 0
    assert "2 of 2 runs are already finished" in capsys.readouterr().err
    assert policy_time(local / FOLDERS[0]) == finished_at
    assert read_plan(local) == read_study(study)
    source, tuned = (metrics(local / folder) for folder in FOLDERS)
    assert tuned[0]["eval"] == source[-1]["eval"] != source[0]["eval"]

    # What has run cannot be changed under a fine-tune, or at all.
    for text, cause in ("steps = 128", "cannot be extended"), ("gamma = 0.5", "other settings"):
        assert command("sweep", study_file(tmp_path, STUDY + text), "--out", local) == 2
        assert cause in capsys.readouterr().err

    shutil.move(local / FOLDERS[0], tmp_path / "aside")
    assert command("sweep", study_file(tmp_path, STUDY + "gamma = 0.5"), "--out", local) == 2
    assert "fine-tuned from 'source' with gamma = 0.9, not 0.5" in capsys.readouterr().err
    shutil.move(tmp_path / "aside", local / FOLDERS[0])

    pytest.importorskip("ray")
    assert python(RAY_PROBES).split() == ["0", "3"]  # Before any Ray process starts.
    study, on_ray = study_file(tmp_path, STUDY), tmp_path / "ray"
    with sweep_at_its_second_run(study, on_ray, "--ray", "local") as (sweep, trainer):
        finished_at = policy_time(on_ray / FOLDERS[0])
        trainer.parent().kill()
        family = [sweep, *sweep.children(recursive=True)]
        assert_on_loopback(family)
        assert f"Lost {FOLDERS[1]}" in sweep.stderr.read()
        assert sweep.wait() == 0
    until(lambda: all(map(is_gone, family)))
    assert policy_time(on_ray / FOLDERS[0]) == finished_at
    for folder in FOLDERS:
        assert_trees_close(weights(on_ray / folder), weights(local / folder))


# Counts Ray's requests to metadata servers, with our cluster file and without one. None is sent.
RAY_PROBES = """
import os
from unittest import mock
from ma2rl.study.ray_pool import this_machine_only

with this_machine_only(), mock.patch("requests.get") as get:
    from ray._common.usage.usage_lib import get_cluster_config_to_report

    for path in "~/ray_bootstrap_config.yaml", "~/absent.yaml":
        get_cluster_config_to_report(os.path.expanduser(path))
        print(get.call_count)
"""


def test_a_run_that_fails_is_reported_with_its_cause(tmp_path, capsys):
    (tmp_path / "out" / FOLDERS[0] / ".lock").mkdir(parents=True)
    assert command("sweep", study_file(tmp_path, STUDY), "--out", tmp_path / "out") == 1
    _, summary = capsys.readouterr().err.split("2 of 2 runs did not finish")
    assert "Cannot write to" in summary
    assert "which did not finish" in summary


def test_a_cluster_that_does_not_answer_is_refused(tmp_path, capsys):
    pytest.importorskip("ray")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        study = study_file(tmp_path, STUDY)
        assert command("sweep", study, "--out", tmp_path / "out", "--ray", address) == 2
    assert "Cannot reach a Ray cluster" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
