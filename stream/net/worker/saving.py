"""The snapshots of a worker's streams: when each is due, and which way it must travel.

A small snapshot goes with its stream's results. A large one travels in pieces, if its client can
take those.
"""

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.net.protocol import MAX_INLINE, PIECE
from voxloom.stream.runtime.chain import Chain
from voxloom.stream.runtime.records import NEVER

_PERIOD = 2  # seconds of audio between small snapshots
_SMALL = 1 << 16  # bytes, above which the period grows with the root of the size
_TRAFFIC = 1 << 19  # the most bytes of snapshots for a second of audio
_GOLDEN = 0.618033988749895  # Its multiples spread evenly over 0..1.


class Saver:
    def __init__(self, chain: Chain, slots: int, usual: int) -> None:
        """`usual` is the size that a new stream's snapshot is taken to have."""
        self._chain, self._input, self._usual = chain, chain.first, usual
        self.due = np.full(slots, NEVER)  # the offset at which the next is taken
        self.asked = np.zeros(slots, np.bool_)  # whether one is owed once its audio has been run
        self.large = np.zeros(slots, np.bool_)  # whether it is expected to travel in pieces
        self._pieces = np.zeros(slots, np.bool_)  # whether its client can take pieces
        self._speeds = np.zeros(slots, np.int64)  # bytes a second; 0 if it wants none unasked

    def open(self, slot: int, offset: int, speed: int, pieces: bool) -> None:
        self._speeds[slot], self._pieces[slot] = speed, pieces
        self.large[slot] = pieces and self._usual > PIECE
        stagger = 1 - slot * _GOLDEN % 1
        self.due[slot] = offset + int(_period(self._usual) * speed * stagger) if speed else NEVER

    def close(self, slot: int) -> None:
        self.asked[slot] = self.large[slot] = False

    def take_small(self, slots: Array) -> list[bytes | None]:
        """Take these streams' snapshots, with None for each that turns out not to be small."""
        taken, sizes = self._take(slots)
        small = ~self.large[slots]
        # A client that cannot take pieces could not send it back, and does better with an old one.
        fit = small & ((sizes <= MAX_INLINE) | self._owed_now(slots))
        self._schedule_next(slots[small], sizes[small])
        return [x if fits else None for x, fits in zip(taken, fit.tolist(), strict=True)]

    def take_large(self, slot: int) -> tuple[int, bytes]:
        """Take a snapshot that will travel in pieces. Returns its offset, and the snapshot."""
        (snapshot,), sizes = self._take(slots := np.array([slot]))
        self._schedule_next(slots, sizes)
        return self._input.sources.taken.item(slot), snapshot

    def large_due(self) -> list[int]:
        """The streams that are due a snapshot in pieces, the most urgent first."""
        if not len(slots := np.flatnonzero(self.large)):
            return []
        overdue = self._input.sources.taken[slots] - self.due[slots]
        overdue[self._owed_now(slots)] = NEVER
        due = (overdue >= 0) & ~self._input.ending[slots]
        if due.any():
            due &= ~np.isin(slots, self._chain.unsettled)
        return list(slots[due][np.argsort(-overdue[due])].tolist())

    def make_large_due(self) -> None:
        self.due[self.large] = 0

    def _owed_now(self, slots: Array) -> Array:
        return np.asarray(self.asked[slots] & (self._input.queued(slots) == 0))

    def _take(self, slots: Array) -> tuple[list[bytes], Array]:
        """Returns the snapshots and their sizes, having noted which are large."""
        taken = self._chain.snapshots(slots)
        sizes = np.array([*map(len, taken)])
        self.large[slots] = self._pieces[slots] & (sizes > PIECE)
        return taken, sizes

    def _schedule_next(self, slots: Array, sizes: Array) -> None:
        speeds = self._speeds[slots]
        later = self._input.sources.taken[slots] + (_period(sizes) * speeds).astype(np.int64)
        self.due[slots] = np.where(speeds, later, NEVER)
        for slot in slots[self._owed_now(slots)].tolist():
            self.asked[slot] = False
            self._chain.hand_over(slot)


def _period(sizes: Array | int) -> Array:
    """By Young's rule for checkpoints, the root balances their cost against that of a replay."""
    balanced = _PERIOD * np.sqrt(np.maximum(sizes / _SMALL, 1))
    return np.asarray(np.maximum(balanced, sizes / _TRAFFIC))
