"""The user's own tasks: `file.py:factory`, `module:factory`, or a function."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ma2rl.core.errors import InputError, TrainingError, unknown
from ma2rl.core.settings import RunSettings
from ma2rl.core.user_code import blaming, find_function, printing_to
from ma2rl.envs.adapters import libraries
from ma2rl.envs.adapters.entity_wrapper import EntityWrapper
from ma2rl.envs.adapters.on_host import on_host
from ma2rl.envs.adapters.petting_zoo import PettingZoo, checked_reset, open_reader
from ma2rl.envs.adapters.reader import Shapes
from ma2rl.envs.adapters.sides import Sides
from ma2rl.envs.base import Adaptation, Env, check_switch
from ma2rl.envs.checker.contract import CheckedSimulator, Heartbeat
from ma2rl.envs.checker.trial import play_trial
from ma2rl.envs.host import HostEnv
from ma2rl.envs.workers.processes import isolated

Factory = Callable[[], Any]

ROWS_OPTION = "entity_rows"


@dataclass(frozen=True)
class NamedFactory:
    """A factory that any process can find again. Nothing is imported until it is called."""

    source: Path | str
    """A file, or a module's name."""
    name: str
    options: Mapping[str, Any]

    def __call__(self) -> Any:
        factory = find_function(self.source, self.name, "factory")
        return called_with_options(self.name, factory, self.options)


def called_with_options(owner: str, factory: Callable[..., Any], options: Mapping[str, Any]) -> Any:
    """`entity_rows` is our own option, unless the factory has one of that name."""
    theirs, as_rows = dict(options), False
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


def open_factory(
    task: str,
    factory: Factory,
    run: RunSettings,
    sides: Sides,
    *,
    strict: bool = True,
    known_compiled: bool = False,
) -> Env[Any] | HostEnv:
    """Find out what a factory makes. A simulator is tried in a worker, as it may hang or exit."""
    trial = functools.partial(_try_out, task, factory, sides, strict)
    if not known_compiled and (found := isolated(task, trial, run)):
        shapes, has_wins, adaptation = found
        start = functools.partial(_start, task, factory, sides, shapes)
        return HostEnv(shapes.layout, shapes.size, has_wins, start, task, True, adaptation)
    with printing_to(sys.stderr):
        made = _build(task, factory)
        with blaming(task, "to describe its agents and spaces", InputError):
            env = libraries.compiled(task, made, sides)
        if strict:  # Once it is compiled into a run, nothing looks at its values.
            played = play_trial(CheckedSimulator(on_host(task, env), lambda: None))
            env.adaptation = replace(env.adaptation, trial=played)
        return env


def _start(task: str, factory: Factory, sides: Sides, shapes: Shapes) -> PettingZoo:
    return PettingZoo(task, libraries.hosted(task, factory(), sides), shapes)


def _try_out(
    task: str, factory: Factory, sides: Sides, strict: bool, heartbeat: Heartbeat
) -> tuple[Shapes, bool, Adaptation] | None:
    """None for a JAX environment. Else a trial shows faults early, and whether it has wins."""
    made = _build(task, factory)
    if libraries.is_compiled(made):
        return None
    try:
        heartbeat()
        with blaming(task, "to describe its agents and spaces", InputError):
            parallel = libraries.hosted(task, made, sides)
        with blaming(task, "in reset(seed=0)"):
            reader = open_reader(task, parallel, checked_reset(task, parallel, 0)[0])
        shapes = reader.shapes
        simulator = PettingZoo(task, parallel, shapes)
        env = HostEnv(shapes.layout, shapes.size, False, lambda: simulator, task, True)
        inspected = CheckedSimulator(env, heartbeat, None if strict else lambda breach, step: None)
        adaptation = libraries.adaptation(parallel, reader)
        with contextlib.suppress(*() if strict else (InputError, TrainingError)):
            adaptation = replace(adaptation, trial=play_trial(inspected))
        return shapes, simulator.reports_wins, adaptation
    finally:
        with contextlib.suppress(Exception):
            made.close()


def _build(task: str, factory: Factory) -> Any:
    with blaming(task, "to build", InputError):
        return factory()
