"""The compiled programs of a run, and the state that they pass along."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from ma2rl.backend import runtime
from ma2rl.backend.keys import Stream, key_data
from ma2rl.backend.placement import BY_ENV, BY_TIME_AND_ENV, SHARED, Placement, device_count
from ma2rl.core.agent_ids import with_ids
from ma2rl.core.settings import LearnSettings
from ma2rl.core.trees import host_zeros, stack, take
from ma2rl.core.types import Outcome, Rollout
from ma2rl.data.collector import RecordedCollector
from ma2rl.nn import Scaling
from ma2rl.nn.layers import parameter
from ma2rl.objectives.calibration import SETTLED, calibration_due, fitted
from ma2rl.objectives.groups import group_tasks, task_order
from ma2rl.objectives.review import Carry
from ma2rl.objectives.update import Learner, Report, initial_carry, initial_learner, update
from ma2rl.play.acting import Actor
from ma2rl.play.sources import open_collectors
from ma2rl.store import Policy
from ma2rl.training.breakout import Breakout, Weights
from ma2rl.training.job import FamilyJob
from ma2rl.training.opponent_pool import first_pool, next_opponent


class TrainState(eqx.Module):
    """All that a run needs to go on, besides its count of updates."""

    learner: Learner
    carries: tuple[Carry, ...]
    """By group."""
    slots: tuple[Any, ...]
    """By task, live and then recorded: see `Collector.blank_slots`."""
    pool: Actor | None = None
    """For self-play."""
    breakout: Breakout | None = None
    kin: tuple["TrainState", ...] = ()
    """Of the run's further families."""

    @property
    def weights(self) -> Weights:
        return self.learner.networks, self.learner.scaling


