"""When each of a worker's streams is next due a snapshot, and which way that must travel."""

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.net.protocol import PIECE
from voxloom.stream.runtime.records import NEVER

_SECONDS = 2  # of audio between snapshots,
_FOR_EACH = 1 << 20  # and as many again for each so many bytes, so that their cost has a bound
_GOLDEN = 0.618033988749895  # its multiples spread evenly over 0..1


class Saving:
    def __init__(self, slots: int, usual: int) -> None:
        """`usual` is the size that a new stream's snapshot is taken to have."""
        self.due = np.full(slots, NEVER)  # an offset
        self.asked = np.zeros(slots, np.bool_)  # for one, once its audio has been run
        self.apart = np.zeros(slots, np.bool_)  # whether its last was too large to go with results
        self._pieces = np.zeros(slots, np.bool_)  # whether its client can take one that is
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
    return np.asarray(_SECONDS * np.maximum(sizes / _FOR_EACH, 1))
