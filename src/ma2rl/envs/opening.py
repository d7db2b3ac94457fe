"""From a factory to a task: what it makes, and how copies of that are started."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ma2rl.core.errors import InputError, TrainingError
from ma2rl.core.settings import RunSettings
from ma2rl.core.user_code import blaming, printing_to
from ma2rl.envs.adapters import libraries
from ma2rl.envs.adapters.batches import as_batch
from ma2rl.envs.adapters.batches.first_copy import FirstCopy
from ma2rl.envs.adapters.batches.simulator import Batched
from ma2rl.envs.adapters.on_host import on_host
from ma2rl.envs.adapters.petting_zoo import PettingZoo, checked_reset, open_reader
from ma2rl.envs.adapters.reader import Shapes
from ma2rl.envs.adapters.rendering import made_to_render
from ma2rl.envs.adapters.sides import Sides
from ma2rl.envs.adapters.wrapper import layers
from ma2rl.envs.base import Env
from ma2rl.envs.checker.contract import CheckedSimulator
from ma2rl.envs.checker.repeats import shares_a_process
from ma2rl.envs.checker.trial import play_trial, with_trial
from ma2rl.envs.factories import Factory
from ma2rl.envs.host import Batching, Heartbeat, HostEnv
from ma2rl.envs.workers.processes import Job, Workers, uses_workers

# A second copy that takes this long, beyond so many times what the first took, is taken to hang.
SECOND_COPY_SECONDS, SECOND_COPY_FACTOR = 5.0, 10.0


def open_factory(
    task: str,
    factory: Factory,
    run: RunSettings,
    sides: Sides,
    *,
    strict: bool = True,
    known_compiled: bool = False,
) -> Env[Any] | HostEnv:
    """A simulator is tried in a worker, as it may hang or exit. If `strict`, it plays a trial."""
    if not known_compiled and (hosted := _tried(task, factory, run, sides, strict)):
        return hosted
    with printing_to(sys.stderr):
        made = _build(task, factory)
        with blaming(task, "to describe its agents and spaces", InputError):
            env: Env[Any] = libraries.compiled(task, made, sides)
        if strict:  # Once it is compiled into a run, nothing looks at its values.
            played = play_trial(CheckedSimulator(on_host(task, env), lambda: None))
            env = with_trial(env, played)
        return env


def _tried(
    task: str, factory: Factory, run: RunSettings, sides: Sides, strict: bool
) -> HostEnv | None:
    """None for a JAX environment."""
    with contextlib.closing(Workers(task, [_TryOut(task, factory, sides, strict)], run)) as worker:
        found, batch, seconds = worker.call(task, {0: ("first_copy",)})[0]
        if found is None:
            return None
        env, start = found, functools.partial(_start, task, sides, Shapes(found.layout, found.size))
        if uses_workers(run) and not (env.exclusive or batch):
            patience = SECOND_COPY_SECONDS + SECOND_COPY_FACTOR * seconds
            try:
                (shares,) = worker.call(task, {0: ("second_copy",)}, patience)
            except (InputError, TrainingError):  # It failed, crashed or hung.
                shares = False
            env = replace(env, exclusive=not shares)
    batched = functools.partial(Batched, functools.partial(_batch, task, factory))
    return replace(
        env,
        start=functools.partial(start, factory),
        start_rendering=functools.partial(start, functools.partial(made_to_render, factory)),
        batching=batch and Batching(batch[0], batch[1], batched),
    )


class _TryOut(Job):
    def __init__(self, task: str, factory: Factory, sides: Sides, strict: bool) -> None:
        self._task, self._factory, self._sides, self._strict = task, factory, sides, strict
        self._made: Any = None

    def __call__(self, heartbeat: Heartbeat, *arguments: Any) -> Any:
        return getattr(self, arguments[0])(heartbeat)

    def first_copy(self, heartbeat: Heartbeat) -> tuple[HostEnv | None, Any, float]:
        """The task, what `Batching` needs of a batch, and the seconds that it took to start."""
        task, began = self._task, time.monotonic()
        if libraries.is_compiled(made := _build(task, self._factory)):
            return None, None, 0.0
        self._made = made
        heartbeat()
        with blaming(task, "to describe its agents and spaces", InputError):
            parallel = libraries.hosted(task, made, self._sides)
        _check_whole_batch(task, parallel)
        with blaming(task, "in reset(seed=0)"):
            reader = open_reader(task, parallel, checked_reset(task, parallel, 0)[0])
        seconds, shapes = time.monotonic() - began, reader.shapes
        simulator, adaptation = (
            PettingZoo(task, parallel, shapes),
            libraries.adaptation(parallel, reader),
        )
        self._env = HostEnv(shapes.layout, shapes.size, False, lambda: simulator, task, True)
        self._copy = CheckedSimulator(self._env, heartbeat, None if self._strict else _ignore)
        env = replace(self._env, adaptation=adaptation)
        if self._strict:  # A trial shows faults early, and whether it has wins.
            env = with_trial(env, play_trial(self._copy))
        unstarted: Any = None  # A factory comes back from a worker as another object.
        env = replace(env, has_wins=simulator.reports_wins, start=unstarted)
        batch = (parallel.copies, parallel.restarts) if isinstance(parallel, FirstCopy) else None
        return replace(env, exclusive=_runs_libsumo()), batch, seconds

    def second_copy(self, heartbeat: Heartbeat) -> bool:
        shapes = Shapes(self._env.layout, self._env.size)
        start = functools.partial(_start, self._task, self._sides, shapes, self._factory)
        return shares_a_process(self._copy, replace(self._env, start=start), heartbeat)

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._made.close()


def _start(task: str, sides: Sides, shapes: Shapes, make: Callable[[], Any]) -> PettingZoo:
    return PettingZoo(task, libraries.hosted(task, make(), sides), shapes)


def _batch(task: str, factory: Factory) -> Any:
    return as_batch(task, factory())


def _check_whole_batch(task: str, parallel: Any) -> None:
    """Sides and wrappers work on one copy, for which a whole batch would be stepped."""
    wrapped = (each for each in list(layers(parallel))[1:] if isinstance(each, FirstCopy))
    if (batch := next(wrapped, None)) is not None and batch.copies > 1:
        raise InputError(
            f"{task} is a batch of {batch.copies:,} copies. With --team or an EntityWrapper, "
            "ma2rl runs the copies itself: make a batch of one, as with num_envs=1."
        )


def _runs_libsumo() -> bool:
    """It has one simulation for a whole process, and a second start takes that over in silence."""
    return "libsumo" in sys.modules and sys.modules["libsumo"].isLoaded()


def _ignore(*breach: object) -> None:
    pass


def _build(task: str, factory: Factory) -> Any:
    with blaming(task, "to build", InputError):
        return factory()
