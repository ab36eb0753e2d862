"""A server's streams, for protocols that can never wait.

A protocol opens, feeds and finishes a `Session` at once, and is called back as things happen.
Whatever has to wait, such as an open or a full buffer, waits in that session's own queue, so it
holds up nobody else. All other audio goes to the server in one batch.
"""

import asyncio
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.resample import USUAL_RATES, checked_rate
from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.decoders import missing
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.inventory import Inventory
from voxloom.stream.gateways.polling import Poller
from voxloom.stream.gateways.scoreboard import Scoreboard
from voxloom.stream.net import protocol
from voxloom.stream.net.client.asynchronous import AsyncClient, AsyncStream
from voxloom.stream.net.logs import log
from voxloom.stream.results import Event, Result

CALL_LEAD = 5  # seconds of audio ahead of the clock, beyond which a stream is a file and no call
_BUFFER = 10  # seconds of a stream's audio that may be on their way through the server
# Seconds between batches. One costs as much as a hundred packets, so many streams wait longer.
_LEAST_INTERVAL, _INTERVAL_A_STREAM, _MOST_INTERVAL = 0.005, 3e-5, 0.015
_CHUNK = 1 << 14  # bytes fed at a time from a queue
_PACKET_COST, _STEP_COST, _REQUEST_COST = 1 << 7, 1 << 10, 1 << 16  # in a queue, as bytes
_MAX_RUN = 0.5  # seconds of waiting packets in one run: too few to hold two ends of utterances
_MAX_ODD_RATE = 48_000  # Hz, above which the filter for an odd rate would cost a worker too much

_Step = Callable[[], Awaitable[object]]
_Packets = list[tuple[bytes, Callable[[], None]]]  # each with its callback


class Owner(Protocol):
    """What a session needs of the `Handler` that opened it."""

    pool: "ClientPool"
    sessions: set["Session"]

    def on_open(self, session: "Session") -> None: ...
    def on_result(self, session: "Session", result: Result) -> None: ...
    def on_error(self, session: "Session", error: StreamError) -> None: ...
    def remove(self, session: "Session") -> None: ...
    def add_queued(self, size: int) -> None: ...


