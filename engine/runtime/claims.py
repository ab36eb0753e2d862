"""A call claims its slots, so that threads can share an engine. A first claim sets a slot up."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from voxloom.engine.backend import State
from voxloom.engine.errors import BusyError
from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime import arguments

Slots = Sequence[int] | Array


class Claims:
    def __init__(self, state: State) -> None:
        self._state, slots = state, len(state.records)
        self._every = np.arange(slots), set(range(slots))
        self._blank = set(range(slots))  # their records are set up by the first call that uses them
        self._lock = threading.Lock()
        self._busy: set[int] = set()
        self.release = self._busy.difference_update  # one operation, so it needs no lock

    def take(self, slots: Slots | None, use: bool = True) -> tuple[Array, set[int]]:
        """Check and claim these slots, or all. Give their array, and the set to `release`."""
        numbers, claim = self._every
        if slots is not None:
            only = slots[0] if type(slots) is list and len(slots) == 1 else None
            if type(only) is int and only in claim:  # the full check is slow beside a small step
                numbers, claim = numbers[only : only + 1], {only}
            else:
                numbers, claim = arguments.slots(slots, len(numbers))
        held = False
        try:
            with self._lock:
                if self._busy and (taken := self._busy & claim):
                    raise BusyError(f"slot {min(taken)} is busy with another call")
                self._busy |= claim
                held = True
            if self._blank and use and not self._blank.isdisjoint(claim):
                self._state.reset(np.fromiter(self._blank & claim, np.int64))
                self._blank -= claim
        except BaseException:  # Ctrl-C often lands as the lock is let go
            if held:
                self.release(claim)
            raise
        return numbers, claim

    def clear(self, slots: Slots | None) -> None:
        """Make these slots as if they had never been used."""
        _, claim = self.take(slots, use=False)
        try:
            used = claim - self._blank
            self._blank |= used
            self._state.release([*used])
        finally:
            self.release(claim)

    def used(self, slots: Slots | None = None) -> Array:
        """Give those of these slots that a call has used since they were last cleared."""
        chosen = self._every[1] if slots is None else arguments.slots(slots, len(self._every[1]))[1]
        return np.fromiter(chosen - self._blank, np.int64)

    @contextmanager
    def holding(self, slots: Slots | None) -> Iterator[Array]:
        numbers, claim = self.take(slots)
        try:
            yield numbers
        finally:
            self.release(claim)
