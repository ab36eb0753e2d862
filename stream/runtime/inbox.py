"""Audio that waits for its turn, as it came: a table of packets, and their bytes."""

import struct
import threading
from collections import defaultdict, deque
from collections.abc import Set

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.structs import ENCODED, END, FLOATS, PACKET
from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.runtime.records import Sources

packet_record = struct.Struct(f"qqq{PACKET.size - 24}x").pack  # of a slot, a size and a kind


class Inbox:
    """Any thread that holds `lock` may add to `packets` and `audio`. The rest is for one thread."""

    def __init__(self, sources: Sources) -> None:
        self.lock = threading.RLock()  # Ctrl-C can leave it held
        self.packets, self.audio = bytearray(), bytearray()
        # What did not fit a turn waits here, so that a long backlog is not looked at every time.
        self.backlogs: dict[int, deque[tuple[int, memoryview]]] = defaultdict(deque)
        self._formats, self._fed = sources.formats, sources.fed

    def put(self, slot: int, data: Bytes, kind: int, advance: int) -> None:
        """Add a packet, and move the offset. Ctrl-C cannot land between these lines."""
        self.packets += packet_record(slot, len(data), kind)
        self.audio += data
        self._fed[slot] += advance

    def put_many(self, slots: Array, data: Bytes, sizes: Array, floats: bool) -> None:
        """Add packets that follow one another in `data`. Slots may repeat."""
        table = np.zeros(len(slots), PACKET.dtype)
        table["slot"], table["size"], table["kind"] = slots, sizes, FLOATS if floats else ENCODED
        advances = self._formats.of(slots).advance(sizes, True) if floats else sizes
        self.packets += table.data
        self.audio += data
        np.add.at(self._fed, slots, advances)

    def drop(self, slot: int) -> None:
        self.backlogs.pop(slot, None)
        with self.lock:
            slots = np.frombuffer(self.packets, PACKET.dtype)["slot"]
            slots[slots == slot] = -1
            del slots  # a bytearray cannot grow while it has a view

    def drop_end(self, slot: int) -> None:
        """Take back the end of a stream. Hold `lock`."""
        if (backlog := self.backlogs.get(slot)) and backlog[-1][0] == END:
            backlog.pop()
        table = np.frombuffer(self.packets, PACKET.dtype)
        table["slot"][(table["slot"] == slot) & (table["kind"] == END)] = -1

    def take(self) -> tuple[bytearray, bytearray]:
        """Take all that has come since the last time."""
        with self.lock:
            taken = self.packets, self.audio
            self.packets, self.audio = bytearray(), bytearray()
        return taken

    def add_backlogs(
        self, packets: bytearray, audio: bytearray, share: int, held: Set[int]
    ) -> None:
        """Put `share` samples of each backlog that is not `held` in place of its new packets."""
        self.keep(packets, audio, [*self.backlogs, *held])
        for slot in self.backlogs.keys() - held:
            backlog, format = self.backlogs[slot], self._formats[slot]
            room = format.offset(share)
            while backlog:
                kind, data = backlog.popleft()
                fits = len(data) if kind == END else format.size(room, kind == FLOATS)
                size = min(len(data), fits)
                packets += packet_record(slot, size, kind)
                audio += data[:size]
                room -= format.advance(size, kind == FLOATS)
                if size < len(data):
                    backlog.appendleft((kind, data[size:]))
                    break
            if not backlog:
                del self.backlogs[slot]

    def keep(self, packets: bytearray, audio: bytearray, only: list[int] | None = None) -> None:
        """Move what has not been used of these packets, or of those of some slots, to backlogs."""
        table = np.frombuffer(packets, PACKET.dtype)
        slots, ends = table["slot"], table["size"].cumsum()
        starts = ends - table["size"] + table["used"]
        kept = (starts < ends) & ((slots >= 0) if only is None else np.isin(slots, only))
        columns = (column[kept].tolist() for column in (slots, table["kind"], starts, ends))
        moved = [*zip(*columns, strict=True)]
        add = deque.append if only else deque.appendleft  # what a turn left came from the front
        for slot, kind, start, end in moved if only else reversed(moved):
            add(self.backlogs[slot], (kind, memoryview(audio[start:end])))
        slots[kept] = -1
