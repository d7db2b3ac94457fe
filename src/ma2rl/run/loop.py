"""The outer loop of training: the only Python that runs between updates."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ma2rl import runtime
from ma2rl.envs import make_env
from ma2rl.errors import InputError, TrainingError
from ma2rl.policy import Blueprint, Policy, load_policy
from ma2rl.rollout.acting import ActorPlayer
from ma2rl.run.folder import Position, RunFolder
from ma2rl.run.metrics import evaluation_metrics, update_metrics
from ma2rl.run.scoring import make_evaluator
from ma2rl.run.trainer import Trainer, TrainState, learning_rates
from ma2rl.settings import Settings
from ma2rl.trees import take

EnvMaker = Callable[[str], Any]


class Watcher:
    """Hears how a run is going. This one ignores it all."""

    def note(self, message: str) -> None:
        pass

    def updated(self, metrics: dict[str, Any], total_steps: int) -> None:
        """Called after each update, with the first seed's new line of metrics."""


@dataclasses.dataclass(frozen=True)
class Run:
    """One seed's settings and folder."""

    settings: Settings
    folder: RunFolder


def train(
    settings: Settings, folders: dict[int, Path], watcher: Watcher, make_env: EnvMaker = make_env
) -> None:
    """Start, resume or extend a run for each seed in `folders`, all in one compiled program."""
    started = time.monotonic()
    runtime.prepare()
    runs = [
        Run(
            dataclasses.replace(settings, run=dataclasses.replace(settings.run, seed=seed)),
            RunFolder(path),
        )
        for seed, path in folders.items()
    ]
    for run in runs:
        run.folder.check_accepts(run.settings)
    unfinished = [run for run in runs if run.folder.position().steps < settings.run.steps]
    for run in runs:
        if run not in unfinished:
            watcher.note(f"{run.folder.path} is already finished. Raise --steps to extend it.")
    if not unfinished:
        return

    job = Job(settings, watcher, make_env)
    with contextlib.closing(job), contextlib.ExitStack() as locks:
        # Seeds share a program only while they are in step, which a crash can undo.
        cohorts: dict[int, list[Run]] = {}
        for run in unfinished:
            locks.enter_context(run.folder.locked())
            run.folder.check_accepts(run.settings)  # Another process may have got in first.
            cohorts.setdefault(run.folder.position().updates, []).append(run)
        for cohort in cohorts.values():
            job.train(cohort, started)
            started = time.monotonic()


class Job:
    """Tasks and a blueprint that are known to fit together. Making one writes nothing."""

    def __init__(self, settings: Settings, watcher: Watcher, make_env: EnvMaker) -> None:
        run = settings.run
        self._settings, self._watcher = settings, watcher
        envs = {task: make_env(task) for task in dict.fromkeys((*run.tasks, *run.eval_tasks))}
        first = envs[run.tasks[0]]
        for task, env in envs.items():
            if env.layout.family != first.layout.family:
                raise InputError(
                    f"{run.tasks[0]} and {task} are of different families. Their rows and "
                    "actions differ, so one policy cannot play both."
                )
        self._source = load_policy(run.init_from) if run.init_from else None
        self._blueprint = (
            self._source.blueprint
            if self._source
            else Blueprint(run.algo, settings.model, first.layout, first.size)
        )
        for task, env in envs.items():
            self._blueprint.check_fits(task, env.layout, env.size)
        self._envs = {task: envs[task] for task in run.tasks}
        self._evaluators = [make_evaluator(envs[task], run) for task in run.eval_tasks]

    def close(self) -> None:
        for evaluator in self._evaluators:
            evaluator.close()

    def train(self, runs: Sequence[Run], started: float) -> None:
        """Take runs that stand at the same update to their end."""
        settings = self._settings
        seeds = [run.settings.run.seed for run in runs]
        trainer = Trainer(list(self._envs.values()), settings.learn, seeds, settings.run)
        with contextlib.closing(trainer):
            self._run(trainer, runs, started)

    def _run(self, trainer: Trainer, runs: Sequence[Run], started: float) -> None:
        settings = self._settings
        position = runs[0].folder.position()
        started -= position.seconds
        state = self._begin(trainer, runs, position)
        trainer.compile(state)

        if position.updates == 0 and self._evaluators:
            for index, run in enumerate(runs):
                scores = self._evaluate(run, state, index)
                seconds = round(time.monotonic() - started, 3)
                run.folder.log({"steps": 0, "seconds": seconds, "eval": scores})

        total = math.ceil(settings.run.steps / trainer.steps_per_update)
        saved = time.monotonic()
        for made in range(position.updates, total):
            began = time.monotonic()
            rates = learning_rates(settings.learn, made, total, fine_tuning=bool(self._source))
            state, report = trainer.advance(state, made, rates)
            report = jax.device_get(report)
            rate = trainer.steps_per_update / (time.monotonic() - began)
            steps = (made + 1) * trainer.steps_per_update
            _check_finite(report, steps)

            count = settings.run.eval_count
            evaluate = self._evaluators and (made + 1) * count // total > made * count // total
            for index, run in enumerate(runs):
                line = update_metrics(take(report, index), self._envs, trainer.envs_per_task)
                if evaluate:
                    line["eval"] = self._evaluate(run, state, index)
                seconds = round(time.monotonic() - started, 3)
                line = {"steps": steps, "seconds": seconds, "steps_per_second": round(rate)} | line
                run.folder.log(line)
                if index == 0:
                    self._watcher.updated(line, total * trainer.steps_per_update)

            if made + 1 == total or time.monotonic() - saved >= settings.run.checkpoint_seconds:
                self._save(runs, state, Position(made + 1, steps, seconds, trainer.devices))
                saved = time.monotonic()

    def _begin(self, trainer: Trainer, runs: Sequence[Run], position: Position) -> TrainState:
        states = []
        for run in runs:
            policy = self._source or Policy.untrained(self._blueprint, run.settings.run.seed)
            state = trainer.initial_state(policy)
            if position.updates:
                state = run.folder.restore(state)
                self._watcher.note(f"Resuming {run.folder.path} at step {position.steps:,}.")
            run.folder.begin(run.settings, position)
            states.append(state)
        if position.updates and position.devices != trainer.devices:
            self._watcher.note(
                f"The run had {position.devices} devices and now has {trainer.devices}, "
                "so it will not match an unbroken run bit for bit."
            )
        if position.updates and not trainer.saves_simulators:
            self._watcher.note(
                "A host simulator's state cannot be saved, so its episodes start afresh and the "
                "run will not match an unbroken one bit for bit."
            )
        return jax.tree.map(lambda *leaves: np.stack(leaves), *states)

    def _evaluate(self, run: Run, state: TrainState, index: int) -> dict[str, Any]:
        player = ActorPlayer(take(jax.device_get(state.learner.networks.actor), index))
        settings = run.settings.run
        results = [each(player, settings.eval_episodes, settings.seed) for each in self._evaluators]
        return evaluation_metrics(settings.eval_tasks, results)

    def _save(self, runs: Sequence[Run], state: TrainState, position: Position) -> None:
        state = jax.device_get(state)
        for index, run in enumerate(runs):
            own = take(state, index)
            policy = Policy(self._blueprint, own.learner.networks, own.learner.normaliser)
            run.folder.save(policy, own, position)


def _check_finite(report: Any, steps: int) -> None:
    broken = [name for name, value in report.metrics.items() if not np.isfinite(value).all()]
    if broken:
        raise TrainingError(
            f"At step {steps:,}, these are not finite: {', '.join(broken)}. The last checkpoint "
            "is intact. Check the task's rewards and rows, or lower learning_rate."
        )
