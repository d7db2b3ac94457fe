"""Trains the defaults on every task of `checkup_tasks.py`. Run it whenever a default changes.

A share is 0% for random play and 100% for the best return, in the mode that the policy plays
by default. Flags that are not listed here go to `ma2rl train`, so `--algo asn` checks up on ASN.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import checkup_tasks
import numpy as np
from jaxtyping import Float

import ma2rl

PASS_SHARE = 0.9
RANDOM_EPISODES = 2048


def shares(name: str, out: Path, flags: Sequence[str]) -> Float[np.ndarray, "seed evaluation"]:
    trained, made = f"{checkup_tasks.__file__}:make,name={name}", checkup_tasks.make(name)
    task = trained if made.for_scoring() is made else f"{trained},scoring=true"
    train = ["-m", "ma2rl", "train", "--tasks", trained, "--eval-tasks", task, "--out", str(out)]
    train += [] if "--steps" in flags else ["--steps", made.steps]
    done = subprocess.run([sys.executable, *train, *flags], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)

    def returns(folder: str) -> list[float]:
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_bytes().splitlines())
        mode = "eval_sampled" if ma2rl.load(folder).samples else "eval"
        return [line[mode][task]["return_mean"] for line in lines if mode in line]

    (chance,) = ma2rl.evaluate("scripted:random", task, RANDOM_EPISODES, in_process=True)
    gains = np.array([returns(folder) for folder in done.stdout.splitlines()]) - chance.return_mean
    return gains / (made.best - chance.return_mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=checkup_tasks.TASKS, metavar="TASK")
    parser.add_argument("--seeds", nargs="+", default=list("01234"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="Tasks to train at once.")
    parser.add_argument("--out", type=Path, help="Keep the runs here, and resume those that are.")
    arguments, flags = parser.parse_known_args()
    flags += ["--seeds", *arguments.seeds, "--eval-sample"]
    flags += ["--devices", "1", "--in-process", "--eval-episodes", "256"]
    names, failed = arguments.only or list(checkup_tasks.TASKS), []

    print(f"{'The worst seed':<16}{'at its end':>12}{'at its peak':>13}{'median end':>13}")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        out = arguments.out or Path(scratch)
        results = pool.map(lambda name: shares(name, out / name, flags), names)
        for name, curves in zip(names, results, strict=True):
            first = curves.shape[1] // 5 if checkup_tasks.make(name).steady else -1
            ends = curves[:, first:].min(1)
            worst, peak, median = ends.min(), curves[ends.argmin()].max(), np.median(ends)
            print(f"{name:<16}{worst:>12.0%}{peak:>13.0%}{median:>13.0%}", flush=True)
            if worst < PASS_SHARE:
                failed.append(name)
    if failed:
        sys.exit(f"Under {PASS_SHARE:.0%}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
