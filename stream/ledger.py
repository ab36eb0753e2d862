"""What Voxloom has written for this user, in one SQLite file of the cache.

It may be lost, damaged or read-only. It then knows of nothing, so no file is taken for ours.
"""

import itertools
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from voxloom.engine.storage import home

if TYPE_CHECKING:
    import sqlite3

NAME = "ledger.sqlite"

_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = TRUNCATE;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS files (path, digest, seen, UNIQUE (path, digest));
CREATE TABLE IF NOT EXISTS results (path, job, id, key, listed, record, seen, UNIQUE (job, id));
CREATE INDEX IF NOT EXISTS files_by_age ON files (seen);
CREATE INDEX IF NOT EXISTS results_by_age ON results (seen);
CREATE INDEX IF NOT EXISTS results_by_key ON results (key);
"""
_WAITING = 60  # seconds for another process's transaction
_UNSEEN = 30 * 86400  # seconds after which a row goes if its file has: a disk may come back sooner
_SWEEP_EVERY = 100  # files that are noted
# These errors come from the file's surroundings. Any other is a sign of damage.
_NOT_DAMAGE = re.compile("SQLITE_(BUSY|CANTOPEN|FULL|IOERR|READONLY|TOOBIG)")

Statement = tuple[str, Iterable[Sequence[object]]]  # SQL, and the values of each time it is run


class Finished(NamedTuple):
    """What a job that ended did with one input."""

    id: str
    key: str  # names everything that the result rests on
    path: str  # of a file that holds the result, which the record does not long outlive
    record: bytes


class Ledger:
    """Records the files that Voxloom wrote, by their real paths. Only one thread may use it."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or home().absolute() / "outputs" / NAME
        self._connection: sqlite3.Connection | None = None
        self._notes = itertools.count()

    def digests(self, path: str) -> set[str]:
        """Return the digests of the contents that Voxloom has given this file."""
        found = self._rows("SELECT digest FROM files WHERE path = ?", [str], os.fsencode(path))
        return {digest for (digest,) in found}

    def note(self, path: str, digest: str, replaced: str | None) -> None:
        """Call this before the file is put in place. After a kill, old and new are both known."""
        name, due = os.fsencode(path), next(self._notes) % _SWEEP_EVERY == 0
        self._change(
            ("DELETE FROM files WHERE path = ? AND digest IS NOT ?", [(name, replaced)]),
            ("REPLACE INTO files VALUES (?, ?, ?)", [(name, digest, time.time())]),
            *(self._sweep("files", 2 * _SWEEP_EVERY) if due else ()),
        )

    def retract(self, path: str, digest: str) -> None:
        name = os.fsencode(path)
        self._change(("DELETE FROM files WHERE path = ? AND digest = ?", [(name, digest)]))

    def learn(self, other: "Ledger", folders: Iterable[str]) -> None:
        """Take over what another ledger knows of the files below these folders. "" is any."""
        for folder in folders:
            first = os.fsencode(os.path.join(folder, ""))  # noqa: PTH118 (it adds the separator)
            query = "SELECT * FROM files WHERE path BETWEEN ? AND ?"
            rows = other._rows(query, [bytes, str, float], first, first + b"\xff" * 4)
            self._change(("REPLACE INTO files VALUES (?, ?, ?)", rows))

    def record(self, key: str) -> bytes | None:
        query = "SELECT record FROM results WHERE key = ? ORDER BY seen DESC LIMIT 1"
        for (sealed,) in self._rows(query, [bytes], key):
            if sealed == _seal(key, record := sealed[4:]):
                return bytes(record)
        return None

    def listed(self, job: str) -> dict[str, str]:
        """Return the keys, by id, of the inputs that are in a job's files."""
        query = "SELECT id, key FROM results WHERE job = ? AND listed"
        with self._tolerating():
            found = self._rows(query, [bytes, str], os.fsencode(job))
            return {id.decode(errors="surrogatepass"): key for id, key in found}
        return {}

    def finish(self, job: str, output: str, inputs: Iterable[Finished], anew: bool) -> None:
        """Record a job that has ended. An `output` that was written `anew` holds no others."""
        name, shared, now = os.fsencode(job), os.fsencode(output), time.time()
        rows = (
            (os.fsencode(path), name, id.encode(errors="surrogatepass"), key, _seal(key, data), now)
            for id, key, path, data in inputs
        )
        self._change(
            *self._sweep("results", 100_000),
            ("DELETE FROM results WHERE job = ? AND path = ?", [(name, shared)] * anew),
            ("UPDATE results SET listed = 0 WHERE job = ?", [(name,)] * anew),
            ("REPLACE INTO results VALUES (?, ?, ?, ?, 1, ?, ?)", rows),
        )

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _sweep(self, table: str, count: int) -> list[Statement]:
        """Forget some old rows whose files have gone, so that the ledger stays in proportion."""
        now = time.time()
        query = f"SELECT rowid, path FROM {table} WHERE seen < ? LIMIT ?"
        old = self._rows(query, [int, bytes], now - _UNSEEN, count)
        gone = {path for path in {path for _, path in old} if not os.path.lexists(path)}
        return [
            (f"DELETE FROM {table} WHERE rowid = ?", [(n,) for n, path in old if path in gone]),
            (f"UPDATE {table} SET seen = ? WHERE rowid = ?", [(now, n) for n, _ in old]),
        ]

    def _rows(self, query: str, types: list[type], *values: object) -> list[Any]:
        """SQLite has no checksums, so damage may show only in a row's types."""
        with self._tolerating():
            found = self._open().execute(query, values).fetchall()
            return [row for row in found if [*map(type, row)] == types]
        return []

    def _change(self, *statements: Statement) -> None:
        with self._tolerating(), self._open() as transaction:
            for statement, values in statements:
                transaction.executemany(statement, values)

    def _open(self) -> "sqlite3.Connection":
        import sqlite3

        if not self._connection:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):  # SQLite would let others read it, and it holds words.
                self.path.touch(0o600, exist_ok=False)
            self._connection = sqlite3.connect(self.path, _WAITING, isolation_level="IMMEDIATE")
            self._connection.executescript(_SCHEMA)
        return self._connection

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        """A damaged file is removed, and the next use starts another."""
        import sqlite3  # late, as most runs write no file

        try:
            yield
        except OSError:
            self.close()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # A message may quote damage.
            self.close()
            if not _NOT_DAMAGE.match(getattr(error, "sqlite_errorname", "")):
                with suppress(OSError):
                    self.path.unlink()


def _seal(key: str, record: bytes) -> bytes:
    return zlib.crc32(key.encode() + record).to_bytes(4) + record
