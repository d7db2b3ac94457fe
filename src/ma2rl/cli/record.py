"""`ma2rl record`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from ma2rl.cli.modes import ModeFlags
from ma2rl.cli.plug_ins import PlugInFlags
from ma2rl.cli.simulators import SimulatorFlags
from ma2rl.cli.streams import print
from ma2rl.core.fields import parse_count, parse_share
from ma2rl.core.paths import user_path
from ma2rl.core.settings import MAX_EPISODES, MAX_SEED


@dataclass(frozen=True)
class Record:
    """Write a policy's episodes, for `train --data`. The same command resumes a recording."""

    policy: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="POLICY")]
    """A run folder, a .safetensors file, pretrained:NAME, scripted:NAME or file.py:function."""
    tasks: Annotated[tuple[str, ...], tyro.conf.arg(metavar="TASK...")]
    """Tasks of one family."""
    out: Annotated[Path, tyro.conf.arg(metavar="DIR")]
    """The episodes join any that are there."""
    mode: ModeFlags
    simulators: SimulatorFlags
    plug_in: PlugInFlags
    episodes: Annotated[str, tyro.conf.arg(metavar="N")] = "2000"
    """Episodes for each task."""
    seed: Annotated[str, tyro.conf.arg(metavar="N")] = "1"
    """`eval` plays the same episodes with the same seed, so its default is another."""
    noise: Annotated[str, tyro.conf.arg(metavar="X")] = "0"
    """Chance that a random action is played in place of the one that is written."""

    def run(self) -> None:
        episodes = parse_count("episodes", self.episodes, low=1, high=MAX_EPISODES)
        sample = self.mode.samples()
        seed = parse_count("seed", self.seed, high=MAX_SEED)
        noise = parse_share("noise", self.noise)
        run, out = self.simulators.settings(), user_path(self.out)

        from ma2rl.backend import runtime
        from ma2rl.training.progress import progress_bar
        from ma2rl.training.record import record

        runtime.prepare()
        how: Any = {"episodes": episodes, "seed": seed, "sample": sample, "run": run}
        with progress_bar("recording") as watcher:
            self.plug_in.find()
            record(self.policy, self.tasks, out, watcher, noise=noise, **how)
        print(out)
