"""A client's requests, written once for threads and for asyncio.

A request that may have to wait is a generator, run with the I/O thread's lock held. It yields when
it must wait for a change, saying for how long at most, and returns its answer.
"""

import math
import secrets
import time
import weakref
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.audio import pairing
from voxloom.stream.audio.encodings import Bytes, named
from voxloom.stream.audio.packets import Packets, as_packet, overflow
from voxloom.stream.audio.pairing import Audio, FarEnd, Pairing
from voxloom.stream.audio.resample import checked_rate
from voxloom.stream.errors import StreamError
from voxloom.stream.net import addresses, coordinator, protocol
from voxloom.stream.net.client.core import ClientCore
from voxloom.stream.net.client.io_thread import IoThread
from voxloom.stream.net.client.machine import RUNNING, StreamMachine, Timeouts
from voxloom.stream.net.client.placement import Placement
from voxloom.stream.net.client.table import StreamTable
from voxloom.stream.net.protocol import ANSWER, SNAPSHOT, Listing, Offer
from voxloom.stream.net.sockets import Credentials, Sockets
from voxloom.stream.results import Batch, Result, joined
from voxloom.stream.runtime.iteration import EventIterator, Waiter
from voxloom.stream.runtime.wants import wants_of

T = TypeVar("T")
Request = Generator[float | None, None, T]

