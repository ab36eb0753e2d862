"""Finding matrices by key, in Kaldi's archives and lists or in a NumPy archive."""

import os
import re
import stat
import sys
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader
from voxloom.engine.graph.cells import Array
from voxloom.stream.corpus import matrices
from voxloom.stream.corpus.job import Input
from voxloom.stream.corpus.matrices import Matrix, MatrixError, Place
from voxloom.tools.common import describe
from voxloom.tools.inputs.lists import SPECIFIERS, is_folder, list_lines
from voxloom.tools.inputs.recordings import Inputs

_HINTS = {"t", "b", "s", "ns", "cs", "ncs", "o", "no", "p", "np", "bg"}  # none changes what is read
_PLACE = re.compile(r"(?P<path>.+?)(:(?P<offset>[0-9]{1,18}))?(\[(?P<ranges>[^][]*)\])?", re.S)
_NO_COMMANDS = "commands are never run: run it yourself, and pipe it to ark:-"


@dataclass(frozen=True)
class MatrixSource:
    kind: str  # ark, scp or npz
    path: Path | None  # None is standard input

    def __str__(self) -> str:
        return str(self.path or "standard input")

    @property
    def piped(self) -> bool:
        """Whether its matrices can be read only once."""
        return self.kind == "ark" and Input("", self.path or "-").live


class MatrixEntry(NamedTuple):
    key: str
    locate: Callable[[], Matrix]  # or raises MatrixError
    held: Array | None = None  # if it had to be read in order to find the next

    def at_hand(self) -> Matrix:
        return self.locate() if self.held is None else self.held

    def read(self) -> Array:
        return matrices.read(self.at_hand())


def is_source(text: str) -> bool:
    if text.startswith(SPECIFIERS):
        return not os.path.lexists(text)
    return _suffix(text) in _READERS and not is_folder(text)


def parse_source(text: str) -> MatrixSource:
    """Read `ark:FILE` or `scp:FILE` with any of Kaldi's hints, or a name that ends in its kind."""
    prefix, colon, name = text.partition(":")
    flags = set(prefix.split(",")) if colon else set()
    if not flags & {"ark", "scp"}:
        if _suffix(text) not in _READERS:
            raise click.BadParameter(f"{text!r} is not ark:FILE, scp:FILE or FILE.npz")
        return MatrixSource(_suffix(text), Path(text))
    kind = "ark" if "ark" in flags else "scp"
    if unknown := flags - _HINTS - {kind}:
        raise click.BadParameter(f"{min(unknown)!r} is not an option for reading {kind}:")
    if _is_command(name):
        raise click.BadParameter(_NO_COMMANDS)
    if not name:
        raise click.BadParameter(f"a file's name is missing after {prefix}:")
    return MatrixSource(kind, None if name == "-" else Path(name))


def entries(sources: Iterable[MatrixSource], inputs: Inputs) -> Generator[MatrixEntry]:
    """The entries in order, each key once. What cannot be read is reported to `inputs`."""
    keys = set()
    for source in sources:
        entry = None
        try:
            for entry in _READERS[source.kind](source, inputs):
                if entry.key in keys:
                    inputs.fail(f"{source}: {entry.key} is given again; only the first is used")
                else:
                    keys.add(entry.key)
                    yield entry
            if entry is None:
                inputs.fail(f"{source}: there is nothing in it")
        except (MatrixError, OSError) as error:
            inputs.fail(error)


class MatrixTable:
    """Finds entries by key, reading no further than it has to."""

    def __init__(self, source: MatrixSource, inputs: Inputs) -> None:
        self.source = source
        self._coming = entries([source], inputs)
        self._passed: dict[str, Callable[[], Matrix]] = {}

    def take(self, key: str) -> MatrixEntry:
        if key in self._passed:
            return MatrixEntry(key, self._passed.pop(key))
        for entry in self._coming:
            if entry.key == key:
                return entry
            self._passed[entry.key] = entry.locate
        raise MatrixError(f"{key}: it is not in {self.source}")

    def close(self) -> None:
        self._coming.close()
        matrices.close_archives()

    def unused(self) -> list[str]:
        """Read to the end, which also lets a program that writes to our pipe finish."""
        return [*self._passed, *(entry.key for entry in self._coming)]


def _suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def _is_command(name: str) -> bool:
    return name.strip().startswith("|") or name.strip().endswith("|")


def _same(matrix: Matrix) -> Matrix:
    return matrix


def _archive(source: MatrixSource, inputs: Inputs) -> Iterator[MatrixEntry]:
    path = None if source.piped else str(Path(str(source)).absolute())
    with open(source.path or sys.stdin.fileno(), "rb", closefd=bool(source.path)) as file:
        reader, where = TokenReader(file), str(source)
        try:
            reader.skip_mark()
            while reader.next_byte():
                key = reader.key()
                where = f"{source}: {key}"
                start, rows = reader.tell() if path else 0, matrices.next_matrix(reader)
                matrix = Place(where, path, start, rows.nbytes) if path else rows
                yield MatrixEntry(key, partial(_same, matrix), rows)
                where = f"{source}: after {key}"
        except KaldiError as error:  # nothing marks where the next entry starts
            raise MatrixError(f"{where}: {error}") from None


def _script(source: MatrixSource, inputs: Inputs) -> Iterator[MatrixEntry]:
    folder = source.path.parent if source.path else Path()
    for where, line in list_lines(source.path):
        key, *place = line.split(maxsplit=1) or ["#"]
        if not key.startswith("#"):
            yield MatrixEntry(key, partial(_listed, where, "".join(place).strip(), folder, inputs))


def _listed(where: str, place: str, folder: Path, inputs: Inputs) -> Place:
    """`FILE`, `FILE:OFFSET` or either with `[ROWS]` or `[ROWS,COLUMNS]`."""
    try:
        if not (match := _PLACE.fullmatch(place)):
            raise KaldiError("expected a key and a file's name")
        if _is_command(match["path"]):
            raise KaldiError(_NO_COMMANDS)
        # Kaldi looks only in the current folder; a list that has moved with its archive works too.
        path = Path(match["path"])
        path = path if os.path.lexists(path) or not (folder / path).exists() else folder / path
        if not stat.S_ISREG(path.stat().st_mode):
            raise KaldiError(f"{path} is not a regular file")
    except (KaldiError, OSError) as error:
        raise MatrixError(f"{where}: {describe(error)}") from None
    inputs.guard(path)
    name = f"{where}: {place}" if match["ranges"] is None else where
    return Place(name, str(path.absolute()), int(match["offset"] or 0), 0, match["ranges"])


def _numpy(source: MatrixSource, inputs: Inputs) -> Iterator[MatrixEntry]:
    try:
        with zipfile.ZipFile(str(source)) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise MatrixError(f"{source}: not a NumPy .npz archive, or cut short") from None
    path = str(Path(str(source)).absolute())
    for member in members:
        key = member.filename.removesuffix(".npy")
        place = Place(f"{source}: {key}", path, member.filename, member.file_size)
        yield MatrixEntry(key, partial(_same, place))


_READERS = {"ark": _archive, "scp": _script, "npz": _numpy}
