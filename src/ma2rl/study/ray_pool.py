"""A sweep's runs as tasks on a Ray cluster."""

import contextlib
import os
import site
import socket
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ma2rl.backend import runtime
from ma2rl.core.errors import InputError, import_extra
from ma2rl.study.expansion import MAX_RUNS
from ma2rl.study.worker import Failure, Order, carry_out

CONNECT_SECONDS = 5
# Only orders and failures pass through Ray, whose default store takes a third of the memory.
OBJECT_STORE_BYTES = 100 * 2**20
UV_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"


class RayPool:
    def __init__(self, address: str, workers: int | None, cpus: int, gpus: float) -> None:
        self.capacity = workers or MAX_RUNS
        self._pending: dict[Future[Failure | None], Any] = {}
        with contextlib.ExitStack() as cleanup:
            if address == "local":
                cleanup.enter_context(this_machine_only())
            self._ray = ray = import_extra("ray", extra="ray", needed_for="--ray")
            cleanup.callback(ray.shutdown)
            # Under `uv run`, Ray would upload the working directory and build an environment from
            # it, in which ma2rl or Ray may be missing. It has read the variable on import.
            if UV_VARIABLE not in os.environ:
                setattr(ray._private.ray_constants, UV_VARIABLE, False)
            if address == "local":
                self._start(max((workers or 1) * cpus, runtime.usable_cores()), gpus)
            else:
                self._connect(address)
            self._cleanup = cleanup.pop_all()
        # The sweep retries, so that it can say so and count a dead child like a dead worker.
        self._task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0)(carry_out)

    def has_node_with(self, cpus: int, gpus: float) -> bool:
        offers = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        return any(each.get("CPU", 0) >= cpus and each.get("GPU", 0) >= gpus for each in offers)

    def submit(self, order: Order) -> Future[Failure | None]:
        outcome: Future[Failure | None] = Future()

        def settle(task: Future[Failure | None]) -> None:
            del self._pending[outcome]
            if error := task.exception():
                reason = str(error).strip().rpartition("\n")[2]  # Some have no words.
                outcome.set_result(Failure(f"{type(error).__name__}: {reason}", killed=True))
            else:
                outcome.set_result(task.result())

        self._pending[outcome] = reference = self._task.remote(order)
        reference.future().add_done_callback(settle)
        return outcome

    def stop(self) -> None:
        for reference in list(self._pending.values()):
            self._ray.cancel(reference)

    def close(self) -> None:
        self._cleanup.close()

    def _start(self, cpus: int, gpus: float) -> None:
        if self._ray._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise InputError("Ray was imported before the sweep, and would listen to the network.")
        self._ray.init(
            address="local",
            num_cpus=cpus,
            resources={"TPU": 0},  # On finding one, Ray would ask Google's metadata server.
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level="error",
        )
        if gpus > (found := self._ray.cluster_resources().get("GPU", 0)):
            raise InputError(f"Each run asks for {gpus:g} GPUs, and Ray finds {found:g} here.")

    def _connect(self, address: str) -> None:
        try:
            if address != "auto":  # Ray itself would keep trying for many minutes.
                head = urlsplit(address if "//" in address else f"//{address}")
                if not (head.hostname and head.port):
                    raise ValueError("it is not local, auto or HOST:PORT")
                socket.create_connection((head.hostname, head.port), CONNECT_SECONDS).close()
            self._ray.init(address=address, log_to_driver=False, logging_level="error")
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"Cannot reach a Ray cluster at {address!r}: {error}") from error


@contextlib.contextmanager
def this_machine_only() -> Iterator[None]:
    """An environment in which a new Ray cluster listens on loopback and contacts no other host.

    Even with usage statistics off, Ray asks the clouds' metadata servers where it is, unless a
    cluster file in the home folder tells it. So Ray gets a home of its own, with such a file.
    """
    with tempfile.TemporaryDirectory(prefix="ma2rl-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_bytes(b"provider: {type: local}\n")
        variables = {
            "RAY_USAGE_STATS_ENABLED": "0",
            # Unless `ray.init` started it, a cluster reports that statistics are off.
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Means "loopback only" on every system.
            "PYTHONUSERBASE": site.getuserbase(),
            "USERPROFILE" if os.name == "nt" else "HOME": home,
        }
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)
