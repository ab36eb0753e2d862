"""When each of a worker's streams is next due a snapshot, and which way that must travel."""

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.net.protocol import PIECE
from voxloom.stream.runtime.records import NEVER

_PERIOD = 2  # seconds of audio between snapshots
_FULL_SIZE = 1 << 20  # bytes, above which the period grows with the size, to bound their cost
_GOLDEN = 0.618033988749895  # Its multiples spread evenly over 0..1.


class Saving:
    def __init__(self, slots: int, usual: int) -> None:
        """`usual` is the size that a new stream's snapshot is taken to have."""
        self.due = np.full(slots, NEVER)  # the offset at which the next is taken
        self.asked = np.zeros(slots, np.bool_)  # whether one is owed once its audio has been run
        self.apart = np.zeros(slots, np.bool_)  # whether its last was too large to go with results
        self._pieces = np.zeros(slots, np.bool_)  # whether its client can take one in pieces
        self._speeds = np.zeros(slots, np.int64)  # bytes a second; 0 if it wants none unasked
        self._usual = usual

    def open(self, slot: int, offset: int, speed: int, pieces: bool) -> None:
        self._speeds[slot], self._pieces[slot], self.asked[slot] = speed, pieces, False
        self.apart[slot] = pieces and self._usual > PIECE
        stagger = 1 - slot * _GOLDEN % 1
        self.due[slot] = offset + int(_period(self._usual) * speed * stagger) if speed else NEVER

    def close(self, slot: int) -> None:
        self.asked[slot] = self.apart[slot] = False

    def measure(self, slots: Array, sizes: Array) -> Array:
        """Note the sizes of snapshots, and say which of them must travel apart."""
        apart = self.apart[slots] = self._pieces[slots] & (sizes > PIECE)
        return np.asarray(apart)

    def sent(self, slots: Array, offsets: Array, sizes: Array) -> None:
        speeds = self._speeds[slots]
        later = offsets + (_period(sizes) * speeds).astype(np.int64)
        self.due[slots] = np.where(speeds, later, NEVER)


def _period(sizes: Array | int) -> Array:
    return np.asarray(_PERIOD * np.maximum(sizes / _FULL_SIZE, 1))
