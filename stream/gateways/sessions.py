"""The session layer: a server's streams, for protocols that can never wait.

A protocol is a `Handler`. It opens, feeds and finishes a `Session` at once, and is called back as
things happen. Whatever has to wait, such as an open or a full buffer, waits in that session's own
queue, so it holds up nobody else. All other audio goes to the server in one call a turn.
"""

import asyncio
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from voxloom.stream.audio.encodings import ENCODINGS, named
from voxloom.stream.audio.resample import USUAL_RATES, checked_rate
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.messages import blame, warnings_in
from voxloom.stream.net import protocol
from voxloom.stream.net.client.asynchronous import AsyncClient, AsyncStream
from voxloom.stream.net.client.placement import unknown_model
from voxloom.stream.net.logs import log
from voxloom.stream.results import Event, Result

_Packets = list[tuple[bytes, Callable[[], None]]]

BUFFER = 10  # seconds of a stream's audio that may be on their way through the server
_PACE = 0.005  # seconds between turns, each way: one costs as much as a hundred packets
_CROWD = 250  # streams, beyond which turns come half as often, to leave time for reading
_PIECE = 1 << 14  # bytes fed at a time from a queue
_PACKET, _STEP, _OPENING = 1 << 7, 1 << 10, 1 << 16  # what these count for in a queue, in bytes
_TOGETHER = 0.5  # seconds of waiting packets in one run: too few to hold two ends of utterances
_LEAD = 5  # seconds of audio ahead of the clock, beyond which a stream is no call
_MANY = 16  # streams of one peer, beyond which it is no call either
_ANY_RATE = 48_000  # Hz, above which the filter for an odd rate would cost a worker too much


class Peer(Protocol):
    """The other end of a handler's connection."""

    def send(self, message: bytes, text: bool = False) -> None: ...

    def hold(self, held: bool) -> None:
        """Stop reading from it, or go on."""

    def close(self, error: StreamError | None = None) -> None:
        """After all that was sent has left."""


class Handler:
    """One connection's side of a protocol. It does no I/O: messages come in, and go to `peer`."""

    name = ""
    room = 1 << 18  # bytes that its sessions may have queued before the peer is held
    patience = float("inf")  # seconds that the peer may be silent, if less than others may
    telephone = False  # whether the protocol is made for calls alone
    may_rest = False  # whether the peer may be silent for any time

    def __init__(self, sessions: "Sessions", peer: Peer) -> None:
        self.sessions, self.peer = sessions, peer
        self.live: set[Session] = set()
        self.queued = 0
        self.leaving = False  # whether it takes no more messages
        self.error: StreamError | None = None  # why, if that was not the peer's wish

    # From the connection. A `StreamError` ends it.

    def split(self, buffer: bytearray) -> Any:
        """Over plain TCP: remove the first message and return it, or None until it is whole."""
        raise NotImplementedError

    def receive(self, message: Any) -> None:
        """Over a WebSocket, a message is a `str` or `bytes`."""
        raise NotImplementedError

    def leave(self, error: StreamError | None = None) -> None:
        """Finish every stream, so that its last events are given, and then close."""
        self.error = self.error or error
        if not self.leaving:
            self.leaving = True
            self.flush()
            self.close_if_done()

    def abandon(self, error: StreamError) -> None:
        """End every stream at once, with whatever audio it has left, and then close."""
        for session in self.live:
            session.abandon(error)
        self.leave(error)

    def is_ahead(self, now: float) -> bool:
        """Whether the peer has asked for more work than a call could have by this time."""
        return len(self.live) > _MANY or any(each.lead(now) > _LEAD for each in self.live)

    def lead(self, now: float) -> float:
        """The seconds of audio by which it is ahead. Each stream counts, however little it has."""
        return sum(max(each.lead(now), _LEAD) for each in self.live)

    def probe(self) -> None:
        """Over plain TCP: send something that means nothing, which fails if the peer has gone."""

    def rest(self) -> None:
        """Nothing has passed either way for a second."""

    # From its sessions.

    def opened(self, session: "Session") -> None:
        pass

    def heard(self, session: "Session", result: Result) -> None:
        pass

    def failed(self, session: "Session", error: StreamError) -> None:
        """It was refused, or has been lost. It drops its audio until it is finished."""
        self.leave(error)

    def ended(self, session: "Session") -> None:
        """It has been finished, and has given its last result."""

    # For protocols to extend.

    def flush(self) -> None:
        for session in list(self.live):
            session.finish()

    def farewell(self) -> None:
        """Send the last message, if the protocol has one."""

    def close_if_done(self) -> None:
        if self.leaving and not self.live:
            self.farewell()
            self.peer.close(self.error)

    def count(self, size: int) -> None:
        """So many bytes have joined its sessions' queues, or have left them."""
        self.queued += size
        self.peer.hold(self.queued > self.room)


