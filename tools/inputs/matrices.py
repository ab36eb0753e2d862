"""Matrices by key, read from Kaldi's archives and lists or from a NumPy archive."""

import io
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Literal, NamedTuple, cast

import click
import numpy as np

from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader, shown
from voxloom.engine.graph import limits
from voxloom.engine.graph.cells import Array
from voxloom.tools.common import describe
from voxloom.tools.inputs.lists import list_lines
from voxloom.tools.inputs.recordings import Inputs

_HINTS = {"t", "b", "s", "ns", "cs", "ncs", "o", "no", "p", "np", "bg"}  # none changes what is read
_PLACE = re.compile(r"(?P<path>.+?)(:(?P<offset>[0-9]{1,18}))?(\[(?P<ranges>[^][]*)\])?", re.S)
_RANGE = re.compile(r"([0-9]{1,9}):([0-9]{1,9})")
_OVERRUN = 3  # Kaldi lets a range of rows end so far past the matrix, for rounded segment times
# What a damaged member raises, from the zip file or from the header of its array.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_BAD_HEADER = (ValueError, TypeError, MemoryError, OverflowError, SyntaxError, TokenError)
_NO_COMMANDS = "commands are never run: run it yourself, and pipe it to ark:-"


class MatrixError(Exception):
    """The message names the file and the cause."""


@dataclass(frozen=True)
class Source:
    kind: Literal["ark", "scp", "npz"]
    path: Path | None  # None is standard input

    def __str__(self) -> str:
        return str(self.path or "standard input")


class Entry(NamedTuple):
    key: str
    read: Callable[[], Array]  # (rows, columns), or raises MatrixError. A vector is one row.
    reread: Callable[[], Array] | None = None  # the same, with nothing held in memory until then


def is_source(text: str) -> bool:
    if text.startswith(("ark:", "ark,", "scp:", "scp,")):
        return not os.path.lexists(text)
    return _suffix(text) in _READERS and not os.path.isdir(text)  # noqa: PTH112 (long names)


def parse_source(text: str) -> Source:
    """Read `ark:FILE` or `scp:FILE` with any of Kaldi's hints, or a name that ends in its kind."""
    prefix, colon, name = text.partition(":")
    flags = set(prefix.split(",")) if colon else set()
    if not flags & {"ark", "scp"}:
        if _suffix(text) not in _READERS:
            raise click.BadParameter(f"{text!r} is not ark:FILE, scp:FILE or FILE.npz")
        return Source(cast(Literal["ark", "scp", "npz"], _suffix(text)), Path(text))
    kind: Literal["ark", "scp"] = "ark" if "ark" in flags else "scp"
    if unknown := flags - _HINTS - {kind}:
        raise click.BadParameter(f"{min(unknown)!r} is not an option for reading {kind}:")
    if _is_command(name):
        raise click.BadParameter(_NO_COMMANDS)
    if not name:
        raise click.BadParameter(f"a file's name is missing after {prefix}:")
    return Source(kind, None if name == "-" else Path(name))


def entries(sources: Iterable[Source], inputs: Inputs) -> Iterator[Entry]:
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


class Table:
    """Finds entries by key, reading no further than it has to."""

    def __init__(self, source: Source, inputs: Inputs) -> None:
        self.source = source
        self._coming = entries([source], inputs)
        self._passed: dict[str, Callable[[], Array]] = {}

    def take(self, key: str) -> Array:
        if key in self._passed:
            return self._passed.pop(key)()
        for entry in self._coming:
            if entry.key == key:
                return entry.read()
            self._passed[entry.key] = entry.reread or entry.read
        raise MatrixError(f"{key}: it is not in {self.source}")

    def unused(self) -> list[str]:
        """Read to the end, which also lets a program that writes to our pipe finish."""
        return [*self._passed, *(entry.key for entry in self._coming)]


def _suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def _is_command(name: str) -> bool:
    return name.strip().startswith("|") or name.strip().endswith("|")


def _open(source: Source) -> io.BufferedReader:
    return open(source.path or sys.stdin.fileno(), "rb", closefd=bool(source.path))


