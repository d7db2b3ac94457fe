"""Starting and stopping SUMO, with errors that name their cause."""

import contextlib
import functools
import io
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ma2rl.core.errors import InputError, import_extra

TRIPS = "ma2rl-trips.xml"
# They overrule the scenario's. No vehicle may vanish or jump, since that would hide its delay.
OVERRULED = {
    **{f"time-to-teleport{kind}": -1 for kind in ("", ".highways", ".disconnected", ".bidi")},
    "max-depart-delay": -1,
    "collision.action": "warn",
    "mesosim": False,
    "save-state.period": -1,  # SUMO would delete earlier states in the user's own folder.
    "tripinfo-output": TRIPS,
    "tripinfo-output.write-unfinished": True,
    "tripinfo-output.write-undeparted": True,
    "device.tripinfo.probability": 1,
    "output-suffix": "",
    "output.format": "xml",
    "human-readable-time": False,
    "random": False,
    "remote-port": 0,
    "verbose": False,
    "duration-log.statistics": False,
    "no-step-log": True,
    "no-warnings": True,
}


@functools.cache
def libsumo() -> Any:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # It warns of any other pyarrow.
            return import_extra("libsumo", extra="sumo", needed_for="A sumo: task")
    except ImportError as error:
        raise InputError(
            f"SUMO lacks a system library ({error}). On Debian or Ubuntu, run: "
            "apt-get install libgl1 libxrender1 libatomic1"
        ) from error


def start(scenario: Path, seed: int, outputs: Path, additional: Sequence[str] = ()) -> None:
    """Every file that the scenario would write goes to `outputs`, so the user's stay as they are.

    `additional` files replace its own.
    """
    # SUMO puts this between a file's folder and its name.
    prefix = "../" * 64 + f"{outputs.resolve().relative_to(outputs.anchor)}/"
    options = OVERRULED | {"seed": seed, "output-prefix": prefix}
    options |= {"additional-files": ",".join(additional)} if additional else {}
    words = (word for name, value in options.items() for word in (f"--{name}", str(value)))
    with tempfile.TemporaryFile("w+", errors="replace") as said:
        try:
            with _printing_to(said.fileno()):
                libsumo().start(["sumo", "--configuration-file", str(scenario), *words])
        except (libsumo().TraCIException, libsumo().FatalTraCIError) as error:
            if libsumo().isLoaded():
                libsumo().close()
            said.seek(0)
            errors = re.findall(r"^Error: (.*(?:\n .*)*)", said.read(), re.MULTILINE)
            raise _failure(scenario, "load", next(iter(errors), error)) from None


def run_until(scenario: Path, time: float) -> None:
    """SUMO reads routes as they fall due, so it may find a fault only now."""
    try:
        libsumo().simulation.step(time)
    except (libsumo().TraCIException, libsumo().FatalTraCIError) as error:
        raise _failure(scenario, "run", error) from None


def _failure(scenario: Path, verb: str, cause: object) -> InputError:
    return InputError(f"SUMO cannot {verb} {scenario.name}: {' '.join(str(cause).split())}")


@contextlib.contextmanager
def _printing_to(file: int) -> Iterator[None]:
    """SUMO writes to the process's own streams, past Python's."""
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        for stream in saved:
            os.dup2(file, stream)
        yield
    finally:
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)
