"""A study file, expanded into one run for each algorithm, experiment and seed."""

import graphlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ma2rl.errors import InputError, unknown
from ma2rl.run.config import PathLike, check_format, complete, located, read_toml, resolve, with_run
from ma2rl.settings import FIELDS, RunSettings, Settings, checked

STUDY_FORMAT = 1
PLAN_FILE = "plan.json"
PLAN_FORMAT = 1
MAX_RUNS = 10_000

# Each list of a study, and the setting that it varies.
LISTS = {"algos": "algo", "seeds": "seed"}
# Weights depend on the number of devices, and a study's should not depend on who runs it.
STUDY_DEFAULTS: dict[str, Any] = {
    "algos": (RunSettings.algo,),
    "seeds": (RunSettings.seed,),
    "devices": 1,
}


@dataclass(frozen=True)
class PlannedRun:
    experiment: str
    """As the user wrote it. It may hold any text."""
    settings: Settings
    """Its `eval_tasks` begin with its `tasks`. Its `init_from` is only for an outside policy."""
    init_from: str | None = None
    """The experiment whose run, with the same algorithm and seed, this one fine-tunes."""

    @property
    def algo(self) -> str:
        return self.settings.run.algo

    @property
    def seed(self) -> int:
        return self.settings.run.seed

    @property
    def folder(self) -> Path:
        """Relative to the study's folder, which can therefore move."""
        return _folder(self.algo, self.experiment, self.seed)

    @property
    def source_folder(self) -> Path | None:
        return _folder(self.algo, self.init_from, self.seed) if self.init_from else None


def read_study(path: PathLike, out: Path | None = None) -> list[PlannedRun]:
    """The runs of a study file, in the order in which it lists their experiments.

    Given the study's folder, `out`, the fine-tunes that have started there need no source.
    """
    values = read_toml(path, STUDY_FORMAT)
    with located(path):
        tables = values.pop("experiment", None)
        shared = STUDY_DEFAULTS | _read_table(values, also="experiment")
        experiments = _read_experiments(tables)
        merged = {name: shared | own for name, own in experiments.items()}
        count = sum(len(each["algos"]) * len(each["seeds"]) for each in merged.values())
        if count > MAX_RUNS:
            raise InputError(f"A study has at most {MAX_RUNS:,} runs, not {count:,}.")

        runs: dict[str, list[PlannedRun]] = {}
        for name in _sources_first(merged):
            sources = runs.get(merged[name].get("init_from", ""))
            with located(f"the experiment {name!r}"):
                runs[name] = list(_expand(name, shared, experiments[name], sources, out))
    return [run for name in experiments for run in runs[name]]


def plan_as_json(runs: list[PlannedRun]) -> str:
    """Every setting is written out, so a later change of defaults does not rewrite history."""
    entries = [vars(run) | {"settings": run.settings.values()} for run in runs]
    return json.dumps({"format": PLAN_FORMAT, "runs": entries}, indent=1) + "\n"


def read_plan(out: Path) -> list[PlannedRun]:
    """The runs of the study that was last swept into `out`, whether or not they have started."""
    path = out / PLAN_FILE
    try:
        plan = json.loads(path.read_bytes())
        check_format(path, plan["format"], PLAN_FORMAT)
        return [
            PlannedRun(**entry | {"settings": Settings.from_values(entry["settings"])})
            for entry in plan["runs"]
        ]
    except InputError:
        raise
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not the plan of a ma2rl study: {error}") from error


def _read_experiments(tables: Any) -> dict[str, dict[str, Any]]:
    if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
        raise InputError("A study needs at least one [[experiment]] table, with double brackets.")
    experiments = {}
    folders = set()
    for number, table in enumerate(tables, 1):
        name = table.pop("name", None)
        if not (isinstance(name, str) and (name := name.strip())):
            raise InputError(f'Experiment {number} needs a name, as in name = "spread-from-3".')
        if (folder := _folder_name(name).lower()) in folders:  # Some file systems ignore case.
            raise InputError(f"Two experiments are named {name!r}.")
        folders.add(folder)
        with located(f"the experiment {name!r}"):
            experiments[name] = _read_table(table, also="name")
    return experiments


def _read_table(table: Mapping[str, Any], *, also: str) -> dict[str, Any]:
    """Checked settings, in which `algo` and `seed` have become `algos` and `seeds`."""
    for key in table:
        if key.replace("-", "_") not in (*FIELDS, *LISTS):
            raise unknown("key", key, (*FIELDS, *LISTS, also))
    values = checked({key: value for key, value in table.items() if key not in LISTS})
    for plural, singular in LISTS.items():
        if singular in values and plural in table:
            raise InputError(f"Give {singular} or {plural}, not both.")
        if singular in values:
            values[plural] = (values.pop(singular),)
        elif plural in table:
            if not (table[plural] and isinstance(table[plural], list)):
                raise InputError(f"{plural} must be a list in [brackets], not {table[plural]!r}.")
            items = tuple(checked({singular: item})[singular] for item in table[plural])
            if len(set(items)) < len(items):
                raise InputError(f"{plural} has the same entry twice: {list(items)}.")
            values[plural] = items
    return values


def _sources_first(experiments: Mapping[str, Mapping[str, Any]]) -> list[str]:
    order: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for name, values in experiments.items():
        source = values.get("init_from", "")
        order.add(name, *([source] if source in experiments else []))
        # Anything else must look like a policy, so that a misspelt name is reported as one.
        if source and source not in experiments and not re.search(r"[/\\:]|\.safetensors$", source):
            with located(f"the init_from of {name!r}"):
                raise unknown("experiment", source, experiments)
    try:
        return list(order.static_order())
    except graphlib.CycleError as error:
        raise InputError(f"init_from forms a cycle: {' → '.join(error.args[1])}.") from None


def _expand(
    name: str,
    shared: Mapping[str, Any],
    own: Mapping[str, Any],
    sources: list[PlannedRun] | None,
    out: Path | None,
) -> Iterator[PlannedRun]:
    values = {**shared, **own}
    algos, seeds = values.pop("algos"), values.pop("seeds")
    init_from = values.pop("init_from") if sources else None
    by_key = {(source.algo, source.seed): source for source in sources or ()}
    for algo in algos:
        if missing := [seed for seed in seeds if sources and (algo, seed) not in by_key]:
            raise InputError(f"{init_from!r} has no run of {algo} with seed {missing[0]} to tune.")
        if sources:
            # The source may have overridden the study's architecture, and a fine-tune follows it.
            model = vars(by_key[algo, seeds[0]].settings.model)
            chosen = {key: value for key, value in values.items() if key in own or key not in model}
            settings = complete(chosen | {"algo": algo}, model)
        else:
            settings = resolve(
                values | {"algo": algo}, out=out and out / _folder(algo, name, seeds[0])
            )
        scored = tuple(dict.fromkeys((*settings.run.tasks, *settings.run.eval_tasks)))
        for seed in seeds:
            yield PlannedRun(name, with_run(settings, seed=seed, eval_tasks=scored), init_from)


def _folder(algo: str, experiment: str, seed: int) -> Path:
    return Path(_folder_name(algo), _folder_name(experiment), f"seed-{seed}")


def _folder_name(name: str) -> str:
    """The name if any file system takes it; else its plain characters, and a hash of the whole."""
    plain = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:60].strip("-.")
    if plain == name:
        return name
    return f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip("-")