def _matrix(reader: TokenReader) -> Array:
    reader.begin()
    if reader.peek(4) == b"RIFF":
        raise KaldiError("it holds audio, not features: for audio, --model takes a manifest")
    return reader.array()


def _archive(source: Source, inputs: Inputs) -> Iterator[Entry]:
    with _open(source) as file:
        reader, where = TokenReader(file), str(source)
        try:
            reader.skip_mark()
            while reader.next_byte():
                key = reader.key()
                where = f"{source}: {key}"
                reread = None
                if source.path and source.path.is_file():
                    reread = partial(_listed, where, f"{source}:{reader.tell()}", Path(), inputs)
                yield Entry(key, partial(np.asarray, _matrix(reader)), reread)
                where = f"{source}: after {key}"
        except KaldiError as error:  # nothing marks where the next entry starts
            raise MatrixError(f"{where}: {error}") from None


def _script(source: Source, inputs: Inputs) -> Iterator[Entry]:
    folder = source.path.parent if source.path else Path()
    for number, line in enumerate(list_lines(source.path), 1):
        key, *place = line.split(maxsplit=1) or ["#"]
        if not key.startswith("#"):
            where = f"{source}, line {number}"
            yield Entry(key, partial(_listed, where, "".join(place).strip(), folder, inputs))


def _listed(where: str, place: str, folder: Path, inputs: Inputs) -> Array:
    """The matrix at `FILE`, `FILE:OFFSET` or either with `[ROWS]` or `[ROWS,COLUMNS]`."""
    try:
        if not (match := _PLACE.fullmatch(place)):
            raise KaldiError("expected a key and a file's name")
        if _is_command(match["path"]):
            raise KaldiError(_NO_COMMANDS)
        # Kaldi looks only in the current folder; a list that has moved with its archive works too.
        path = Path(match["path"])
        path = path if os.path.lexists(path) or not (folder / path).exists() else folder / path
        if path.exists() and not path.is_file():
            raise KaldiError(f"{path} is not a regular file")
        inputs.guard(path)
        with path.open("rb") as file:
            file.seek(int(match["offset"] or 0))
            try:
                matrix = _matrix(TokenReader(file))
            except KaldiError as error:
                raise KaldiError(f"{place}: {error}") from None
        return matrix if match["ranges"] is None else _cut(matrix, match["ranges"])
    except (KaldiError, OSError) as error:
        raise MatrixError(f"{where}: {describe(error)}") from None


def _cut(matrix: Array, ranges: str) -> Array:
    """Both ends of a range count."""
    fault = f"the range {shown(ranges)} does not fit a matrix of {matrix.shape}"
    texts, cuts = ranges.split(","), []
    if len(texts) > 2:
        raise KaldiError(fault)
    for text, size, slack in zip(texts, matrix.shape, (_OVERRUN, 0), strict=False):
        match = _RANGE.fullmatch(text)
        first, last = map(int, match.groups()) if match else (0, size - 1)
        if (not match and text != ":") or not first <= min(last, size - 1) or last >= size + slack:
            raise KaldiError(fault)
        cuts.append(slice(first, last + 1))
    return matrix[tuple(cuts)]


def _numpy(source: Source, inputs: Inputs) -> Iterator[Entry]:
    try:
        archive = zipfile.ZipFile(str(source))  # closed with the last entry that needs it
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise MatrixError(f"{source}: not a NumPy .npz archive, or cut short") from None
    for member in archive.infolist():
        key = member.filename.removesuffix(".npy")
        yield Entry(key, partial(_member, f"{source}: {key}", archive, member))


def _member(where: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    if member.file_size > 8 * limits.MAX_WEIGHTS:
        raise MatrixError(f"{where}: it is too large: the limit is {limits.MAX_WEIGHTS:,} numbers")
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except _DAMAGE + _BAD_HEADER as error:
        raise MatrixError(f"{where}: it cannot be read: {error}") from None
    if array.dtype.kind not in "biuf":
        raise MatrixError(f"{where}: it holds {array.dtype}, not real numbers")
    return array.reshape(len(array), array[:1].size) if array.ndim > 1 else array.reshape(1, -1)


_READERS = {"ark": _archive, "scp": _script, "npz": _numpy}