class Session:
    """One stream. No method waits, and each takes effect after all the calls before it."""

    def __init__(
        self,
        handler: Handler,
        id: str,
        model: str | None,
        rate: int,
        encoding: str,
        settings: Mapping[str, object] | None = None,
        want: Sequence[str] | None = None,
        live: bool | None = None,
    ) -> None:
        """The arguments are those of a client's `open`."""
        self.handler, self.id = handler, protocol.checked_id(id)
        self.rate, self.encoding = _usable(rate), named(encoding)
        self.offset = 0  # bytes fed
        self.finished = self._abandoned = False
        self._began = time.monotonic()
        self.error: StreamError | None = None
        self.stream: AsyncStream | None = None  # once it is open
        self._steps = deque[tuple[int, Callable[[], Awaitable[object]]]]()
        self._joinable: _Packets = []  # those of the last step, if it is a run
        self._ended = asyncio.Event()
        self._model = handler.sessions.model(model)
        self._unfed = self._model.unfed
        if self._model.is_taken(id):
            raise StreamError("duplicate", f"there is already a stream {id!r}")
        before = self._model.latest.get(id)
        self._model.latest[id] = self
        handler.live.add(self)
        self._queue(_OPENING, partial(self._open, before, settings=settings, want=want, live=live))

    @property
    def seconds(self) -> float:
        """The length of the audio fed."""
        return self.offset // ENCODINGS[self.encoding].width / self.rate

    def lead(self, now: float) -> float:
        """The seconds of audio fed beyond what a call could have sent by this time."""
        return self.seconds - protocol.PACE * max(now - self._began, 0)

    def feed(self, audio: bytes, then: Callable[[], None] | None = None) -> None:
        """Any `then` is called once the audio has left the queue."""
        self.offset += len(audio)
        if self._steps or then:
            self._queue(max(len(audio), _STEP), partial(self._feed, audio, then))
        elif not self.error:
            if not self._unfed:
                self._model.due.set()
            self._unfed[self] += audio

    def pad(self, size: int) -> None:
        """Feed so many bytes of silence."""
        self.offset += size
        self._queue(_STEP, partial(self._pad, size))

    def run(self, audio: bytes, then: Callable[[], None]) -> None:
        """Feed, and call back once the handler has heard all that this audio gives.

        Packets that wait go together, or a call could never outrun a slow trip to the server.
        """
        self.offset += len(audio)
        size, most = len(audio) + _PACKET, _TOGETHER * self.rate * ENCODINGS[self.encoding].width
        if self._joinable and len(self._steps) > 1 and self._steps[-1][0] + size <= most:
            before, step = self._steps.pop()
            self._steps.append((before + size, step))
            self.handler.count(size)
            self._joinable.append((audio, then))
        else:
            self._queue(size, partial(self._run, packets := [(audio, then)]))
            self._joinable = packets

    def configure(self, settings: Mapping[str, object], then: Callable[[str | None], None]) -> None:
        """Call back with None, or with why the stream goes on as before."""
        self._queue(_OPENING, partial(self._configure, settings, then))

    def warn(self, text: str) -> None:
        """Give the handler a `warning` event, as the server might have."""
        self._queue(_STEP, partial(self._warn, Event("warning", self.seconds, text=text)))

    def finish(self) -> None:
        if not self.finished:
            self.finished = True
            self._queue(_STEP, self._finish)

    def abandon(self, error: StreamError) -> None:
        """Unlike the others, this does not wait its turn. Subscribers see the stream "closed"."""
        if not self._abandoned:
            self.finished = self._abandoned = True
            self.error = self.error or error
            if self.stream:  # which wakes a step that is waiting for the server
                self.handler.sessions.spawn(self.stream.abort())
            self._queue(_STEP, self._abort)

    # For its model.

    def defer(self) -> None:
        """Move the audio that awaits the next turn to its own queue."""
        if audio := self._unfed.pop(self, None):
            self._queue(len(audio), partial(self._feed, bytes(audio)))

    def deliver(self, result: Result) -> None:
        for text in warnings_in(result.events) if result.events else ():
            log("stream warning", "warning", id=self.id, text=text)
        try:
            self.handler.heard(self, result)
        except Exception as error:
            self._fail(blame(error))
        if result.error is not None:
            self._fail(StreamError("failed", result.error))
        if result.final:
            self._end()

    # Its queue.

    def _queue(self, size: int, step: Callable[[], Awaitable[object]]) -> None:
        self.defer()
        if not self._steps:
            self.handler.sessions.spawn(self._work())
        self._steps.append((size, step))
        self._joinable = []
        self.handler.count(size)

    async def _work(self) -> None:
        while self._steps:
            size, step = self._steps[0]
            try:
                await step()
            except Exception as error:
                self._fail(blame(error))
            self._steps.popleft()
            self.handler.count(-size)

    async def _open(self, before: "Session | None", **options: Any) -> None:
        if before:
            await before._ended.wait()
        self._model.open[self.id] = self
        if not self._abandoned:
            client = self._model.client
            self.stream = await client.open(self.id, self.rate, self.encoding, **options)
            self.handler.opened(self)

    async def _feed(self, audio: bytes, then: Callable[[], None] | None = None) -> None:
        try:
            for at in range(0, len(audio), _PIECE):
                if not self.error and self.lead(time.monotonic()) > _LEAD:
                    await self.handler.sessions.give_way()
                if self.stream and not self.error:
                    await self.stream.feed(audio[at : at + _PIECE], timeout=None)
        finally:
            if then:
                then()

    async def _pad(self, size: int) -> None:
        silence = ENCODINGS[self.encoding].silence * _PIECE
        for left in range(size, 0, -_PIECE):
            await self._feed(silence[: min(left, _PIECE)])

    async def _run(self, packets: _Packets) -> None:
        if self.stream and not self.error:
            self.deliver(await self.stream.run(b"".join(audio for audio, _ in packets)))
        for _, then in [] if self.error else packets:
            then()

    async def _configure(
        self, settings: Mapping[str, object], then: Callable[[str | None], None]
    ) -> None:
        if self.stream and not self.error:
            try:
                await self.stream.configure(settings)
                then(None)
            except StreamError as error:
                then(str(error))

    async def _warn(self, event: Event) -> None:
        self.deliver(Result(np.zeros((0, 0), np.float32), [event]))

    async def _finish(self) -> None:
        if not self.stream:
            self._end()
        elif not self._abandoned:
            await self.stream.finish(wait=False)

    async def _abort(self) -> None:
        if self.stream:
            await self.stream.abort()
        if not self._ended.is_set():
            self._end()

    def _fail(self, error: StreamError) -> None:
        if not self.error:
            self.error = error
            self.handler.failed(self, error)

    def _end(self) -> None:
        del self._model.open[self.id]
        if self._model.latest[self.id] is self:
            del self._model.latest[self.id]
        self._ended.set()
        self.handler.live.remove(self)
        try:
            self.handler.ended(self)
        except Exception as error:
            self.handler.leave(blame(error))
        self.handler.close_if_done()


