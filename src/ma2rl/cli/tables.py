"""Tables on standard output."""

from collections.abc import Iterable, Sequence

from ma2rl.cli.streams import results


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: bool) -> None:
    """The first column is names. The others align right if `numeric`."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        justify = "right" if numeric and index else "left"
        table.add_column(Text(title), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*map(Text, row))  # As Text, a name is never read as markup.
    Console(file=results()).print(table)
