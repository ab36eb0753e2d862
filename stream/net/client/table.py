"""What changes with every packet, for all of a client's streams: a row each, in arrays."""

from collections.abc import Hashable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
from voxloom.stream.audio.encodings import ENCODINGS, Bytes
from voxloom.stream.net import protocol
from voxloom.stream.net.client.replay_buffer import ReplayBuffer
from voxloom.stream.net.protocol import (
    CHUNK,
    MAX_INLINE,
    MAX_MESSAGE,
    ROW,
    Audio,
    Opened,
    Results,
)
from voxloom.stream.results import Batch, Event, Widths
from voxloom.stream.stages.stage import MAX_STAGES

NEVER = 1 << 62  # an offset or count that no stream reaches
_ROOM = MAX_MESSAGE - 4 * protocol.WINDOW - 256  # a message this full still takes any one chunk
_REPLAY_SECONDS = 3  # a little more than lies between two snapshots
_FRAMES, _SAMPLES, _EVENTS, _STAGES = range(4)  # the last begins a column for each stage


class StreamTable:
    """Row 0 is nobody's: it takes the results of streams that have left, and drops them."""

    def __init__(self) -> None:
        self.audio = ReplayBuffer()
        # A row's key is its session's number and its epoch, or 0 while no worker has it.
        self._key, self._slot, self._window = np.zeros((3, 1), np.int64)
        # Offsets: sent, allowed, run, with results taken, and covered by the latest snapshot.
        self._sent, self._credit, self.done, self.polled, self.saved = np.zeros((5, 1), np.int64)
        # The flags of its next chunk that reaches the end, and how far that may be from `polled`.
        self.flags, self.limit = np.zeros((2, 1), np.int64)
        self.unread, self._makes_audio = np.zeros(1, np.bool_), False
        # Frames, samples and events: up to now, up to the snapshot, and before the last failover.
        self._heard, self._at_snapshot, self._given = np.zeros(
            (3, 1, _STAGES + MAX_STAGES), np.int64
        )
        self._given[0] = NEVER
        # A snapshot stays among those that came with it. A worker that knows no pieces may give one
        # that is too large for it to take back.
        self._ids, self._snapshots, self.oversized = np.zeros((3, 1), object)
        self._snapshot_at, self._snapshot_size = np.zeros((2, 1), np.int64)
        self._widths: Widths | None = None
        self._free: list[int] = []
        self._by_key: Array | None = None

    def add(self, id: Hashable, opened: Opened, snapshot: bytes, buffer_seconds: float) -> int:
        if not self._free:
            self._grow()
        row, width = self._free.pop(), ENCODINGS[opened.encoding].width
        self.audio.open(row, opened.offset, width, _REPLAY_SECONDS * opened.rate * width)
        self._ids[row], self.unread[row], self.saved[row] = id, False, -1
        self.done[row] = self.polled[row] = opened.offset
        self.limit[row] = min(buffer_seconds * opened.rate * width, NEVER)
        self._heard[row] = self._at_snapshot[row] = self._given[row] = self._snapshot_at[row] = 0
        self._snapshots[row], self._snapshot_size[row] = snapshot, len(snapshot)
        return row

    def remove(self, row: int) -> None:
        self._ids[row] = self._snapshots[row] = self.oversized[row] = None
        self.audio.close(row)
        self._free.append(row)

    def attach(self, row: int, session: int, opened: Opened, flags: int) -> None:
        """A worker has the stream as of its snapshot, and will give some results again."""
        self._makes_audio, self._widths = opened.audio, opened.stages
        self._given[row] = np.maximum(self._given[row], self._heard[row])
        self._heard[row] = self._at_snapshot[row]
        self._key[row], self._by_key = session << 32 | opened.epoch, None
        self._slot[row], self._window[row], self.flags[row] = opened.slot, opened.window, flags
        self._sent[row], self._credit[row] = opened.offset, opened.offset + opened.window

    def detach(self, row: int) -> None:
        self._key[row], self._by_key = 0, None

    def snapshot(self, row: int) -> tuple[memoryview, int, int]:
        """The latest that a worker can be sent, and how many frames and events came before it."""
        at, (frames, _, events, *_) = self._snapshot_at[row], self._at_snapshot[row].tolist()
        return memoryview(self._snapshots[row])[at : at + self._snapshot_size[row]], frames, events

    def counts(self, row: int) -> Array:
        """Of its results so far, for `keep`."""
        return np.array(self._heard[row])

    def keep(self, row: int, offset: int, snapshot: Bytes, counts: Array) -> bool:
        """Take a snapshot that came in pieces, unless a later one has overtaken it."""
        if latest := offset >= self.audio.kept.item(row):
            self._snapshots[row], self._at_snapshot[row], self.oversized[row] = (
                snapshot,
                counts,
                None,
            )
            self._snapshot_at[row], self._snapshot_size[row] = 0, len(snapshot)
            self.audio.kept[row] = offset
        return bool(latest)

    def mark_read(self, rows: Array | int) -> None:
        self.unread[rows], self.polled[rows] = False, self.done[rows]

    def outgoing(self) -> Iterator[tuple[int, bytes]]:
        """Messages, by session, with all the audio that credit allows, and then its flags."""
        audio = self.audio
        due = (np.minimum(audio.fed, self._credit) > self._sent) | (self.flags > 0)
        rows = np.flatnonzero(due & (self._key > 0))
        while len(rows):  # a stream has a round for each run of bytes or floats
            keys, offsets = self._key[rows], self._sent[rows]
            places, scales, ends = audio.find(rows, offsets, self._credit[rows])
            sizes, last = (ends - offsets) * scales, ends == audio.fed[rows]
            chunks = np.empty(len(rows), CHUNK)
            chunks["slot"], chunks["epoch"], chunks["offset"] = self._slot[rows], keys, offsets
            chunks["size"], chunks["flags"] = sizes, self.flags[rows] * last
            kinds = (keys >> 32 << 1 | (scales > 1)) * (sizes + chunks["flags"] > 0)
            for kind in set(kinds.tolist()) - {0}:
                for part in _messages(np.flatnonzero(kinds == kind), sizes):
                    head, data = Audio(len(part), bool(kind & 1)), chunks.take(part).tobytes()
                    body = audio.read(places[part], sizes[part])
                    yield kind >> 1, protocol.encode(head, data, body)
            self._sent[rows], self.flags[rows[last]] = ends, 0
            rows = rows[~last & (sizes > 0)]

    def receive(self, session: int, message: Results, body: memoryview) -> Batch | None:
        """Take in credit and snapshots, and return the results that are no repeats, if any."""
        table, body = protocol.table(body, ROW, message.count)
        frames, samples, offsets = (
            table[x].astype(np.int64) for x in ("frames", "samples", "offset")
        )
        scores, body = protocol.table(body, np.dtype("<f4"), frames.sum() * message.width)
        audio, snapshots = protocol.table(body, np.dtype("<f4"), samples.sum())
        scores = scores.reshape(frames.sum(), message.width)
        rows = self._rows(session, table["epoch"])

        events = self._new_events(session, message.events) if message.events else {}
        others = self._new_others(session, message.others) if message.others else {}
        scores, frames = self._new(rows, _FRAMES, scores, frames)
        audio, samples = self._new(rows, _SAMPLES, audio, samples)
        self._credit[rows] = offsets + self._window[rows]
        self.done[rows] = np.maximum(self.done[rows], offsets)
        if len(saved := np.flatnonzero(table["saved"])):
            own, sizes = rows[saved], table["saved"][saved].astype(np.int64)
            self._keep(own, offsets[saved], sizes, bytes(snapshots))

        ended = {}
        for epoch in message.ended:
            if row := self._rows(session, [epoch]).item():
                ended[self._ids[row]], self.unread[row] = message.saturations.get(epoch, 0), True
        listed = self.unread[rows] = self.unread[rows] | (frames + samples > 0)
        self.mark_read(rows[~listed])  # there is nothing to poll, so their buffers have room
        if not (events or ended or others or len(scores) or len(audio)):
            return None
        ids, sound = self._ids[rows[listed]].tolist(), audio if self._makes_audio else None
        return Batch(
            ids,
            frames[listed],
            scores,
            samples[listed],
            sound,
            events,
            {},
            ended,
            self._widths,
            others,
        )

    def _keep(self, rows: Array, offsets: Array, sizes: Array, snapshots: bytes) -> None:
        starts, fit = ragged.starts(sizes), sizes <= MAX_INLINE
        self.saved[rows], self.oversized[rows] = offsets, None
        for i in np.flatnonzero(~fit):  # for the caller that asked: failover needs an older one
            self.oversized[rows[i]] = snapshots[starts[i] : starts[i] + sizes[i]]
        rows = rows[fit]
        self._snapshots[rows], self._at_snapshot[rows] = snapshots, self._heard[rows]
        self._snapshot_at[rows], self._snapshot_size[rows] = starts[fit], sizes[fit]
        self.audio.kept[rows] = offsets[fit]

    def _new(self, rows: Array, kind: int, values: Array, counts: Array) -> tuple[Array, Array]:
        """Count each stream's frames or samples, and return those that it has not yet given."""
        if len(values):
            heard = self._heard[:, kind][rows] = self._heard[:, kind][rows] + counts
            if ((new := heard - self._given[:, kind][rows]) < counts).any():
                new = new.clip(0, counts)
                return values[ragged.ramps(counts.cumsum() - new, new)], new
        return values.copy(), counts

    def _new_events(
        self, session: int, events: list[tuple[int, Event]]
    ) -> dict[Hashable, list[Event]]:
        new: dict[Hashable, list[Event]] = {}
        rows = self._rows(session, [epoch for epoch, _ in events]).tolist()
        for row, (_, event) in zip(rows, events, strict=True):
            self._heard[row, _EVENTS] += 1
            if self._heard[row, _EVENTS] > self._given[row, _EVENTS]:
                new.setdefault(self._ids[row], []).append(event)
                self.unread[row] = True
        return new

    def _new_others(
        self, session: int, others: list[tuple[int, str, Array]]
    ) -> dict[Hashable, dict[str, Array]]:
        new: dict[Hashable, dict[str, Array]] = {}
        rows, widths = self._rows(session, [epoch for epoch, _, _ in others]), self._widths or {}
        for row, (_, name, values) in zip(rows[:, None], others, strict=True):
            if name not in widths or len(values) % (widths[name] or 1):
                raise protocol.malformed(f"it has an output that does not fit a stage {name!r}")
            values = values.reshape(-1, widths[name]) if widths[name] else values
            column = _STAGES + list(widths).index(name)
            if len(values := self._new(row, column, values, np.array([len(values)]))[0]):
                new.setdefault(self._ids[row.item()], {})[name] = values
                self.unread[row] = True
        return new

    def _rows(self, session: int, epochs: ArrayLike) -> Array:
        if self._by_key is None:
            self._by_key = self._key.argsort()
        keys = np.asarray(epochs, np.int64) | session << 32
        rows = self._by_key.take(self._key.searchsorted(keys, sorter=self._by_key), mode="clip")
        return np.asarray(rows * (self._key[rows] == keys))

    def _grow(self) -> None:
        """Double every column, the buffer's too."""
        size, self._by_key = len(self._key), None
        for table in self, self.audio:
            for name, column in vars(table).items():
                if isinstance(column, np.ndarray):
                    setattr(table, name, np.concatenate([column, np.zeros_like(column)]))
        self._free += reversed(range(size, 2 * size))


def _messages(chosen: Array, sizes: Array) -> list[Array]:
    """The chosen chunks, in parts that each fit a message."""
    number = ragged.starts(sizes[chosen] + CHUNK.itemsize) // _ROOM
    return np.split(chosen, np.flatnonzero(np.diff(number)) + 1) if number[-1] else [chosen]
