"""Measures ma2rl's speed and memory on this machine, which should be idle. It needs Linux.

Each figure is the median over the seeds, with the range in brackets. docs/performance.md has the
method.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from watch import Timing, pinned, reaching, watch

HERE = Path(__file__).parent
MA2RL = (sys.executable, "-m", "ma2rl")
CORES = sorted(os.sched_getaffinity(0))
GB = 1e9
SPREAD_GOAL = -120  # About the greedy script's return
SMAX_GOAL = 0.9
PARTS = ("spread", "smax", "peer", "cores", "sweep", "sizes", "tasks", "host", "onnx")
STUDY = 'experiment = [{{name = "a", tasks = ["spread:3"], steps = "{steps}", seeds = {seeds}}}]'


def show(label: str, values: Iterable[float], unit: str = "", digits: int = 0) -> float:
    ordered = sorted(values)
    median = statistics.median(ordered)
    span = f" ({ordered[0]:,.{digits}f} to {ordered[-1]:,.{digits}f})" if len(ordered) > 1 else ""
    print(f"  {label:<44}{median:>10,.{digits}f}{unit}{span}", flush=True)
    return median


def show_speed(timings: Sequence[Timing], goal: float) -> tuple[float, float]:
    """Prints what is measured on both sides, and returns the seconds to `goal` and the rate."""
    reached = [reaching(each.updates, goal) for each in timings]
    never = float("inf")
    show("first update done, cold cache", (each.updates[0].seconds for each in timings), " s", 1)
    rate = show("steps/s", (each.steps_per_second for each in timings))
    show(f"steps to a score of {goal}", (each.steps if each else never for each in reached))
    seconds = show(
        "time to that score", (each.seconds if each else never for each in reached), " s"
    )
    show("peak memory", (each.peak_bytes / GB for each in timings), " GB", 2)
    return seconds, rate


def json_from(*command: object) -> Any:
    return json.loads(subprocess.check_output(list(map(str, command))))


def training_score(line: dict[str, Any]) -> float | None:
    task, *_ = line["train"].values()
    score: float | None = task["return_mean"] if task["win_rate"] is None else task["win_rate"]
    return score


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments, self.seeds, self.folder = arguments, arguments.seeds, folder
        self.ours_on_smax: tuple[float, float] | None = None

    def train(self, name: str, flags: str, *, cache: str, cores: Sequence[int] = CORES) -> Timing:
        """Runs with the same `cache` share a compilation cache, which starts empty."""
        out = self.folder / name
        return watch(
            [*MA2RL, "train", *flags.split(), "--out", out],
            out / "metrics.jsonl",
            training_score,
            variables={"JAX_COMPILATION_CACHE_DIR": str(self.folder / "caches" / cache)},
            cores=cores,
        )

    def whole_runs(self, family: str, flags: str, goal: float) -> tuple[float, float]:
        print(f"\nma2rl train {flags}")
        cold, warm = [], []
        for seed in self.seeds:
            name, seeded = f"{family}-{seed}", f"{flags} --seed {seed}"
            cold.append(self.train(name, seeded, cache=name))
            warm.append(self.train(f"{name}-warm", f"{seeded} --steps 1", cache=name))
        speed = show_speed(cold, goal)
        show("memory gained after the first quarter", (t.memory_growth / 1e6 for t in cold), " MB")
        show("whole command", (each.seconds for each in cold), " s")
        show("first update done, warm cache", (each.updates[0].seconds for each in warm), " s", 1)
        return speed

    def spread(self) -> None:
        self.whole_runs("spread", "--tasks spread:3 --steps 500k", SPREAD_GOAL)

    def smax(self) -> None:
        self.ours_on_smax = self.whole_runs("smax", "--tasks smax:2s3z --steps 400k", SMAX_GOAL)

    def peer(self) -> None:
        arguments = self.arguments
        for envs in arguments.peer_envs if arguments.peer else ():
            print(f"\nJaxMARL's recurrent MAPPO on 2s3z, {envs} environments")
            timings = []
            for seed in self.seeds:
                log = self.folder / f"peer-{envs}-{seed}.jsonl"
                command = [arguments.peer_python, HERE / "peer.py", arguments.peer, log]
                command += ["--seed", seed, "--envs", envs]
                timings.append(
                    watch(command, log, lambda line: line["win_rate"], stop_at=SMAX_GOAL)
                )
            seconds, rate = show_speed(timings, SMAX_GOAL)
            if self.ours_on_smax:
                show("its time to that score over ours", [seconds / self.ours_on_smax[0]], digits=2)
                show("our steps/s over its", [self.ours_on_smax[1] / rate], digits=2)

    def cores(self) -> None:
        for task, steps in (("spread:3", "80k"), ("smax:2s3z", "40k")):
            print(f"\n{task} on one core and on two, {steps} steps")
            rates: dict[int, list[float]] = {1: [], 2: []}
            for seed in self.seeds:
                for count, measured in rates.items():
                    flags = f"--tasks {task} --steps {steps} --seed {seed}"
                    name = f"cores-{task}-{count}-{seed}"
                    timing = self.train(name, flags, cache="cores", cores=CORES[:count])
                    measured.append(timing.steps_per_second)
            for count, measured in rates.items():
                show(f"steps/s on {count}", measured)
            show("ratio", (two / one for one, two in zip(*rates.values(), strict=True)), digits=2)

    def sweep(self) -> None:
        print("\nA study of two single-core runs of spread:3, 150k steps each, warm cache")
        cache = {"JAX_COMPILATION_CACHE_DIR": str(self.folder / "caches" / "sweep")}

        def seconds(steps: str, seed: int, workers: int) -> float:
            study, out = self.folder / "study.toml", self.folder / f"sweep-{steps}-{seed}-{workers}"
            study.write_text(STUDY.format(steps=steps, seeds=[seed, seed + 1]), encoding="utf-8")
            command = pinned([*MA2RL, "sweep", study, "--out", out], CORES[:workers])
            began = time.monotonic()
            subprocess.run(command, check=True, capture_output=True, env=os.environ | cache)
            return time.monotonic() - began

        seconds("1", 0, workers=2)  # Fills the cache.
        pairs = [(seconds("150k", seed, 1), seconds("150k", seed, 2)) for seed in self.seeds]
        show("whole command, in turn on one core", (one for one, _ in pairs), " s")
        show("at once on two", (two for _, two in pairs), " s")
        show("ratio", (one / two for one, two in pairs), digits=2)

    def sizes(self) -> None:
        # The task, its agents and rows, and steps enough to time
        for task, agents, rows, steps in (
            ("spread:5", 5, 10, "40k"),
            ("spread:15", 15, 30, "10k"),
            ("spread:50", 50, 100, "6k"),
            ("smax:27m_vs_30m", 27, 57, "6k"),
        ):
            print(f"\n{task}, {steps} steps, one seed")
            timing = self.train(task, f"--tasks {task} --steps {steps}", cache="sizes")
            show("steps/s", [timing.steps_per_second])
            show(
                "time per agent's step and row",
                [1e9 / timing.steps_per_second / agents / rows],
                " ns",
            )
            show("peak memory", [timing.peak_bytes / GB], " GB", 2)

    def tasks(self) -> None:
        print("\nTwenty tasks, spread:2 to spread:21, one seed")
        tasks = " ".join(f"spread:{agents}" for agents in range(2, 22))
        timing = self.train("tasks", f"--tasks {tasks} --steps 1", cache="tasks")
        show("first update done, cold cache", [timing.updates[0].seconds], " s")

    def host(self) -> None:
        print("\nCollecting from a host simulator that takes 1 ms a step")
        results = [json_from(sys.executable, HERE / "host.py") for _ in self.seeds]
        show("steps/s with one worker", (each["one_worker"] for each in results))
        show("steps/s with two", (each["two_workers"] for each in results))
        show("ratio", (each["ratio"] for each in results), digits=2)

    def onnx(self) -> None:
        for task in ("spread:3", "smax:2s3z"):
            print(f"\nONNX model from {task}: one step of 10 agents with 20 rows, on one core")
            name, model = f"onnx-{task}", self.folder / "model.onnx"
            self.train(name, f"--tasks {task} --steps 1", cache="cores")
            export = [*MA2RL, "export", str(self.folder / name), "--out", str(model)]
            subprocess.run(export, check=True, capture_output=True)
            result = json_from(self.arguments.onnx_python, HERE / "onnx_step.py", model)
            show("median", [result["median_ms"]], " ms", 3)
            show("99th percentile", [result["p99_ms"]], " ms", 3)
            show("file", [result["file_bytes"] / 1e3], " kB")


def describe_machine() -> None:
    lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    code = "import jax, json; print(json.dumps(jax.devices()[0].device_kind))"
    print(f"{len(CORES)} cores of {next(models, platform.machine())}", end="; ")
    print(f"JAX's device: {json_from(sys.executable, '-c', code)}")
    packages = ", ".join(f"{name} {version(name)}" for name in ("ma2rl", "jax", "jaxmarl"))
    print(f"Python {platform.python_version()}, {packages}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a new folder, in which the runs are kept")
    parser.add_argument("--peer", type=Path, help="a checkout of JaxMARL")
    parser.add_argument("--peer-python", default=sys.executable, help="one that runs its script")
    parser.add_argument("--peer-envs", nargs="+", type=int, default=[128])
    parser.add_argument("--onnx-python", default=sys.executable, help="one with onnxruntime")
    arguments = parser.parse_args()
    if arguments.keep and arguments.keep.exists():
        parser.error(f"{arguments.keep} exists, and runs or caches in it would spoil the times.")

    describe_machine()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(arguments, folder)
        for part in arguments.parts:
            getattr(benchmark, part)()


if __name__ == "__main__":
    main()
