"""Matrices by id, written in constant memory to a NumPy or Kaldi archive."""

import os
import shutil
import struct
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import click
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.storage import writing_to
from voxloom.stream.outputs import discard, open_output, spool_folder
from voxloom.tools.inputs.ids import token

_IN_MEMORY = 1 << 20  # bytes of a matrix; the rest waits on disk


@dataclass(frozen=True)
class Target:
    kind: Literal["npz", "binary", "text"]
    path: Path | None  # None is standard output
    index: Path | None = None  # Kaldi's scp

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.path, self.index) if path]

    def key(self, id: str) -> str:
        """An id as this archive spells it."""
        if self.kind != "npz":
            return token(id)
        return id.encode(errors="surrogateescape").decode(errors="backslashreplace")


def parse_target(text: str) -> Target:
    """Read `FILE.npz`, `ark:FILE`, `ark,t:FILE` or `ark,scp:FILE,INDEX`."""
    prefix, colon, rest = text.partition(":")
    flags = set(prefix.split(","))
    if not colon or "ark" not in flags:
        if text.lower().endswith(".npz"):
            return Target("npz", Path(text))
        raise click.BadParameter("give FILE.npz, ark:FILE, ark,t:FILE or ark,scp:FILE,INDEX")
    if unknown := flags - {"ark", "scp", "t", "b", "f", "nf"}:
        raise click.BadParameter(f"unknown Kaldi option {min(unknown)!r}")
    names = rest.split(",") if "scp" in flags else [rest]
    if any(name.strip().startswith("|") or name.strip().endswith("|") for name in names):
        raise click.BadParameter("commands are never run: write to ark:- and pipe that")
    if not all(names):
        raise click.BadParameter("a file's name is missing")
    kind: Literal["text", "binary"] = "text" if "t" in flags else "binary"
    if "scp" not in flags:
        return Target(kind, None if rest == "-" else Path(rest))
    if len(names) != 2 or "-" in names or "\n" in rest:
        raise click.BadParameter("ark,scp: takes two files, as in ark,scp:out.ark,out.scp")
    return Target(kind, Path(names[0]), Path(names[1]))


class SpooledMatrix:
    """Rows, held until their number is known: every format gives it first."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.spool = spool
        self.rows = self.width = 0

    def append(self, rows: Array) -> None:
        """Add an array of (frames, width)."""
        self.spool.write(rows.astype("<f4", copy=False).tobytes())
        self.rows += len(rows)
        if len(rows) or not self.width:
            self.width = rows.shape[1]


class Archive:
    def __init__(self, target: Target, stack: ExitStack) -> None:
        self._target = target
        # Opened first so that it appears last: an index never precedes its archive.
        self._index = stack.enter_context(open_output(target.index)) if target.index else None
        path = target.path
        self._file = stack.enter_context(open_output(path)) if path else sys.stdout.buffer
        self._zip = None
        if target.kind == "npz":
            self._zip = stack.enter_context(zipfile.ZipFile(self._file, "w"))
        self._folder = spool_folder([path] if path else [])
        self.count = 0

    @contextmanager
    def matrix(self, id: str) -> Iterator[SpooledMatrix]:
        """A matrix that is stored if the block ends well. Several may be open at once."""
        with (
            writing_to(self._target.path or "standard output"),
            tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=self._folder) as spool,
        ):
            matrix = SpooledMatrix(spool)
            yield matrix
            spool.seek(0)
            key = self._target.key(id)
            if self._zip:
                _write_npy(self._zip, key, matrix)
            else:
                self._write_kaldi(key.encode(errors="surrogateescape"), matrix)
            self.count += 1

    def matrices(self, ids: Sequence[str], stack: ExitStack) -> list[SpooledMatrix]:
        """Open matrices that are stored in this order when the stack unwinds."""
        return [stack.enter_context(self.matrix(id)) for id in ids[::-1]][::-1]

    def _write_kaldi(self, key: bytes, matrix: SpooledMatrix) -> None:
        file = self._file
        file.write(key + b" ")
        if self._index and self._target.path:
            self._index.write(b"%s %s:%d\n" % (key, os.fsencode(self._target.path), file.tell()))
        if self._target.kind == "binary":
            width = matrix.width if matrix.rows else 0  # Kaldi's only empty matrix is 0 by 0
            file.write(b"\0BFM " + struct.pack("<bibi", 4, matrix.rows, 4, width))
            shutil.copyfileobj(matrix.spool, file)
        else:
            file.write(b" [")
            line = b"\n " + b" %.9g" * matrix.width  # nine digits give a float32 back exactly
            for _ in range(matrix.rows):
                row = np.frombuffer(matrix.spool.read(4 * matrix.width), "<f4")
                file.write(line % tuple(row.tolist()))
            file.write(b" ]\n")
        file.flush()


def _write_npy(archive: zipfile.ZipFile, name: str, matrix: SpooledMatrix) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": (matrix.rows, matrix.width)}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        shutil.copyfileobj(matrix.spool, member)


@contextmanager
def open_archive(target: Target, even_empty: bool = False) -> Iterator[Archive]:
    """An archive that appears when the block ends. By default an empty one replaces nothing."""
    with ExitStack() as stack:
        archive = Archive(target, stack)
        yield archive
        if not (archive.count or even_empty):
            discard(stack)
