"""Where a job's results go. Each sink is given one input after another, in order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from voxloom.stream.corpus.entries import Begin, Clip, End, Entry, Notice, Update
from voxloom.stream.corpus.job import Input, stream_ids
from voxloom.stream.corpus.run import Job
from voxloom.stream.outputs import discard, open_addition, open_output
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.output.archives import Target, open_archive
from voxloom.tools.output.events import Printer
from voxloom.tools.output.ordering import EventOrder


@dataclass(frozen=True)
class Started:
    """An input that could be opened."""

    input: Input
    rate: int
    ids: list[str]  # of its streams
    files: ExitStack  # its own outputs, which are discarded if it fails
    done: bool  # whether an earlier run did it, so that edits to its files stay
    recalled: bool  # whether its own files are all there, and it was not scored again


class Sink:
    def open(self, stack: ExitStack) -> None:
        """The job starts. `stack` closes with it."""

    def begin(self, started: Started) -> None:
        """An input starts."""

    def take(self, entry: Update) -> None:
        """One of its streams has more events or scores."""

    def clip(self, clip: Clip) -> None:
        """One of its clips has been written."""

    def end(self, end: End) -> None:
        """It has ended, or failed."""


def deliver(
    job: Job, each: Input, entries: Iterable[Entry], sinks: Sequence[Sink], recalled: bool = False
) -> str | None:
    """Give the sinks an input's entries. Returns its error, if it failed."""
    begun: Sequence[Sink] = ()
    error: str | None = None
    with ExitStack() as files:
        for entry in entries:
            match entry:
                case Begin(_, rate, streams):
                    begun, ids = sinks, stream_ids(each.id, streams, job.settings.channel)
                    for sink in sinks:
                        sink.begin(Started(each, rate, ids, files, each.id in job.done, recalled))
                case Update():
                    for sink in sinks:
                        sink.take(entry)
                case Clip():
                    for sink in sinks:
                        sink.clip(entry)
                case Notice(text):
                    report("warning", printable(text))
                case End(_, error):
                    for sink in begun:
                        sink.end(entry)
        if error:
            discard(files)
    return error


@dataclass
class Printing(Sink):
    """Prints events to each id's file if there are `documents`, else to `path` or the screen."""

    printer: Callable[[BinaryIO | None], Printer]
    path: Path | None
    documents: Mapping[str, Path]
    edited: Mapping[Path, set[str]]  # files that are only added to, and the ids that they have

    def open(self, stack: ExitStack) -> None:
        self._listed = set[str]()
        if self.path and self.path in self.edited:
            self._listed, added = self.edited[self.path], open_addition(self.path)
            self._out = self.printer(lines := stack.enter_context(added))
            lines.truncate(lines.seek(0))  # The file has its heading.
        elif not self.documents:
            file = stack.enter_context(open_output(self.path)) if self.path else None
            self._out = self.printer(file)

    def begin(self, started: Started) -> None:
        self._order, path = None, self.documents.get(started.input.id)
        if started.input.id in self._listed or (path and started.recalled):
            return
        if path:
            opened = open_output(path, started.done, parents=True)
            self._out = self.printer(started.files.enter_context(opened))
        self._order = EventOrder(self._out, started.input.name, started.ids)

    def take(self, entry: Update) -> None:
        if self._order:
            for event in entry.events:
                self._order.take(entry.stream, event)
            if entry.watermark is not None:
                self._order.release(entry.watermark)

    def end(self, end: End) -> None:
        if self._order:
            self._order.end(end.seconds, whole=not end.error)


@dataclass
class Storing(Sink):
    """Stores scores. Only an input that is read to its end reaches the archive."""

    target: Target

    def open(self, stack: ExitStack) -> None:
        # A shard with no inputs has its file too.
        self._archive = stack.enter_context(open_archive(self.target, even_empty=True))

    def begin(self, started: Started) -> None:
        self._matrices = self._archive.matrices(started.ids, started.files)

    def take(self, entry: Update) -> None:
        if entry.scores is not None:
            self._matrices[entry.stream].append(entry.scores)
