"""One line of live status on standard error, when that is a terminal."""

import os
import sys
import time

import click

from voxloom.tools.common import ERASE_LINE

_PERIOD = 0.05  # seconds between drawings


class StatusLine:
    def __init__(self, delay: float = 0.0) -> None:
        """Nothing is drawn for the first `delay` seconds, so that quick jobs do not flicker."""
        terminal = sys.stderr is not None and sys.stderr.isatty()
        self.enabled = terminal and os.environ.get("TERM") != "dumb"
        self._next = time.monotonic() + delay
        self._drawn = False

    @property
    def due(self) -> bool:
        return self.enabled and time.monotonic() >= self._next

    @property
    def width(self) -> int:
        """The columns that can be filled without wrapping."""
        return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1

    def show(self, text: str) -> None:
        # With wrapping off, text that is too long cannot leave a line behind.
        click.echo(f"{ERASE_LINE}\x1b[?7l{text}\x1b[?7h", nl=False, err=True)
        self._next = time.monotonic() + _PERIOD
        self._drawn = True

    def clear(self) -> None:
        if self._drawn:
            click.echo(ERASE_LINE, nl=False, err=True)
            self._drawn = False


def clock(seconds: float) -> str:
    minutes, whole = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole:02}" if hours else f"{minutes}:{whole:02}"
