"""Train by self-play alone, then play both of SMAX's scripts and the run's own earlier policies.

python benchmarks/self_play.py --seed 0
"""

from pathlib import Path

import tyro

import ma2rl
from ma2rl.core.fields import parse_count
from ma2rl.training.callbacks import Update

STAGES = 4
OWN_EPISODES = 1000


def main(
    task: str = "smax:smacv2_5_units",
    steps: str = "2M",
    seed: int = 0,
    episodes: int = 10_000,
    out: Path = Path("runs/self-play"),
) -> None:
    """The same command resumes."""
    total, run = parse_count("steps", steps), out / f"seed-{seed}"
    earlier = {
        total * stage // STAGES: out / f"seed-{seed}-stage-{stage}.safetensors"
        for stage in range(1, STAGES)
    }

    def keep(update: Update) -> None:
        for due, path in earlier.items():
            if update.steps >= due and not path.exists():
                update.policy.save(path)

    policy = ma2rl.train(task, opponent="self", steps=total, seed=seed, out=run, callback=keep)
    for score in ma2rl.evaluate(policy, [task, f"{task},enemy=hunter"], episodes, sample=False):
        print(f"{score.task}: {score.win_rate:.1%}")
    # An opponent samples, so the policy does too. Against itself it shows what level is.
    for due, path in (*earlier.items(), (total, run)):
        (score,) = ma2rl.evaluate(policy, task, OWN_EPISODES, opponent=path, sample=True)
        print(f"its own policy at step {due:,}: {score.win_rate:.1%}")


if __name__ == "__main__":
    tyro.cli(main)
