"""What a user should hear about a run that can nonetheless go on."""

from collections.abc import Sequence

import jax
import numpy as np

from ma2rl.backend import runtime
from ma2rl.core.types import Outcome
from ma2rl.envs.adapters.sides import listed
from ma2rl.envs.checker.opposition import opposition
from ma2rl.store import Policy
from ma2rl.store.checkpoint import Position
from ma2rl.training.callbacks import Watcher
from ma2rl.training.families import Trainers
from ma2rl.training.job import FamilyJob, Job

# Opposed rewards are looked for in this many of a task's first steps.
OPPOSITION_STEPS = 2**14


def note_random_opponents(watcher: Watcher, job: Job) -> None:
    for family in job.families.values():
        if (others := family.sources[0].adaptation.others) and not job.settings.run.opponent:
            watcher.note(f"Without --opponent, the others play at random: {listed(others)}.")


def warn_of_settings_for_rows(watcher: Watcher, job: Job) -> None:
    if all(family.blueprint.layout.flat for family in job.families.values()):
        for name in job.settings.ignored_when_flat():
            watcher.warn(f"This task has no entity rows, so the setting {name} has no effect.")


def note_new_families(watcher: Watcher, job: Job, source: Policy | None) -> None:
    for family in job.families:
        if source and family not in source.by_family:
            watcher.note(
                f"The policy to fine-tune has never played {family}. It lends its trunk, and the "
                "layers that read rows and score actions start afresh."
            )


def note_idle_cores(watcher: Watcher, used: int) -> None:
    cores = runtime.usable_cores()
    if used < cores and runtime.on_cpu():
        reason = (
            "JAX's devices were fixed before training began"
            if used == jax.local_device_count()
            else "each needs an equal share of the environments and of a minibatch"
        )
        watcher.note(f"Training on {used} of {cores} cores: {reason}.")


def note_inexact_resume(watcher: Watcher, start: Position, trainer: Trainers, seeds: int) -> None:
    if not trainer.saves_simulators:
        reason = "A host simulator's state cannot be saved and its episodes start afresh"
    elif start.devices != trainer.devices:
        reason = f"The device count has changed from {start.devices} to {trainer.devices}"
    elif start.seeds != seeds:
        reason = f"The number of seeds that train together was {start.seeds} and is now {seeds}"
    else:
        return
    watcher.note(f"{reason}, so the run will not match an unbroken one bit for bit.")


class OppositionCheck:
    """Warns once, if the first rollouts show that the team has two sides."""

    def __init__(self, watcher: Watcher, job: FamilyJob) -> None:
        self._watcher, self._envs = watcher, job.envs
        self._rewards: dict[str, list[np.ndarray]] = {
            task: []
            for task, env in job.envs.items()
            # With rewards of their own, two sides can share a network.
            if len(env.adaptation.agents) > 1 and job.reward != "own"
        }

    def __call__(self, outcomes: Sequence[Outcome]) -> None:
        """Each task's, under the axes `seed time env`. Those of recorded play come last."""
        for (task, env), outcome in zip(self._envs.items(), outcomes, strict=False):
            if task in self._rewards:
                so_far = self._rewards[task]
                so_far.extend(np.asarray(outcome.reward[0]).swapaxes(0, 1))
                if opposed := opposition(so_far, env.adaptation.agents):
                    self._watcher.warn(f"In {task}, {opposed}")
                    self._rewards.clear()
                elif len(so_far) * len(so_far[0]) >= OPPOSITION_STEPS:
                    del self._rewards[task]