class Trainer:
    """Trains one family for several seeds. Its states have a leading seed axis, unless noted."""

    def __init__(self, job: FamilyJob, seeds: Sequence[int]) -> None:
        self._recipe, self._seeds, self._blueprint = job.recipe, seeds, job.blueprint
        recipe, run, sources = self._recipe, job.settings.run, job.sources
        envs, settings = list(job.envs.values()), recipe.settings
        self._self_play = run.self_play
        self._has_wins = np.array([each.has_wins for each in sources])
        self._breaks_out = (
            recipe.objective.breaks_out and self._has_wins.any() and not run.self_play
        )
        self._agents_per_learner = np.array(
            [1 if recipe.by_agent else each.size.agents for each in sources]
        )
        recorded = range(len(envs), len(sources))
        self._groups = group_tasks([each.size for each in sources], recorded, job.levelled)
        self.envs_per_task = settings.envs_per_task(len(sources))
        self.steps_per_update = len(sources) * self.envs_per_task * settings.horizon
        self.devices = device_count(settings, len(sources), run.devices)

        placement = Placement(self.devices, len(seeds))
        live, self._simulators = open_collectors(envs, self.envs_per_task, settings, placement, run)
        self._recorded = {
            task: RecordedCollector(each, settings, placement)
            for task, each in job.recorded.items()
        }
        self._collectors = [*live, *self._recorded.values()]
        self.saves_simulators = not self._simulators.envs
        self._episodes_lost = not self.saves_simulators
        self._update: Any = placement.program(
            functools.partial(update, self._groups, recipe),
            inputs=(SHARED, BY_ENV, BY_TIME_AND_ENV, SHARED, BY_ENV, BY_ENV, SHARED),
            outputs=(SHARED, BY_ENV, SHARED),
        )

    def initial_state(self, policy: Policy, value: float = 0.0) -> TrainState:
        """For one seed, without the seed axis. All but the policy starts afresh."""
        networks, envs, recipe = policy.networks, self.envs_per_task, self._recipe
        return TrainState(
            initial_learner(networks, policy.scaling, self._groups, recipe.settings, value),
            tuple(initial_carry(recipe, networks, group, envs) for group in self._groups),
            tuple(collector.blank_slots(policy.actor(), envs) for collector in self._collectors),
            first_pool(policy.actor(sample=True)) if self._self_play else None,
            Breakout.blank(len(self._collectors), (networks, policy.scaling))
            if self._breaks_out
            else None,
        )

    def compile(self, state: TrainState) -> None:
        """Compile each program while the next is traced. Afterwards none can compile again."""
        keys, actor = self._keys(Stream.UPDATE, 0), self._actor(state.learner, progress=0)
        with ThreadPoolExecutor(runtime.usable_cores()) as pool:
            compiling, rollouts, opponent = [], [], actor if self._self_play else None
            for collector, slots in zip(self._collectors, state.slots, strict=True):
                rollouts.append(collector.trace(actor, slots, keys, opponent).reporting({}))
                compiling.append(pool.submit(collector.compile))
            pay = self._pay(state.breakout, 0)
            inputs = rollouts, self._per_seed((0.0, 0.0)), keys, self._held(0, pay), pay
            lowered = self._update.lower(state.learner, state.carries, *inputs)
            self._update = lowered.compile()
            for each in compiling:
                each.result()

    def advance(
        self, state: TrainState, updates: int, total: int, *, fine_tuning: bool
    ) -> tuple[TrainState, Report, list[Outcome]]:
        """Collect a rollout from every task, and learn from them. `updates` were made before.

        On the host, it gives a report and each task's outcomes, but for those under held noise.
        """
        if self._episodes_lost:  # What a checkpoint carries is of episodes that no longer run.
            carries, fresh = host_zeros((state.carries, state.slots))
            state = dataclasses.replace(state, carries=carries, slots=fresh)
            self._episodes_lost = False
        learner, actor = state.learner, self._actor(state.learner, updates / total)
        pool, opponent = self._opponents(state, actor, updates)
        breakout = self._breakout(state, updates, total)
        pay = self._pay(breakout, updates)
        held = self._held(updates / total, pay)
        slots, rollouts = zip(
            *(
                collector(actor, own, self._keys(Stream.ROLLOUT, updates, task), held, opponent)
                for task, (collector, own) in enumerate(
                    zip(self._collectors, state.slots, strict=True)
                )
            ),
            strict=True,
        )
        if (due := calibration_due(updates, total)) and learner.scaling is not None:
            learner = dataclasses.replace(learner, scaling=self._calibrated(learner, rollouts))
        rates = learning_rates(self._recipe.settings, updates, total, fine_tuning=fine_tuning)
        learner, carries, report = self._update(
            learner,
            state.carries,
            [each.reporting({}) for each in rollouts],
            self._per_seed(rates),
            self._keys(Stream.UPDATE, updates),
            held,
            pay,
        )
        report, outcomes = jax.device_get((report, [each.outcome for each in rollouts]))
        if not due and report.misread.any():
            # Episodes run in step, so a schedule alone could miss one part of them for ever.
            scaling = self._calibrated(learner, rollouts, settled=updates > SETTLED * total)
            learner = dataclasses.replace(learner, scaling=scaling)
        breakout = breakout and breakout.after(report.tally, outcomes)
        if held.any():
            outcomes = take(outcomes, (slice(None), slice(None), ~held.any(0)))
        return TrainState(learner, carries, slots, pool, breakout), report, outcomes

    def held_out_losses(self, state: TrainState) -> dict[str, Float[np.ndarray, " seed"] | None]:
        """By recorded task."""
        actor, slots = self._actor(state.learner, progress=1), state.slots[-len(self._recorded) :]
        pairs = zip(self._recorded.items(), slots, strict=False)
        return {task: each.held_out_losses(actor, own) for (task, each), own in pairs}

    def close(self) -> None:
        """Stop any simulators."""
        self._simulators.close()

    def _actor(self, learner: Learner, progress: float) -> Actor:
        chance = self._recipe.objective.exploration(progress)
        exploration = None if chance is None else parameter(np.full(len(self._seeds), chance))
        layout, ids = self._blueprint.layout, self._blueprint.reads_ids
        return Actor(learner.networks.actor, learner.scaling, layout, True, exploration, ids)

    def _opponents(self, state: TrainState, actor: Actor, updates: int) -> tuple[Actor | None, ...]:
        """The next pool, and the opponent. Without self-play there are none."""
        if state.pool is None:
            return None, None
        both = state.pool, jax.device_get(actor)
        return stack(
            next_opponent(*take(both, index), seed, updates)
            for index, seed in enumerate(self._seeds)
        )

    def _breakout(self, state: TrainState, updates: int, total: int) -> Breakout | None:
        if state.breakout is None:
            return None
        spreads = np.concatenate([each.lesson for each in state.learner.histories], axis=-1)
        spreads, weights = spreads[:, task_order(self._groups)], state.weights
        return state.breakout.before(
            updates, total, spreads, self._has_wins, weights, self.envs_per_task
        )

    def _pay(self, breakout: Breakout | None, updates: int) -> np.ndarray | None:
        if breakout is None:
            return None
        return np.asarray(breakout.pay(updates) / self._agents_per_learner, np.float32)

    def _held(self, progress: float, pay: np.ndarray | None) -> Bool[np.ndarray, "seed env"]:
        """The environments whose noise stays the same through a rollout.

        Fresh noise soon frees agents from a deadlock that would trap greedy ones for good. Under
        held noise they stay in it, and learn its cost, though each action is as likely as before.
        """
        finishing = progress >= 1 - self._recipe.settings.held_noise
        odd = np.arange(self.envs_per_task) % 2 == 1
        breaking_out = np.zeros((len(self._seeds), 1), bool) if pay is None else pay > 0
        return np.asarray((finishing | breaking_out.any(-1, keepdims=True)) & odd)

    def _calibrated(
        self, learner: Learner, rollouts: Sequence[Rollout], *, settled: bool = False
    ) -> Scaling:
        scalings, seen = jax.device_get((learner.scaling, [each.observation for each in rollouts]))
        if self._blueprint.reads_ids:
            seen = list(map(with_ids, seen))
        layout = self._blueprint.network_layout
        return stack(
            fitted(take(scalings, seed), layout, take(seen, seed), settled=settled)
            for seed in range(len(self._seeds))
        )

    def _keys(self, stream: Stream, *path: int) -> np.ndarray:
        count = self.envs_per_task
        return np.stack([key_data(s, stream, *path, count=count) for s in self._seeds])

    def _per_seed(self, rates: tuple[float, float]) -> np.ndarray:
        return np.tile(np.array(rates, np.float32), (len(self._seeds), 1))


def learning_rates(
    settings: LearnSettings, updates: int, total: int, *, fine_tuning: bool
) -> tuple[float, float]:
    """The actor's and the critic's, falling linearly over a run of `total` updates.

    A critic from another task misjudges this one at first, so the actor waits for it.
    """
    rate = settings.learning_rate * (1 - (1 - settings.final_rate) * updates / total)
    if fine_tuning and updates < settings.warmup_updates:
        return rate * (updates + 1) / settings.warmup_updates, rate
    return rate, rate
