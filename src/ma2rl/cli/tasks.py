"""`ma2rl tasks`."""

from dataclasses import dataclass

from ma2rl.cli.tables import print_table

OWN_TASKS = {
    "envs/rescue.py:make,n=4": "your own: the PettingZoo or JAX environment that make(n=4) returns",
    "my_pkg.envs:make,n=4": "the same, from a module; try either with `ma2rl check-env`",
}


@dataclass(frozen=True)
class Tasks:
    """List the kinds of task, with their options."""

    def run(self) -> None:
        from ma2rl.envs import families

        rows = [example for family in families().values() for example in family.examples.items()]
        print_table(("task", "meaning"), [*rows, *OWN_TASKS.items()], numeric=False)
