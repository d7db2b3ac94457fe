"""The experiments of a study file, and of the files that it includes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ma2rl.algorithms import find_algorithm
from ma2rl.core.errors import InputError, unknown
from ma2rl.core.fields import converted
from ma2rl.core.paths import PathLike, user_path
from ma2rl.core.settings import FIELDS
from ma2rl.core.toml import located, read_toml
from ma2rl.store.migrations import without_removed_settings
from ma2rl.study.variants import Choices, value_text
from ma2rl.training.settings import BUILT_IN_FIELDS

STUDY_FORMAT = 1
MAX_INCLUDES = 100

PLURALS = {"algos": "algo", "seeds": "seed"}
Values = Mapping[str, Any]
"""Checked settings, each a value or `Choices`. `algo` and `seed` are always `Choices`."""


@dataclass(frozen=True)
class Experiment:
    name: str
    shared: Values
    """From the top of the study."""
    own: Values

    @property
    def values(self) -> dict[str, Any]:
        return {**self.shared, **self.own}


@dataclass(frozen=True)
class _Study:
    shared: Values
    experiments: Sequence[Experiment]


def read_experiments(path: PathLike) -> list[Experiment]:
    """Those of included files come first."""
    reader = _Reader()
    experiments = reader.study(user_path(path), within=()).experiments
    with located(path):
        if not experiments:
            raise _no_experiments()
        names = set()
        for experiment in experiments:
            # Some file systems ignore case.
            if (name := experiment.name.lower()) in names:
                raise InputError(f"Two experiments are named {experiment.name!r}.")
            names.add(name)
        known = _known_keys(experiments)
    for key, (place, also) in reader.places.items():
        if key not in known:
            with located(place):
                raise unknown("key", key, (*known, *PLURALS, "include", also))
    return list(experiments)


def _known_keys(experiments: Sequence[Experiment]) -> list[str]:
    """Ours, and those of the study's plug-ins."""
    known = dict(BUILT_IN_FIELDS)
    for experiment in (each for each in experiments if "algo" in each.values):
        with located(f"the experiment {experiment.name!r}"):
            for algo in experiment.values["algo"].by_text.values():
                known |= find_algorithm(algo).fields
    return list(known)


class _Reader:
    """Follows includes. `within` holds the files that are being read, the outermost first."""

    def __init__(self) -> None:
        self._includes = 0
        self.places: dict[str, tuple[str, str]] = {}
        """Where each key was last given, and the further key that such a table may have."""

    def study(self, file: Path, within: Sequence[Path]) -> _Study:
        (table, _), within = read_toml(file, STUDY_FORMAT), (*within, file)
        with located(file):
            tables = table.pop("experiment", [])
            if not (isinstance(tables, list) and all(isinstance(each, dict) for each in tables)):
                raise _no_experiments()
            included = self._included(table.pop("include", []), within)
            own = _read_values(table)
            self.places |= dict.fromkeys(own, (str(file), "experiment"))
            shared = _merged(included) | own
            # One included study's settings must not leak into another's experiments.
            overrides = _merged([each for each in included if not each.experiments]) | own
            experiments = [
                dataclasses.replace(experiment, shared={**experiment.shared, **overrides})
                for study in included
                for experiment in study.experiments
            ]
            for number, each in enumerate(tables, 1):
                experiments.append(self._experiment(number, each, shared, within))
        return _Study(shared, experiments)

    def _experiment(
        self, number: int, table: dict[str, Any], shared: Values, within: Sequence[Path]
    ) -> Experiment:
        name = table.pop("name", None)
        if not (isinstance(name, str) and (name := name.strip())):
            raise InputError(f'Experiment {number} needs a name, as in name = "spread-from-3".')
        with located(f"the experiment {name!r}"):
            included = self._included(table.pop("include", []), within)
            if any(study.experiments for study in included):
                raise InputError(
                    "An experiment can include only settings. To include other experiments, "
                    "put the include before the first [[experiment]]."
                )
            own = _read_values(table)
            place = f"{within[-1]}: In the experiment {name!r}"
            self.places |= dict.fromkeys(own, (place, "name"))
            return Experiment(name, shared, _merged(included) | own)

    def _included(self, names: object, within: Sequence[Path]) -> list[_Study]:
        return [
            self.study(self._find(name, within), within)
            for name in (names if isinstance(names, list) else [names])
        ]

    def _find(self, name: object, within: Sequence[Path]) -> Path:
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f'include names a file, as in include = "base.toml", not {name!r}.')
        file = within[-1].parent / user_path(name.strip())
        if not os.path.isfile(file):  # noqa: PTH113  `Path.is_file` raises on some names.
            raise InputError(
                f"Cannot include {name!r}: there is no file {file}. "
                "The path starts from the folder of the file that includes it."
            )
        if any(map(file.samefile, within)):
            raise InputError(f"include forms a cycle: {' → '.join(map(str, (*within, file)))}.")
        self._includes += 1
        if self._includes > MAX_INCLUDES:
            raise InputError(f"A study has at most {MAX_INCLUDES} includes.")
        return file


def _no_experiments() -> InputError:
    return InputError("A study needs at least one [[experiment]] table, with double brackets.")


def _merged(studies: Sequence[_Study]) -> dict[str, Any]:
    return {key: value for study in studies for key, value in study.shared.items()}


def _read_values(table: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for key, value in without_removed_settings(table).items():
        name = PLURALS.get(key, key.replace("-", "_"))
        if spellings.setdefault(name, key) != key:
            raise InputError(f"Give {spellings[name]} or {key}, not both.")
        if key in PLURALS and not isinstance(value, list):
            raise InputError(f"{key} must be a list in [brackets], not {value!r}.")
        if _offers_choices(name, value):
            values[name] = _read_choices(key, name, value)
        elif name in PLURALS.values():
            values[name] = _read_choices(key, name, [value])
        else:
            values[name] = _checked(name, value)
    return values


def _checked(name: str, value: object) -> Any:
    """An algorithm's setting may be a plug-in's, so only its runs can tell that it is wrong."""
    try:
        return converted({name: value}, BUILT_IN_FIELDS)[name]
    except InputError:
        if name in FIELDS:
            raise
        return value


def _offers_choices(name: str, value: object) -> bool:
    """A setting that is a list by nature, such as `tasks`, takes a list of lists."""
    if not isinstance(value, list):
        return False
    if name not in FIELDS or not isinstance(FIELDS[name].default, tuple):
        return True
    nested = [isinstance(item, list) for item in value]
    if any(nested) and not all(nested):
        raise InputError(
            f'Write {name} = ["a", "b"] for one run with both, or [["a"], ["b"]] to try each, '
            f"not {value!r}."
        )
    return any(nested)


def _read_choices(key: str, name: str, items: Sequence[object]) -> Choices:
    if not items:
        raise InputError(f"{key} is an empty list. Give it a value to try, or leave it out.")
    values = [_checked(name, item) for item in items]
    if len({value_text(value).lower() for value in values}) < len(values):
        raise InputError(f"{key} has the same entry twice: {values}.")
    return Choices({value_text(value): value for value in values})
