"""One line of live status on standard error, when that is a terminal, and printing above it."""

import os
import sys
import time
from typing import Any, NamedTuple

import click

from voxloom.engine.storage import writing_to
from voxloom.stream.texts import printable
from voxloom.tools.common import ERASE_LINE

_PERIOD = 0.1  # seconds between drawings
_BAR = 24  # columns, where there is room


class Bar(NamedTuple):
    share: float
    colour: str = "cyan"


class Styled(NamedTuple):
    text: str
    style: str  # in rich's words, such as "bold red"


class Tail(NamedTuple):
    """Text that takes the room left over, and loses its beginning if that is too little."""

    text: str

    def fitted(self, columns: int) -> str:
        from rich.cells import cell_len

        whole = printable(self.text)
        if cell_len(whole) <= columns:
            return whole
        text = whole[-columns:]
        while text and cell_len(text) + 3 > columns:
            text = text[1:]
        return "..." + text


class StatusLine:
    drawn = False  # whether one is on the screen

    def __init__(self, delay: float = 0.0) -> None:
        """For the first `delay` seconds nothing is due, so a quick job never imports rich."""
        terminal = sys.stderr is not None and sys.stderr.isatty()
        self.enabled = terminal and os.environ.get("TERM") != "dumb"
        self._next = time.monotonic() + delay

    @property
    def due(self) -> bool:
        return self.enabled and time.monotonic() >= self._next

    def show(self, *parts: str | Styled | Bar | Tail) -> None:
        """Draw these side by side. Bars shrink to fit."""
        from rich.console import Console, RenderableType
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        console = Console(stderr=True)
        line, cells = Table.grid(padding=(0, 2)), list[RenderableType]()
        bar = _BAR // 3 if isinstance(parts[-1], Tail) else _BAR
        for part in parts:
            if isinstance(part, Tail):
                used = sum(2 + (x.cell_len if isinstance(x, Text) else bar) for x in cells)
                line.add_column(no_wrap=True)
                cells += [Text(part.fitted(max(console.width - used - 1, 8)), "bold")]
            elif isinstance(part, Bar):
                line.add_column(max_width=bar)
                colour = part.colour
                cells += [ProgressBar(1, part.share, complete_style=colour, finished_style=colour)]
            else:
                line.add_column(no_wrap=True)
                text, style = part if isinstance(part, Styled) else (part, "")
                cells += [Text(printable(text), style)]
        line.add_row(*cells)
        with console.capture() as captured:
            console.print(line)
        click.echo(ERASE_LINE + captured.get().removesuffix("\n"), nl=False, err=True, color=True)
        StatusLine.drawn, self._next = True, time.monotonic() + _PERIOD

    @staticmethod
    def clear() -> None:
        if StatusLine.drawn:
            StatusLine.drawn = False
            click.echo(ERASE_LINE, nl=False, err=True, color=True)


def echo(line: str | bytes, err: bool = False, **style: Any) -> None:
    """Print a line of results at once, in the place of any status line on the same screen."""
    if StatusLine.drawn and (err or sys.stdout.isatty()):
        StatusLine.clear()
    with writing_to("standard output"):
        click.echo(click.style(line, **style) if style else line, err=err)


def clock(seconds: float) -> str:
    minutes, whole = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole:02}" if hours else f"{minutes}:{whole:02}"
