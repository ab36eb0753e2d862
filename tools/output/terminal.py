"""One line of live status on standard error, when that is a terminal."""

import os
import sys
import time
from typing import TYPE_CHECKING, NamedTuple

from voxloom.tools.common import printable

if TYPE_CHECKING:
    from rich.live import Live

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
    def __init__(self, delay: float = 0.0) -> None:
        """For the first `delay` seconds nothing is due, so a quick job never imports rich."""
        terminal = sys.stderr is not None and sys.stderr.isatty()
        self.enabled = terminal and os.environ.get("TERM") != "dumb"
        self._next = time.monotonic() + delay
        self._live: Live | None = None

    @property
    def due(self) -> bool:
        return self.enabled and time.monotonic() >= self._next

    def show(self, *parts: str | Styled | Bar | Tail) -> None:
        """Draw these side by side. Bars shrink to fit."""
        from rich.console import Console, RenderableType
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        console = self._live.console if self._live else Console(stderr=True)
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
        self._live = self._live or Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        self._live.console.show_cursor()  # a process that is killed would leave it hidden
        self._live.update(line, refresh=True)
        self._next = time.monotonic() + _PERIOD

    def clear(self) -> None:
        if self._live:
            self._live.stop()


def clock(seconds: float) -> str:
    minutes, whole = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole:02}" if hours else f"{minutes}:{whole:02}"
