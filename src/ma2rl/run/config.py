"""Where settings come from. Flags beat the file, and the file beats the preset."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ma2rl.errors import InputError
from ma2rl.settings import PAPER_PRESET, RunSettings, Settings, checked

CONFIG_FORMAT = 1


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from error


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    values = read_toml(path)
    if (version := values.pop("format", CONFIG_FORMAT)) != CONFIG_FORMAT:
        raise InputError(
            f"{path} has format {version}, and this ma2rl reads format {CONFIG_FORMAT}. "
            "Upgrade ma2rl."
        )
    try:
        return checked(values)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from error


def resolve(overrides: Mapping[str, Any], config: str | os.PathLike[str] | None = None) -> Settings:
    chosen = (read_config(config) if config else {}) | checked(overrides)
    if not chosen.get("tasks"):
        raise InputError("Name a task to train on, as in --tasks spread:3. See `ma2rl tasks`.")
    for name in ("tasks", "eval_tasks"):
        tasks = chosen.get(name, ())
        if repeated := [task for task in tasks if tasks.count(task) > 1]:
            raise InputError(f"{repeated[0]} is among the {name} twice.")

    # Imported late: the mistakes above are reported without waiting for JAX.
    from ma2rl.models import find_algorithm
    from ma2rl.policy import load_policy

    inherited: dict[str, Any] = {}
    if chosen.get("init_from"):
        blueprint = load_policy(chosen["init_from"]).blueprint
        inherited = {"algo": blueprint.algo, **vars(blueprint.model)}
        for name, value in inherited.items():
            if chosen.get(name, value) != value:
                raise InputError(
                    f"The policy in init_from has {name} = {value!r}, "
                    f"so it cannot be fine-tuned with {name} = {chosen[name]!r}."
                )
    chosen |= inherited

    preset = chosen.get("preset", RunSettings.preset)
    algorithm = find_algorithm(chosen.get("algo", RunSettings.algo))
    shared = PAPER_PRESET if preset == "paper" else {}
    return Settings.from_values({**shared, **algorithm.presets.get(preset, {}), **chosen})
