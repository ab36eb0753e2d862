"""Which slots are in use by a call, so that threads can share an engine."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from voxloom.engine.errors import BusyError
from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime import arguments

Slots = Sequence[int] | Array


class Claims:
    def __init__(self, slots: int) -> None:
        self._every = np.arange(slots), set(range(slots))
        self._lock = threading.Lock()
        self._busy: set[int] = set()
        self.release = self._busy.difference_update  # one operation, so it needs no lock

    def take(self, slots: Slots | None) -> tuple[Array, set[int]]:
        """Check these slots (None: all) and hold them. Gives their array, and what to `release`."""
        numbers, claim = self._every
        if slots is not None:
            lone = slots[0] if type(slots) is list and len(slots) == 1 else None
            if type(lone) is int and lone in claim:  # the full check is slow beside a small step
                numbers, claim = numbers[lone : lone + 1], {lone}
            else:
                numbers, claim = arguments.slots(slots, len(numbers))
        held = False
        try:
            with self._lock:
                if self._busy and (taken := self._busy & claim):
                    raise BusyError(f"slot {min(taken)} is busy with another call")
                self._busy |= claim
                held = True
        except BaseException:  # Ctrl-C often lands as the lock is let go
            if held:
                self.release(claim)
            raise
        return numbers, claim

    @contextmanager
    def holding(self, slots: Slots | None) -> Iterator[Array]:
        numbers, claim = self.take(slots)
        try:
            yield numbers
        finally:
            self.release(claim)
