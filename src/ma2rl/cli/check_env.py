"""`ma2rl check-env`."""

import functools
from dataclasses import dataclass
from typing import Annotated

import tyro

from ma2rl.cli.simulators import SimulatorFlags
from ma2rl.cli.streams import print
from ma2rl.core.errors import InputError
from ma2rl.core.fields import parse_count
from ma2rl.core.settings import MAX_EPISODES, MAX_SEED


@dataclass(frozen=True)
class CheckEnv:
    """Play a task at random, describe it, and name each breach of the environment contract."""

    task: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="TASK")]
    """Such as gym:CartPole-v1, or envs/rescue.py:make,n=4."""
    simulators: SimulatorFlags
    episodes: Annotated[str, tyro.conf.arg(metavar="N")] = "5"
    """Episodes to play."""
    seed: Annotated[str, tyro.conf.arg(metavar="N")] = "0"
    """Seed of the episodes and of the actions."""

    def run(self) -> None:
        episodes = parse_count("episodes", self.episodes, low=1, high=MAX_EPISODES)
        seed = parse_count("seed", self.seed, high=MAX_SEED)
        run = self.simulators.settings()
        if run.self_play:
            raise InputError("--opponent self needs a policy. Check the task without it.")

        from ma2rl.backend import runtime
        from ma2rl.envs import HostEnv, make_env
        from ma2rl.envs.adapters.on_host import on_host
        from ma2rl.envs.checker import findings
        from ma2rl.envs.checker.survey import survey
        from ma2rl.envs.workers.processes import isolated
        from ma2rl.training.opponents import find_sides

        runtime.prepare()
        env = make_env(self.task, run, find_sides(run), strict=False)
        if isinstance(env, HostEnv):
            play = functools.partial(survey, env, episodes, seed)
            found = isolated(self.task, play, run)
        else:
            env = on_host(self.task, env)
            found = survey(env, episodes, seed, heartbeat=lambda: None, pure=True)

        for name, value in findings.facts(env, found):
            print(f"{name:<10}{value}")
        for warning in findings.warnings(env, found):
            print(f"\nWarning: {warning}")
        for advice in findings.advice(env, found):
            print(f"\nNote: {advice}")
        for rule, breach in found.breaches.items():
            print(f"\nBreach 1 of {found.breach_counts[rule]:,} of its kind. {breach}")
        if found.failure:
            raise InputError(found.failure)
        if found.breaches:
            raise InputError(f"{self.task} breaks the environment contract, as listed above.")
        print("\nNo breach of the contract was found.")
