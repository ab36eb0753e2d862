"""A client's requests, written once for threads and for asyncio.

A request that may have to wait is a generator, run with the courier's lock held. It yields when it
must wait for a change, saying for how long at most, and returns its answer.
"""

import math
import time
import weakref
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from voxloom.stream.audio.encodings import Bytes, as_packet, as_packets
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.net import addresses, protocol
from voxloom.stream.net.client.io_thread import Courier, Timeouts
from voxloom.stream.net.client.stream_state import Track
from voxloom.stream.net.protocol import ANSWER, END, SLACK, SNAPSHOT, Offer
from voxloom.stream.net.sockets import Folder, Sockets
from voxloom.stream.results import Result
from voxloom.stream.runtime import snapshots
from voxloom.stream.runtime.slots import check_encoding, checked_rate

T = TypeVar("T")
Request = Generator[float | None, None, T]


class Desk:
    """The base of `Client` and `AsyncClient`."""

    def __init__(
        self,
        address: str = addresses.DEFAULT,
        model: str | None = None,
        *,
        keys: Folder | None = None,
        insecure: bool = False,
        publish: bool = True,
        buffer_seconds: float = 600,
        connect_timeout: float = 10,
        worker_timeout: float = 3,
        failover_timeout: float = 30,
    ) -> None:
        """Connect in the background, to run `model`: by default, the server's first.

        `keys` is a folder from `voxloom keys`. A worker that is silent for `worker_timeout` seconds
        loses its streams, which fail unless another takes them within `failover_timeout`.
        """
        timeouts = Timeouts(connect_timeout, worker_timeout, failover_timeout)
        if not all(x > 0 for x in (buffer_seconds, connect_timeout, failover_timeout)):
            raise ValueError("buffer_seconds and the timeouts must be above 0")
        if not worker_timeout >= protocol.HEARTBEAT:
            raise ValueError(f"worker_timeout must be at least {protocol.HEARTBEAT:g} s")
        model = None if model is None else str(model)
        server, sockets = addresses.Address.parse(address), Sockets(keys, insecure)
        try:
            self._courier = Courier(sockets, server, model, timeouts)
        except BaseException:
            sockets.close()
            raise
        self._publish, self._buffer_seconds = publish, buffer_seconds
        self._tracks: dict[Hashable, Track] = {}  # until the final result is delivered
        self._names: set[str] = set()  # their ids as they travel: any two may meet at a worker
        self._closed = False
        weakref.finalize(self, self._courier.stop)  # or its heartbeats would hold slots for ever

    def _check_process(self) -> None:
        """Before taking the lock, which a fork may have copied while it was held."""
        if self._courier.forked:
            raise StreamError("forked", "this client belongs to the parent process: make another")

    def _check(self, track: Track | None = None) -> None:
        if self._closed:
            raise StreamError("closed", "the client is closed")
        if track is not None and track.finished:
            raise StreamError("finished", f"stream {track.id!r} has finished")

    def _until(self, condition: Callable[[], object], timeout: float | None) -> Request[bool]:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not condition():
            self._check()
            left = None if deadline is None else min(deadline - time.monotonic(), 1e6)
            if left is not None and left <= 0:
                return False
            yield left
        return True

    def _describe(self) -> Request[tuple[Offer, int]]:
        """Our model, and the slots of all the workers that run it."""
        courier, placement = self._courier, self._courier.placement
        yield from self._until(
            lambda: (
                placement.offers() or courier.broken or (placement.settled and placement.workers)
            ),
            courier.timeouts.connect,
        )
        if not (offers := placement.offers()):
            raise courier.broken or (
                placement.obstacle() if placement.answered else courier.silence()
            )
        return next(iter(offers.values())), sum(placement.workers[each].slots for each in offers)

    def _open(
        self,
        id: Hashable,
        rate: int | None,
        encoding: str | None,
        snapshot: bytes | None,
        timeout: float | None,
    ) -> Request[Track]:
        self._check()
        if id in self._tracks or str(id) in self._names:
            raise StreamError("duplicate", f"there is already a stream {id!r}")
        # Whatever cannot be put in a message must not reach the thread that all streams share.
        if encoding is not None:
            check_encoding(encoding)
            encoding = str(encoding)  # not a subclass, such as NumPy's
        if rate is not None:
            rate = checked_rate(rate, encoding or "s16le")
        if snapshot is not None:
            snapshots.decode(snapshot)
        if self._courier.broken and self._courier.broken.code == "closed":
            raise self._courier.broken
        request = protocol.Open(0, protocol.checked_id(str(id)), None, rate, encoding, True)
        track = self._tracks[id] = Track(id, request, bytes(snapshot or b""), self._publish)
        self._names.add(request.id)
        now = time.monotonic()
        track.deadline = now + self._courier.timeouts.connect
        track.patience = math.inf if timeout is None else now + timeout
        self._courier.add(track)
        try:
            yield from self._until(lambda: track.opened or track.error, None)
            if track.opened is None:
                assert track.error is not None
                raise track.error
        except BaseException:  # refused, interrupted or cancelled
            self._courier.abandon(track)
            self._courier.news.pop(track, None)
            self._forget(track)
            raise
        track.limit = self._buffer_seconds * track.opened.rate * track.width
        return track

    def _forget(self, track: Track) -> None:
        self._tracks.pop(track.id, None)
        self._names.discard(track.request.id)

    def _packet(self, track: Track, audio: Bytes | ArrayLike) -> tuple[bytes, bool]:
        """What to send, and whether it is floats. An array is never squeezed into the encoding."""
        packet = as_packet(audio, track.width)
        if isinstance(packet, bytes):
            return packet, False
        if track.tape.end % track.width:
            raise AudioError(f"stream {track.id!r} is part way through a sample's bytes")
        if track.request.encoding == "s16le" and np.asarray(audio).dtype.kind == "i":
            return np.asarray(audio, "<i2").tobytes(), False
        return packet.tobytes(), track.request.encoding != "f32le"

    def _offer(self, track: Track, data: bytes, floats: bool, force: bool = False) -> bool:
        """Take a packet if it fits."""
        if self._closed or track.finished:
            self._check(track)
        tape, size = track.tape, len(data) // 4 * track.width if floats else len(data)
        if track.error is not None:  # its owner is told through `poll`
            tape.end += size
            return True
        if not (force or self._fits(track, size)):
            return False
        if data:
            waits = track.sent != tape.end
            tape.append(data, floats, size)
            if waits or tape.end > track.credit or track.worker is None:
                self._courier.touch(track)
            else:  # as live audio is: there is no need to read it back
                self._courier.links[track.worker].add(track, data, floats, tape.end)
        return True

    def _feed(
        self, track: Track, data: bytes, floats: bool, timeout: float | None
    ) -> Request[None]:
        if not (yield from self._until(lambda: self._offer(track, data, floats), timeout)):
            raise StreamError(
                "overflow",
                f"stream {track.id!r} would have over {self._buffer_seconds:g} s of audio "
                "waiting: call poll(), then feed this again",
            )

    def _fits(self, track: Track, size: int) -> bool:
        waiting = track.tape.end - track.polled
        return waiting + size <= track.limit or waiting <= SLACK * track.width

    def _feed_many(
        self,
        ids: Sequence[Hashable],
        audio: Bytes | ArrayLike,
        sizes: ArrayLike | None,
        timeout: float | None,
    ) -> Request[None]:
        self._check()
        data, floats, lengths = as_packets(audio, len(ids), sizes)
        if len(set(ids)) < len(ids):
            raise ValueError("an id is repeated")
        packets = []
        for id, size, end in zip(ids, lengths.tolist(), lengths.cumsum().tolist(), strict=True):
            if (track := self._tracks.get(id)) is None or track.opened is None:
                raise StreamError("unknown", f"there is no stream {id!r}")
            packets.append((track, data[end - size : end]))

        def fit() -> bool:
            for track, _ in packets:
                self._check(track)
                if floats and track.tape.end % track.width:
                    raise AudioError(f"stream {track.id!r} is part way through a sample's bytes")
            return all(
                track.error or self._fits(track, len(x) // 4 * track.width if floats else len(x))
                for track, x in packets
            )

        if not (yield from self._until(fit, timeout)):
            raise StreamError(
                "overflow",
                f"a stream would have over {self._buffer_seconds:g} s of audio "
                "waiting: call poll(), then feed this again",
            )
        for track, packet in packets:
            self._offer(track, packet, floats)

    def _run_audio(self, track: Track, data: bytes, floats: bool) -> Request[Result]:
        courier = self._courier
        self._offer(track, data, floats, force=True)
        target = track.tape.end

        def answered() -> bool:
            reached = track.done if track.barrier == ANSWER else track.saved
            return reached >= target or track.error is not None or track.final

        track.claimed = True
        try:
            if not answered():
                track.flags |= track.barrier
                courier.touch(track)
            yield from self._until(answered, None)
            self._check(track)
            courier.news.pop(track, None)
            return track.take()
        finally:
            track.claimed = False
            if track.news:
                courier.news[track] = None
            courier.announce()

    def _poll(self, timeout: float | None) -> Request[dict[Hashable, Result]]:
        courier = self._courier
        yield from self._until(
            lambda: self._closed or any(not track.claimed for track in courier.news), timeout
        )
        results = {}
        news, courier.news = courier.news, {}
        for track in news:
            if not (track.claimed or self._closed):
                results[track.id] = track.take()
                if track.final:
                    self._forget(track)
        if results:
            courier.announce()  # there is room for a `feed` that waits
        return results

    def _finish(self, track: Track, wait: bool) -> Request[Result | None]:
        self._check(track)
        track.finished = True
        if track.error is None:
            track.flags |= END
            self._courier.touch(track)
        else:
            self._courier.conclude(track)
        self._courier.announce()
        if not wait:
            return None
        track.claimed = True
        try:
            yield from self._until(lambda: track.final and not self._closed, None)
        except BaseException:  # interrupted or cancelled: the rest comes through `poll`
            track.claimed = False
            if track.news:
                self._courier.news[track] = None
                self._courier.announce()
            raise
        self._courier.news.pop(track, None)
        self._forget(track)
        return track.take()

    def _snapshot(self, track: Track) -> Request[bytes]:
        self._check(track)
        target = track.wanted = track.tape.end
        if track.saved < target:
            track.flags |= SNAPSHOT
            self._courier.touch(track)
        yield from self._until(lambda: track.saved >= target or track.error or track.final, None)
        self._check(track)
        if track.error is not None:
            raise StreamError("failed", str(track.error))
        return track.snapshot

    def _close(self) -> None:
        if not self._courier.forked:
            with self._courier.lock:
                self._closed = True
                self._tracks.clear()
            self._courier.stop()


class Handle:
    """The base of both kinds of stream."""

    def __init__(self, track: Track) -> None:
        assert track.opened is not None
        self.id, self.rate, self.encoding = track.id, track.opened.rate, track.opened.encoding
        self._track = track

    @property
    def offset(self) -> int:
        """The bytes fed, an array's samples as if encoded."""
        return self._track.tape.end

    @property
    def worker(self) -> str | None:
        """The address of the worker that has the stream, or None while none has."""
        return None if self._track.slot is None else self._track.worker

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r}, rate={self.rate}, encoding={self.encoding!r})"
