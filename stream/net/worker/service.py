"""What a worker does, without its sockets: messages go in, and `outbox` fills."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from voxloom.engine import system
from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.net import metrics, protocol
from voxloom.stream.net.client.placement import unknown_model
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import (
    CHUNK,
    MAX_MESSAGE,
    Audio,
    Configure,
    Flush,
    Listing,
    Load,
    Open,
)
from voxloom.stream.net.worker import sequencing, warmup
from voxloom.stream.net.worker.dispatch import Dispatcher
from voxloom.stream.net.worker.publisher import Publisher
from voxloom.stream.net.worker.request_queue import RequestQueue
from voxloom.stream.net.worker.streams import ServedStreams
from voxloom.stream.net.worker.transfers import Reply, StreamKey, Transfers
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.runtime.chain import state_size
from voxloom.stream.runtime.output import StepOutput

MAX_SESSIONS = 16_384
# With no number of slots given, a light pipeline gets more than any core holds calls of it.
MANY_SLOTS, FEW_SLOTS = 16_384, 2048
_STATES = 128 << 20  # bytes of all its streams' memories, beyond which it gets fewer
_MAX_UNKNOWN = 16  # errors about streams that are not open, for one client in one step


@dataclass(frozen=True)
class Limits:
    slots: int | None = None  # None: as many as `default_slots` gives each pipeline
    client_slots: int | None = None
    idle_timeout: float = 10.0  # seconds
    max_wait: float = 0.005  # seconds that audio may wait for a batch to fill
    by_load: bool = True  # whether a call is refused when there is no time for it


def default_slots(pipeline: Pipeline) -> int:
    """A search for words counts as heavy, since its memory is no part of the state."""
    few = 256 if system.WINDOWS else FEW_SLOTS  # Windows sets memory aside for unused slots too.
    if any(stage.decoder.subject == "words" for stage in pipeline.stage_list):
        return few
    size = max(state_size(pipeline.stage_list, rate) for rate in pipeline.rates)
    return min(max(_STATES // size, few), MANY_SLOTS)


@dataclass
class _ClientSession:
    number: int  # never used again, so nothing that is late can reach another client
    token: bytes
    heard: float  # when its last message came
    knows: list[str]  # the optional messages that the client can read
    streams: dict[int, "_OpenStream"] = field(default_factory=dict)  # by epoch
    ids: set[str] = field(default_factory=set)


@dataclass(slots=True)
class _OpenStream:
    session: _ClientSession
    request: Open
    served: ServedStreams
    slot: int  # among the streams of its pipeline. The worker's number for it adds `served.base`


class Service:
    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        limits: Limits,
        address: str = "",
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.limits, self.clock = limits, clock
        self._pipelines, self._address = pipelines, address
        self._served: dict[str, ServedStreams] = {}
        counts = [limits.slots or default_slots(pipeline) for pipeline in pipelines]
        self.slots = max(counts)  # which the pipelines share
        for number, (pipeline, count) in enumerate(zip(pipelines, counts, strict=True)):
            if pipeline.name in self._served:
                raise ManifestError(f"two pipelines are named {pipeline.name!r}")
            self._served[pipeline.name] = ServedStreams(pipeline, count, number * self.slots, clock)
        self.outbox: list[tuple[bytes, bytes]] = []  # tokens and messages
        self.publisher = Publisher(len(pipelines) * self.slots, address)
        self.requests, self.transfers = RequestQueue(clock), Transfers()
        self.overhead = 0.0  # seconds of large snapshots and, as the caller adds them, of sockets
        self.waiting_since: float | None = None  # when the oldest audio for the next step came
        self._dispatcher = Dispatcher([*self._served.values()], clock)
        self._last_step = 0.0  # the seconds that it took
        self._opened_since_full = self._draining = False
        self._by_token: dict[bytes, _ClientSession] = {}
        self._by_number: dict[int, _ClientSession] = {}
        self._numbers = itertools.count(1)
        self._streams: dict[int, _OpenStream] = {}  # by the worker's slot
        # Audio is checked a step's worth at a time, because NumPy's cost is by the call.
        self._inbox: list[tuple[int, Array, memoryview]] = []  # sessions, chunks and their audio
        self._inbox_size, self._inbox_floats = 0, False
        self._opened = self._frames = 0
        self._batches = metrics.histogram(metrics.BATCH_BOUNDS)
        self._lags = metrics.histogram(metrics.LAG_BOUNDS)
        self._errors = Counter[str]()

    @property
    def free(self) -> int:
        return self.slots - len(self._streams) - len(self.transfers.arriving)

    @property
    def behind(self) -> bool:
        """Whether the last step left audio over."""
        return any(served.busy for served in self._served.values())

    @property
    def tokens(self) -> list[bytes]:
        """The routing ids of all the sessions. Any thread may ask for them."""
        return list(self._by_token)

    def on_answer(self, wake: Callable[[], None]) -> None:
        """Have another thread call this whenever an utterance stage has answered."""
        for served in self._served.values():
            served.heard.on_answer(wake)

    def warm_up(self) -> None:
        """Measure what calls cost. Without that they cost nothing, and only slots limit them."""
        for pipeline, served in zip(self._pipelines, self._served.values(), strict=True):
            if self.limits.by_load:
                served.costs = warmup.measure(pipeline, self.slots, self.clock)
            elif served.cadence.hold:  # A large model's first batches wait for its weights' pages.
                warmup.measure(pipeline, self.slots, self.clock)
            warmup.time_answers(served.heard)  # A model's first answer takes several times as long.

    def listing(self, key: str | None = None) -> Listing:
        """The worker's entry in the directory, given the public key that it listens with."""
        queued = sum(served.queued_seconds for served in self._served.values())
        counts = os.getpid(), len(self._by_token), self._opened, self._frames
        load = Load(*counts, queued, self._batches, self._lags, dict(self._errors))
        offers = [served.offer for served in self._served.values()]
        listing = Listing(self._address, key, offers, self.slots, self.free, load)
        self._dispatcher.describe(listing, load)
        return listing

    def receive(self, token: bytes, parts: list[bytes], now: float) -> None:
        epoch = None
        try:
            message, body = protocol.decode(protocol.only(parts), protocol.TO_WORKER)
            if isinstance(message, protocol.Hello):
                self._greet(token, message, now)
            if (session := self._by_token.get(token)) is None:
                raise StreamError("expired", "this connection has no session, or it has expired")
            session.heard = now
            match message:
                case Audio():
                    self._queue_audio(session, message, body, now)
                case Open() if message.size:
                    epoch = message.epoch
                    self._check(session, message)  # now, and not only after all the pieces
                    if message.size > protocol.MAX_SNAPSHOT:
                        raise snapshots.refusal(protocol.too_large(message.size))
                    self.transfers.expect(StreamKey(session.number, epoch), message, body)
                case Open() | Configure() | Flush():
                    self._submit(session, message, bytes(body), len(parts[0]))
                case protocol.Fetch():
                    key = StreamKey(session.number, message.epoch)
                    self._send(self.transfers.answer(key, message, now))
                    if key not in self.transfers.leaving:
                        self._send_large_snapshots(now)
                case protocol.SnapshotPiece():
                    key = StreamKey(session.number, message.epoch)
                    if whole := self.transfers.add(key, message, body, now):
                        request, snapshot = whole
                        self._submit(session, request, snapshot, request.size)
                case protocol.Close():
                    self._close(session, message.epoch, "closed")
                case protocol.Hello() | protocol.Ping():
                    self._reply(session, protocol.Pong(self.limits.idle_timeout))
                case protocol.Bye():
                    self.dismiss(token, "closed")
        except StreamError as error:
            self._refuse(token, error, epoch)
        if self.transfers.arriving:
            self._send(self.transfers.requests(now))

    def step(self) -> None:
        """Run the audio that has come, and send its results and the snapshots that are due."""
        started = self.clock()
        self._feed_inbox()
        self._hold_waiting()
        self._review()
        self._dispatcher.run(self._deliver, self.overhead + self.clock() - started)
        for served in self._served.values():
            self._send(served.snapshots())
        self._send_large_snapshots(saving := self.clock())
        self.overhead, self._last_step = self.clock() - saving, self.clock() - started
        if self.waiting_since is not None:
            metrics.observe(self._lags, self.clock() - self.waiting_since)
            self.waiting_since = None

    def attend(self) -> None:
        """Give their share of this round to the opens and changes of settings that wait."""
        self.requests.attend()
        self._hold_waiting()

    def expire(self, now: float) -> None:
        """End the sessions of clients that have fallen silent."""
        timeout = self.limits.idle_timeout
        for token in [s.token for s in self._by_token.values() if now - s.heard > timeout]:
            self.evict(token, f"nothing came from this client for {timeout:g} s")
        for number in self.transfers.stalled(now - timeout):
            self.evict(self._by_number[number].token, f"a snapshot has stalled for {timeout:g} s")
        self._send(self.transfers.requests(now))
        self._send_large_snapshots(now)
        self._review()

    def evict(self, token: bytes, cause: str) -> None:
        if session := self._by_token.get(token):
            log("session expired", "warning", streams=len(session.streams), cause=cause)
            self.dismiss(token, "expired")
            self._refuse(token, StreamError("expired", f"the session has expired: {cause}"))

    def begin_drain(self, now: float) -> None:
        """Take no more streams, and begin to hand over the large snapshots, which takes time."""
        self._draining = True
        for served in self._served.values():
            served.saver.make_large_due()
        self._send_large_snapshots(now)

    def drain(self) -> None:
        """Hand every stream back to its client, as a snapshot."""
        self.step()
        for served in self._served.values():
            self._send(served.snapshots(everyone=True))
        for token in self.tokens:
            self.dismiss(token, None)
            self._refuse(token, StreamError("draining", "the worker is stopping"))

    def dismiss(self, token: bytes, reason: str | None) -> None:
        """End a session. Subscribers are told the reason, or nothing if its streams move on."""
        if session := self._by_token.pop(token, None):
            del self._by_number[session.number]
            self.transfers.forget(session.number)
            self.requests.forget(session.number)
            for epoch in list(session.streams):
                self._close(session, epoch, reason)

    def _greet(self, token: bytes, hello: protocol.Hello, now: float) -> None:
        if len(token) < protocol.MIN_TOKEN:
            cure = f"set the routing id to {protocol.MIN_TOKEN} or more random bytes"
            raise protocol.malformed(cure)
        self.dismiss(token, "closed")
        if len(self._by_token) >= MAX_SESSIONS:
            raise StreamError("full", f"the worker has {MAX_SESSIONS} clients, the most")
        session = _ClientSession(next(self._numbers), token, now, hello.knows)
        self._by_token[token] = self._by_number[session.number] = session

    def _submit(
        self, session: _ClientSession, request: Open | Configure | Flush, body: bytes, size: int
    ) -> None:
        """Put a request of `size` bytes in the queue, which may run it at once."""

        def run() -> None:
            try:
                if isinstance(request, Open):
                    self._open(session, request, body)
                elif stream := session.streams.get(request.epoch):
                    if isinstance(request, Flush):
                        stream.served.flush(stream.slot, request.offset)
                    else:
                        self._reply(session, stream.served.configure(stream.slot, request, size))
            except StreamError as error:
                if isinstance(request, Flush):
                    self._close(session, request.epoch, "failed")
                self._refuse(session.token, error, request.epoch)

        try:
            self.requests.submit(StreamKey(session.number, request.epoch), size, run)
        except StreamError as error:
            self._close(session, request.epoch, "failed")
            self._refuse(session.token, error, request.epoch)

    def _hold_waiting(self) -> None:
        """Keep streams from running past a change of their settings that has yet to be made."""
        for served in self._served.values():
            served.held.clear()
        for number, epoch in self.requests.waiting:
            if stream := self._by_number[number].streams.get(epoch):
                stream.served.held.add(stream.slot)

    def _open(self, session: _ClientSession, request: Open, snapshot: bytes) -> None:
        served = self._check(session, request)
        pieces = "saved" in session.knows
        admitted = request.live is not False and self._dispatcher.fits(served.cost(request.rate))
        opened = served.open(session.number, request, snapshot or None, pieces, admitted)
        stream = _OpenStream(session, request, served, opened.slot - served.base)
        self._streams[opened.slot] = session.streams[request.epoch] = stream
        session.ids.add(request.id)
        self.publisher.open(opened.slot, request, bool(served.heard.answerers))
        self._opened, self._opened_since_full = self._opened + 1, True
        self._reply(session, opened)
        log("stream opened", "debug", id=request.id, model=served.offer.name, offset=opened.offset)

    def _check(self, session: _ClientSession, request: Open) -> ServedStreams:
        """The streams that a new one would join. Raises the reason if it cannot open here."""
        self.transfers.drop(StreamKey(session.number, request.epoch))
        if request.epoch in session.streams:  # The client takes the error for that stream's end.
            self._close(session, request.epoch, "failed")
            raise protocol.malformed(f"epoch {request.epoch} is in use")
        if protocol.checked_id(request.id) in session.ids:
            raise StreamError("duplicate", f"there is already a stream {request.id!r}")
        name = next(iter(self._served)) if request.model is None else request.model
        if (served := self._served.get(name)) is None:
            raise unknown_model(name[:256], list(self._served))
        if self._draining:
            raise StreamError("draining", "the worker is stopping")
        if not self.free:
            raise StreamError("full", f"all {self.slots} slots are in use")
        if not (self.limits.slots or request.live) and self._resting() >= FEW_SLOTS:
            raise StreamError("full", f"the worker has {FEW_SLOTS:,} files and idle streams")
        if (count := len(session.streams)) == self.limits.client_slots:
            raise StreamError("full", f"a client may have {count} streams on a worker")
        # A stream that fails over and makes no claim to be a call is taken, and waits its turn.
        may_be_call = request.live or (request.live is None and request.fingerprint is None)
        if may_be_call and self.limits.by_load and not self._has_time(served, request.rate):
            calls = self._dispatcher.calls
            raise StreamError("full", f"the worker has no time for more than its {calls:,} calls")
        return served

    def _resting(self) -> int:
        """Count the streams that are no calls, whose number the core's time does not limit."""
        return len(self._streams) - self._dispatcher.calls

    def _has_time(self, served: ServedStreams, rate: int | None) -> bool:
        def fits() -> bool:
            return self._dispatcher.fits(served.cost(rate)) and self._dispatcher.can_answer(served)

        if self._opened_since_full and not fits():
            self._feed_inbox()  # Their audio may show that the newest streams are files.
            self._opened_since_full = False
        return fits()

    def _review(self) -> None:
        for number, notice in self._dispatcher.review():
            if "behind" in (session := self._by_number[number]).knows:
                self._reply(session, notice)

    def _deliver(self, served: ServedStreams, outputs: list[StepOutput]) -> None:
        for output in outputs:
            self._send(served.report(output))
            self.publisher.publish(output, served.base)
            for slot, cause in output.errors.items():
                self._fail(self._streams[served.base + slot], StreamError("failed", cause))
            for slot in output.ended:
                if slot not in output.errors:
                    stream = self._streams[served.base + slot]
                    self._close(stream.session, stream.request.epoch, "finished")
            if frames := len(output.scores):
                self._frames += frames
                metrics.observe(self._batches, frames)

    def _close(self, session: _ClientSession, epoch: int, reason: str | None) -> None:
        """Close a stream, if it has opened, and drop whatever waits for it."""
        key = StreamKey(session.number, epoch)
        self.transfers.drop(key)
        self.requests.drop(key)
        if stream := session.streams.pop(epoch, None):
            slot = stream.served.base + stream.slot
            del self._streams[slot]
            session.ids.remove(stream.request.id)
            stream.served.close(stream.slot)
            self.publisher.close(slot, reason)
            log("stream closed", "debug", id=stream.request.id, reason=reason or "moved")

    def _fail(self, stream: _OpenStream, error: StreamError) -> None:
        log("stream failed", "warning", id=stream.request.id, code=error.code, cause=str(error))
        self._close(stream.session, stream.request.epoch, "failed")
        self._refuse(stream.session.token, error, stream.request.epoch)

    def _send_large_snapshots(self, now: float) -> None:
        """Take the large snapshots that are due, as far as there is room for them."""
        for served in self._served.values():
            for slot in served.saver.large_due():
                stream = self._streams[served.base + slot]
                key = StreamKey(stream.session.number, stream.request.epoch)
                if not self.transfers.may_send(key):
                    continue
                offset, snapshot = served.saver.take_large(slot)
                if len(snapshot) > protocol.MAX_SNAPSHOT:
                    cause = f"its snapshot cannot travel: {protocol.too_large(len(snapshot))}"
                    self._fail(stream, StreamError("snapshot", cause))
                else:
                    self.transfers.hold(key, snapshot, now)
                    self._reply(stream.session, protocol.Saved(key.epoch, offset, len(snapshot)))

    def _queue_audio(
        self, session: _ClientSession, message: Audio, body: memoryview, now: float
    ) -> None:
        chunks, audio = protocol.table(body, CHUNK, message.count)
        if chunks["size"].sum(dtype=np.int64) != len(audio):
            raise protocol.malformed("its chunks' sizes do not add up to its audio")
        if message.floats != self._inbox_floats or self._inbox_size > MAX_MESSAGE:
            self._feed_inbox()
        self._inbox.append((session.number, chunks, audio))
        self._inbox_size += len(body)
        self._inbox_floats = message.floats
        if self.waiting_since is None:
            self.waiting_since = now

    def _feed_inbox(self) -> None:
        """Give each pipeline the chunks that are for its streams, and from their owners."""
        if not self._inbox:
            return
        numbers, tables, audio = zip(*self._inbox, strict=True)
        self._inbox, self._inbox_size = [], 0
        senders = np.repeat(numbers, [len(table) for table in tables])
        chunks = np.frombuffer(b"".join([table.tobytes() for table in tables]), CHUNK)
        data = np.frombuffer(b"".join(audio), np.uint8)
        slots, unknown = chunks["slot"].astype(np.int64), np.ones(len(chunks), np.bool_)
        for served in self._served.values():
            local = slots - served.base
            own = served.owns(local, senders, chunks["epoch"])
            if count := np.count_nonzero(own):
                unknown &= ~own
                fed = local, chunks, data
                if count < len(own):
                    fed = local[own], *sequencing.only(own, chunks, data)
                for slot, error in served.feed(*fed, self._inbox_floats, self._last_step).items():
                    self._fail(self._streams[served.base + slot], error)
        if unknown.any():
            keys = map(StreamKey, senders[unknown].tolist(), chunks["epoch"][unknown].tolist())
            self._refuse_unknown(dict.fromkeys(keys))

    def _refuse_unknown(self, keys: Iterable[StreamKey]) -> None:
        """Answer the chunks whose slots hold no stream of their sender's with that epoch."""
        answered = Counter[int]()
        for number, epoch in keys:
            if (session := self._by_number.get(number)) is None:
                continue
            if stream := session.streams.get(epoch):
                self._fail(stream, protocol.malformed("a chunk has the wrong slot"))
            elif answered[number] < _MAX_UNKNOWN:
                answered[number] += 1
                self._refuse(session.token, StreamError("unknown", "no such stream is open"), epoch)

    def _send(self, replies: Iterable[Reply]) -> None:
        self.outbox += [(self._by_number[number].token, data) for number, data in replies]

    def _reply(self, session: _ClientSession, message: protocol.Message) -> None:
        self.outbox.append((session.token, protocol.encode(message)))

    def _refuse(self, token: bytes, error: StreamError, epoch: int | None = None) -> None:
        self._errors[error.code] += 1
        self.outbox.append((token, protocol.refusal(error, epoch)))
