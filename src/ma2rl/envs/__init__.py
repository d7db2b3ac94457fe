"""Tasks by name: `family:name[,key=value...]`."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ma2rl.envs.base import Env, Family
from ma2rl.errors import InputError, unknown
from ma2rl.settings import RunSettings

__all__ = ["Catalogue", "Env", "Task", "TaskSource", "families", "make_env"]

Factory = Callable[[], Any]
TaskSource = str | Factory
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
                f"The task {text!r} is not of the form family:name, such as spread:3 or smax:2s3z."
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


class Catalogue:
    """Tasks by name, and also those given as functions, for which it makes up names."""

    def __init__(self) -> None:
        self._factories: dict[str, Factory] = {}

    def names(self, tasks: TaskSource | Iterable[TaskSource]) -> list[str]:
        several = isinstance(tasks, Iterable) and not isinstance(tasks, str)
        return [self._name(task) for task in (tasks if several else [tasks])]

    def make_env(self, name: str, run: RunSettings = DEFAULTS) -> Env[Any]:
        return make_env(name)

    def _name(self, task: object) -> str:
        return task


def make_env(text: str, run: RunSettings = DEFAULTS) -> Env[Any]:
    task = Task.parse(text)
    if task.family not in families():
        raise unknown("task family", task.family, families())
    make = families()[task.family].make
    _, *known = inspect.signature(make).parameters
    for key in task.options:
        if key not in known:
            raise unknown(f"{task.family} option", key, known)
    env: Env[Any] = make(task.name, **task.options)
    return env


def _literal(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text