class Session:
    """One stream. No method waits, and each takes effect after all the calls before it."""

    def __init__(
        self, owner: Owner, id: str, model: str | None, rate: int, encoding: str, **options: Any
    ) -> None:
        """The options are those of a client's `open`. A far end must be "interleaved"."""
        self._owner, self.id = owner, protocol.checked_id(id)
        channels = 2 if options.get("far_end") else 1
        self.rate, self.format = usable_rate(rate), SampleFormat.of(encoding, channels)
        self.offset = 0  # bytes fed
        self.finished = self._aborted = False
        self.error: StreamError | None = None
        self.stream: AsyncStream | None = None  # once it is open
        self._began, self._ended = time.monotonic(), asyncio.Event()
        self._steps = deque[tuple[int, _Step]]()  # each with its cost
        self.on_wait: Callable[[], None] | None = None  # is called before it stops being clear
        self._last_run: _Packets = []  # empty unless the last step is a run
        self._max_run = _MAX_RUN * self.format.offset(self.rate)
        self._model = owner.pool.model(model)
        self.batch = self._model.batch
        self.is_clear = False  # whether audio may join the batch: no step waits, and no error
        if self._model.is_taken(id):
            raise StreamError("duplicate", f"there is already a stream {id!r}")
        self._queue(_REQUEST_COST, partial(self._open, self._model.latest.get(id), options))
        self._model.latest[id] = self
        self._model.claim(id)
        owner.sessions.add(self)

    @property
    def seconds(self) -> float:
        """The length of the audio fed."""
        return self.format.seconds(self.offset, self.rate)

    def lead(self, now: float) -> float:
        """The seconds of audio fed beyond what a call could have sent by this time."""
        return self.seconds - protocol.PACE * max(now - self._began, 0)

    def feed(self, audio: bytes, then: Callable[[], None] | None = None) -> None:
        """Feed audio. Any `then` is called once it has left the queue."""
        self.offset += len(audio)
        batch = self.batch
        if self.is_clear and not then and len(waiting := batch.get(self.id, b"")) < _CHUNK:
            if not batch:
                self._owner.pool.due.set()
            batch[self.id] = waiting + audio
        elif then or not self.error:
            self._queue(max(len(audio), _STEP_COST), partial(self._feed, audio, then))

    def pad(self, size: int) -> None:
        """Feed `size` bytes of silence."""
        self.offset += size
        self._queue(_STEP_COST, partial(self._pad, size))

    def run(self, audio: bytes, then: Callable[[], None]) -> None:
        """Feed, and call back once the owner has had all the results of this audio.

        Packets that wait go together, or a call could never outrun a slow trip to the server.
        """
        self.offset += len(audio)
        cost = len(audio) + _PACKET_COST
        if self._last_run and len(self._steps) > 1 and self._steps[-1][0] + cost <= self._max_run:
            before, step = self._steps.pop()
            self._steps.append((before + cost, step))
            self._owner.add_queued(cost)
            self._last_run.append((audio, then))
        else:
            self._queue(cost, partial(self._run, packets := [(audio, then)]))
            self._last_run = packets

    def configure(self, settings: Mapping[str, object], then: Callable[[str | None], None]) -> None:
        """Call back with None, or with why the stream goes on as before."""
        self._queue(_REQUEST_COST, partial(self._configure, settings, then))

    def flush(self) -> None:
        self._queue(_REQUEST_COST, self._flush)

    def warn(self, text: str) -> None:
        """Give the owner a `warning` event, as the server might have."""
        self._queue(_STEP_COST, partial(self._warn, Event("warning", self.seconds, text=text)))

    def finish(self) -> None:
        if not self.finished:
            self.finished = True
            self._model.release(self)
            self._queue(_STEP_COST, self._finish)

    def abort(self, error: StreamError) -> None:
        """Drop the stream at once, ahead of its queue. Subscribers see it "closed"."""
        if not self._aborted:
            self.finished = self._aborted = True
            self._model.release(self)
            self.error = self.error or error
            if self.stream:  # Aborting it wakes a step that is waiting for the server.
                self._owner.pool.spawn(self.stream.abort())
            self._queue(_STEP_COST, self._abort)

    # Its shared client calls these.

    def defer(self) -> None:
        """Move its audio from the next batch to its own queue."""
        if self._model.open.get(self.id) is self and (audio := self.batch.pop(self.id, None)):
            self._queue(len(audio), partial(self._feed, audio))

    def deliver(self, result: Result) -> None:
        for text in warnings_in(result.events) if result.events else ():
            log("stream warning", "warning", id=self.id, text=text)
        try:
            self._owner.on_result(self, result)
        except Exception as error:
            self._fail(as_stream_error(error))
        if result.error is not None:
            self._fail(StreamError("failed", result.error))
        if result.final:
            self._end()

    # The queue, and the steps that wait in it.

    def _queue(self, cost: int, step: _Step) -> None:
        self._block()
        self.defer()
        if not self._steps:
            self._owner.pool.spawn(self._work())
        self._steps.append((cost, step))
        self._last_run = []
        self._owner.add_queued(cost)

    def _block(self) -> None:
        self.is_clear = False
        if self.on_wait:
            self.on_wait()

    async def _work(self) -> None:
        while self._steps:
            cost, step = self._steps[0]
            try:
                await step()
            except Exception as error:
                self._fail(as_stream_error(error))
            self._steps.popleft()
            self.is_clear = not (self._steps or self.error or self.finished)
            self._owner.add_queued(-cost)

    async def _open(self, predecessor: "Session | None", options: dict[str, Any]) -> None:
        if predecessor:  # It has the same id.
            await predecessor._ended.wait()
        self._model.open[self.id] = self
        if not self._aborted:
            client = self._model.client
            self.stream = await client.open(self.id, self.rate, self.format.encoding, **options)
            self._owner.on_open(self)

    async def _feed(self, audio: bytes, then: Callable[[], None] | None = None) -> None:
        try:
            for at in range(0, len(audio), _CHUNK):
                if not self.error and self.lead(time.monotonic()) > CALL_LEAD:
                    await self._owner.pool.yield_to_calls()
                if self.stream and not self.error:
                    await self.stream.feed(audio[at : at + _CHUNK], timeout=None)
        finally:
            if then:
                then()

    async def _pad(self, size: int) -> None:
        for left in range(size, 0, -_CHUNK):
            await self._feed(ENCODINGS[self.format.encoding].silence * min(left, _CHUNK))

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

    async def _flush(self) -> None:
        if self.stream and not self.error:
            await self.stream.flush()

    async def _warn(self, event: Event) -> None:
        self.deliver(Result(np.zeros((0, 0), np.float32), [event]))

    async def _finish(self) -> None:
        if not self.stream:
            self._end()
        elif not self._aborted:
            await self.stream.finish(wait=False)

    async def _abort(self) -> None:
        if self.stream:
            await self.stream.abort()
        if not self._ended.is_set():
            self._end()

    def _fail(self, error: StreamError) -> None:
        if not self.error:
            self._block()
            self.error = error
            self._owner.on_error(self, error)

    def _end(self) -> None:
        del self._model.open[self.id]
        self._model.release(self)
        if self._model.latest[self.id] is self:
            del self._model.latest[self.id]
        self._ended.set()
        self._owner.remove(self)


