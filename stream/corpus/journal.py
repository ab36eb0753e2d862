"""A job's folder: the records of the inputs that are done.

`job.json` holds the format's version, and what the records were made with. Each task appends
frames to a pack of its own, so no two processes share a file. A frame is a CRC-32 of the rest,
a header, and an input's entries; one that was cut short by a kill is never read.
"""

import hashlib
import json
import os
import secrets
import shutil
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import IO, NamedTuple

from voxloom.engine import system
from voxloom.engine.storage import atomic_write, lock
from voxloom.stream.corpus import entries
from voxloom.stream.errors import StreamError, warn

VERSION = 1
SETTINGS = "job.json"

_CHECK = struct.Struct("<I")
_HEADER = struct.Struct("<B16sqddQ")  # kind, key, mark, weight, seconds, bytes of entries
_CHUNK = 1 << 20
_STALE = 10  # seconds after which a task's last report of progress no longer counts


class Kind(IntEnum):
    DONE = 0
    FAILED = 1
    PROGRESS = 2  # of the task's unfinished inputs


class Pack:
    """The file to which one task appends its records and its progress."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{secrets.token_hex(8)}.pack"
        self.path.touch()

    def append(
        self,
        kind: Kind,
        weight: float,
        seconds: float,
        key: str = "",
        mark: int = 0,
        record: IO[bytes] | None = None,
    ) -> None:
        """Add a frame. `mark` tells the input's output files from later ones of their names."""
        size = record.seek(0, os.SEEK_END) if record else 0
        header = _HEADER.pack(kind, bytes.fromhex(key), mark, weight, seconds, size)
        check = zlib.crc32(header)
        if record:
            record.seek(0)
            check = _crc(record, size, check)
            record.seek(0)
        with self.path.open("r+b") as file:  # This fails, and stops the task, if the job is gone.
            file.seek(0, os.SEEK_END)
            file.write(_CHECK.pack(check) + header)
            if record:
                shutil.copyfileobj(record, file)


@dataclass(slots=True)
class _PackState:
    """What the journal knows of a pack."""

    path: Path
    closed: bool = False
    offset: int = 0  # of the first frame that has not been scanned
    unread: int = 0  # records
    progress: tuple[float, float] = (0, 0)
    reported: float = 0  # when that was


class _Record(NamedTuple):
    pack: _PackState
    offset: int
    mark: int


class Journal:
    """Finds the records in a folder as they appear. `count` counts those of this run."""

    def __init__(self, folder: Path, durable: bool, resume: bool = True) -> None:
        self._salt = hashlib.sha256((folder / SETTINGS).read_bytes()).hexdigest()
        self.folder, self._durable = folder, durable
        self.count, self._weight, self._seconds = 0, 0.0, 0.0
        self._packs = {name: _PackState(folder / name, closed=True) for name in self._names()}
        self._records: dict[str, _Record | None] = {}  # by key; None if it has been taken
        for name in self._packs if resume else ():
            self._scan(name, earlier=True)

    def __contains__(self, key: str) -> bool:
        return key in self._records

    def key(self, *facts: object) -> str:
        """Name a record that rests on these facts, and on the job's settings."""
        return key_of(self._salt, *facts)

    def peek(self, key: str) -> Iterator[entries.Entry]:
        """Read a record's entries, if there is one."""
        if record := self._records.get(key):
            with record.pack.path.open("rb") as file:
                file.seek(record.offset)
                yield from entries.read(file)

    def take(self, key: str) -> Iterator[entries.Entry]:
        """Read a record's entries for the last time."""
        yield from self.peek(key)
        record, self._records[key] = self._records[key], None
        assert record
        record.pack.unread -= 1
        self._tidy(record.pack)

    def forget_unless(self, key: str, mark: int | None) -> None:
        if (record := self._records.get(key)) and record.mark != mark:
            del self._records[key]

    def refresh(self) -> None:
        for name in self._names():
            if name not in self._packs or not self._packs[name].closed:
                self._scan(name)

    def close(self, name: str) -> None:
        """Scan the pack of a task that has ended, by name, as a listing over NFS may be stale."""
        pack = self._scan(name)
        pack.closed, pack.progress = True, (0, 0)
        self._tidy(pack)

    def progress(self) -> tuple[float, float]:
        """Return the weight and the seconds that have been scored since the journal was opened."""
        recent = time.monotonic() - _STALE
        busy = [pack.progress for pack in self._packs.values() if pack.reported > recent]
        return self._weight + sum(w for w, _ in busy), self._seconds + sum(s for _, s in busy)

    def _tidy(self, pack: _PackState) -> None:
        if pack.closed and not pack.unread and not self._durable:
            pack.path.unlink(missing_ok=True)

    def _names(self) -> list[str]:
        return [name for name in os.listdir(self.folder) if name.endswith(".pack")]  # noqa: PTH208

    def _scan(self, name: str, earlier: bool = False) -> _PackState:
        pack = self._packs.setdefault(name, _PackState(self.folder / name))
        with pack.path.open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(pack.offset)
            while (start := pack.offset + _CHECK.size + _HEADER.size) <= end:
                (check,), header = _CHECK.unpack(file.read(_CHECK.size)), file.read(_HEADER.size)
                kind, key, mark, weight, seconds, size = _HEADER.unpack(header)
                if start + size > end or _crc(file, size, zlib.crc32(header)) != check:
                    break
                pack.offset = start + size
                if earlier and kind != Kind.DONE:
                    continue  # A failure is tried again, since its cause may have passed.
                if kind == Kind.PROGRESS:
                    pack.progress, pack.reported = (weight, seconds), time.monotonic()
                elif key.hex() not in self._records:
                    self._records[key.hex()] = _Record(pack, start, mark)
                    pack.unread += 1
                    if not earlier:
                        self.count += 1
                        self._weight += weight
                        self._seconds += seconds
        return pack


