"""Tables for people."""

import sys
from collections.abc import Sequence

import click

from voxloom.stream.texts import printable


def print_table(rows: Sequence[Sequence[object]], align: str) -> None:
    """The first row is the heading. `align` has "<" or ">" for each column; the last repeats."""
    from rich.console import Console  # late, as most runs print no table
    from rich.table import Table
    from rich.text import Text

    heading, *body = ([Text(printable(str(cell))) for cell in row] for row in rows)
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title, side in zip(heading, align.ljust(len(heading), align[-1]), strict=False):
        table.add_column(title, justify="left" if side == "<" else "right", overflow="fold")
    for row in body:
        table.add_row(*row)
    # A terminal gets long cells folded to its width. A program gets a line for each row.
    console = Console() if sys.stdout.isatty() else Console(width=sys.maxsize)
    with console.capture() as drawn:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in drawn.get().splitlines()))
