"""A client's requests, written once for threads and for asyncio.

A request that may have to wait is a generator, run with the I/O thread's lock held. It yields when
it must wait for a change, saying for how long at most, and returns its answer.
"""

import math
import secrets
import time
import weakref
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.audio.encodings import Bytes, as_int16, named
from voxloom.stream.audio.packets import as_packet, as_packets
from voxloom.stream.audio.resample import checked_rate
from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.net import addresses, protocol
from voxloom.stream.net.client.io_thread import IoThread, Limits, too_old
from voxloom.stream.net.client.stream_state import Change, StreamState
from voxloom.stream.net.protocol import ANSWER, END, SLACK, SNAPSHOT, Listing, Offer
from voxloom.stream.net.sockets import Credentials, Sockets
from voxloom.stream.results import Batch, Result, joined
from voxloom.stream.runtime.wants import wants_of

T = TypeVar("T")
Request = Generator[float | None, None, T]


class ClientBase:
    """The base of `Client` and `AsyncClient`."""

    def __init__(
        self,
        address: str = addresses.DEFAULT,
        model: str | None = None,
        *,
        keys: Credentials | None = None,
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
        limits = Limits(buffer_seconds, connect_timeout, worker_timeout, failover_timeout)
        if not all(x > 0 for x in (buffer_seconds, connect_timeout, failover_timeout)):
            raise ValueError("buffer_seconds and the timeouts must be above 0")
        if not worker_timeout >= protocol.HEARTBEAT:
            raise ValueError(f"worker_timeout must be at least {protocol.HEARTBEAT:g} s")
        model = None if model is None else str(model)
        server, sockets = addresses.Address.parse(address), Sockets(keys, insecure)
        try:
            self._io = IoThread(sockets, server, model, limits)
        except BaseException:
            sockets.close()
            raise
        self._publish, self._table, self._results = publish, self._io.table, self._io.results
        self._streams: dict[Hashable, StreamState] = {}  # until the final result is delivered
        self._rows: dict[Hashable, int] = {}  # of those that can be fed
        self._names: set[str] = set()  # their ids as they travel: any two may meet at a worker
        self._closed = False
        weakref.finalize(self, self._io.stop)  # or its heartbeats would hold slots for ever

    def _check_process(self) -> None:
        """Before taking the lock, which a fork may have copied while it was held."""
        if self._io.forked:
            raise StreamError("forked", "this client belongs to the parent process: make another")

    def _check(self, stream: StreamState | None = None) -> None:
        if self._closed:
            raise StreamError("closed", "the client is closed")
        if stream is not None and stream.finished:
            raise StreamError("finished", f"stream {stream.id!r} has finished")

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
        io, placement = self._io, self._io.placement
        yield from self._until(
            lambda: placement.offers() or io.broken or (placement.settled and placement.workers),
            io.limits.connect,
        )
        if not (offers := placement.offers()):
            raise io.broken or (placement.obstacle() if placement.answered else io.silence())
        return next(iter(offers.values())), sum(placement.workers[each].slots for each in offers)

    def _status(self) -> Request[list[Listing]]:
        io, number = self._io, self._io.ask_for_loads()
        yield from self._until(
            lambda: io.placement.answered >= number or io.broken, io.limits.connect
        )
        if io.placement.answered < number:
            raise io.broken or io.silence()
        return io.placement.listed

    def _open(
        self,
        id: Hashable,
        rate: int | None,
        encoding: str | None,
        snapshot: bytes | None,
        timeout: float | None,
        settings: Mapping[str, object] | None,
        want: Iterable[str] | None,
        wait: bool,
        live: bool | None,
    ) -> Request[StreamState]:
        self._check()
        if id in self._streams or str(id) in self._names:
            raise StreamError("duplicate", f"there is already a stream {id!r}")
        # Whatever cannot be put in a message must not reach the thread that all streams share.
        if encoding is not None:
            encoding = named(encoding)
            encoding = str(encoding)  # not a subclass, such as NumPy's
        if rate is not None:
            rate = checked_rate(rate)
        if snapshot is not None:
            if len(snapshot) > protocol.MAX_SNAPSHOT:
                raise snapshots.refusal(protocol.too_large(len(snapshot)))
            snapshots.decode(snapshot)
        if not wait and (rate is None or snapshot is not None):
            raise ValueError("to open without waiting, give a rate and no snapshot")
        if self._io.broken and self._io.broken.code == "closed":
            raise self._io.broken
        request = protocol.Open(0, protocol.checked_id(str(id)), None, rate, encoding, True)
        request.opening = secrets.token_hex(8) if self._publish else None
        if want is not None:
            request.want = sorted(wants_of(want))
        own, now = protocol.checked_settings(settings or {}), time.monotonic()
        deadlines = now + self._io.limits.connect, math.inf if timeout is None else now + timeout
        stream = self._streams[id] = StreamState(id, request, bytes(snapshot or b""), *deadlines)
        stream.settings = own
        stream.live = request.live = None if live is None else bool(live)
        self._names.add(request.id)
        self._io.add(stream, wait)
        try:
            if not wait:
                request.encoding = encoding or "s16le"
                expected = protocol.Opened(0, 0, rate or 0, request.encoding, 0, 0, 0, False, "")
                self._io.enter(stream, expected)
            yield from self._until(lambda: stream.row or stream.error, None)
            if not stream.row:
                assert stream.error is not None
                raise stream.error
            self._table.audio.make_room(stream.row)  # now, rather than for a live packet
        except BaseException:  # refused, interrupted or cancelled
            self._io.abandon(stream)
            if stream.row:
                self._results.take(id)
            self._forget(stream)
            raise
        self._rows[id] = stream.row
        return stream

    def _forget(self, stream: StreamState) -> None:
        row, stream.length, stream.row = stream.row, self._table.audio.fed.item(stream.row), 0
        self._streams.pop(stream.id, None)
        self._results.claimed.pop(stream.id, None)
        self._names.discard(stream.request.id)
        self._io.finishing.discard(stream)
        if row:
            self._table.remove(row)

    def _offer(self, stream: StreamState, data: bytes, floats: bool, force: bool = False) -> bool:
        """Take a packet if it fits."""
        if self._closed or stream.finished:
            self._check(stream)
        table, row, scale = self._table, stream.row, 1
        fed, width = table.audio.fed.item(row), table.audio.width.item(row)
        if floats:
            if fed % width:
                raise _split_sample(stream.id)
            scale = 4 // width
        waiting = fed - table.polled.item(row)
        fits = waiting <= SLACK * width or waiting + len(data) // scale <= table.limit.item(row)
        if fits or force:
            table.audio.append(row, data, scale)
            self._io.wake()
        return fits

    def _offer_many(self, ids: Sequence[Hashable], data: bytes, kind: str, sizes: Array) -> bool:
        """Take all the packets if each fits. `kind` is "bytes", "floats" or "int16" as floats."""
        self._check()
        try:
            rows = np.fromiter(map(self._rows.__getitem__, ids), np.int64, len(ids))
        except KeyError as error:
            self._check(self._streams.get(id := error.args[0]))
            raise StreamError("unknown", f"there is no stream {id!r}") from None
        table = self._table
        fed, widths, scales = table.audio.fed[rows], table.audio.width[rows], np.ones_like(rows)
        if kind != "bytes" and (split := fed % widths).any():
            raise _split_sample(ids[int(split.argmax())])
        if kind == "int16" and (widths == 2).all():  # half as much to keep and send
            data, sizes = as_int16(np.frombuffer(data, np.float32)).tobytes(), sizes // 2
        elif kind != "bytes":
            scales = 4 // widths
        waiting = fed - table.polled[rows]
        fits = (waiting <= SLACK * widths) | (waiting + sizes // scales <= table.limit[rows])
        if all_fit := bool(fits.all()):
            table.audio.append_many(rows, data, sizes, scales)
            self._io.wake()
        return all_fit

    def _feed(self, offer: Callable[[], bool], whose: str, timeout: float | None) -> Request[None]:
        if not (yield from self._until(offer, timeout)):
            raise StreamError(
                "overflow",
                f"{whose} would have over {self._io.limits.buffer:g} s of audio "
                "waiting: call poll(), then feed this again",
            )

    def _feed_one(
        self, stream: StreamState, data: bytes, floats: bool, timeout: float | None
    ) -> Request[None]:
        whose = f"stream {stream.id!r}"
        return self._feed(lambda: self._offer(stream, data, floats), whose, timeout)

    def _feed_many(
        self,
        ids: Sequence[Hashable],
        audio: Bytes | ArrayLike,
        sizes: ArrayLike | None,
        timeout: float | None,
    ) -> Request[None]:
        _, data, lengths, floats = as_packets(ids, audio, sizes)
        kind = "bytes" if not floats else "int16" if _is_int16(audio) else "floats"
        return self._feed(lambda: self._offer_many(ids, data, kind, lengths), "a stream", timeout)

    def _poll(self, timeout: float | None) -> Request[dict[Hashable, Result]]:
        results = self._results.take_results() if (yield from self._news(timeout)) else {}
        for id in [id for id, result in results.items() if result.final]:
            self._forget(self._streams[id])
        return results

    def _poll_batches(self, timeout: float | None) -> Request[list[Batch]]:
        batches = self._results.take_batches() if (yield from self._news(timeout)) else []
        for id in [id for batch in batches for id in batch.ended]:
            self._forget(self._streams[id])
        return batches

    def _news(self, timeout: float | None) -> Request[bool]:
        """Wait for something to poll, and count it as taken."""
        ready = yield from self._until(lambda: self._closed or self._results.ready(), timeout)
        if self._closed or not ready:
            return False
        taken = self._table.unread.copy()
        taken[list(self._results.claimed.values())] = False
        self._table.mark_read(np.flatnonzero(taken))
        self._io.announce()  # there is room for a `feed` that waits
        return True

    def _claim(self, stream: StreamState, waiting: Request[object]) -> Request[Result]:
        """Wait, and take a stream's results. `poll` gets them only if we are interrupted."""
        stream.claims.append(ending := stream.finished)
        try:
            self._results.claimed[stream.id] = stream.row
            yield from waiting
            self._table.mark_read(stream.row)
            return joined(self._results.take(stream.id) or [stream.empty_result()])
        finally:
            stream.claims.remove(ending)
            if stream.row and not stream.claims:  # with no row, its id may be another stream's
                self._results.claimed.pop(stream.id, None)
            self._io.announce()

    def _catch_up(self, stream: StreamState, snapshot: bool) -> Request[None]:
        """Wait until all the audio fed has run, and perhaps until a snapshot covers it."""
        table, target = self._table, self._table.audio.fed[stream.row]

        def answered() -> bool:
            reached = table.saved if snapshot or stream.barrier != ANSWER else table.done
            return reached[stream.row] >= target or stream.error is not None or stream.final

        if not answered():
            table.flags[stream.row] |= SNAPSHOT if snapshot else stream.barrier
            self._io.wake()
        yield from self._until(answered, None)
        self._check(stream)

    def _run_audio(self, stream: StreamState, data: bytes, floats: bool) -> Request[Result]:
        self._offer(stream, data, floats, force=True)
        return (yield from self._claim(stream, self._catch_up(stream, snapshot=False)))

    def _snapshot(self, stream: StreamState) -> Request[bytes]:
        self._check(stream)
        stream.wanted = self._table.audio.fed.item(stream.row)
        yield from self._catch_up(stream, snapshot=True)
        if stream.error is not None:
            raise StreamError("failed", str(stream.error))
        return self._table.oversized[stream.row] or bytes(self._table.snapshot(stream.row)[0])

    def _configure(self, stream: StreamState, settings: Mapping[str, object]) -> Request[None]:
        self._check(stream)
        if stream.opened and not stream.configurable:
            raise too_old(stream.worker)
        change = Change(self._table.audio.fed.item(stream.row), protocol.checked_settings(settings))
        kept = self._table.audio.kept.item(stream.row)
        stream.changes = [x for x in stream.changes if x.offset >= kept or not x.answer] + [change]
        self._io.configure(stream, change)
        yield from self._until(lambda: change.answer or stream.error or stream.final, None)
        if change.answer and change.answer.refusal is not None:
            raise StreamError("settings", change.answer.refusal)

    def _abort(self, stream: StreamState) -> Request[None]:
        if self._streams.get(stream.id) is stream and not any(stream.claims):
            stream.finished = stream.final = True
            self._rows.pop(stream.id, None)
            self._io.abandon(stream)
            self._results.take(stream.id)
            self._forget(stream)
            self._io.announce()
        yield from ()

    def _finish(self, stream: StreamState, wait: bool) -> Request[Result | None]:
        self._check(stream)
        stream.finished = True  # with no call until the flag is set, where Ctrl-C could strike
        del self._rows[stream.id]
        self._table.flags[stream.row] |= END
        if stream.error is not None:
            self._io.report_failure(stream)
        self._io.finishing.add(stream)
        self._io.wake()
        self._io.announce()
        if not wait:
            return None
        ending = self._until(lambda: stream.final and not self._closed, None)
        result = yield from self._claim(stream, ending)
        self._forget(stream)
        return result

    def _close(self) -> None:
        if not self._io.forked:
            with self._io.lock:
                self._closed = True
                self._streams.clear()
            self._io.stop()


class StreamBase:
    """The base of both kinds of stream."""

    def __init__(self, client: ClientBase, state: StreamState) -> None:
        assert state.request.rate
        assert state.request.encoding
        self.id, self.rate, self.encoding = state.id, state.request.rate, state.request.encoding
        self._state, self._io = state, client._io

    @property
    def offset(self) -> int:
        """The bytes fed, an array's samples as if encoded."""
        fed = self._io.table.audio.fed.item(self._state.row)
        return int(fed) if self._state.row else self._state.length

    @property
    def worker(self) -> str | None:
        """The address of the worker that has the stream, or None while none has."""
        return self._state.worker if self._state.placed else None

    @property
    def behind(self) -> float:
        """The seconds by which its worker last said that it is late; 0 while it keeps up."""
        return self._state.behind

    @property
    def error(self) -> StreamError | None:
        """Why the stream was refused or has failed: its `Result.error`, with a `code`."""
        return self._state.error

    def _packet(self, audio: Bytes | ArrayLike) -> tuple[bytes, bool]:
        """What to send, and whether it is floats. An array is never squeezed into the encoding."""
        packet, floats = as_packet(audio, SampleFormat.of(self.encoding))
        if not floats:
            return packet, False
        if self.encoding == "s16le" and _is_int16(audio) and not self.offset % 2:
            return np.asarray(audio, "<i2").tobytes(), False
        return packet, True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r}, rate={self.rate}, encoding={self.encoding!r})"


def _is_int16(samples: Bytes | ArrayLike) -> bool:
    return np.asarray(samples).dtype.kind == "i"


def _split_sample(id: Hashable) -> AudioError:
    return AudioError(f"stream {id!r} is part way through a sample's bytes")
