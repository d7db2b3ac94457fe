"""Running a study: check all of it, then keep a pool busy until every run has had its turn."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path

from ma2rl.backend import runtime
from ma2rl.core.paths import write_output
from ma2rl.study.local_pool import LocalPool, Pool
from ma2rl.study.pending import PendingRun, find_pending
from ma2rl.study.plan import PLAN_FILE, PlannedRun, plan_as_json
from ma2rl.study.ray_pool import RayPool
from ma2rl.study.worker import GPU_MEMORY_ON_DEMAND, POLL_SECONDS, Failure, Order
from ma2rl.training.folder import RunFolder
from ma2rl.training.lock import locked, wait_until_unlocked
from ma2rl.training.signals import deferred_stop

Note = Callable[[str], None]
Failures = dict[Path, str]
"""Why each run that did not finish failed, by its folder within the study's."""


@dataclass(frozen=True)
class Resources:
    ray: str | None
    """A cluster's address, or "local" to start one. Without it, runs are local processes."""
    workers: int | None
    cpus: int | None
    gpus: float | None
    """For each run. None leaves a local run all of the machine's."""
    retries: int


def sweep(runs: Sequence[PlannedRun], out: Path, resources: Resources, note: Note) -> Failures:
    """Finish every run that can be finished."""
    os.environ.update(GPU_MEMORY_ON_DEMAND | os.environ)  # The checks below start JAX here too.
    out, here = out.absolute(), resources.ray in (None, "local")
    if not here and RunFolder(out).holds(PLAN_FILE):  # The last sweep's machine may have died.
        wait_until_unlocked(out, note)
    pending = find_pending(runs, out, check_memory=here)
    for algo, name in dict.fromkeys((run.algo, n) for run in runs for n in run.settings.unread):
        note(f"warning: {algo} does not read the setting {name}, so it has no effect there.")
    cpus = resources.cpus or max([1, *(each.settings.run.devices for each in pending)])
    order = functools.partial(
        Order,
        plan=str(out / PLAN_FILE),
        directory=str(Path.cwd()),
        cpus=cpus,
        gpus=resources.gpus,
        # A local Ray cluster has a home of its own, and its runs get the real one back.
        environment=dict.fromkeys(("HOME", "USERPROFILE"), str(Path.home())) if here else {},
    )

    with contextlib.ExitStack() as stack:
        pool = _open_pool(resources, cpus, note) if pending else LocalPool(1)
        stack.callback(pool.close)
        stack.enter_context(locked(out))
        _store_plan(runs, out)
        note(f"{len(runs) - len(pending):,} of {len(runs):,} runs are already finished.")

        def submit(run: PendingRun) -> Future[Failure | None]:
            return pool.submit(order(run.settings.values(), str(out / run.folder)))

        return Schedule(pending, resources.retries, note).run(pool, submit)


class Schedule:
    """Starts each run once its source has finished, and again if its process is killed."""

    def __init__(self, pending: Sequence[PendingRun], retries: int, note: Note) -> None:
        self._retries, self._note, self._total = retries, note, len(pending)
        self._ready = collections.deque(run for run in pending if run.waits_for is None)
        self._waiting = collections.defaultdict(list)
        for run in pending:
            self._waiting[run.waits_for].append(run)
        self._kills: collections.Counter[Path] = collections.Counter()
        self._failures: Failures = {}
        self._settled = 0

    def run(self, pool: Pool, submit: Callable[[PendingRun], Future[Failure | None]]) -> Failures:
        running: dict[Future[Failure | None], PendingRun] = {}
        with deferred_stop() as stop_wanted:
            while (self._ready or running) and not stop_wanted():
                while self._ready and len(running) < pool.capacity:
                    run = self._ready.popleft()
                    running[submit(run)] = run
                    self._note(f"Starting {run.folder}.")
                for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                    if not stop_wanted():
                        self._settle(running.pop(future), future.result())
            if stop_wanted():
                self._note("Stopping once each run has saved. The same command resumes them.")
                pool.stop()
                wait(running)
        return self._failures

    def _settle(self, run: PendingRun, failure: Failure | None) -> None:
        if failure and failure.killed and self._kills[run.folder] < self._retries:
            self._kills[run.folder] += 1
            self._note(f"Lost {run.folder}, and will try it again. {failure.reason}")
            self._ready.appendleft(run)
            return
        self._settled += 1
        count = f"[{self._settled}/{self._total}]"
        if failure is None:
            self._note(f"{count} Finished {run.folder}.")
            self._ready.extend(self._waiting[run.folder])
            return
        self._note(f"{count} Failed {run.folder}. {failure.reason}")
        self._failures[run.folder] = failure.reason
        for follower in self._waiting[run.folder]:
            self._settle(follower, Failure(f"It fine-tunes {run.folder}, which did not finish."))


def _open_pool(resources: Resources, cpus: int, note: Note) -> Pool:
    if not resources.ray:
        return LocalPool(resources.workers or max(1, runtime.usable_cores() // cpus))
    gpus = resources.gpus or 0
    pool = RayPool(resources.ray, resources.workers, cpus, gpus)
    if not pool.has_node_with(cpus, gpus):  # No error, since a cluster can grow.
        note(f"No node has {cpus} CPUs and {gpus:g} GPUs. Runs wait until one joins.")
    return pool


def _store_plan(runs: Sequence[PlannedRun], out: Path) -> None:
    path, plan = out / PLAN_FILE, plan_as_json(list(runs)).encode()
    if not (path.exists() and path.read_bytes() == plan):
        write_output(path, plan)
