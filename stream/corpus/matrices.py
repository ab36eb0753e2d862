"""One matrix of features, read from its place in a Kaldi or NumPy archive."""

import functools
import re
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader, shown
from voxloom.engine.graph import limits
from voxloom.engine.graph.cells import Array

_RANGE = re.compile(r"([0-9]{1,9}):([0-9]{1,9})")
_OVERRUN = 3  # Kaldi lets a range of rows end so far past the matrix, for rounded segment times.
# A damaged member raises these, from the zip file or from the header of its array.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, KeyError)
_BAD_HEADER = (ValueError, TypeError, MemoryError, OverflowError, SyntaxError, TokenError)


class MatrixError(Exception):
    """A matrix cannot be read or used. The message names the file and the cause."""


class Place(NamedTuple):
    name: str  # for messages
    path: str  # absolute
    at: int | str  # an offset in a Kaldi file, or the name of a member of a NumPy archive
    size: int = 0  # bytes, if they are known
    ranges: str | None = None  # Kaldi's ROWS or ROWS,COLUMNS


Matrix = Place | Array  # One that came through a pipe has no place.


def read(matrix: Matrix) -> Array:
    """Read an array of (rows, columns). A vector is one row."""
    if isinstance(matrix, np.ndarray):
        return matrix
    name, path, at, _, ranges = matrix
    try:
        if isinstance(at, str):
            return _member(name, Path(path), at)
        with Path(path).open("rb") as file:
            file.seek(at)
            rows = next_matrix(TokenReader(file))
        return rows if ranges is None else _cut(rows, ranges)
    except (KaldiError, OSError) as error:
        raise MatrixError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def next_matrix(reader: TokenReader) -> Array:
    reader.begin()
    if reader.peek(4) == b"RIFF":
        raise KaldiError("it holds audio, not features: for audio, --model takes a manifest")
    return reader.array()


def _cut(matrix: Array, ranges: str) -> Array:
    """Apply Kaldi's ROWS or ROWS,COLUMNS. A range includes both of its ends."""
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


@functools.lru_cache(maxsize=8)
def _zipped(path: Path, *version: int) -> zipfile.ZipFile:
    """Opening an archive reads its whole list of members, so it is kept until it changes."""
    return zipfile.ZipFile(path)


def close_archives() -> None:
    _zipped.cache_clear()


def _member(name: str, path: Path, member: str) -> Array:
    try:
        status = path.stat()
        archive = _zipped(path, status.st_ino, status.st_size, status.st_ctime_ns)
        if archive.getinfo(member).file_size > 8 * limits.MAX_WEIGHTS:
            raise ValueError(f"the limit is {limits.MAX_WEIGHTS:,} numbers")
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except _DAMAGE + _BAD_HEADER as error:
        raise MatrixError(f"{name}: it cannot be read: {error}") from None
    if array.dtype.kind not in "biuf":
        raise MatrixError(f"{name}: it holds {array.dtype}, not real numbers")
    return array.reshape(len(array), array[:1].size) if array.ndim > 1 else array.reshape(1, -1)
