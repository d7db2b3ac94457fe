"""Microseconds a step for a task's simulators alone, on all cores."""

import functools
import importlib
import json
import math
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
from ma2rl.core.trees import stack
from ma2rl.envs import Env, make_env
from ma2rl.training.rollout import KEYS_PER_STEP, initial_runners, rollout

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
    shape = (1, LEARN.envs, KEYS_PER_STEP, LEARN.horizon)
    keys = key_data(0, Stream.TRAINING, count=math.prod(shape)).reshape(*shape, 2)
    runners = stack([initial_runners(env, player, LEARN.envs)])
    program = Placement(jax.local_device_count(), 1).jit(
        lambda runners, keys: rollout(env, LEARN, player, runners, as_key(keys))[0],
        (BY_ENV, BY_ENV),
        BY_ENV,
    )
    return median_seconds(lambda: program(runners, keys))


def median_seconds(work: Any) -> float:
    times = [time.perf_counter()]
    for _ in range(ROLLOUTS):
        jax.block_until_ready(work())
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))


def measure(task: str) -> dict[str, float]:
    runtime.prepare()
    seconds = (
        compiled_seconds(env) if isinstance(env := make_env(task), Env) else hosted_seconds(task)
    )
    return {"simulators": 1e6 * seconds / STEPS}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
