"""Where a job's results go. Each sink is given one input after another, in order."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from voxloom.stream.corpus.entries import Clip, End, Piece
from voxloom.stream.corpus.job import Input
from voxloom.stream.outputs import open_addition, open_output
from voxloom.tools.output.archives import Target, open_archive
from voxloom.tools.output.events import Printer
from voxloom.tools.output.ordering import EventOrder


@dataclass(frozen=True)
class Started:
    """An input that could be opened."""

    input: Input
    rate: int
    ids: list[str]  # of its streams
    files: ExitStack  # which closes after its end, with an exception if it failed
    done: bool = (
        False  # whether an earlier run did it, so that the user's changes to its files stay
    )
    recalled: bool = False  # whether its own files are all there, and it was not scored again


class Sink:
    def open(self, stack: ExitStack, make_room: Callable[[], None]) -> None:
        """The job starts. `stack` closes with it, and `make_room` clears the line of progress."""

    def begin(self, started: Started) -> None:
        pass

    def take(self, entry: Piece | Clip) -> None:
        pass

    def end(self, end: End) -> None:
        pass


@dataclass
class Printing(Sink):
    """Events: to a file for each id if there are `documents`, else to `path` or standard output."""

    printer: Callable[[BinaryIO | None], Printer]
    path: Path | None
    documents: Mapping[str, Path]
    edited: Mapping[Path, set[str]]  # files that are only added to, and the ids that they have

    def open(self, stack: ExitStack, make_room: Callable[[], None]) -> None:
        self._clear, self._listed = make_room, set[str]()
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
        self._make_room()
        self._order = EventOrder(self._out, started.input.name, started.ids)

    def take(self, entry: Piece | Clip) -> None:
        if self._order and isinstance(entry, Piece):
            for event in entry.events:
                self._make_room()
                self._order.take(entry.stream, event)
            if entry.horizon is not None and self._order.holds(entry.horizon):
                self._make_room()
                self._order.release(entry.horizon)

    def end(self, end: End) -> None:
        if self._order:
            self._make_room()
            self._order.end(end.seconds, whole=not end.error)

    def _make_room(self) -> None:
        if self._out.on_terminal:
            self._clear()


@dataclass
class Storing(Sink):
    """Scores. Only an input that is read to its end reaches the archive."""

    target: Target

    def open(self, stack: ExitStack, make_room: Callable[[], None]) -> None:
        # A shard with no inputs has its file too.
        self._archive = stack.enter_context(open_archive(self.target, even_empty=True))

    def begin(self, started: Started) -> None:
        # They are stored as the stack unwinds, the last first.
        matrices = (self._archive.matrix(id) for id in started.ids[::-1])
        self._matrices = list(map(started.files.enter_context, matrices))[::-1]

    def take(self, entry: Piece | Clip) -> None:
        if isinstance(entry, Piece) and entry.scores is not None:
            self._matrices[entry.stream].append(entry.scores)
