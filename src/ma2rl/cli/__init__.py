"""The `ma2rl` command. Results go to standard output, and progress to standard error.

Each command imports JAX only once it runs, which keeps `--help` quick.
"""

import atexit
import gc
import sys
from collections.abc import Sequence

from ma2rl.cli.streams import only_results
from ma2rl.core.errors import InputError, TrainingError
from ma2rl.training.signals import reliable_interrupt


def main(arguments: Sequence[str] | None = None) -> None:
    alone = "jax" not in sys.modules  # Or else a program has called this.
    atexit.register(gc.freeze)  # Or Python's exit walks all of JAX's objects, several times.
    # Importing and tracing make many objects and little garbage, so collect less often.
    gc.set_threshold(100_000)
    try:
        with reliable_interrupt():
            from ma2rl.cli.commands import parse  # Here, since Ctrl-C may come as it loads.

            command = parse(sys.argv[1:] if arguments is None else arguments)
            # A program that calls this goes on, and gets its streams back.
            with only_results(until_exit=alone and arguments is None):
                command.run()
    except (InputError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
