"""A trainer for each of a run's families. They update in turn, and hand on the trunk."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from ma2rl.algorithms.trunk import with_trunk
from ma2rl.core.trees import take
from ma2rl.core.types import Outcome
from ma2rl.objectives.update import Report
from ma2rl.store import Policy
from ma2rl.training.job import Job
from ma2rl.training.trainer import Trainer, TrainState


class Trainers:
    """Its state is the first family's, with the others as its `kin`."""

    def __init__(self, job: Job, seeds: Sequence[int], cleanup: contextlib.ExitStack) -> None:
        self._job = job
        self._each = [
            cleanup.enter_context(contextlib.closing(Trainer(family, seeds)))
            for family in job.families.values()
        ]
        self.steps_per_update = sum(each.steps_per_update for each in self._each)
        self.devices = min(each.devices for each in self._each)
        self.saves_simulators = all(each.saves_simulators for each in self._each)

    def initial_state(self, source: Policy | None, seed: int) -> TrainState:
        """For one seed. A family that `source` lacks gets its trunk, and new layers around it."""
        members, donor, states = source.by_family if source else {}, source, []
        for trainer, (name, family) in zip(self._each, self._job.families.items(), strict=True):
            policy = members.get(name) or Policy.untrained(family.blueprint, seed, gain=0)
            if donor and name not in members:
                policy = replace(policy, networks=with_trunk(policy.networks, donor.networks))
            value = 0.0 if source else self._job.settings.learn.initial_value
            states.append(trainer.initial_state(policy, value))
            donor = donor or policy
        return _joined(states)

    def compile(self, state: TrainState) -> None:
        for trainer, own in zip(self._each, _members(state), strict=True):
            trainer.compile(own)

    def advance(
        self, state: TrainState, updates: int, total: int
    ) -> tuple[TrainState, list[tuple[Report, list[Outcome]]]]:
        """As `Trainer.advance`, with each family's results."""
        states, results, tuning = _members(state), [], bool(self._job.settings.run.init_from)
        for index, trainer in enumerate(self._each):
            new, report, outcomes = trainer.advance(
                states[index], updates, total, fine_tuning=tuning
            )
            states = [new if own is states[index] else _following(own, new) for own in states]
            results.append((report, outcomes))
        return _joined(states), results

    def held_out_losses(self, state: TrainState) -> dict[str, np.ndarray | None]:
        by_family = map(Trainer.held_out_losses, self._each, _members(state))
        return {task: losses for each in by_family for task, losses in each.items()}

    def close(self) -> None:
        """Stop any simulators."""
        for trainer in self._each:
            trainer.close()

    def longest_episodes(self, state: TrainState) -> dict[str, int]:
        """By family, in steps."""
        return {
            family: max(int(np.asarray(history.longest).max()) for history in own.learner.histories)
            for family, own in zip(self._job.families, _members(state), strict=True)
        }

    def policy(self, state: TrainState, seed_index: int) -> Policy:
        """It plays as it has trained: by sampling, unless it has only imitated."""
        members = []
        for family, own in zip(self._job.families.values(), _members(state), strict=True):
            weights = jax.device_get(own.weights)
            weights = own.breakout.better_of(weights) if own.breakout else weights
            networks, scaling = take(weights, seed_index)
            trained = family.reward, family.settings.run.team, bool(family.envs)
            epsilon = family.recipe.objective.exploration(progress=1)
            members.append(Policy(family.blueprint, networks, scaling, *trained, epsilon))
        return Policy.joined(*members)


def _members(state: TrainState) -> list[TrainState]:
    return [replace(state, kin=()), *state.kin]


def _joined(states: Sequence[TrainState]) -> TrainState:
    return replace(states[0], kin=tuple(states[1:]))


def _following(state: TrainState, leader: TrainState) -> TrainState:
    networks = with_trunk(state.learner.networks, leader.learner.networks)
    return replace(state, learner=replace(state.learner, networks=networks))
