"""Worker processes that run a user's code, and cannot hang a run or outlive it.

They are plain subprocesses. Forking is unsafe once JAX runs, and `multiprocessing`'s spawn would
run a script that has no main guard again.
"""

import abc
import contextlib
import faulthandler
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import cloudpickle

from ma2rl.core.errors import InputError, TrainingError
from ma2rl.core.settings import RunSettings
from ma2rl.core.user_code import blaming
from ma2rl.envs.host import Heartbeat

Result = TypeVar("Result")

# However short stall_seconds is, a worker has this long to import the user's code.
START_SECONDS = 60.0
CLOSE_SECONDS = 3.0
TICK_SECONDS = 0.1
PULSE_SECONDS = 1.0

BOOT = f"import sys; sys.path[:] = sys.argv[4:]; import {__name__} as m; m.serve(*sys.argv[1:4])"
# Leads the workers' process group. Its input ends when we do, however that happens, and it then
# kills the group, with any games in it. A thread in a worker could not, with the GIL stuck.
GUARDIAN = "read _; sleep 2; kill -KILL 0"
# Without the first, a simulator that loops over a set of names would play otherwise in every
# worker. Without the second, PyTorch's threads would wait for cores that other workers have.
DEFAULTS = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
TRY_IN_PROCESS = "Set in_process to step the simulator in this process."


class Job(abc.ABC):
    """What one worker holds between calls. It must pickle until it is first called."""

    @abc.abstractmethod
    def __call__(self, heartbeat: Heartbeat, *arguments: Any) -> Any: ...

    @abc.abstractmethod
    def close(self) -> None: ...


def uses_workers(run: RunSettings) -> bool:
    return not run.in_process and os.name == "posix"