_MAX_FLUSHES = 256  # of one stream that wait for their audio; a worker takes more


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
        if not all(x > 0 for x in (buffer_seconds, connect_timeout, failover_timeout)):
            raise ValueError("buffer_seconds and the timeouts must be above 0")
        if not worker_timeout >= protocol.HEARTBEAT:
            raise ValueError(f"worker_timeout must be at least {protocol.HEARTBEAT:g} s")
        server = addresses.Address.parse(address)
        silence = partial(coordinator.silence, server, connect_timeout)
        self._placement = Placement(None if model is None else str(model), silence)
        self._table, self._publish = StreamTable(buffer_seconds), publish
        timeouts = Timeouts(connect_timeout, worker_timeout, failover_timeout)
        self._core = ClientCore(self._placement, self._table, timeouts)
        sockets = Sockets(keys, insecure)
        try:
            self._io = IoThread(self._core, sockets, server)
        except BaseException:
            sockets.close()
            raise
        weakref.finalize(self, self._io.stop)  # Otherwise its pings would hold slots for ever.

    def _check_process(self) -> None:
        """Call this before taking the lock, which a fork may have copied while it was held."""
        if self._io.forked:
            raise StreamError("forked", "this client belongs to the parent process: make another")

    def _check(self, stream: StreamMachine | None = None) -> None:
        if self._io.closed:
            raise StreamError("closed", "the client is closed")
        if stream is not None and stream.finished:
            raise StreamError("finished", f"stream {stream.id!r} has finished")

    async def _await(self, request: Request[T]) -> T:
        self._check_process()
        io = self._io
        try:
            while True:
                with io.lock:
                    timeout = next(request)
                    waiter = Waiter()
                    io.changed.listeners.add(waiter.wake)
                try:
                    await waiter.wait(timeout)
                finally:
                    with io.lock:
                        io.changed.listeners.discard(waiter.wake)
        except StopIteration as end:
            return cast(T, end.value)
        finally:
            with io.lock:
                request.close()

    def _until(
        self, condition: Callable[[], object], timeout: float | None = None
    ) -> Request[bool]:
        """Wait for a condition, and say whether it came true in time."""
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
        known = self._placement
        yield from self._until(
            lambda: known.offers() or known.broken or (known.settled and known.workers),
            self._core.timeouts.connect,
        )
        if not (offers := known.offers()):
            raise known.broken or (known.obstacle() if known.answered else known.silence())
        return next(iter(offers.values())), sum(known.workers[each].slots for each in offers)

    def _status(self) -> Request[list[Listing]]:
        known, timeout = self._placement, self._core.timeouts.connect
        number = known.ask_for_loads()
        self._io.hurry()
        yield from self._until(lambda: known.answered >= number or known.broken, timeout)
        if known.answered < number:
            raise known.broken or known.silence()
        return known.listed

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
        far_end: FarEnd,
    ) -> Request[StreamMachine]:
        self._check()
        self._core.check_unique(id)
        # Whatever cannot be put in a message must not reach the thread that all streams share.
        request = protocol.Open(0, protocol.checked_id(str(id)), snapshots=True)
        request.encoding = None if encoding is None else named(encoding)
        request.rate = None if rate is None else checked_rate(rate)
        request.want = None if want is None else sorted(wants_of(want))
        request.live = None if live is None else bool(live)
        request.far_end = pairing.checked_far_end(far_end)
        request.settings = protocol.checked_settings(settings or {})
        request.opening = secrets.token_hex(8) if self._publish else None
        if snapshot is not None:
            if len(snapshot) > protocol.MAX_SNAPSHOT:
                raise snapshots.refusal(protocol.too_large(len(snapshot)))
            snapshots.decode(snapshot)
        if not wait and (rate is None or snapshot is not None):
            raise ValueError("to open without waiting, give a rate and no snapshot")
        if (broken := self._placement.broken) and broken.code == "closed":
            raise broken

        now, patience = time.monotonic(), math.inf if timeout is None else timeout
        stream = self._core.add(id, request, bytes(snapshot or b""), patience, now)
        try:
            # A worker takes the streams before this one for calls until it sees their audio.
            self._io.hurry(audio=wait)
            if request.rate and not wait:
                stream.take_row(request.rate, request.encoding or "s16le", 0, now)
            yield from self._until(lambda: stream.row or stream.error)
            if stream.error and not stream.row:
                raise stream.error
            if own := pairing.pairing_for(id, far_end, stream.format, stream.rate, stream.offset):
                self._table.pairings[id] = own
        except BaseException:  # It was refused, interrupted or cancelled.
            self._core.abort(stream)
            self._io.hurry()
            raise
        return stream

    def _feed_many(
        self,
        ids: Sequence[Hashable],
        audio: Bytes | ArrayLike,
        sizes: ArrayLike | None,
        timeout: float | None,
        far_end: Audio | None,
    ) -> Request[None]:
        # This copy is made without the lock.
        packets, pairings = pairing.as_pairs(self._table.pairings, ids, audio, far_end, sizes)
        int16 = packets.floats and _is_int16(audio) and (far_end is None or _is_int16(far_end))
        return self._feed(partial(self._rows_of, ids), packets, timeout, int16, pairings)

    def _rows_of(self, ids: Sequence[Hashable]) -> Array:
        self._check()
        try:
            return np.fromiter(map(self._table.open_rows.__getitem__, ids), np.int64, len(ids))
        except KeyError as error:
            self._check(self._core.streams.get(id := error.args[0]))
            raise StreamError("unknown", f"there is no stream {id!r}") from None

    def _feed(
        self,
        rows: Callable[[], Array],
        packets: Packets,
        timeout: float | None,
        int16: bool,
        pairings: Iterable[Pairing | None],
    ) -> Request[None]:
        """Wait until every packet fits. The rows are found anew, since streams end meanwhile."""
        full: list[Hashable] = []

        def fed() -> bool:
            full[:] = self._table.feed(rows(), packets, int16=int16)
            return not full

        if not (yield from self._until(fed, timeout)):
            raise overflow(full[0], self._table.buffer_seconds)
        for each in filter(None, pairings):
            each.commit()
        self._io.wake()

    def _poll(self, timeout: float | None) -> Request[dict[Hashable, Result]]:
        ready = yield from self._await_results(timeout)
        results = self._table.results.take_results() if ready else {}
        for id in [id for id, result in results.items() if result.final]:
            self._core.forget(self._core.streams[id])
        return results

    def _poll_batches(self, timeout: float | None) -> Request[list[Batch]]:
        ready = yield from self._await_results(timeout)
        batches = self._table.results.take_batches() if ready else []
        for id in [id for batch in batches for id in batch.ended]:
            self._core.forget(self._core.streams[id])
        return batches

    def _await_results(self, timeout: float | None) -> Request[bool]:
        """Wait for something to poll, and count it as taken."""
        io, results = self._io, self._table.results
        with suppress(StreamError):  # The client has been closed, which is no error for a poll.
            if (yield from self._until(results.ready, timeout)) and not io.closed:
                self._table.mark_polled()
                io.changed.notify_all()  # There is room for a `feed` that waits.
                return True
        return False


