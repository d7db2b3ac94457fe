"""Scoring any policy, trained or scripted, on tasks given by name."""

import os
from collections.abc import Sequence
from typing import Any

from ma2rl.envs import Env, make_env
from ma2rl.policy import Policy, load_policy
from ma2rl.rollout.acting import ActorPlayer, Player
from ma2rl.rollout.evaluate import Evaluator, Score
from ma2rl.rollout.scripts import find_script
from ma2rl.settings import RunSettings

SCRIPT_PREFIX = "scripted:"

PolicySource = Policy | str | os.PathLike[str]


def line_up(
    source: PolicySource, tasks: Sequence[str], *, sample: bool = False
) -> list[tuple[Env[Any], Player]]:
    """Each task with a player that fits it. Every mistake is found before anything is played."""
    if isinstance(source, str) and source.startswith(SCRIPT_PREFIX):
        name = source.removeprefix(SCRIPT_PREFIX)
        return [(env, find_script(name, env.layout)) for env in map(make_env, tasks)]
    policy = source if isinstance(source, Policy) else load_policy(source)
    envs = [make_env(task) for task in tasks]
    for task, env in zip(tasks, envs, strict=True):
        policy.blueprint.check_fits(task, env.layout, env.size)
    return [(env, ActorPlayer(policy.networks.actor, sample)) for env in envs]


def make_evaluator(env: Env[Any], run: RunSettings) -> Evaluator:
    return Evaluator(env)


def score(
    source: PolicySource, tasks: Sequence[str], *, episodes: int, seed: int, sample: bool
) -> list[Score]:
    return [
        Evaluator(env)(player, episodes, seed).score(task)
        for task, (env, player) in zip(tasks, line_up(source, tasks, sample=sample), strict=True)
    ]
