"""The user's own tasks: `file.py:factory`, `module:factory`, or a function."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ma2rl.core.errors import InputError, unknown
from ma2rl.core.task_names import nested
from ma2rl.core.user_code import find_function
from ma2rl.envs.adapters import libraries
from ma2rl.envs.adapters.entity_wrapper import EntityWrapper
from ma2rl.envs.base import check_switch

Factory = Callable[[], Any]

ROWS_OPTION = "entity_rows"


@dataclass(frozen=True)
class NamedFactory:
    """A factory that any process can find again. Nothing is imported until it is called."""

    source: Path | str
    """A file, or a module's name."""
    name: str
    options: Mapping[str, Any]

    def __call__(self, **more: Any) -> Any:
        factory = find_function(self.source, self.name, "factory")
        return called_with_options(self.name, factory, self.options, **more)


def called_with_options(
    owner: str, factory: Callable[..., Any], options: Mapping[str, Any], /, **more: Any
) -> Any:
    """`entity_rows` is our own option, unless the factory has one of that name."""
    theirs, as_rows = {**nested(options), **more}, False
    if ROWS_OPTION in theirs and ROWS_OPTION not in inspect.signature(factory).parameters:
        as_rows = check_switch(ROWS_OPTION, theirs.pop(ROWS_OPTION))
    check_options(owner, factory, theirs)
    made = factory(**theirs)
    if as_rows and libraries.is_compiled(made):
        raise InputError(f"The option {ROWS_OPTION} is for PettingZoo and Gymnasium environments.")
    return EntityWrapper(made) if as_rows else made


def check_options(
    owner: str, function: Callable[..., Any], options: Mapping[str, Any], skip: int = 0
) -> None:
    """Refuse an option that `function` does not take after its first `skip` parameters."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    if all(each.kind is not each.VAR_KEYWORD for each in parameters):
        known = [each.name for each in parameters]
        for key in options:
            if key not in known:
                raise unknown(f"{owner} option", key, known)


def function_name(factory: Factory) -> str:
    """A name in the form of a task's, with those of a partial's arguments that are plain words."""
    options: Mapping[Any, Any] = {}
    if isinstance(factory, functools.partial):
        options = dict(enumerate(factory.args)) | factory.keywords
        factory = factory.func
    named: Any = factory if hasattr(factory, "__name__") else type(factory)
    plain = (
        f"{key}={value}"
        for key, value in options.items()
        if isinstance(value, int | float | str) and re.fullmatch(r"[^,\s]+", str(value))
    )
    return ",".join([f"{named.__module__}:{named.__name__}", *plain])


def same_call(one: Factory | None, other: Factory) -> bool:
    """Whether both are partials of one function, with equal arguments that are plain values."""
    if not (isinstance(one, functools.partial) and isinstance(other, functools.partial)):
        return False
    arguments = (*one.args, *one.keywords.values(), *other.args, *other.keywords.values())
    plain = all(isinstance(value, int | float | str | None) for value in arguments)
    return plain and (one.func, one.args, one.keywords) == (other.func, other.args, other.keywords)
