"""Where a job's results go. Each sink is given one input after another, in order."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from voxloom.stream.corpus.entries import Clip, End, Piece
from voxloom.stream.corpus.job import Input
from voxloom.stream.outputs import open_output
from voxloom.tools.output.archives import Target, open_archive
from voxloom.tools.output.events import Printer


@dataclass(frozen=True)
class Started:
    """An input that could be opened."""

    input: Input
    rate: int
    ids: list[str]  # of its streams
    files: ExitStack  # which closes after its end, with an exception if it failed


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

    def open(self, stack: ExitStack, make_room: Callable[[], None]) -> None:
        self._clear = make_room
        if not self.documents:
            file = stack.enter_context(open_output(self.path)) if self.path else None
            self._out = self.printer(file)

    def begin(self, started: Started) -> None:
        if path := self.documents.get(started.input.id):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._out = self.printer(started.files.enter_context(open_output(path)))
        self._ids = started.ids
        self._ready().begin(started.input.name, started.ids)

    def take(self, entry: Piece | Clip) -> None:
        if isinstance(entry, Piece):
            for event in entry.events:
                self._ready().event(self._ids[entry.stream], event)

    def end(self, end: End) -> None:
        self._ready().end(end.seconds, whole=not end.error)

    def _ready(self) -> Printer:
        if self._out.on_terminal:
            self._clear()
        return self._out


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
