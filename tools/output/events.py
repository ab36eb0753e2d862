"""Events on standard output or in a file, in the formats that people and other programs read."""

import csv
import io
import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import BinaryIO

import click

from voxloom.engine.storage import writing_to
from voxloom.stream import Event
from voxloom.tools.common import Command, printable
from voxloom.tools.inputs.ids import token


class Printer:
    """Prints the events of one source after another. This one prints nothing."""

    def __init__(self, subject: str | None, several: bool, file: BinaryIO | None = None) -> None:
        self._file = file  # None is standard output
        self.on_terminal = file is None and sys.stdout.isatty()
        self.subject = subject  # what the model finds, such as "speech"; None if it has no events
        self.several = several  # whether there is more than one stream

    def begin(self, title: str, ids: Sequence[str]) -> None:
        """A source is open, with these streams."""

    def event(self, id: str, event: Event) -> None:
        pass

    def end(self, seconds: float, whole: bool) -> None:
        """The source has ended after so long, or has failed."""

    def _write(self, line: str) -> None:
        """In UTF-8 whatever the locale, and at once if a reader may be waiting on live audio."""
        data = line.encode("utf-8", "backslashreplace")
        if self._file:
            self._file.write(data + b"\n")
            return
        with writing_to("standard output"):
            click.echo(data)

    def _show(self, line: str = "", bold: bool | None = None, dim: bool | None = None) -> None:
        """For a person: in the terminal's own encoding, with escapes for what that lacks."""
        if self._file:
            self._write(line)
            return
        encoding = sys.stdout.encoding
        text = line.encode(encoding, "backslashreplace").decode(encoding)
        with writing_to("standard output"):
            click.secho(text, bold=bold, dim=dim)


def _span(event: Event) -> tuple[float, float]:
    return event.start, event.start if event.end is None else event.end


def _label(event: Event) -> str:
    return event.label or event.type


class Jsonl(Printer):
    def event(self, id: str, event: Event) -> None:
        fields = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in event.as_dict().items()
        }
        self._write(json.dumps({"id": id, **fields}))


class Csv(Printer):
    def __init__(self, subject: str | None, several: bool, file: BinaryIO | None = None) -> None:
        super().__init__(subject, several, file)
        self._row("id", "type", "start", "end", "label", "score")

    def event(self, id: str, event: Event) -> None:
        self._row(id, event.type, event.start, event.end, event.label, event.score)

    def _row(self, *cells: str | float | None) -> None:
        line = io.StringIO()
        csv.writer(line).writerow(_as_text(c) if isinstance(c, str) else c for c in cells)
        self._write(line.getvalue().removesuffix("\r\n"))


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from taking a cell for a formula. Dropping one leading ' undoes it."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@", "'")) else cell


class Rttm(Printer):
    def event(self, id: str, event: Event) -> None:
        start, end = (round(time, 3) for time in _span(event))
        score = "<NA>" if event.score is None else f"{event.score:.3f}"
        times = f"{start:.3f} {end - start:.3f}"
        self._write(f"SPEAKER {token(id)} 1 {times} <NA> <NA> {token(_label(event))} {score} <NA>")


class Audacity(Printer):
    def event(self, id: str, event: Event) -> None:
        start, end = _span(event)
        label = f"{id}: {_label(event)}" if self.several else _label(event)
        self._write(f"{start:.6f}\t{end:.6f}\t{printable(label)}")


class Table(Printer):
    """A heading, rows and a summary for each source. Rows are printed as they are found."""

    _started = False

    def begin(self, title: str, ids: Sequence[str]) -> None:
        if self._started:
            self._show()
        self._started = True
        self._channels = {id: channel for channel, id in enumerate(ids)}
        self._counts = Counter[str]()
        self._spoken = defaultdict[str, float](float)
        self._show(printable(title), bold=True)

    def event(self, id: str, event: Event) -> None:
        score = "" if event.score is None else f"{event.score:.3f}"
        if not self._counts:
            heading = self._row("channel", "start", "end", "length", score and "score", "event")
            self._show(heading, dim=True)
        start, end = _span(event)
        times = (f"{seconds:.3f}" for seconds in (start, end, end - start))
        self._show(self._row(str(self._channels[id]), *times, score, printable(_label(event))))
        self._counts[id] += 1
        self._spoken[id] += end - start

    def _row(self, channel: str, *cells: str) -> str:
        *numbers, label = (channel, *cells) if len(self._channels) > 1 else cells
        return "".join(f" {number:>9}" for number in numbers if number) + "  " + label

    def end(self, seconds: float, whole: bool) -> None:
        for id, channel in self._channels.items():
            prefix = f"channel {channel}: " if len(self._channels) > 1 else ""
            suffix = "" if whole else ", then an error"
            self._show(f"  {prefix}{self._summary(id, seconds)}{suffix}")

    def _summary(self, id: str, seconds: float) -> str:
        count, spoken, length = self._counts[id], self._spoken[id], f"{seconds:.2f} s"
        plural = "s" * (count != 1)
        if self.subject is None:
            return f"{length} processed"
        if not count:
            return f"no {self.subject} in {length}"
        if self.subject != "speech":
            return f"{count:,} event{plural} in {length}"
        share = spoken / seconds
        return f"{count:,} segment{plural}, {spoken:.2f} s of speech in {length} ({share:.0%})"


FORMATS: dict[str, type[Printer]] = {
    "table": Table,
    "jsonl": Jsonl,
    "csv": Csv,
    "rttm": Rttm,
    "audacity": Audacity,
}


def format_option(default: str) -> Callable[[Command], Command]:
    """`default` is for the help: the command is given None, and chooses."""
    text = f"How events are printed.  [default: {default}]"
    return click.option("-f", "--format", "style", type=click.Choice(list(FORMATS)), help=text)
