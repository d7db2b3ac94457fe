"""What a task's name stands for, as far as can be told without making the task."""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from ma2rl.core.errors import InputError
from ma2rl.core.paths import user_path
from ma2rl.core.task_names import Task
from ma2rl.envs import tasks
from ma2rl.envs.base import Family
from ma2rl.envs.ranges import Count, members


@functools.cache
def families() -> dict[str, Family]:
    modules = (
        importlib.import_module(f"{tasks.__name__}.{module.name}")
        for module in pkgutil.iter_modules(tasks.__path__)
    )
    return {module.FAMILY.name: module.FAMILY for module in modules if hasattr(module, "FAMILY")}


def family_defaults(task: str) -> Mapping[str, Any]:
    """The settings that a task's family prefers. A user's own task has none."""
    family = families().get(task.partition(":")[0].strip())
    return family.defaults if family else {}


def identity(text: str) -> Hashable:
    """Equal for all names of one task, as far as can be told without running a user's code."""
    task = Task.parse(text)
    options = frozenset((key, _frozen(value)) for key, value in task.options.items())
    if family := families().get(task.family):
        parameters = inspect.signature(family.make).parameters
        defaults = {(key, _frozen(each.default)) for key, each in parameters.items()}
        defaults.add(("reveal", True))
        # spread:03 is spread:3, and a line-up against itself needs no second half.
        name = re.sub(r"^(smacv2_)?(\w+)_vs_\2(_units)?$", r"\1\2\3", task.name.lstrip("0"))
        if family.name == "sumo":
            name = str(user_path(task.name).resolve())
        return family.name, name, options - defaults
    file = task.family if task.family.endswith(".py") else f"{task.family.replace('.', '/')}.py"
    return user_path(file).resolve(), task.name, options


def _frozen(option: Any) -> Hashable:
    return option if isinstance(option, int | float | str | None) else (repr(option),)


def includes(whole: str, task: str) -> bool:
    """Whether `whole`, with its ranges, stands for all that `task` does."""
    if identity(whole) == identity(task):
        return True
    named = set(map(int, re.findall(r"\d+", task)))

    def identities(text: str, numbers: Callable[[Count], Iterable[int]]) -> set[Hashable]:
        return {identity(str(each)) for each in members(Task.parse(text), numbers)}

    within = identities(whole, lambda count: [n for n in named if count.low <= n <= count.high])
    return identities(task, lambda ends: ends) <= within


def check_distinct(tasks: Iterable[str]) -> None:
    first: dict[Hashable, str] = {}
    for task in tasks:
        if (earlier := first.setdefault(identity(task), task)) != task:
            raise InputError(f"One task is named twice, as {earlier!r} and as {task!r}.")


def hides_truth(text: str) -> bool:
    """Whether it is a built-in task with `reveal=false`."""
    if text.partition(":")[0].strip() not in families():  # A function's name may not parse.
        return False
    return Task.parse(text).options.get("reveal") is False
