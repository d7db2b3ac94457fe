"""Where settings come from. Flags beat the file, and the file beats the preset."""

import contextlib
import dataclasses
import os
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from ma2rl.errors import InputError
from ma2rl.paths import user_path
from ma2rl.settings import PAPER_PRESET, RunSettings, Settings, checked

CONFIG_FILE = "config.toml"
CONFIG_FORMAT = 1
MAX_TOML_BYTES = 2**20
MAX_TASKS = 256

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def located(place: object) -> Iterator[None]:
    """Say where a mistake was found."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In {place}: {error}") from error


def read_toml(path: PathLike, version: int) -> dict[str, Any]:
    """A file's keys, without the optional `format`, which must equal `version`."""
    file = user_path(path)
    try:
        if file.stat().st_size > MAX_TOML_BYTES:
            raise InputError(f"{path} is larger than 1 MiB, too large for a file of settings.")
        values = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not in UTF-8. Save it with that encoding.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    check_format(path, values.pop("format", version), version)
    return values


def check_format(path: PathLike, found: object, version: int) -> None:
    if found != version:
        raise InputError(
            f"{path} has format {found!r}, and this ma2rl reads format {version}. Upgrade ma2rl."
        )


def read_config(path: PathLike) -> dict[str, Any]:
    values = read_toml(path, CONFIG_FORMAT)
    with located(path):
        return checked(values)


def resolve(
    overrides: Mapping[str, Any], config: PathLike | None = None, *, out: PathLike | None = None
) -> Settings:
    """The settings of a run. Given its folder, `out`, a fine-tune can resume without its source."""
    stored, given = read_config(config) if config else {}, checked(overrides)
    chosen = stored | given
    if stored.get("preset", chosen.get("preset")) != chosen.get("preset"):
        raise InputError(
            f"{config} is for the {stored['preset']} preset, and its settings would beat those of "
            f"{chosen['preset']}. Leave out the file, or remove its preset and what that sets."
        )
    _check_tasks(chosen)
    if not chosen.get("init_from"):
        return complete(chosen)

    # Imported late: the mistakes above are reported without waiting for JAX.
    from ma2rl.policy.file import POLICY_FILE, read_blueprint

    own = user_path(out) / POLICY_FILE if out else None
    blueprint = read_blueprint(own if own and own.exists() else chosen["init_from"])
    return complete(chosen, {"algo": blueprint.algo, **vars(blueprint.model)})


def complete(chosen: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> Settings:
    """Fill in the architecture of the policy to fine-tune, if any, and then the preset."""
    _check_tasks(chosen)
    for name, value in (inherited or {}).items():
        if chosen.get(name, value) != value:
            raise InputError(
                f"The policy to fine-tune has {name} = {value!r}, "
                f"so it cannot be trained with {name} = {chosen[name]!r}."
            )
    values = {**chosen, **(inherited or {})}

    from ma2rl.envs import family_defaults
    from ma2rl.models import find_algorithm

    preset = values.get("preset", RunSettings.preset)
    algorithm = find_algorithm(values.get("algo", RunSettings.algo))
    shared = PAPER_PRESET if preset == "paper" else family_defaults(values["tasks"][0])
    return Settings.from_values({**shared, **algorithm.presets.get(preset, {}), **values})


def with_run(settings: Settings, **changes: Any) -> Settings:
    return dataclasses.replace(settings, run=dataclasses.replace(settings.run, **changes))


def _check_tasks(chosen: Mapping[str, Any]) -> None:
    if not chosen.get("tasks"):
        raise InputError("Name the tasks to train on, such as spread:3. See `ma2rl tasks`.")
    for name in ("tasks", "eval_tasks"):
        tasks = chosen.get(name, ())
        if len(tasks) > MAX_TASKS:
            raise InputError(f"A run has at most {MAX_TASKS} {name}, not {len(tasks):,}.")
        if repeated := [task for task in tasks if tasks.count(task) > 1]:
            raise InputError(f"{repeated[0]} is among the {name} twice.")
