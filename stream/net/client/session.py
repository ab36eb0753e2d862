"""A client's session with one worker: chunks out and results in, for all its streams there."""

import secrets
import struct
from collections.abc import Callable, Iterator

import numpy as np
import zmq

from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.stream_state import Track
from voxloom.stream.net.protocol import MAX_MESSAGE, ROW, Audio, Listing, Results
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.results import Event

_CHUNK = struct.Struct("<IIQII")  # protocol.CHUNK
_ROOM = MAX_MESSAGE - 4 * protocol.WINDOW - 256  # while under this, any chunk still fits


class Link:
    def __init__(
        self, sockets: Sockets, worker: Listing, now: float, wake: Callable[[], None]
    ) -> None:
        self.worker = worker.address
        # A connection that came back might have lost messages, so each has a session of its own.
        # Credit bounds what is queued, in both directions.
        self.line = sockets.dial(
            *(zmq.DEALER, Address.parse(worker.address), worker.key),
            routing_id=secrets.token_hex(16).encode(),
            reconnect_ivl=-1,
            sndhwm=0,
        )
        self.tracks: dict[int, Track] = {}  # by epoch
        # Any thread may queue chunks. It then wakes the one that owns the socket, to flush them.
        self.unsent, self._wake = False, wake
        self._parcels = {floats: (bytearray(), bytearray()) for floats in (False, True)}
        self._sealed: list[bytes] = []
        self.pinged = now
        self.unanswered: float | None = now  # since when the worker has owed us a sign of life
        self.send(protocol.Hello())

    def send(self, message: protocol.Message, body: bytes = b"") -> None:
        self.line.send(protocol.encode(message, body))

    def post(self, track: Track) -> None:
        """Queue all of a stream's unsent audio that credit allows, and then its flags."""
        tape = track.tape
        while track.slot is not None:
            data, floats, end = tape.read(track.sent, track.credit)
            flags = track.flags if end == tape.end else 0
            if not (data or flags):
                return
            self.add(track, data, floats, end, flags)
            track.flags ^= flags  # only now, so that Ctrl-C cannot lose them

    def add(self, track: Track, data: Bytes, floats: bool, end: int, flags: int = 0) -> None:
        """Queue a stream's next chunk, which reaches `end`. Many streams share a message."""
        if not self.unsent:
            self.unsent = True
            self._wake()
        if floats != track.floats:  # its earlier chunks must not be overtaken
            self._seal(track.floats)
            track.floats = floats
        chunks, audio = self._parcels[floats]
        chunks += _CHUNK.pack(track.slot, track.epoch, track.sent, len(data), flags)
        audio += data
        track.sent = end
        if len(chunks) + len(audio) > _ROOM:
            self._seal(floats)

    def catch_up(self) -> None:
        """Queue whatever a caller, stopped by Ctrl-C, has left behind."""
        for track in self.tracks.values():
            if track.flags or track.sent != track.tape.end:
                self.post(track)

    def flush(self) -> None:
        for floats in False, True:
            self._seal(floats)
        for message in self._sealed:
            self.line.send(message)
        self._sealed, self.unsent = [], False

    def _seal(self, floats: bool) -> None:
        chunks, audio = self._parcels[floats]
        if chunks:
            head = Audio(len(chunks) // _CHUNK.size, floats)
            self._sealed.append(protocol.encode(head, chunks, audio))
            self._parcels[floats] = bytearray(), bytearray()

    def receive(self, message: Results, body: memoryview) -> Iterator[Track]:
        """Hand out results, and yield the streams that have news."""
        rows, body = protocol.table(body, ROW, message.count)
        all_frames, all_samples = int(rows["frames"].sum()), int(rows["samples"].sum())
        scores, body = protocol.table(body, np.dtype("<f4"), all_frames * message.width)
        audio, snapshots = protocol.table(body, np.dtype("<f4"), all_samples)
        scores = scores.reshape(all_frames, message.width)
        events: dict[int, list[Event]] = {}
        for epoch, event in message.events:
            events.setdefault(epoch, []).append(event)
        frame = sample = byte = 0
        for epoch, frames, samples, saved, offset in rows.tolist():
            track = self.tracks.get(epoch)
            if track is not None and track.opened is not None:
                sound = audio[sample : sample + samples] if track.opened.audio else None
                track.receive(scores[frame : frame + frames], events.get(epoch, []), sound, offset)
                if saved:
                    track.save(bytes(snapshots[byte : byte + saved]), offset)
                if track.sent < track.tape.end:
                    self.post(track)
                if track.news:
                    yield track
            frame, sample, byte = frame + frames, sample + samples, byte + saved
