"""What the gateway processes behind one port know of each other, in memory that they share.

Each process writes only its own row, a machine word at a time. So there are no locks, and one that
is killed or frozen holds up no other.
"""

import hashlib
import mmap
import time
from collections import Counter
from enum import IntEnum

import numpy as np

_STALE = 1.0  # seconds without a report, after which a process is passed over
_COUNTERS = 512  # of a process, one for each combination of labels
_BUCKETS, _WAYS = 1 << 13, 8  # of a process's hash table of stream ids
_FIELDS = {
    "reported": "f8",
    "state": "i8",
    "connections": "i8",
    "growing": "i8",  # The supervisor writes this one.
    "labels": f"({_COUNTERS},)S64",
    "counts": f"({_COUNTERS},)i8",
    "ids": f"({_BUCKETS},{_WAYS})i8",
}
ROW = np.dtype([*_FIELDS.items()])


class State(IntEnum):
    """A new connection goes to a process in the lowest state."""

    LIGHT = 0
    BUSY = 1
    FULL = 2
    DRAINING = 3
    ABSENT = 4


class Scoreboard:
    def __init__(self, file: int = -1, number: int = 0) -> None:
        """Take this row of the file with that descriptor. A lone gateway needs no file."""
        self._rows = np.frombuffer(mmap.mmap(file, ROW.itemsize if file < 0 else 0), ROW)
        self.number, self._own = number, self._rows[number]
        labels = self._own["labels"].tolist()  # A process that was replaced left these.
        self._places = {label: place for place, label in enumerate(labels) if label}

    def report(self, state: State) -> None:
        self._own["state"], self._own["reported"] = state, time.monotonic()

    def states(self) -> list[int]:
        is_fresh = self._rows["reported"] > time.monotonic() - _STALE
        return [*np.where(is_fresh, self._rows["state"], State.ABSENT).tolist()]

    @property
    def growing(self) -> bool:
        """Whether another process is starting, or would be started if all were busy."""
        return bool(self._rows["growing"][0])

    @growing.setter
    def growing(self, value: bool) -> None:
        self._rows["growing"][0] = value

    def clear(self, number: int) -> None:
        """Forget the connections and streams of a process that has ended."""
        row = self._rows[number]
        row["reported"] = row["connections"] = row["ids"][:] = 0
        row["counts"][np.char.startswith(row["labels"], b"connections ")] = 0

    def connections(self) -> list[int]:
        return [*self._rows["connections"].tolist()]

    def count_connection(self, protocol: str, change: int) -> None:
        self._own["connections"] += change
        self.count("connections", protocol, change=change)

    def count(self, *labels: str, change: int = 1) -> None:
        label = " ".join(labels).encode()
        if (place := self._places.setdefault(label, len(self._places))) < _COUNTERS:
            self._own["labels"][place] = label
            self._own["counts"][place] += change

    def counts(self) -> Counter[tuple[str, ...]]:
        """The sums over all processes, by name and labels."""
        totals, used = Counter[tuple[str, ...]](), self._rows["counts"] != 0
        for label, count in zip(
            self._rows["labels"][used], self._rows["counts"][used], strict=True
        ):
            totals[tuple(label.decode().split(" ", 2))] += int(count)
        return totals

    def is_claimed(self, id: str) -> bool:
        """Whether another process has a stream with this id."""
        key = _hash(id)
        holders = (self._rows["ids"][:, key % _BUCKETS] == key).nonzero()[0]
        return any(number != self.number for number in holders)

    def claim(self, id: str) -> None:
        key = _hash(id)
        bucket = self._own["ids"][key % _BUCKETS]
        bucket[bucket.argmin()] = key  # This is a free way, unless the table is far too full.

    def release(self, id: str) -> None:
        key = _hash(id)
        bucket = self._own["ids"][key % _BUCKETS]
        bucket[bucket == key] = 0


def _hash(id: str) -> int:
    return int.from_bytes(hashlib.blake2b(id.encode(errors="replace"), digest_size=7).digest())
