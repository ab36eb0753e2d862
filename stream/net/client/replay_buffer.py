"""The audio that a client keeps of all its streams, to send and to send again."""

import bisect
import mmap

import numpy as np

from voxloom.engine import system
from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
from voxloom.stream.audio.packets import Packets
from voxloom.stream.audio.sample_format import SampleFormat, SampleFormats


class ReplayBuffer:
    """Each row's audio from offset `kept` to offset `fed`, in its own stretch of one memory.

    Audio is stored as it was fed, so a row is a series of runs, each of encoded bytes or of floats.

    Callers' threads write here. Every change takes effect in statements with no call among them,
    where Ctrl-C cannot strike.
    """

    def __init__(self) -> None:
        self.formats = SampleFormats(1)
        self._offsets, self._places = np.zeros((3, 1), np.int64), np.zeros((4, 1), np.int64)
        self._floats = np.zeros(1, np.bool_)  # whether the newest run is of floats
        self._runs: dict[int, list[tuple[int, bool]]] = {}  # the end and kind of each earlier one
        self._memory, self._used = _pages(mmap.PAGESIZE), 0

    def grow(self) -> None:
        """Double the number of rows."""
        formats = SampleFormats(2 * len(self._floats))
        for row in self._runs:
            formats[row] = self.formats[row]
        self.formats, self._floats = formats, doubled(self._floats)
        self._offsets, self._places = doubled(self._offsets), doubled(self._places)
        self.kept, self._newest_run, self.fed = self._offsets
        # The start of a row's stretch, the ends of its audio and its stretch, and its least size.
        self._low, self._head, self._high, self._least = self._places

    def open(self, row: int, format: SampleFormat, offset: int, least: int) -> None:
        """Start a row at an offset. It will have room for at least `least` bytes."""
        self.formats[row], self._offsets[:, row] = format, offset
        self._floats[row], self._least[row], self._runs[row] = False, least, []
        self._make_room(row, 0)  # This spares its first live packet the work.

    def close(self, row: int) -> None:
        del self._runs[row]
        self._release(self._low.item(row), self._high.item(row))

    def discard(self, rows: Array | int, offsets: Array | int) -> None:
        """Let go of the audio before these offsets."""
        self.kept[rows] = offsets

    def append(self, row: int, data: bytes, floats: bool, end: int) -> None:
        """Add a packet, which takes the row to the offset `end`."""
        size, head = len(data), self._head.item(row)
        if floats != self._floats.item(row) or head + size > self._high.item(row):
            self._prepare(row, size, floats)
            head = self._head.item(row)
        self._memory[head : head + size] = data
        self._head[row], self.fed[row] = head + size, end

    def append_many(self, rows: Array, packets: Packets, ends: Array) -> None:
        _, data, sizes, floats = packets
        unready = (self._floats[rows] != floats) | (self._head[rows] + sizes > self._high[rows])
        for i in np.flatnonzero(unready).tolist():  # A stream needs this once in seconds.
            self._prepare(rows.item(i), sizes.item(i), floats)
        if size := _common(sizes):
            self._packets(size)[self._head[rows]] = np.frombuffer(data, f"V{size}")
        else:
            memory, source = np.frombuffer(self._memory, np.uint8), np.frombuffer(data, np.uint8)
            ragged.copy(memory, self._head[rows], source, ragged.starts(sizes), sizes)
        self._head[rows] += sizes
        self.fed[rows] = ends

    def find(self, rows: Array, offsets: Array, limits: Array) -> tuple[Array, Array, Array, Array]:
        """The audio of one run from each offset up to its limit: its place, size, end and kind."""
        tails, ends, floats = self._head[rows], self.fed[rows], self._floats[rows]
        for i in np.flatnonzero(offsets < self._newest_run[rows]).tolist():
            tails[i], ends[i], floats[i] = self._run_at(rows.item(i), offsets.item(i))
        left = ends - offsets
        sizes = spans = np.minimum(left, np.maximum(limits - offsets, 0))
        if floats.any():
            formats = self.formats.of(rows)
            left, sizes = (np.where(floats, formats.size(x, True), x) for x in (left, spans))
            spans = np.where(floats, formats.floor(spans), spans)  # A float cannot be split.
        return tails - left, sizes, offsets + spans, floats

    def read(self, places: Array, sizes: Array) -> memoryview:
        if size := _common(sizes):
            return self._packets(size)[places].data
        return ragged.take(np.frombuffer(self._memory, np.uint8), places, sizes).data

    def _packets(self, size: int) -> Array:
        """Item i is the packet at place i. Live packets are of one size, and so copy quickest."""
        return np.ndarray(len(self._memory) - size + 1, f"V{size}", self._memory, strides=(1,))

    def _run_at(self, row: int, offset: int) -> tuple[int, int, bool]:
        """The place and the offset at which the run that holds `offset` ends, and its kind."""
        tail, end, floats = self._head.item(row), self.fed.item(row), self._floats.item(row)
        for earlier_end, earlier_floats in reversed(self._runs[row]):
            if earlier_end <= offset:
                break
            tail -= self.formats[row].size(end - earlier_end, floats)
            end, floats = earlier_end, earlier_floats
        return tail, end, floats

    def _held(self, row: int) -> bytes:
        first = min(self.kept.item(row), self.fed.item(row))
        tail, end, floats = self._run_at(row, first)
        start = tail - self.formats[row].size(end - first, floats)
        return self._memory[start : self._head.item(row)]

    def _prepare(self, row: int, size: int, floats: bool) -> None:
        """Begin a new run if the packet is of another kind, and see that it fits."""
        if floats != self._floats[row]:
            runs, fed = self._runs[row], self.fed.item(row)
            del runs[: bisect.bisect(runs, (self.kept.item(row), True))]
            runs += [(fed, not floats)]
            self._floats[row], self._newest_run[row] = floats, fed
        if self._head[row] + size > self._high[row]:
            self._make_room(row, size)

    def _make_room(self, row: int, size: int) -> None:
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

    def _repack(self, spare: int) -> None:
        """Move every row to a new memory, without the stretches that rows have left behind."""
        rows, sizes = list(self._runs), np.zeros_like(self._low)
        sizes[rows] = (self._high - self._low)[rows]
        used, lows, heads = int(sizes.sum()), ragged.starts(sizes), ragged.starts(sizes)
        memory = _pages(4 * used + 2 * spare)
        for row in rows:
            heads[row] += len(audio := self._held(row))
            memory[lows[row] : heads[row]] = audio
        self._low[:], self._head[:], self._high[:] = lows, heads, lows + sizes
        self._memory, self._used = memory, used

    def _release(self, low: int, high: int) -> None:
        if high > low:
            system.release(self._memory, low, high - low)


def doubled(columns: Array) -> Array:
    """A copy with twice as many entries along the last axis. The new ones are zero."""
    return np.concatenate([columns, np.zeros_like(columns)], axis=-1)


def _common(sizes: Array) -> int:
    """The size that all of many have, or 0."""
    return int(sizes[0]) if len(sizes) > 1 and (sizes == sizes[0]).all() else 0


def _pages(size: int) -> mmap.mmap:
    """Memory that costs nothing until it is written, and can be given back a page at a time."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