class SharedClient:
    """The sessions of one of the server's models, which share a client."""

    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self.open: dict[str, Session] = {}
        self.latest: dict[str, Session] = {}  # which may be waiting for its id to be free
        self.unfed = defaultdict[Session, bytearray](bytearray)
        self.due = asyncio.Event()

    def is_taken(self, id: str) -> bool:
        return id in self.latest and not self.latest[id].finished

    async def send(self) -> None:
        while await self.due.wait():
            self.due.clear()
            ids, packets = [session.id for session in self.unfed], self.unfed.values()
            try:  # with no timeout, nothing else runs meanwhile
                await self.client.feed_many(ids, b"".join(packets), [*map(len, packets)], 0)
                self.unfed.clear()
            except StreamError:  # somebody's buffer is full
                await self._send_singly()
            await self._rest()

    async def _send_singly(self) -> None:
        for session, audio in list(self.unfed.items()):
            assert session.stream
            try:
                await session.stream.feed(audio, timeout=0)
                del self.unfed[session]
            except StreamError:
                session.defer()

    async def receive(self) -> None:
        while True:
            for batch in await self.client.poll_batches(None):
                for id, result in batch.results():
                    self.open[str(id)].deliver(result)
            await self._rest()

    async def _rest(self) -> None:
        await asyncio.sleep(2 * _PACE if len(self.open) > _CROWD else _PACE)


class Sessions:
    """What all handlers share. Use it with `async with`, which raises if its own work fails."""

    def __init__(self, connect: Callable[..., AsyncClient]) -> None:
        """`connect` takes the arguments of a client that follow its address."""
        self._connect = connect
        self.offers: list[protocol.Offer] = []  # the server's models, the default first
        self.default: str | None = None  # unless it is the first that the server has
        self._models: dict[str | None, SharedClient] = {}
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()
        self._files = asyncio.Lock()

    def offer(self, name: str | None = None) -> protocol.Offer:
        """One of the server's models. No peer can make a client for any other."""
        name = name or self.default
        if not self.offers:
            raise StreamError("unavailable", "the server has no workers")
        for offer in self.offers:
            if name in (None, offer.name):
                return offer
        raise unknown_model(str(name)[:80], [offer.name for offer in self.offers])

    def model(self, name: str | None) -> SharedClient:
        if name not in self._models:
            model = self._models[name] = SharedClient(self._connect(name, buffer_seconds=BUFFER))
            self.spawn(model.send())
            self.spawn(model.receive())
        return self._models[name]

    async def give_way(self) -> None:
        """Files go on one at a time, in order, with all that is due for calls done in between."""
        async with self._files:
            await asyncio.sleep(0)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._group.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def __aenter__(self) -> Self:
        await self._group.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            await self._group.__aexit__(None, None, None)
        finally:
            for model in self._models.values():
                await model.client.close()


def _usable(rate: int) -> int:
    if checked_rate(rate) > _ANY_RATE and rate not in USUAL_RATES:
        usual = ", ".join(str(each) for each in sorted(USUAL_RATES) if each > _ANY_RATE)
        raise StreamError("rate", f"a rate above {_ANY_RATE} Hz is one of {usual}, not {rate}")
    return rate


def new_id(handler: Handler) -> str:
    """For a stream whose peer gives it no name."""
    return f"{handler.name}-{secrets.token_hex(6)}"