class StreamBase(EventIterator):
    """The base of `RemoteStream` and `AsyncStream`."""

    __slots__ = ("_io", "_row", "_table")  # With many streams, each line of memory is a cache miss.

    def __init__(self, client: ClientBase, machine: StreamMachine) -> None:
        self.id, self.rate, self.encoding = machine.id, machine.rate, machine.format.encoding
        self._client, self._machine = client, machine
        self._io, self._core, self._table = client._io, client._core, client._table
        self._pairing = self._table.pairings.get(self.id)
        self._row = 0 if self._pairing else machine.row  # for as long as it takes plain bytes
        self._claims: list[str] = []  # the calls that wait for its results: "run" or "finish"

    @property
    def offset(self) -> int:
        """The bytes fed, an array's samples as if encoded."""
        return self._machine.offset

    @property
    def worker(self) -> str | None:
        """The address of the worker that has the stream, or None while none has."""
        return self._machine.worker if self._machine.state is RUNNING else None

    @property
    def behind(self) -> float:
        """The seconds by which its worker last said that it is late; 0 while it keeps up."""
        return self._machine.behind

    @property
    def error(self) -> StreamError | None:
        """Why the stream was refused or has failed: its `Result.error`, with a `code`."""
        return self._machine.error

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r}, rate={self.rate}, encoding={self.encoding!r})"

    def _packet(self, audio: Audio, far_end: Audio | None) -> tuple[bytes, bool]:
        """What to send, and whether it is floats. An array is never squeezed into the encoding."""
        if self._pairing:
            return self._pairing.join(audio, far_end)
        if far_end is not None:
            raise pairing.unpaired(self.id)
        format = self._machine.format
        data, floats = as_packet(audio, format)
        exact = floats and self.encoding == "s16le" and _is_int16(audio)
        if exact and not format.spare(self.offset):
            return np.asarray(audio, "<i2").tobytes(), False
        return data, floats

    def _offer_bytes(self, data: bytes) -> bool:
        """Take the lock, and a packet if it is as nearly all are. That needs no generator."""
        io = self._io
        if io.forked or io.closed:
            return False
        with io.lock:
            if (taken := self._table.offer_bytes(self._row, data)) and not io.awake:
                io.wake()
        return taken

    def _offer(self, data: bytes, floats: bool) -> bool:
        """Take a packet if nothing stands in its way. Otherwise it needs the checks of `_feed`."""
        stream, io = self._machine, self._io
        if io.closed or stream.finished:
            return False
        if taken := self._table.offer(stream.row, stream.format, data, floats):
            if self._pairing:
                self._pairing.commit()
            io.wake()
        return taken

    def _rows(self) -> Array:
        self._client._check(self._machine)
        return np.array([self._machine.row])

    def _feed(self, data: bytes, floats: bool, timeout: float | None) -> Request[None]:
        if not self._offer(data, floats):
            packets = Packets([self.id], data, np.array([len(data)]), floats)
            yield from self._client._feed(self._rows, packets, timeout, False, [self._pairing])

    def _run_audio(self, data: bytes, floats: bool) -> Request[Result]:
        self._force(data, floats)
        return (yield from self._claim("run", self._catch_up(ANSWER)))

    def _force(self, data: bytes, floats: bool) -> None:
        """Take a packet, however full the buffer is."""
        if not self._offer(data, floats):
            packets = Packets([self.id], data, np.array([len(data)]), floats)
            self._table.feed(self._rows(), packets, force=True)
            if self._pairing:
                self._pairing.commit()

    def _snapshot(self) -> Request[bytes]:
        self._client._check(self._machine)
        yield from self._catch_up(SNAPSHOT)
        if self.error:
            raise StreamError("failed", str(self.error))
        return bytes(self._table.snapshot(self._machine.row)[0])

    def _configure(self, settings: Mapping[str, object]) -> Request[None]:
        stream = self._machine
        self._client._check(stream)
        change = stream.configure(protocol.checked_settings(settings))
        self._core.update(stream)
        self._io.hurry()
        yield from self._client._until(lambda: change.answer or stream.error or stream.final)
        if change.answer and change.answer.refusal is not None:
            raise StreamError("settings", change.answer.refusal)

    def _flush(self) -> Request[None]:
        stream = self._machine
        yield from self._await_flushes(stream.flushes - _MAX_FLUSHES)
        stream.flush()
        self._core.update(stream)
        self._io.hurry()

    def _await_flushes(self, count: int) -> Request[None]:
        stream = self._machine
        yield from self._client._until(
            lambda: stream.flushes_made >= count or stream.error or stream.final
        )
        self._client._check(stream)

    def _abort(self) -> Request[None]:
        if self._machine.row and "finish" not in self._claims:
            self._row = 0
            self._core.abort(self._machine)
            self._io.hurry()
            self._io.changed.notify_all()
        yield from ()

    def _finish(self, wait: bool) -> Request[Result | None]:
        stream, io = self._machine, self._io
        self._client._check(stream)
        if self._pairing and self._pairing.rest:  # so that the worker warns of it
            self._force(self._pairing.rest, False)
        self._row = 0
        self._core.finish(stream)
        io.wake()
        io.changed.notify_all()
        if not wait:
            return None
        ending = self._client._until(lambda: stream.final and not io.closed)
        result = yield from self._claim("finish", ending)
        self._core.forget(stream)
        return self._keep(result)

    async def _take_result(self) -> bool:
        return await self._client._await(self._iterate())

    def _iterate(self) -> Request[bool]:
        stream, results = self._machine, self._table.results
        yield from self._client._until(lambda: not stream.row or results.has(self.id))
        if not stream.row:
            return False
        self._table.mark_read(stream.row)
        result = self._keep(joined(results.take(self.id)))
        if result.final and "finish" not in self._claims:
            self._core.forget(stream)
        self._io.changed.notify_all()  # There is room for a `feed` that waits.
        return True

    def _catch_up(self, flag: int) -> Request[None]:
        """Wait for an ANSWER or a SNAPSHOT that covers all the audio fed."""
        stream, target = self._machine, self.offset
        if stream.flushes_made < stream.flushes:
            self._io.wake()
            yield from self._await_flushes(stream.flushes)
        stream.ask(flag)
        self._io.wake()
        yield from self._client._until(
            lambda: stream.reached(flag) >= target or stream.error or stream.final
        )
        self._client._check(stream)

    def _claim(self, call: str, waiting: Request[object]) -> Request[Result]:
        """Wait, and take the stream's results. `poll` gets them only if we are interrupted."""
        stream, results = self._machine, self._table.results
        self._claims.append(call)
        try:
            results.claimed[self.id] = stream.row
            yield from waiting
            self._table.mark_read(stream.row)
            return joined(results.take(self.id) or [stream.empty_result()])
        finally:
            self._claims.remove(call)
            if stream.row and not self._claims:  # With no row, its id may be another stream's.
                results.claimed.pop(self.id, None)
            self._io.changed.notify_all()


def _is_int16(samples: Bytes | ArrayLike) -> bool:
    return np.asarray(samples).dtype.kind == "i"
