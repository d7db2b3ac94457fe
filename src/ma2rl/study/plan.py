"""The runs of a study, and `plan.json`, which lists them."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ma2rl.core.errors import InputError
from ma2rl.core.toml import check_format
from ma2rl.store.migrations import upgraded_settings
from ma2rl.study.variants import (
    Variant,
    variant_text,
)
from ma2rl.training.config import CONFIG_FORMAT
from ma2rl.training.settings import Settings

PLAN_FILE = "plan.json"
PLAN_FORMAT = 3


@dataclass(frozen=True)
class PlannedRun:
    experiment: str
    """As the user wrote it. It may hold any text."""
    settings: Settings
    """In a study, `eval_tasks` begin with `tasks`, and `init_from` is only an outside policy."""
    init_from: str | None = None
    """The experiment whose run, with the same algorithm and seed, this one fine-tunes."""
    variant: Variant = field(default_factory=dict, hash=False)
    source_variant: Variant = field(default_factory=dict, hash=False)
    defaults_of: int = CONFIG_FORMAT
    """The format whose defaults the study began with, and keeps, so that its runs compare."""
    recorded: Sequence[str] = field(default=(), compare=False)
    """The tasks in its `data`. A report fills them in from the metrics: the data may be gone."""

    @property
    def sources(self) -> frozenset[str]:
        return frozenset((*self.settings.run.tasks, *self.settings.run.data))

    @property
    def trains_on(self) -> str:
        run = self.settings.run
        return " + ".join((*run.tasks, *(f"recorded {folder}" for folder in run.data)))

    @property
    def algo(self) -> str:
        return self.settings.run.algo

    @property
    def seed(self) -> int:
        return self.settings.run.seed

    @property
    def name(self) -> str:
        """Of the experiment and its variant, for people to read."""
        return run_name(self.experiment, self.variant)

    @property
    def folder(self) -> Path:
        """Relative to the study's folder, which can therefore move."""
        return run_folder(self.algo, self.experiment, self.variant, self.seed)

    @property
    def source_folder(self) -> Path | None:
        if not self.init_from:
            return None
        return run_folder(self.algo, self.init_from, self.source_variant, self.seed)


def plan_as_json(runs: list[PlannedRun]) -> str:
    """Every setting is written out, so a later change of defaults does not rewrite history."""
    entries = [vars(run) | {"settings": run.settings.values()} for run in runs]
    return json.dumps({"format": PLAN_FORMAT, "runs": entries}, indent=1) + "\n"


def read_plan(out: Path) -> list[PlannedRun]:
    """The runs of the study that was last swept into `out`, whether or not they have started."""
    path = out / PLAN_FILE
    try:
        plan = json.loads(path.read_bytes())
        check_format(path, version := plan["format"], PLAN_FORMAT)
        runs = []
        for entry in plan["runs"]:
            settings = Settings.from_values(upgraded_settings(entry["settings"], version))
            runs.append(PlannedRun(**{"defaults_of": version, **entry, "settings": settings}))
        # A name or a variant of the wrong type fails here too.
        if not runs or len({(run.folder, run.source_folder) for run in runs}) < len(runs):
            raise ValueError("it lists no run, or one twice.")
    except InputError:
        raise
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not the plan of a ma2rl study: {error}") from error
    return runs


def run_name(experiment: str, variant: Variant) -> str:
    return f"{experiment} ({variant_text(variant)})" if variant else experiment


def run_folder(algo: str, experiment: str, variant: Variant, seed: int) -> Path:
    """Sorted, so that the order of a file's keys does not matter."""
    choices = ("=".join(map(_folder_name, choice)) for choice in sorted(variant.items()))
    return Path(_folder_name(algo), _folder_name(experiment), *choices, f"seed-{seed}")


def _folder_name(name: str) -> str:
    """The name if any file system takes it; else its plain characters, and a hash of the whole."""
    plain = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:60].strip("-.")
    if plain == name:
        return name
    return f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip("-")
