"""A client's session with one worker: chunks out and results in, for all its streams there."""

import secrets
import struct
from collections.abc import Iterator

import numpy as np
import zmq

from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.protocol import MAX_MESSAGE, ROW, Audio, Listing, Results
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.net.track import Track
from voxloom.stream.results import Event

_CHUNK = struct.Struct("<IIQII")  # protocol.CHUNK
_ROOM = MAX_MESSAGE - 4 * protocol.WINDOW - 256  # while under this, any chunk still fits


class Link:
    def __init__(self, sockets: Sockets, worker: Listing, now: float) -> None:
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
        self.unsent: dict[Track, None] = {}  # those with audio or flags to send
        self.pinged = now
        self.unanswered: float | None = now  # since when the worker has owed us a sign of life
        self.send(protocol.Hello())

    def send(self, message: protocol.Message, body: bytes = b"") -> None:
        self.line.send(protocol.encode(message, body))

    def flush(self) -> None:
        """Send all that credit allows, many streams to a message."""
        while self.unsent:
            tracks, self.unsent = self.unsent, {}
            parcels = _Parcel(self, floats=False), _Parcel(self, floats=True)
            for track in tracks:
                if track.slot is None:
                    continue
                offset, tape, flags = track.sent, track.tape, 0
                data, floats, track.sent = tape.read(offset, track.credit)
                if track.sent == tape.end:
                    flags, track.flags = track.flags, 0
                elif data:
                    self.unsent[track] = None
                if data or flags:
                    parcel = parcels[floats]
                    parcel.chunks += _CHUNK.pack(track.slot, track.epoch, offset, len(data), flags)
                    parcel.audio += data
                    if len(parcel.chunks) + len(parcel.audio) > _ROOM:
                        parcel.send()
            for parcel in parcels:
                parcel.send()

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
                    self.unsent[track] = None
                if track.news:
                    yield track
            frame, sample, byte = frame + frames, sample + samples, byte + saved


class _Parcel:
    def __init__(self, link: Link, floats: bool) -> None:
        self._link, self._floats = link, floats
        self.chunks, self.audio = bytearray(), bytearray()

    def send(self) -> None:
        if self.chunks:
            head = Audio(len(self.chunks) // _CHUNK.size, self._floats)
            self._link.line.send(protocol.encode(head, self.chunks, self.audio))
            self.chunks, self.audio = bytearray(), bytearray()
