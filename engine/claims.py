"""Which slots are in use by a call, so that threads can share an engine."""

import threading
from collections.abc import Sequence

import numpy as np

from voxloom.engine import arguments
from voxloom.engine.cells import Array
from voxloom.engine.errors import BusyError

Slots = Sequence[int] | Array


class Claims:
    def __init__(self, slots: int) -> None:
        self._every = np.arange(slots), set(range(slots))
        self.lock = threading.Lock()
        self.busy: set[int] = set()

    def __call__(self, slots: Slots | None) -> "Claim":
        """Check these slots (None: all). A `with` block then holds them, and gets their array."""
        numbers, every = self._every
        if slots is None:
            return Claim(self, numbers, every)
        lone = slots[0] if type(slots) is list and len(slots) == 1 else None
        if type(lone) is int and lone in every:  # the full check is slow beside a small step
            return Claim(self, numbers[lone : lone + 1], {lone})
        return Claim(self, *arguments.slots(slots, len(numbers)))


class Claim:
    __slots__ = ("_claims", "_numbers", "_wanted")

    def __init__(self, claims: Claims, numbers: Array, wanted: set[int]) -> None:
        self._claims, self._numbers, self._wanted = claims, numbers, wanted

    def __enter__(self) -> Array:
        claims = self._claims
        with claims.lock:
            if not claims.busy.isdisjoint(self._wanted):
                raise BusyError(f"slot {min(claims.busy & self._wanted)} is busy with another call")
            claims.busy |= self._wanted
        return self._numbers

    def __exit__(self, *error: object) -> None:
        with self._claims.lock:
            self._claims.busy -= self._wanted
