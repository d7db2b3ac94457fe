"""A run folder: `config.toml`, `metrics.jsonl`, `policy.safetensors` and a checkpoint."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from ma2rl.errors import InputError
from ma2rl.policy import POLICY_FILE, Policy, save_policy
from ma2rl.policy.tensors import TensorFormat, write_atomically
from ma2rl.run.config import CONFIG_FORMAT, read_config
from ma2rl.run.trainer import TrainState
from ma2rl.settings import RunSettings, Settings

CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.jsonl"
CHECKPOINT_FILE = "checkpoint.safetensors"
LOCK_FILE = ".lock"
CHECKPOINT_FORMAT = TensorFormat("checkpoint", version=1)

# These say how to use the machine, and may change when a run is resumed.
MACHINE_SETTINGS = (
    "devices",
    "workers",
    "in_process",
    "stall_seconds",
    "checkpoint_seconds",
    "tensorboard",
)


@dataclass(frozen=True)
class Position:
    """How far a run had come at its checkpoint."""

    updates: int = 0
    steps: int = 0
    seconds: float = 0.0
    devices: int = 0


def default_folder(run: RunSettings, *, with_seed: bool) -> Path:
    words = [run.algo, *([] if run.preset == "default" else [run.preset]), *run.tasks]
    name = re.sub(r"[^\w.]+", "-", "-".join(words))[:120]
    return Path("runs") / (f"{name}-seed{run.seed}" if with_seed else name)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def check_accepts(self, settings: Settings) -> None:
        """Refuse to mix two runs, or to write among someone's files. Changes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. --out must name a folder.")
        if not (self.path / CONFIG_FILE).exists():
            for name in (POLICY_FILE, METRICS_FILE, CHECKPOINT_FILE):
                if (self.path / name).exists():
                    raise InputError(
                        f"{self.path} holds a {name} and no {CONFIG_FILE}. Choose another --out."
                    )
            return
        stored = Settings.from_values(read_config(self.path / CONFIG_FILE)).values()
        conflicts = [
            f"{name} = {stored[name]!r}, not {value!r}"
            for name, value in settings.values().items()
            if name not in MACHINE_SETTINGS
            and (value < stored[name] if name == "steps" else value != stored[name])
        ]
        if conflicts:
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(conflicts)}. "
                "Only steps may change, upwards. Choose another --out for a new run."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The operating system frees the lock if this one dies."""
        lock = filelock.FileLock(self.path / LOCK_FILE, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another process is training in {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def position(self) -> Position:
        checkpoint = self.path / CHECKPOINT_FILE
        if not checkpoint.exists():
            return Position()
        return Position(**CHECKPOINT_FORMAT.read_metadata(checkpoint)["position"])

    def begin(self, settings: Settings, position: Position) -> None:
        """Write the settings, and drop the metrics of updates that no checkpoint kept."""
        config = tomli_w.dumps({"format": CONFIG_FORMAT, **settings.values()})
        write_atomically(self.path / CONFIG_FILE, config.encode())
        lines = read_metrics(self.path) if position.updates else []
        kept = "".join(_line(line) for line in lines if line["steps"] <= position.steps)
        write_atomically(self.path / METRICS_FILE, kept.encode())

    def log(self, metrics: dict[str, Any]) -> None:
        with (self.path / METRICS_FILE).open("a", encoding="utf-8") as file:
            file.write(_line(metrics))

    def save(self, policy: Policy, state: TrainState, position: Position) -> None:
        # The policy goes first, so a checkpoint that says "finished" always has its policy.
        save_policy(policy, self.path / POLICY_FILE)
        metadata = {"position": dataclasses.asdict(position)}
        CHECKPOINT_FORMAT.write(self.path / CHECKPOINT_FILE, state, metadata)

    def restore(self, template: TrainState) -> TrainState:
        return CHECKPOINT_FORMAT.read_tree(self.path / CHECKPOINT_FILE, template)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """A run's metrics. A last line that a crash cut short is left out."""
    path = folder / METRICS_FILE
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def _line(metrics: dict[str, Any]) -> str:
    return json.dumps(metrics, allow_nan=False) + "\n"
