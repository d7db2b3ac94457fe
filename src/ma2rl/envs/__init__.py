"""Tasks by name: `family:name[,key=value...]`, where a family may be a user's file or module."""

import dataclasses
import functools
import importlib
import itertools
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ma2rl.envs import factories
from ma2rl.envs.base import Env, Family
from ma2rl.envs.host import HostEnv
from ma2rl.errors import InputError, unknown
from ma2rl.paths import user_path
from ma2rl.settings import RunSettings

__all__ = [
    "AnyEnv",
    "Catalogue",
    "Env",
    "HostEnv",
    "Task",
    "TaskSource",
    "families",
    "family_defaults",
    "make_env",
]

AnyEnv = Env[Any] | HostEnv
TaskSource = str | factories.Factory
DEFAULTS = RunSettings()


@dataclass(frozen=True)
class Task:
    family: str
    name: str
    options: dict[str, Any]

    @staticmethod
    def parse(text: str) -> "Task":
        head, *pairs = (part.strip() for part in text.split(","))
        family, _, name = (part.strip() for part in head.rpartition(":"))
        if not (family and name):
            raise InputError(
                f"The task {text!r} is not of the form family:name, such as spread:3 or "
                "smax:2s3z, or file.py:factory."
            )
        options = {}
        for pair in pairs:
            key, _, value = (part.strip() for part in pair.partition("="))
            if not (key and value):
                raise InputError(f"In the task {text!r}, {pair!r} is not of the form key=value.")
            if key in options:
                raise InputError(f"In the task {text!r}, {key} is given twice.")
            options[key] = _literal(value)
        return Task(family, name, options)


@functools.cache
def families() -> dict[str, Family]:
    modules = (
        importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    )
    return {module.FAMILY.name: module.FAMILY for module in modules if hasattr(module, "FAMILY")}


def family_defaults(task: str) -> Mapping[str, Any]:
    """The settings that a task's family prefers. A user's own task has none."""
    family = families().get(task.partition(":")[0].strip())
    return family.defaults if family else {}


def make_env(text: str, run: RunSettings = DEFAULTS, *, strict: bool = True) -> AnyEnv:
    """`run` says where a user's simulator is tried out. If `strict`, a breach there is an error."""
    task = Task.parse(text)
    if family := families().get(task.family):
        factories.check_options(family.name, family.make, task.options, skip=1)
        env: AnyEnv = family.make(task.name, **task.options)
        return dataclasses.replace(env, task=text) if isinstance(env, HostEnv) else env
    factory = factories.NamedFactory(_source(task), task.name, task.options)
    return factories.open_factory(text, factory, run, strict=strict)


class Catalogue:
    """Tasks by name, and also tasks given as functions, for which it makes up names."""

    def __init__(self) -> None:
        self._factories: dict[str, factories.Factory] = {}

    def names(self, tasks: TaskSource | Iterable[TaskSource]) -> list[str]:
        if isinstance(tasks, str) or not isinstance(tasks, Iterable):
            tasks = [tasks]
        return [task if isinstance(task, str) else self._register(task) for task in tasks]

    def make_env(self, name: str, run: RunSettings = DEFAULTS) -> AnyEnv:
        if name in self._factories:
            return factories.open_factory(name, self._factories[name], run)
        return make_env(name, run)

    def _register(self, factory: factories.Factory) -> str:
        if not callable(factory):
            raise InputError(
                "A task is a name, or a function that makes an environment, such as "
                f"`lambda: MyEnv(3)`. An object of type {type(factory).__name__} is neither."
            )
        stem = factories.function_name(factory)
        names = itertools.chain([stem], (f"{stem} #{number}" for number in itertools.count(2)))
        return next(n for n in names if self._factories.setdefault(n, factory) is factory)


def _source(task: Task) -> Path | str:
    """The file or the module that holds a user's factory."""
    if task.family.endswith(".py"):
        path = user_path(task.family).resolve()
        if not path.is_file():
            raise InputError(f"There is no file {path}, for the factory {task.name}.")
        return path
    if task.name.isidentifier() and factories.is_module(task.family):
        return task.family
    raise InputError(
        f"{unknown('task family', task.family, families())} "
        "A task of your own is file.py:factory, or module:factory with a module that Python finds."
    )


def _literal(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text
