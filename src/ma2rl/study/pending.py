"""What is left to do in a study's folder, and every reason why it could not be done."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ma2rl.envs import make_env
from ma2rl.errors import InputError
from ma2rl.policy import POLICY_FILE, load_policy
from ma2rl.policy.file import read_blueprint
from ma2rl.run.config import CONFIG_FILE, located, with_run
from ma2rl.run.folder import METRICS_FILE, RunFolder
from ma2rl.run.job import Job
from ma2rl.settings import Settings
from ma2rl.study.plan import PLAN_FILE, PlannedRun, read_plan


@dataclass(frozen=True)
class PendingRun:
    folder: Path
    """Within the study's."""
    settings: Settings
    """With the path of its source in `init_from`."""
    waits_for: Path | None
    """The folder of a run that must finish first."""


def find_pending(runs: Sequence[PlannedRun], out: Path, *, check_memory: bool) -> list[PendingRun]:
    """The unfinished runs. Changes nothing."""
    top = RunFolder(out)
    if top.holds(CONFIG_FILE) and top.holds(METRICS_FILE):
        raise InputError(f"{out} holds a single run. Choose another --out for a study.")
    if top.holds(PLAN_FILE):
        read_plan(out)  # Refuses a file that is not ours to replace.

    by_folder = {run.folder: run for run in runs}
    unfinished = {}
    for run in runs:
        folder, settings = RunFolder(out / run.folder), _with_source(run, out)
        folder.check_accepts(settings)
        if run.source_folder and folder.holds(POLICY_FILE):
            _check_source_stays(by_folder[run.source_folder], run, out)
        if not folder.is_finished(settings):
            folder.position()  # Refuses a damaged checkpoint.
            unfinished[run.folder] = settings

    envs = functools.cache(make_env)
    jobs: dict[tuple[str, str], Job] = {}

    def job_of(run: PlannedRun) -> Job:
        """Seeds share a job. A fine-tune's has its source's blueprint, trained yet or not."""
        if (key := (run.algo, run.experiment)) not in jobs:
            if RunFolder(out / run.folder).holds(POLICY_FILE):
                blueprint = read_blueprint(out / run.folder)
            elif run.source_folder:
                blueprint = job_of(by_folder[run.source_folder]).blueprint
            else:
                outside = run.settings.run.init_from
                blueprint = load_policy(outside).blueprint if outside else None
            with located(f"the experiment {run.experiment!r}, with {run.algo}"):
                jobs[key] = Job.checked(run.settings, envs, blueprint)
                if check_memory:
                    jobs[key].check_memory()
        return jobs[key]

    pending = []
    for name, settings in unfinished.items():
        run = by_folder[name]
        job_of(run)
        waits = run.source_folder in unfinished and not RunFolder(out / name).holds(POLICY_FILE)
        pending.append(PendingRun(name, settings, run.source_folder if waits else None))
    return pending


def _with_source(run: PlannedRun, out: Path) -> Settings:
    """A run that began before the study's folder moved keeps the path that it recorded."""
    if run.source_folder is None:
        return run.settings
    folder, tail = RunFolder(out / run.folder), run.source_folder.parts
    stored = folder.settings()
    if stored and Path(stored.run.init_from).parts[-len(tail) :] == tail:
        return with_run(run.settings, init_from=stored.run.init_from)
    return with_run(run.settings, init_from=str(out / run.source_folder))


def _check_source_stays(source: PlannedRun, tuned: PlannedRun, out: Path) -> None:
    stored = RunFolder(out / source.folder).settings()
    if stored and stored.run.steps < source.settings.run.steps:
        raise InputError(
            f"{source.experiment!r} cannot be extended: {out / tuned.folder} was fine-tuned from "
            f"it at {stored.run.steps:,} steps. Delete the runs of {tuned.experiment!r} to have "
            "them trained again, or add a longer experiment."
        )
