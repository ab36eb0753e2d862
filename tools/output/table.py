"""Tables for people."""

from collections.abc import Sequence

import click

from voxloom.tools.common import printable


def print_table(rows: Sequence[Sequence[object]], align: str) -> None:
    """The first row is the heading. `align` has "<" or ">" for each column; the last repeats."""
    texts = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    aligns = align.ljust(len(widths), align[-1])
    for number, row in enumerate(texts):
        cells = (f"{cell:{a}{width}}" for cell, a, width in zip(row, aligns, widths, strict=True))
        click.secho("  ".join(cells).rstrip(), dim=number == 0 or None)
