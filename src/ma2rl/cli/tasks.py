"""`ma2rl tasks`."""

from dataclasses import dataclass

from ma2rl.cli.tables import print_table


@dataclass(frozen=True)
class Tasks:
    """List the kinds of task, with their options."""

    def run(self) -> None:
        from ma2rl.envs import families

        rows = [example for family in families().values() for example in family.examples.items()]
        print_table(("task", "meaning"), rows, numeric=False)
