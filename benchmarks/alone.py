"""Microseconds a step for a task's simulators alone, and its trainer alone, on all cores."""

import contextlib
import functools
import importlib
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

from ma2rl.backend import runtime
from ma2rl.backend.keys import Stream, as_key, key_data
from ma2rl.backend.placement import BY_ENV, Placement
from ma2rl.core.players import Random
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import host_zeros, stack
from ma2rl.envs import Env, make_env
from ma2rl.play.compiled import collect, first_slot
from ma2rl.store import Policy
from ma2rl.training.config import resolve
from ma2rl.training.job import Job
from ma2rl.training.opponents import Opener
from ma2rl.training.trainer import Trainer

LEARN = LearnSettings()
STEPS = LEARN.envs * LEARN.horizon
ROLLOUTS = 8


def library_seconds(task: str, copies: int) -> float:
    """For a rollout of random actions, with the library's own environments and nothing of ours."""
    import gymnasium

    place, _, name = task.partition(":")
    make: Any = functools.partial(gymnasium.make, name, disable_env_checker=True)
    if place != "gym":
        make = getattr(importlib.import_module(place), name)
    games, rng = [make() for _ in range(copies)], np.random.default_rng(0)
    team = max(len(game.reset(seed=0)[0]) for game in games)
    actions = rng.integers(5, size=(ROLLOUTS * LEARN.horizon, copies, team)).tolist()
    began = time.perf_counter()
    for step in actions:
        for game, own in zip(games, step, strict=True):
            if place == "gym":
                ended = any(game.step(own)[2:4])
            else:
                game.step(dict(zip(game.agents, own, strict=True)))
                ended = not game.agents
            if ended:
                game.reset()
    return (time.perf_counter() - began) / ROLLOUTS


def hosted_seconds(task: str) -> float:
    cores = runtime.usable_cores()
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        return max(pool.map(library_seconds, [task] * cores, [LEARN.envs // cores] * cores))


def compiled_seconds(env: Env[Any]) -> float:
    """For a rollout of random legal actions. Only the action masks are read."""
    player: Any = Random()
    keys: Any = key_data(0, Stream.ROLLOUT, count=LEARN.envs)
    slot = jax.eval_shape(lambda: first_slot(env, player, as_key(keys[0])))
    program = Placement(jax.local_device_count(), 1).program(
        lambda *inputs: collect(env, LEARN.horizon, LEARN.chunk, player, *inputs)[0], BY_ENV, BY_ENV
    )
    return median_seconds(lambda: program(host_zeros(slot, 1, LEARN.envs), keys[None]))


def trainer_seconds(task: str) -> float:
    """For an update on a rollout that is already there, without the acting that made it."""
    settings = resolve({"tasks": task, "in_process": True})
    (job,) = Job.checked(settings, Opener(settings.run), None).families.values()
    trainer: Any = Trainer(job, [0])
    with contextlib.closing(trainer):
        state = stack([trainer.initial_state(Policy.untrained(job.blueprint))])
        trainer.compile(state)
        trainer._collectors = [_Repeating(*trainer._collectors)]
        return median_seconds(lambda: trainer.advance(state, 17, 20, fine_tuning=False))


class _Repeating:
    def __init__(self, collector: Any) -> None:
        self._collector, self._first = collector, None

    def __call__(self, *arguments: Any) -> Any:
        self._first = self._first or self._collector(*arguments)
        return self._first


def median_seconds(work: Any) -> float:
    times = [time.perf_counter()]
    for _ in range(ROLLOUTS):
        jax.block_until_ready(work())
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))


def measure(task: str) -> dict[str, float]:
    runtime.prepare()
    if isinstance(env := make_env(task), Env):
        seconds = {"simulators": compiled_seconds(env)}
    else:
        seconds = {"simulators": hosted_seconds(task), "trainer": trainer_seconds(task)}
    return {part: 1e6 * each / STEPS for part, each in seconds.items()}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