class Workers:
    """Jobs that run side by side, each in a worker, or else in turn in this process."""

    def __init__(
        self, task: str, jobs: Sequence[Job], run: RunSettings, files: Sequence[int] = ()
    ) -> None:
        """Each worker inherits the open `files`."""
        self._jobs, self._workers = jobs, list[_Worker]()
        self._guardian: subprocess.Popen[bytes] | None = None
        if not uses_workers(run):
            return
        with blaming(task, f"on its way to a worker. {TRY_IN_PROCESS} The cause", InputError):
            parcels = [cloudpickle.dumps(job) for job in jobs]
        try:
            self._guardian = subprocess.Popen(
                ["/bin/sh", "-c", GUARDIAN],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            for parcel in parcels:
                self._workers.append(_Worker(parcel, self._guardian.pid, run.stall_seconds, files))
        except OSError as error:
            self.close()
            raise InputError(f"Cannot start {len(jobs)} workers: {error.strerror}.") from error

    def call(
        self, task: str, arguments: Mapping[int, tuple[Any, ...]], patience: float = math.inf
    ) -> list[Any]:
        """Those jobs' answers to their arguments. After an error, only `close` may follow.

        A silence of `patience` seconds is a stall, even if `stall_seconds` allows more.
        """
        if not self._workers:
            return [self._jobs[job](lambda: None, *own) for job, own in arguments.items()]
        asked = [self._workers[job] for job in arguments]
        for worker, own in zip(asked, arguments.values(), strict=True):
            worker.ask(task, own)
        waiting = {worker.connection: worker for worker in asked}
        while waiting:
            began = time.monotonic()
            ready = wait(list(waiting), TICK_SECONDS)
            # Capped, so that time spent suspended is not taken for a stall.
            waited = min(time.monotonic() - began, TICK_SECONDS)
            for connection, worker in list(waiting.items()):
                if connection not in ready:
                    worker.check_stall(task, waited, patience)
                elif worker.listen(task):
                    del waiting[connection]
        return [worker.answer for worker in asked]

    def close(self) -> None:
        for job in self._jobs:
            job.close()
        if (guardian := self._guardian) is None:
            return
        self._guardian = None
        try:
            for worker in self._workers:
                worker.connection.close()  # Its cue to close its simulators and exit.
            deadline = time.monotonic() + CLOSE_SECONDS
            for worker in self._workers:
                worker.wait(deadline - time.monotonic())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(guardian.pid, signal.SIGKILL)
            guardian.communicate()
            for worker in self._workers:
                worker.process.wait()
                worker.last_stack.close()


def isolated(task: str, function: Callable[[Heartbeat], Result], run: RunSettings) -> Result:
    """`function(heartbeat)`, in a worker of its own."""
    with contextlib.closing(Workers(task, [_Once(function)], run)) as workers:
        result: Result = workers.call(task, {0: ()})[0]
        return result


@dataclass
class _Once(Job):
    function: Callable[[Heartbeat], Any]

    def __call__(self, heartbeat: Heartbeat, *arguments: Any) -> Any:
        return self.function(heartbeat)

    def close(self) -> None:
        pass


class _Worker:
    """Our end of a worker. It sends an error, its answer in a 1-tuple, or None as a heartbeat."""

    def __init__(
        self, parcel: bytes, group: int, stall_seconds: float, shared: Sequence[int]
    ) -> None:
        self.answer: Any = None
        self.connection, theirs = Pipe()
        self.last_stack = tempfile.TemporaryFile()  # noqa: SIM115 (`Workers` closes it.)
        self._parcel: bytes | None = parcel
        self._stall_seconds, self._silence = stall_seconds, 0.0
        self._patience = max(stall_seconds, START_SECONDS)
        self._pulse_seconds = min(stall_seconds / 20, PULSE_SECONDS)
        files = (theirs.fileno(), self.last_stack.fileno())
        arguments = map(str, (*files, self._pulse_seconds, *sys.path))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is for results, not for a simulator's chatter.
                pass_fds=(*files, *shared),
                process_group=group,
                env=DEFAULTS | os.environ | {"JAX_PLATFORMS": "cpu"},  # The trainer has any GPU.
            )

    def ask(self, task: str, arguments: tuple[Any, ...]) -> None:
        with contextlib.suppress(OSError):  # It has died, and `listen` will say how.
            self.connection.send((task, self._parcel, arguments))
        self._parcel, self._silence = None, 0.0

    def listen(self, task: str) -> bool:
        """Take one message, and say whether it was the answer."""
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            raise self._death(task) from None
        self._silence, self._patience = 0.0, self._stall_seconds
        if isinstance(message, Exception):
            raise message
        if message is not None:
            (self.answer,) = message
        return message is not None

    def check_stall(self, task: str, seconds: float, patience: float) -> None:
        self._silence += seconds
        # A child of its own can hold the connection open after it has died.
        if self.process.poll() is not None and not self.connection.poll():
            raise self._death(task)
        if self._silence > min(self._patience, patience) + self._pulse_seconds:
            self.process.send_signal(signal.SIGUSR1)  # It writes down where it is, and ends.
            self.wait(CLOSE_SECONDS)
            raise TrainingError(
                f"{task} stalled: its simulator gave no answer for {self._patience:g} seconds. "
                f"If it is only slow, raise stall_seconds.{self._whereabouts()}"
            )

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def _death(self, task: str) -> TrainingError:
        self.wait(CLOSE_SECONDS)
        status = self.process.returncode
        if status is None:
            fate = "closed its connection"
        elif status >= 0:
            fate = f"exited with status {status}"
        else:
            fate = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return TrainingError(f"The worker that ran {task} {fate}.{self._whereabouts()}")

    def _whereabouts(self) -> str:
        self.last_stack.seek(0)
        lines = self.last_stack.read().decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File")][:3]
        return "\n".join([" It was at:", *frames]) if frames else ""


def serve(connection_file: str, stack_file: str, pulse_seconds: str) -> None:
    """A worker's whole life: it answers calls until the connection ends."""
    faulthandler.enable(int(stack_file), all_threads=False)
    faulthandler.register(signal.SIGUSR1, int(stack_file), all_threads=False, chain=True)
    connection = Connection(int(connection_file))
    pulse_due = -math.inf

    def heartbeat() -> None:
        nonlocal pulse_due
        if time.monotonic() >= pulse_due:
            connection.send(None)
            pulse_due = time.monotonic() + float(pulse_seconds)

    with contextlib.suppress(EOFError, ConnectionError), contextlib.ExitStack() as cleanup:
        while True:
            task, parcel, arguments = connection.recv()
            try:
                if parcel is not None:
                    with blaming(task, f"to load in a worker. {TRY_IN_PROCESS} The cause"):
                        job = cleanup.enter_context(contextlib.closing(pickle.loads(parcel)))
                with blaming(task, "in a worker"):
                    message: Any = (job(heartbeat, *arguments),)
            except (InputError, TrainingError) as error:
                message = error
            connection.send(message)
