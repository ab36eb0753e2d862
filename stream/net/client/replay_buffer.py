"""The audio that a client keeps of all its streams, to send and to send again."""

import bisect
import mmap

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged


class ReplayBuffer:
    """Each row's audio from offset `kept` to offset `fed`, in its own stretch of one memory.

    Offsets count bytes of the stream's encoding, a float as one sample. Floats are stored as they
    are, so a run of them takes `scale` bytes for each byte of offset.

    Callers' threads write here. Every change takes effect in statements with no call among them,
    where Ctrl-C cannot strike.
    """

    def __init__(self) -> None:
        self.kept, self.fed, self.width = np.zeros((3, 1), np.int64)
        self._low, self._head, self._high, self._least = np.zeros((4, 1), np.int64)  # in memory
        self._scale, self._began = np.ones((2, 1), np.int64)  # of the newest run
        self._runs: dict[int, list[tuple[int, int]]] = {}  # the end and scale of earlier ones
        self._memory, self._used = _pages(mmap.PAGESIZE), 0

    def open(self, row: int, offset: int, width: int, least: int) -> None:
        """The row will have room for at least `least` bytes."""
        self.kept[row] = self.fed[row] = self._began[row] = offset
        self.width[row], self._scale[row], self._least[row], self._runs[row] = width, 1, least, []

    def close(self, row: int) -> None:
        del self._runs[row]
        self._head[row] = self._high[row]  # so the row's next stream looks for room
        self._release(self._low.item(row), self._high.item(row))

    def append(self, row: int, data: bytes, scale: int) -> None:
        size, head = len(data), self._head.item(row)
        if scale != self._scale.item(row) or head + size > self._high.item(row):
            self._prepare(row, size, scale)
            head = self._head.item(row)
        fed = self.fed.item(row) + size // scale
        self._memory[head : head + size] = data
        self._head[row], self.fed[row] = head + size, fed

    def append_many(self, rows: Array, data: bytes, sizes: Array, scales: Array) -> None:
        unready = (scales != self._scale[rows]) | (self._head[rows] + sizes > self._high[rows])
        for i in np.flatnonzero(unready).tolist():  # a stream needs this once in seconds
            self._prepare(rows.item(i), sizes.item(i), scales.item(i))
        if size := _common(sizes):
            self._packets(size)[self._head[rows]] = np.frombuffer(data, f"V{size}")
        else:
            memory, source = np.frombuffer(self._memory, np.uint8), np.frombuffer(data, np.uint8)
            ragged.copy(memory, self._head[rows], source, ragged.starts(sizes), sizes)
        self._head[rows] += sizes
        self.fed[rows] += sizes // scales

    def make_room(self, row: int, size: int = 0) -> None:
        """Move what is held to the start of the row's stretch, or of one that suits it better."""
        audio = self._held(row)
        held = len(audio)
        wanted = -(-max(2 * (held + size), self._least.item(row)) // mmap.PAGESIZE) * mmap.PAGESIZE
        suits = 2 * wanted // 3 <= self._high[row] - self._low[row] <= 2 * wanted
        if not suits and self._used + wanted > len(self._memory):
            self._repack(wanted)
        low, high = old = self._low.item(row), self._high.item(row)
        if not suits:
            low, high, self._used = self._used, self._used + wanted, self._used + wanted
        self._memory[low : low + held] = audio
        self._low[row], self._head[row], self._high[row] = low, low + held, high
        if not suits:
            self._release(*old)

    def find(self, rows: Array, offsets: Array, limits: Array) -> tuple[Array, Array, Array]:
        """Audio of one kind from each offset up to its limit: its place, scale and end."""
        scales, ends = self._scale[rows], self.fed[rows]
        places = self._head[rows] - (ends - offsets) * scales
        for i in np.flatnonzero(offsets < self._began[rows]).tolist():  # it mixes the kinds
            places[i], scales[i], ends[i] = self._find(rows.item(i), offsets.item(i))
        whole = limits - limits % self.width[rows] * (scales > 1)  # a float cannot be split
        return places, scales, np.minimum(ends, np.maximum(whole, offsets))

    def read(self, places: Array, sizes: Array) -> memoryview:
        if size := _common(sizes):
            return self._packets(size)[places].data
        return ragged.take(np.frombuffer(self._memory, np.uint8), places, sizes).data

    def _packets(self, size: int) -> Array:
        """Item i is the packet at place i. Live packets are of one size, and so copy quickest."""
        return np.ndarray(len(self._memory) - size + 1, f"V{size}", self._memory, strides=(1,))

    def _find(self, row: int, offset: int) -> tuple[int, int, int]:
        place, scale, end = self._head.item(row), self._scale.item(row), self.fed.item(row)
        for earlier_end, earlier_scale in reversed(self._runs[row]):
            if earlier_end <= offset:
                break
            place, scale, end = place - (end - earlier_end) * scale, earlier_scale, earlier_end
        return place - (end - offset) * scale, scale, end

    def _held(self, row: int) -> bytes:
        first, _, _ = self._find(row, min(self.kept.item(row), self.fed.item(row)))
        return self._memory[first : self._head.item(row)]

    def _prepare(self, row: int, size: int, scale: int) -> None:
        if scale != self._scale[row]:
            runs, fed = self._runs[row], self.fed.item(row)
            del runs[: bisect.bisect(runs, (self.kept.item(row), 0))]
            runs += [(fed, self._scale.item(row))]
            self._scale[row], self._began[row] = scale, fed
        if self._head[row] + size > self._high[row]:
            self.make_room(row, size)

    def _repack(self, spare: int) -> None:
        """Move every row to a new memory, without the stretches that rows have left behind."""
        rows, sizes = list(self._runs), np.zeros_like(self._low)
        sizes[rows] = (self._high - self._low)[rows]
        used, lows, heads = int(sizes.sum()), ragged.starts(sizes), ragged.starts(sizes)
        memory = _pages(4 * used + 2 * spare)
        for row in rows:
            heads[row] += len(audio := self._held(row))
            memory[lows[row] : heads[row]] = audio
        self._low, self._head, self._high = lows, heads, lows + sizes
        self._memory, self._used = memory, used

    def _release(self, low: int, high: int) -> None:
        if high > low:
            self._memory.madvise(mmap.MADV_DONTNEED, low, high - low)


def _common(sizes: Array) -> int:
    """The size that all of many have, or 0."""
    return int(sizes[0]) if len(sizes) > 1 and (sizes == sizes[0]).all() else 0


def _pages(size: int) -> mmap.mmap:
    """Memory that costs nothing until it is written, and can be given back a page at a time."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
