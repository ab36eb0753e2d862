"""What changes with every packet, for all of a client's streams: a row each, in arrays."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
from voxloom.stream.audio.encodings import Bytes, as_int16
from voxloom.stream.audio.packets import Packets
from voxloom.stream.audio.pairing import Pairing
from voxloom.stream.audio.sample_format import FLOAT_SIZE, SampleFormat
from voxloom.stream.net import protocol
from voxloom.stream.net.client.replay_buffer import ReplayBuffer, doubled
from voxloom.stream.net.client.result_queue import ResultQueue
from voxloom.stream.net.protocol import CHUNK, END, MAX_MESSAGE, ROW, SLACK, WINDOW, Opened, Results
from voxloom.stream.results import Batch, Event, Result, Widths
from voxloom.stream.stages.stage import MAX_STAGES

EPOCHS = 1 << 32  # the number of different epochs
_NEVER = 1 << 62  # an offset or count that no stream reaches
_ROOM = MAX_MESSAGE - 2 * FLOAT_SIZE * WINDOW - 256  # a message this full still takes any chunk
_INBOX = 1 << 14  # bytes of a row, since each packet is joined to those before it
_REPLAY_SECONDS = 3  # a little more than lies between two snapshots
# These are counted. Each stage has a count of its own output, and one of its events.
_FRAMES, _SAMPLES, _STAGES = range(3)
_EVENTS = _STAGES + MAX_STAGES


class Offsets(NamedTuple):
    """How far a stream has got."""

    done: int  # A worker has run the audio before this,
    polled: int  # and its owner has taken the results before this.
    kept: int  # The latest snapshot ends here, and the audio that is kept begins.
    saved: int  # This is as `kept`, but less if that snapshot lacks a change of settings.


class StreamTable:
    """Audio goes in by row and out in messages. Results come back, and wait in `results`.

    Row 0 is nobody's: it takes the results of streams that have left, and drops them.
    """

    def __init__(self, buffer_seconds: float) -> None:
        self.buffer_seconds, self.results = buffer_seconds, ResultQueue()
        self.open_rows: dict[Hashable, int] = {}  # of the streams that can be fed, by id
        self.pairings: dict[Hashable, Pairing] = {}  # of those that are fed a far end
        self.unsent = False  # whether there may be audio or flags that have not been sent
        self._audio = ReplayBuffer()
        self._inbox: dict[int, bytes] = {}  # by row: the newest bytes, which are stored together
        self._sending, self._progress = np.zeros((2, 6, 1), np.int64)
        self._feeding = np.array([[0], [-1]], np.int64)
        self._counts = np.zeros((3, _EVENTS + 1 + MAX_STAGES, 1), np.int64)
        self._marks, self._objects = np.zeros((2, 1), np.bool_), np.zeros((2, 1), object)
        self._makes_audio = False
        self._widths: Widths | None = None
        self._event_kinds = {"": _EVENTS}  # by stage
        self._free: list[int] = []
        self._by_key: Array | None = None  # the rows in the order of their keys
        self._grow()
        self._given[:, 0] = _NEVER

    def _grow(self) -> None:
        """Double the number of rows. Each column is a view of one of these blocks."""
        self._sending, self._progress = doubled(self._sending), doubled(self._progress)
        self._marks, self._objects = doubled(self._marks), doubled(self._objects)
        self._counts, self._feeding = doubled(self._counts), doubled(self._feeding)
        # Bytes need no check up to an offset. For one entry, a view is quicker than NumPy.
        self._fed, self._unchecked = self._feeding
        self._fed_view, self._unchecked_view = self._fed.data, self._unchecked.data
        # A key joins a session's number and an epoch, and is 0 while no worker has the stream.
        # The flags go with the next chunk that reaches the end of the audio.
        self._key, self._slot, self._window, self._sent, self._credit, self._flags = self._sending
        # The limit is on the audio beyond `polled`. A snapshot lies among those that came with it.
        self._done, self._polled, self._saved, self._limit, self._at, self._size = self._progress
        # Results are counted up to now, up to the snapshot, and up to the last failover.
        self._heard, self._at_snapshot, self._given = self._counts
        self._unread, self._s16le = self._marks
        self._ids, self._snapshots = self._objects
        self._audio.grow()
        self._free += reversed(range(len(self._key) // 2, len(self._key)))
        self._by_key = None

    def add(
        self, id: Hashable, format: SampleFormat, rate: int, offset: int, snapshot: bytes
    ) -> int:
        if not self._free:
            self._grow()
        row, second = self._free.pop(), format.offset(rate)
        self._audio.open(row, format, offset, _REPLAY_SECONDS * second)
        self._ids[row], self._s16le[row] = id, format.encoding == "s16le"
        self._done[row] = self._polled[row] = self._fed[row] = offset
        self._unchecked[row] = -1
        self._limit[row] = min(self.buffer_seconds * second, _NEVER)
        self._counts[..., row], self._unread[row], self._saved[row] = 0, False, -1
        self._snapshots[row], self._at[row], self._size[row] = snapshot, 0, len(snapshot)
        self.open_rows[id] = row
        return row

    def remove(self, row: int) -> None:
        self.open_rows.pop(self._ids[row], None)
        self.pairings.pop(self._ids[row], None)
        self.results.claimed.pop(self._ids[row], None)
        self._objects[:, row] = None
        self._inbox.pop(row, None)
        self._audio.close(row)
        self._free.append(row)

    def fed(self, row: int) -> int:
        return int(self._fed_view[row])

    def offsets(self, row: int) -> Offsets:
        kept = self._audio.kept.item(row)
        return Offsets(self._done.item(row), self._polled.item(row), kept, self._saved.item(row))

    # Audio.

    def offer_bytes(self, row: int, data: bytes) -> bool:
        """Take a live packet at the least cost, unless it needs the checks of `offer`."""
        end = self._fed_view[row] + len(data)
        if end > self._unchecked_view[row]:
            return False
        self._inbox[row] = self._inbox.get(row, b"") + data
        self._fed_view[row], self.unsent = end, True
        return True

    def offer(self, row: int, format: SampleFormat, data: bytes, floats: bool) -> bool:
        """Take one packet quickly, unless it is one of the few that need the checks of `feed`."""
        fed = self._fed_view[row]
        end = fed + format.advance(len(data), floats)
        most = self._polled.item(row) + self._limit.item(row)
        if end > most or (floats and format.spare(fed)):
            return False
        if row in self._inbox:
            self._audio.append(row, self._inbox[row], False, fed)
            del self._inbox[row]
        unchecked = min(most, end + _INBOX)
        self._audio.append(row, data, floats, end)
        self._fed_view[row], self._unchecked_view[row], self.unsent = end, unchecked, True
        return True

    def feed(
        self, rows: Array, packets: Packets, *, int16: bool = False, force: bool = False
    ) -> list[Hashable]:
        """Take all the packets, or none and return the streams whose buffers are too full.

        With `int16`, the floats were made from int16. With `force`, the buffers have no limit.
        """
        self._store_inbox()
        formats, fed = self._audio.formats.of(rows), self._fed[rows]
        packets.check_whole(formats, fed)
        waiting = fed - self._polled[rows]
        if not force and (full := packets.overflowing(formats, waiting, self._limit[rows], SLACK)):
            return full
        spans = formats.advance(packets.sizes, packets.floats)
        if int16 and self._s16le[rows].all():  # As bytes, they are half as much to keep and send.
            data = as_int16(np.frombuffer(packets.data, np.float32)).tobytes()
            packets = Packets(packets.ids, data, spans, floats=False)
        self._audio.append_many(rows, packets, ends := fed + spans)
        self._fed[rows], self.unsent = ends, True
        return []

    def _store_inbox(self) -> None:
        if inbox := self._inbox:
            rows = np.fromiter(inbox, np.int64, len(inbox))
            ends = self._fed[rows]
            self._unchecked[rows] = np.minimum(
                self._polled[rows] + self._limit[rows], ends + _INBOX
            )
            packets = Packets((), b"".join(inbox.values()), ends - self._audio.fed[rows], False)
            self._audio.append_many(rows, packets, ends)
            self._inbox = {}

    def flag(self, row: int, flag: int) -> None:
        self._flags[row] |= flag
        self.unsent = True

    def finish(self, row: int) -> None:
        """Take no more audio for a row. This makes no call, so Ctrl-C cannot leave it half done."""
        del self.open_rows[self._ids[row]]
        self._flags[row] |= END
        self.unsent = True

    def attach(self, row: int, session: int, opened: Opened, flags: int) -> None:
        """A worker has the stream as of its snapshot, and will give some results again."""
        self._makes_audio, self._widths = opened.audio, opened.stages
        names = ["", *(opened.stages or ())]
        self._event_kinds = dict(zip(names, range(_EVENTS, _EVENTS + 1 + MAX_STAGES), strict=False))
        self._given[:, row] = np.maximum(self._given[:, row], self._heard[:, row])
        self._heard[:, row] = self._at_snapshot[:, row]
        self._key[row], self._by_key = session * EPOCHS + opened.epoch, None
        self._slot[row], self._window[row], self._flags[row] = opened.slot, opened.window, flags
        self._sent[row], self._credit[row] = opened.offset, opened.offset + opened.window
        self.unsent = True

    def detach(self, row: int) -> None:
        self._key[row], self._by_key = 0, None

    def outgoing(self) -> Iterator[tuple[int, bytes]]:
        """Messages, by session, with all the audio that credit allows, and then its flags."""
        self._store_inbox()
        audio = self._audio
        due = (np.minimum(audio.fed, self._credit) > self._sent) | (self._flags > 0)
        rows = np.flatnonzero(due & (running := self._key > 0))
        while len(rows):  # A stream has a round for each run of bytes or floats.
            chunks, offsets = np.empty(len(rows), CHUNK), self._sent[rows]
            places, sizes, ends, floats = audio.find(rows, offsets, self._credit[rows])
            last = ends == audio.fed[rows]
            flags = self._flags[rows] * last
            sessions, chunks["epoch"] = np.divmod(self._key[rows], EPOCHS)
            chunks["slot"], chunks["offset"] = self._slot[rows], offsets
            chunks["size"], chunks["flags"] = sizes, flags
            for session, kind, part in _messages(sizes + flags > 0, sessions, floats, sizes):
                body = chunks.take(part).tobytes(), audio.read(places[part], sizes[part])
                yield session, protocol.encode(protocol.Audio(len(part), kind), *body)
            self._sent[rows], self._flags[rows[last]] = ends, 0
            rows = rows[~last & (sizes > 0)]
        self.unsent = bool((running & (audio.fed > self._sent)).any())  # It waits for credit.

    # Snapshots.

    def snapshot(self, row: int) -> tuple[memoryview, int, dict[str, int]]:
        """The latest snapshot, and how many frames, and events of each stage, came before it."""
        at, counts = self._at[row], self._at_snapshot[:, row].tolist()
        snapshot = memoryview(self._snapshots[row])[at : at + self._size[row]]
        events = {name: counts[kind] for name, kind in self._event_kinds.items() if counts[kind]}
        return snapshot, counts[_FRAMES], events

    def counts(self, row: int) -> Array:
        """How many results of each kind a row has had, to pass to `keep`."""
        return np.array(self._heard[:, row])

    def keep(self, row: int, offset: int, snapshot: Bytes, counts: Array, saved: int) -> None:
        """Take a snapshot that came in pieces, unless a later one has overtaken it."""
        if offset >= self._audio.kept[row]:
            self._snapshots[row], self._at[row], self._size[row] = snapshot, 0, len(snapshot)
            self._at_snapshot[:, row], self._saved[row] = counts, saved
            self._audio.discard(row, offset)

    def outdate_snapshot(self, row: int, offset: int) -> None:
        """Note that the latest snapshot lacks a change of settings at this offset."""
        self._saved[row] = min(self._saved[row], offset - 1)

    # Results.

    def receive(self, session: int, message: Results, body: memoryview) -> None:
        """Take in credit and snapshots, and queue the results that are no repeats."""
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
        self._done[rows] = np.maximum(self._done[rows], offsets)
        if len(saved := np.flatnonzero(table["saved"])):
            sizes = table["saved"][saved].astype(np.int64)
            self._keep_many(rows[saved], offsets[saved], sizes, bytes(snapshots))

        ended = {}
        for epoch in message.ended:
            if row := self._rows(session, [epoch]).item():
                ended[self._ids[row]], self._unread[row] = message.saturations.get(epoch, 0), True
        listed = self._unread[rows] = self._unread[rows] | (frames + samples > 0)
        self.mark_read(rows[~listed])  # They have nothing to poll, so their buffers have room.
        if events or ended or others or len(scores) or len(audio):
            ids, sound = self._ids[rows[listed]].tolist(), audio if self._makes_audio else None
            arrays = frames[listed], scores, samples[listed], sound
            batch = Batch(ids, *arrays, events, {}, ended, self._widths, others)
            self.results.batches.append(batch)

    def report_failure(self, row: int, result: Result) -> None:
        """Queue the result of a stream that has failed. Any more audio is counted and dropped."""
        self._audio.discard(row, _NEVER)
        self._limit[row], self._unread[row] = _NEVER, True
        self.results.batches.append(Batch.of({self._ids[row]: result}))

    def mark_read(self, rows: Array | int) -> None:
        self._unread[rows], self._polled[rows] = False, self._done[rows]

    def mark_polled(self) -> None:
        """Count all results as read, apart from those that are claimed."""
        taken = self._unread.copy()
        taken[list(self.results.claimed.values())] = False
        self.mark_read(np.flatnonzero(taken))

    def _keep_many(self, rows: Array, offsets: Array, sizes: Array, snapshots: bytes) -> None:
        self._snapshots[rows], self._saved[rows] = snapshots, offsets
        self._at[rows], self._size[rows] = ragged.starts(sizes), sizes
        self._at_snapshot[:, rows] = self._heard[:, rows]
        self._audio.discard(rows, offsets)

    def _new(self, rows: Array, kind: int, values: Array, counts: Array) -> tuple[Array, Array]:
        """Count each stream's frames or samples, and return those that it has not yet given."""
        if len(values):
            heard = self._heard[kind][rows] = self._heard[kind][rows] + counts
            if ((new := heard - self._given[kind][rows]) < counts).any():
                new = new.clip(0, counts)
                return values[ragged.ramps(counts.cumsum() - new, new)], new
        return values.copy(), counts

    def _new_events(
        self, session: int, events: list[tuple[int, Event]]
    ) -> dict[Hashable, list[Event]]:
        new: dict[Hashable, list[Event]] = {}
        rows = self._rows(session, [epoch for epoch, _ in events]).tolist()
        for row, (_, event) in zip(rows, events, strict=True):
            kind = self._event_kinds.get(event.stage or "", _EVENTS)
            self._heard[kind, row] += 1
            if self._heard[kind, row] > self._given[kind, row]:
                new.setdefault(self._ids[row], []).append(event)
                self._unread[row] = True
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
            kind = _STAGES + list(widths).index(name)
            if len(values := self._new(row, kind, values, np.array([len(values)]))[0]):
                new.setdefault(self._ids[row.item()], {})[name] = values
                self._unread[row] = True
        return new

    def _rows(self, session: int, epochs: ArrayLike) -> Array:
        """The row of each epoch, or 0 if no stream is running under it."""
        if self._by_key is None:
            self._by_key = self._key.argsort()
        keys = np.asarray(epochs, np.int64) + session * EPOCHS
        rows = self._by_key.take(self._key.searchsorted(keys, sorter=self._by_key), mode="clip")
        return np.asarray(rows * (self._key[rows] == keys))


def _messages(
    due: Array, sessions: Array, floats: Array, sizes: Array
) -> Iterator[tuple[int, bool, Array]]:
    """Sort the chunks that are due into messages: each one's session, kind of audio and chunks."""
    for kind in set(floats.tolist()):
        of_kind = due & (floats == kind)
        for session in set(sessions[of_kind].tolist()):
            (chosen,) = (of_kind & (sessions == session)).nonzero()
            number = ragged.starts(sizes[chosen] + CHUNK.itemsize) // _ROOM
            if number[-1]:
                for part in np.split(chosen, np.flatnonzero(np.diff(number)) + 1):
                    yield session, kind, part
            else:  # They fit in one, as live packets do.
                yield session, kind, chosen
