"""Audio that waits its turn: bytes go in, and each stream's samples come out in order."""

from collections import deque

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import ENCODINGS, Bytes, Encoding
from voxloom.stream.runtime import ragged

_ROW = 2048  # samples of a slot that wait in the shared array; a live stream seldom has more
_BUDGET = 1 << 21  # samples that the backlogs share in one turn, which bounds working memory
_WIDEST = max(encoding.width for encoding in ENCODINGS.values())


class Inbox:
    def __init__(self, slots: int) -> None:
        self.queued = np.zeros(slots, np.int64)  # samples
        self._rows = np.zeros(slots * _ROW, np.float32)
        self._backlogs: dict[int, deque[Array]] = {}  # in place of the row, once it overflows
        self._behind = np.zeros(slots, np.bool_)  # which slots have a backlog
        self._encodings = np.zeros(slots, np.int64)
        self._partial = np.zeros(slots * _WIDEST, np.uint8)  # the bytes of an unfinished sample
        self._partial_sizes = np.zeros(slots, np.int64)
        # The slots, samples and counts last decoded. Live audio is taken just as it came, so it is
        # put in the rows only if something else happens first. `queued` counts it already.
        self._latest: tuple[Array, Array, Array] | None = None

    def open(self, slot: int, encoding: str, partial: bytes = b"") -> None:
        self._encodings[slot] = list(ENCODINGS).index(encoding)
        self._partial[slot * _WIDEST :][: len(partial)] = np.frombuffer(partial, np.uint8)
        self._partial_sizes[slot] = len(partial)

    def clear(self, slot: int) -> None:
        self._shelve()
        self.queued[slot], self._behind[slot] = 0, False
        self._backlogs.pop(slot, None)

    def encoding(self, slot: int) -> str:
        return list(ENCODINGS)[int(self._encodings[slot])]

    def partial(self, slot: int) -> bytes:
        return self._partial[slot * _WIDEST :][: self._partial_sizes[slot]].tobytes()

    def put_bytes(self, slots: Array, data: Bytes, sizes: Array) -> None:
        """Decode and queue a packet for each slot. A slot may have several."""
        raw, at = np.frombuffer(data, np.uint8), ragged.starts(sizes)
        if len(set(slots.tolist())) < len(slots):
            order = np.argsort(slots, kind="stable")
            raw = ragged.take(raw, at[order], sizes[order])
            slots, firsts = np.unique(slots[order], return_index=True)
            sizes = np.add.reduceat(sizes[order], firsts)
            at = ragged.starts(sizes)
        kinds = self._encodings[slots]
        for kind, encoding in enumerate(ENCODINGS.values()):
            if (own := kinds == kind).any():
                self._decode(encoding, slots[own], raw, at[own], sizes[own])

    def put(self, slots: Array, samples: Array, counts: Array) -> None:
        """Queue float32 samples for distinct slots. The inbox keeps no reference to them."""
        self._shelve()
        at, queued = ragged.starts(counts), self.queued[slots]
        spills = self._behind[slots] | (queued + counts > _ROW)
        ragged.copy(self._rows, slots * _ROW + queued, samples, at, counts * ~spills)
        for i in np.flatnonzero(spills & (counts > 0)):
            slot = int(slots[i])
            if not self._behind[slot]:
                self._behind[slot] = True
                self._backlogs[slot] = deque([self._rows[slot * _ROW :][: queued[i]].copy()])
            self._backlogs[slot].append(samples[at[i] :][: counts[i]].copy())
        self.queued[slots] += counts

    def take(self, slots: Array, turn: int) -> tuple[Array, Array]:
        """Each slot's samples, and their counts. A backlog gives no more than `turn`."""
        if self._latest and np.array_equal(slots, self._latest[0]):
            (_, samples, counts), self._latest = self._latest, None
            self.queued[slots] = 0
            return samples, counts
        self._shelve()
        behind, queued = self._behind[slots], self.queued[slots]
        share = min(turn, max(_BUDGET // max(int(behind.sum()), 1), _ROW))
        counts = np.where(behind, np.minimum(queued, share), queued)
        at = ragged.starts(counts)
        samples = np.empty(counts.sum(), np.float32)
        ragged.copy(samples, at, self._rows, slots * _ROW, counts * ~behind)
        self.queued[slots] -= counts
        for i in np.flatnonzero(behind):
            self._drain(int(slots[i]), samples[at[i] :][: counts[i]])
        return samples, counts

    def _decode(
        self, encoding: Encoding, slots: Array, raw: Array, at: Array, sizes: Array
    ) -> None:
        held = self._partial_sizes[slots]
        if sizes.sum() == len(raw) and not (held | sizes % encoding.width).any():
            self._hold(slots, encoding.decode(raw.data), sizes // encoding.width)  # the usual case
            return
        lengths = held + sizes
        firsts = ragged.starts(lengths)
        line = np.empty(lengths.sum(), np.uint8)
        ragged.copy(line, firsts, self._partial, slots * _WIDEST, held)
        ragged.copy(line, firsts + held, raw, at, sizes)
        counts, rest = np.divmod(lengths, encoding.width)
        self._partial_sizes[slots] = rest
        if rest.any():
            ragged.copy(self._partial, slots * _WIDEST, line, firsts + lengths - rest, rest)
            line = ragged.take(line, firsts, lengths - rest)
        self.put(slots, encoding.decode(line.data), counts)

    def _hold(self, slots: Array, samples: Array, counts: Array) -> None:
        if self._latest or self.queued[slots].any() or counts.max() > _ROW:
            self.put(slots, samples, counts)
        else:
            self._latest, self.queued[slots] = (slots, samples, counts), counts

    def _shelve(self) -> None:
        if latest := self._latest:
            self._latest, self.queued[latest[0]] = None, 0
            self.put(*latest)

    def _drain(self, slot: int, target: Array) -> None:
        backlog = self._backlogs[slot]
        while len(target):
            piece = backlog.popleft()
            if len(piece) > len(target):
                backlog.appendleft(piece[len(target) :])
            target[: len(piece)] = piece[: len(target)]
            target = target[len(piece) :]
        if not self.queued[slot]:
            self.clear(slot)
