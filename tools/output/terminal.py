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

    def show(self, *parts: str | Styled | Bar) -> None:
        """Draw these side by side. Bars shrink to fit."""
        from rich.console import Console, RenderableType
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        line, cells = Table.grid(padding=(0, 2)), list[RenderableType]()
        for part in parts:
            if isinstance(part, Bar):
                line.add_column(max_width=_BAR)
                colour = part.colour
                cells += [ProgressBar(1, part.share, complete_style=colour, finished_style=colour)]
            else:
                line.add_column(no_wrap=True)
                text, style = part if isinstance(part, Styled) else (part, "")
                cells += [Text(printable(text), style)]
        line.add_row(*cells)
        self._live = self._live or Live(
            console=Console(stderr=True),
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
