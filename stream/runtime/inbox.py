"""Audio that waits for its turn, as it came: a table of pieces, and their bytes."""

import struct
import threading
from collections import defaultdict, deque
from collections.abc import Set

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.structs import ENCODED, END, FLOATS, PIECE
from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.runtime.records import Sources

piece = struct.Struct(f"qqq{PIECE.size - 24}x").pack  # of a slot, a size and a kind


class Inbox:
    """Any thread that holds `lock` may add to `pieces` and `audio`. The rest is for one thread."""

    def __init__(self, sources: Sources) -> None:
        self.lock = threading.RLock()  # Ctrl-C can leave it held
        self.pieces, self.audio = bytearray(), bytearray()
        # What did not fit a turn waits here, so that a long backlog is not looked at every time.
        self.backlogs: dict[int, deque[tuple[int, memoryview]]] = defaultdict(deque)
        self._widths, self._fed = sources.widths, sources.fed

    def put(self, slot: int, data: Bytes, kind: int, covered: int) -> None:
        """`covered` is its length in the stream's encoding. Ctrl-C cannot land between these."""
        self.pieces += piece(slot, len(data), kind)
        self.audio += data
        self._fed[slot] += covered

    def put_many(self, slots: Array, data: Bytes, sizes: Array, kind: int) -> None:
        table = np.zeros(len(slots), PIECE.dtype)
        table["slot"], table["size"], table["kind"] = slots, sizes, kind
        self.pieces += table.data
        self.audio += data
        self._fed[slots] += sizes // 4 * self._widths[slots] if kind == FLOATS else sizes

    def drop(self, slot: int) -> None:
        self.backlogs.pop(slot, None)
        with self.lock:
            slots = np.frombuffer(self.pieces, PIECE.dtype)["slot"]
            slots[slots == slot] = -1
            del slots  # a bytearray cannot grow while it has a view

    def take(self) -> tuple[bytearray, bytearray]:
        """All that has come since the last time."""
        with self.lock:
            taken = self.pieces, self.audio
            self.pieces, self.audio = bytearray(), bytearray()
        return taken

    def add_backlogs(self, pieces: bytearray, audio: bytearray, share: int, held: Set[int]) -> None:
        """Put `share` samples of each backlog that is not `held` in place of its new pieces."""
        self.keep(pieces, audio, [*self.backlogs, *held])
        for slot in self.backlogs.keys() - held:
            backlog, width = self.backlogs[slot], self._widths.item(slot)
            room = share * width  # in bytes of the stream's encoding
            while backlog:
                kind, data = backlog.popleft()
                size = min(len(data), {ENCODED: room, FLOATS: room // width * 4, END: 8}[kind])
                pieces += piece(slot, size, kind)
                audio += data[:size]
                room -= size // 4 * width if kind == FLOATS else size
                if size < len(data):
                    backlog.appendleft((kind, data[size:]))
                    break
            if not backlog:
                del self.backlogs[slot]

    def keep(self, pieces: bytearray, audio: bytearray, only: list[int] | None = None) -> None:
        """Move what has not been used of these pieces, or of those of some slots, to backlogs."""
        table = np.frombuffer(pieces, PIECE.dtype)
        slots, ends = table["slot"], table["size"].cumsum()
        starts = ends - table["size"] + table["used"]
        kept = (starts < ends) & ((slots >= 0) if only is None else np.isin(slots, only))
        columns = (column[kept].tolist() for column in (slots, table["kind"], starts, ends))
        moved = [*zip(*columns, strict=True)]
        add = deque.append if only else deque.appendleft  # what a turn left came from the front
        for slot, kind, start, end in moved if only else reversed(moved):
            add(self.backlogs[slot], (kind, memoryview(audio[start:end])))
        slots[kept] = -1
