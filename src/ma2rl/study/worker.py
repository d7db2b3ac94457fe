"""One run of a study, in a process of its own. Local sweeps and Ray tasks both start runs here."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ma2rl.core.errors import InputError, TrainingError
from ma2rl.training.lock import wait_until_unlocked
from ma2rl.training.settings import Settings

LOG_FILE = "log.txt"
POLL_SECONDS = 0.2
# How the thread pools of XLA and of NumPy's BLAS are sized.
THREAD_VARIABLES = ("NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# JAX would otherwise reserve three quarters of a GPU for the first process that touches it.
GPU_MEMORY_ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# One setting, by its name and its older name. JAX refuses to be given both.
GPU_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
# The first is for JAX, which would fail to start on no GPU. The others are for a task's own code.
NO_GPUS = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class Order:
    """All that another process, or another machine, needs to know. Paths are absolute."""

    settings: dict[str, Any]
    folder: str
    plan: str
    directory: str
    """The sweep's working directory, from which tasks and outside policies are found."""
    cpus: int
    environment: dict[str, str]
    gpus: float | None = None
    """0 hides the machine's GPUs from the run, and None leaves them as they are."""


@dataclass(frozen=True)
class Failure:
    reason: str
    killed: bool = False
    """The process or its machine died, so another try may do better."""


def carry_out(
    order: Order, cores: Sequence[int] = (), stop: threading.Event | None = None
) -> Failure | None:
    """Train in a child process, on `cores` if there are any, and wait for it."""
    if not Path(order.plan).exists():
        return Failure(f"This machine cannot see {order.plan}. Put --out on a shared file system.")
    log = Path(order.folder) / LOG_FILE
    stop = stop or threading.Event()
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        earlier = log.stat().st_size if log.exists() else 0
        with log.open("ab") as output, _start(order, cores, output) as child:
            # Ray cancels a task by raising KeyboardInterrupt in it.
            with contextlib.suppress(KeyboardInterrupt):
                while child.poll() is None and not stop.wait(POLL_SECONDS):
                    pass
            child.terminate()  # If it is still training, it saves and exits.
            status = child.wait()
        if status == 0:
            return None
        if status < 0 or status - 128 in (signal.SIGINT, signal.SIGTERM):
            return Failure(f"Stopped by signal {abs(status) % 128}.", killed=True)
        lines = log.read_bytes()[earlier:].decode(errors="replace").splitlines()
        errors = [line for line in lines if line.startswith("error: ")]
        return Failure(errors[-1].removeprefix("error: ") if errors else f"Exit status {status}.")
    except OSError as error:
        return Failure(f"Cannot train in {order.folder}: {error.strerror}.")


def _start(order: Order, cores: Sequence[int], output: Any) -> "subprocess.Popen[bytes]":
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *map(str, cores)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        cwd=order.directory if Path(order.directory).is_dir() else None,
        env=_environment(order),
    )
    assert child.stdin
    child.stdin.write(json.dumps(dataclasses.asdict(order)).encode() + b"\n")
    return child


def _environment(order: Order) -> dict[str, str]:
    """Built on the machine that trains, whose own choices about its GPUs stand."""
    gpus = dict(GPU_MEMORY_ON_DEMAND)
    hidden = NO_GPUS if order.gpus == 0 else {}  # Ray hides none from a task that asks for none.
    if 0 < (order.gpus or 0) < 1 and os.environ.keys().isdisjoint(GPU_SHARE_VARIABLES):
        gpus[GPU_SHARE_VARIABLES[0]] = str(order.gpus)  # Ray counts shares, and enforces none.
    # The same threads and devices wherever a run lands, and so the same sums in the same order.
    threads = dict.fromkeys(THREAD_VARIABLES, str(order.cpus))
    devices = {"JAX_NUM_CPU_DEVICES": str(order.settings["devices"] or order.cpus)}
    return {**gpus, **os.environ, **order.environment, **hidden, **threads, **devices}


def _main(cores: Sequence[int]) -> None:
    if cores:  # Before JAX starts its threads, which inherit this.
        os.sched_setaffinity(0, cores)
    order = Order(**json.loads(sys.stdin.buffer.readline()))

    from ma2rl.training.loop import train
    from ma2rl.training.progress import progress_bar

    threading.Thread(target=_die_with_parent, args=[_detach_stdin()], daemon=True).start()
    # Unpinned, a run would start a simulator worker for each core that its neighbours hold too.
    workers = order.settings["workers"] or (0 if cores else order.cpus)
    settings = Settings.from_values(order.settings | {"workers": workers})
    try:
        with progress_bar() as watcher:
            wait_until_unlocked(Path(order.folder), watcher.note)
            train(settings, {settings.run.seed: Path(order.folder)}, watcher)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (InputError, TrainingError) as error:
        sys.exit(f"error: {error}")
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(f"error: {error!r}")


def _detach_stdin() -> int:
    """Move the parent's pipe to a descriptor of its own, and leave standard input empty.

    On Windows, loading a library such as NumPy or SciPy hangs while a thread reads standard
    input, and a task may load one at any time.
    """
    pipe = os.dup(sys.stdin.fileno())
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return pipe


def _die_with_parent(pipe: int) -> None:
    """The parent holds the other end, which closes however the parent dies."""
    os.read(pipe, 1)
    os._exit(1)  # At once: a new sweep may already be asking for this run's lock.


if __name__ == "__main__":
    _main([int(core) for core in sys.argv[1:]])
