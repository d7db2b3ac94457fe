"""The `ma2rl` command. Results go to standard output, and progress to standard error.

Each command imports JAX only once it runs, which keeps `--help` quick.
"""

import gc
import sys
from collections.abc import Sequence
from typing import Any

import tyro

from ma2rl.cli.check_env import CheckEnv
from ma2rl.cli.evaluate import Eval
from ma2rl.cli.export import Export
from ma2rl.cli.replay import Replay
from ma2rl.cli.report import Report
from ma2rl.cli.sweep import Sweep
from ma2rl.cli.tasks import Tasks
from ma2rl.cli.train import Train
from ma2rl.errors import InputError, TrainingError

COMMANDS: dict[str, Any] = {
    "train": Train,
    "eval": Eval,
    "tasks": Tasks,
    "check-env": CheckEnv,
    "sweep": Sweep,
    "report": Report,
    "replay": Replay,
    "export": Export,
}


def main(arguments: Sequence[str] | None = None) -> None:
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="ma2rl",
        description="Train a cooperative team once, and run the same policy on teams of any size.",
        args=arguments,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff),
    )
    # Importing and tracing make many objects and little garbage, so collect less often.
    gc.set_threshold(100_000)
    try:
        command.run()
    except (InputError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