def key_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


@contextmanager
def open_journal(
    folder: Path, made_with: dict[str, object] | None, resume: bool
) -> Iterator[Journal]:
    """Hold a job's folder, and remove it when the block ends well.

    A job that says what it is `made_with` can be resumed, so its records outlive a failure.
    """
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"cannot be written: {error.strerror}", folder.parent) from None
    flags = os.O_RDWR | os.O_CREAT | system.DELETE_ON_CLOSE
    with os.fdopen(os.open(folder / "lock", flags, 0o666), "r+b") as held:
        with suppress(OSError):  # Some network file systems have no locks.
            if not lock(held):
                raise StreamError("busy", f"{folder}: another run is writing this output")
        keep = made_with is not None
        try:
            _prepare(folder, {"version": VERSION, **(made_with or {})}, resume)
            yield Journal(folder, keep, resume)
            keep = False
        finally:
            if not keep or not any(folder.glob("*.pack")):
                shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()  # NFS and Windows keep it for as long as the lock is open.


def stopped_journal(folder: Path, made_with: dict[str, object]) -> Journal | None:
    """Open what a stopped run of this job has left, for reading."""
    if (folder / SETTINGS).exists() and not _mismatch(folder, {"version": VERSION, **made_with}):
        return Journal(folder, durable=True)
    return None


def _prepare(folder: Path, wanted: dict[str, object], resume: bool) -> None:
    """Records that could be resumed stay until the job ends, in case --resume was forgotten."""
    packs = list(folder.glob("*.pack"))
    if (folder / SETTINGS).exists():
        if not (cause := _mismatch(folder, wanted)):
            if packs and not resume:
                warn("a stopped run is being done again: to keep its work, stop and add --resume")
            return
        if resume:
            advice = "without --resume it starts again"
            raise StreamError("resume", f"{folder}: this job cannot be resumed: {cause}; {advice}")
        if packs:
            warn(f"{folder}: the work of a stopped run is dropped: {cause}")
    for pack in packs:
        pack.unlink()
    with atomic_write(folder / SETTINGS) as file:
        file.write(json.dumps(wanted).encode())


def _mismatch(folder: Path, wanted: dict[str, object]) -> str | None:
    """Say why the records in a folder are of no use to this job, if they are not."""
    try:
        found = dict(json.loads((folder / SETTINGS).read_bytes()))
    except (ValueError, TypeError, RecursionError):
        return f"its {SETTINGS} is damaged"
    for name, value in wanted.items():
        own = found.get(name)
        if isinstance(own, dict) and isinstance(value, dict):  # It may hold more than matters here.
            own = {key: own.get(key) for key in value}
        if json.dumps(own, sort_keys=True) != json.dumps(value, sort_keys=True):
            return f"it differs in its {name}"
    return None


def _crc(file: IO[bytes], size: int, check: int) -> int:
    for left in range(size, 0, -_CHUNK):
        check = zlib.crc32(file.read(min(left, _CHUNK)), check)
    return check