class SharedClient:
    """The client for one of the server's models, with the sessions that share it."""

    def __init__(self, client: AsyncClient, name: str | None, board: Scoreboard) -> None:
        self.client, self._name, self._board = client, name, board
        self.open: dict[str, Session] = {}
        self.latest: dict[str, Session] = {}  # The newest with an id may be waiting for that id.
        self.batch: dict[str, bytes] = {}  # the audio to send next, by id

    def is_taken(self, id: str) -> bool:
        is_ours = id in self.latest and not self.latest[id].finished
        return is_ours or self._board.is_claimed(f"{self._name} {id}")

    def claim(self, id: str) -> None:
        self._board.claim(f"{self._name} {id}")

    def release(self, session: Session) -> None:
        if self.latest.get(session.id) is session:
            self._board.release(f"{self._name} {session.id}")

    async def send(self) -> None:
        """With a timeout of 0, nothing else runs meanwhile."""
        packets = self.batch.values()
        try:
            await self.client.feed_many([*self.batch], b"".join(packets), [*map(len, packets)], 0)
            self.batch.clear()
        except StreamError:  # Some stream's buffer is full.
            for id, audio in list(self.batch.items()):
                session = self.open[id]
                assert session.stream
                try:
                    await session.stream.feed(audio, timeout=0)
                    del self.batch[id]
                except StreamError:
                    session.defer()

    async def receive(self) -> None:
        while True:
            for id, result in (await self.client.poll(None)).items():
                self.open[str(id)].deliver(result)


class ClientPool:
    """A client for each model in use. Enter it with `async with`, which raises if a task fails."""

    def __init__(
        self,
        connect: Callable[..., AsyncClient],
        default: str | None = None,
        board: Scoreboard | None = None,
    ) -> None:
        """`connect` takes the arguments of a client that follow its address."""
        self.connect, self.inventory = connect, Inventory(default)
        self._board = board or Scoreboard()  # It has the ids of other processes' streams.
        self._models: dict[str | None, SharedClient] = {}
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()
        self._files = asyncio.Lock()
        self.due = asyncio.Event()  # set when there is a batch to send, or sockets to read
        self.poller = Poller(self.due.set)

    def model(self, name: str | None) -> SharedClient:
        if name not in self._models:
            client = self.connect(name, buffer_seconds=_BUFFER)
            model = self._models[name] = SharedClient(client, name, self._board)
            self.spawn(model.receive())
        return self._models[name]

    async def yield_to_calls(self) -> None:
        """Files go on one at a time, in order, with all that is due for calls done in between."""
        async with self._files:
            await asyncio.sleep(0)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._group.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def __aenter__(self) -> Self:
        await self._group.__aenter__()
        self.spawn(self._send_batches())
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            await self._group.__aexit__(None, None, None)
        finally:
            self.poller.close()
            for model in self._models.values():
                await model.client.close()

    async def _send_batches(self) -> None:
        """This is the only timer on a packet's way through a gateway."""
        while await self.due.wait():
            began = time.monotonic()
            self.poller.read()
            for model in [each for each in self._models.values() if each.batch]:
                await model.send()
            if not self.poller.readers:
                self.due.clear()
            streams = sum(len(each.open) for each in self._models.values())
            interval = min(max(streams * _INTERVAL_A_STREAM, _LEAST_INTERVAL), _MOST_INTERVAL)
            await asyncio.sleep(began + interval - time.monotonic())


def as_stream_error(error: Exception) -> StreamError:
    """What a peer is told. A bug of ours is logged, and costs only the connection that met it."""
    if isinstance(error, StreamError):
        return error
    log("internal error", "error", trace="".join(traceback.format_exception(error)))
    return StreamError("internal", "an internal error, which the gateway has logged")


def warnings_in(events: Sequence[Event]) -> list[str]:
    """The sentences that the command line would print on standard error for these events."""
    words = [event.label or "" for event in events if event.type == "unknown_word"]
    texts = [event.text or "" for event in events if event.type == "warning"]
    return [missing.warning(words), *texts] if words else texts


def usable_rate(rate: int) -> int:
    if checked_rate(rate) > _MAX_ODD_RATE and rate not in USUAL_RATES:
        usual = ", ".join(str(each) for each in sorted(USUAL_RATES) if each > _MAX_ODD_RATE)
        raise StreamError("rate", f"a rate above {_MAX_ODD_RATE} Hz is one of {usual}, not {rate}")
    return rate
