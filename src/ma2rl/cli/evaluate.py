"""`ma2rl eval`."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated

import tyro

from ma2rl.cli.tables import print_table
from ma2rl.errors import InputError
from ma2rl.settings import MAX_EPISODES, MAX_SEED, parse_count


@dataclass(frozen=True)
class Eval:
    """Score a policy on tasks of any size."""

    policy: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="POLICY")]
    """A run folder, a .safetensors file, or scripted:random, scripted:nearest, scripted:greedy."""
    tasks: Annotated[tuple[str, ...], tyro.conf.arg(metavar="TASK...")]
    """Tasks of the policy's family."""
    episodes: Annotated[str, tyro.conf.arg(metavar="N")] = "256"
    """Episodes for each task."""
    seed: Annotated[str, tyro.conf.arg(metavar="N")] = "0"
    """Every policy meets the same episodes under one seed."""
    sample: bool = False
    """Sample actions and latents, as in training, in place of acting greedily."""
    json: bool = False
    """Print a JSON list with an object for each task."""

    def run(self) -> None:
        episodes = parse_count("episodes", self.episodes, low=1, high=MAX_EPISODES)
        seed = parse_count("seed", self.seed, high=MAX_SEED)
        if not self.tasks:
            raise InputError("Name a task to play, as in --tasks spread:3. See `ma2rl tasks`.")

        from ma2rl import runtime
        from ma2rl.run.scoring import score

        runtime.prepare()
        scores = score(self.policy, self.tasks, episodes=episodes, seed=seed, sample=self.sample)
        if self.json:
            print(json.dumps([asdict(each) for each in scores], indent=2))
            return
        mode = "sampled" if self.sample else "greedy"
        rows = [
            (
                each.task,
                f"{each.episodes:,}",
                f"{each.return_mean:.2f}",
                "-" if each.return_ci95 is None else f"{each.return_ci95:.2f}",
                "-" if each.win_rate is None else f"{each.win_rate:.1%}",
            )
            for each in scores
        ]
        print_table(("task", "episodes", f"{mode} return", "± 95%", "wins"), rows, numeric=True)
