"""What a worker does, without its sockets: messages go in, and `outbox` fills."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged, snapshots
from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.net import metrics, protocol
from voxloom.stream.net.client.placement import unknown_model
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import CHUNK, MAX_MESSAGE, Audio, Configure, Listing, Load, Open
from voxloom.stream.net.worker.dispatch import Dispatcher
from voxloom.stream.net.worker.publisher import Publisher
from voxloom.stream.net.worker.request_queue import RequestQueue
from voxloom.stream.net.worker.streams import ServedStreams
from voxloom.stream.net.worker.transfers import Transfers
from voxloom.stream.net.worker.warmup import rehearse
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.runtime.output import StepOutput

MAX_SESSIONS = 16_384
_MAX_STRAYS = 16  # errors about streams that are not there, for one client in one step


@dataclass(frozen=True)
class Limits:
    slots: int = 2048
    client_slots: int | None = None
    idle_timeout: float = 10.0  # seconds
    max_wait: float = 0.005  # seconds that audio may wait for a batch to fill
    by_load: bool = True  # whether a call is refused when there is no time for it


@dataclass
class _Session:
    number: int  # never used again, so nothing that is late can reach another client
    token: bytes
    heard: float
    knows: list[str]
    slots: dict[int, int] = field(default_factory=dict)  # by epoch
    ids: set[str] = field(default_factory=set)


class Service:
    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        limits: Limits,
        name: str = "",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.limits, self.clock = limits, clock
        self.served: dict[str, ServedStreams] = {}
        for number, pipeline in enumerate(pipelines):
            if pipeline.name in self.served:
                raise ManifestError(f"two pipelines are named {pipeline.name!r}")
            self.served[pipeline.name] = ServedStreams(
                pipeline, limits.slots, number * limits.slots, clock
            )
        self._pipelines, self._dispatcher = pipelines, Dispatcher([*self.served.values()], clock)
        self.overhead = 0.0  # seconds spent on sockets since the last step, for the caller to add
        self._newcomers = False  # whether a stream has opened since room last ran out
        self._stall = 0.0  # seconds that the last step took
        self.publisher = Publisher(len(pipelines) * limits.slots, name)
        self.outbox: list[tuple[bytes, bytes]] = []  # tokens and messages
        self.waiting_since: float | None = None  # when the oldest audio for the next step came
        self.requests = RequestQueue(clock)
        self._transfers, self._draining = Transfers(), False
        self._sessions: dict[bytes, _Session] = {}
        self._numbered: dict[int, _Session] = {}
        self._numbers = itertools.count(1)
        self._streams: dict[int, tuple[_Session, Open, ServedStreams]] = {}  # by slot
        # Audio is checked a step's worth at a time, because NumPy's cost is by the call.
        self._mail: list[tuple[int, Array, memoryview]] = []
        self._mail_size, self._mail_floats = 0, False
        self._opened = self._frames = 0
        self._batches = metrics.histogram(metrics.BATCH_BOUNDS)
        self._lags = metrics.histogram(metrics.LAG_BOUNDS)
        self._errors = Counter[str]()

    @property
    def free(self) -> int:
        return self.limits.slots - len(self._streams) - len(self._transfers.arriving)

    @property
    def behind(self) -> bool:
        """Whether the last step left audio over."""
        return any(streams.busy for streams in self.served.values())

    @property
    def tokens(self) -> list[bytes]:
        """Any thread may ask."""
        return list(self._sessions)

    def rehearse(self) -> None:
        """Find what calls cost. Until then they cost nothing, and only slots limit them."""
        for pipeline in self._pipelines:
            self.served[pipeline.name].costs = rehearse(pipeline, self.limits.slots, self.clock)

    def load(self) -> Load:
        queued = sum(streams.queued_seconds for streams in self.served.values())
        counts = os.getpid(), len(self._sessions), self._opened, self._frames
        return Load(*counts, queued, self._batches, self._lags, dict(self._errors))

    def describe(self, listing: Listing) -> None:
        """Bring the worker's entry up to date."""
        listing.free, listing.load = self.free, self.load()
        self._dispatcher.describe(listing, listing.load)

    def receive(self, token: bytes, parts: list[bytes], now: float) -> None:
        epoch = None
        try:
            message, body = protocol.decode(protocol.only(parts), protocol.TO_WORKER)
            if isinstance(message, protocol.Hello):
                self._greet(token, message, now)
            if (session := self._sessions.get(token)) is None:
                raise StreamError("expired", "this connection has no session, or it has expired")
            session.heard = now
            match message:
                case Audio():
                    self._post(session, message, body, now)
                case Open() if message.size:
                    epoch = message.epoch
                    self._expect(session, message, body)
                case Open():
                    self._submit(session, message, bytes(body), len(parts[0]))
                case protocol.Fetch():
                    self._send(self._transfers.answer(session.number, message, now))
                    if (session.number, message.epoch) not in self._transfers.leaving:
                        self._send_large(now)
                case protocol.Piece():
                    if whole := self._transfers.add(session.number, message, body, now):
                        self._submit(session, *whole, whole[0].size)
                case Configure():
                    self._submit(session, message, b"", len(parts[0]))
                case protocol.Close() if message.epoch in session.slots:
                    self._close(session.slots[message.epoch], "closed")
                case protocol.Close():
                    self._transfers.drop(session.number, message.epoch)
                    self.requests.drop(session.number, message.epoch)
                case protocol.Hello() | protocol.Ping():
                    pong = protocol.Pong(self.limits.idle_timeout)
                    self.outbox.append((token, protocol.encode(pong)))
                case protocol.Bye():
                    self.dismiss(token, "closed")
        except StreamError as error:
            self._refuse(token, error, epoch)
        if self._transfers.arriving:
            self._send(self._transfers.requests(now))

    def step(self) -> None:
        started = self.clock()
        self._take_mail()
        self._hold_waiting()
        self._review()
        self._dispatcher.run(self._deliver, self.overhead + self.clock() - started)
        for streams in self.served.values():
            self._send(streams.snapshots())
        self._send_large(self.clock())
        self.overhead, self._stall = 0.0, self.clock() - started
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
        for token in [s.token for s in self._sessions.values() if now - s.heard > timeout]:
            self.evict(token, f"nothing came from this client for {timeout:g} s")
        for number in self._transfers.stalled(now - timeout):
            self.evict(self._numbered[number].token, f"a snapshot has stalled for {timeout:g} s")
        self._send(self._transfers.requests(now))
        self._send_large(now)
        self._review()

    def evict(self, token: bytes, cause: str) -> None:
        if session := self._sessions.get(token):
            log("session expired", "warning", streams=len(session.slots), cause=cause)
            self.dismiss(token, "expired")
            self._refuse(token, StreamError("expired", f"the session has expired: {cause}"))

    def wind_down(self, now: float) -> None:
        """Take no more streams, and begin to hand over the large snapshots, which takes time."""
        self._draining = True
        for streams in self.served.values():
            streams.hasten_large()
        self._send_large(now)

    @property
    def handing_over(self) -> bool:
        return bool(self._transfers.leaving)

    def drain(self) -> None:
        """Hand every stream back to its client, as a snapshot."""
        self.step()
        for streams in self.served.values():
            self._send(streams.snapshots(everyone=True))
        for token in list(self._sessions):
            self.dismiss(token, None)
            self._refuse(token, StreamError("draining", "the worker is stopping"))

    def dismiss(self, token: bytes, reason: str | None) -> None:
        if session := self._sessions.pop(token, None):
            del self._numbered[session.number]
            self._transfers.drop(session.number)
            self.requests.forget(session.number)
            for slot in list(session.slots.values()):
                self._close(slot, reason)

    def _greet(self, token: bytes, hello: protocol.Hello, now: float) -> None:
        if len(token) < protocol.MIN_TOKEN:
            cure = f"set the routing id to {protocol.MIN_TOKEN} or more random bytes"
            raise protocol.malformed(cure)
        self.dismiss(token, "closed")
        if len(self._sessions) >= MAX_SESSIONS:
            raise StreamError("full", f"the worker has {MAX_SESSIONS} clients, the most")
        session = _Session(next(self._numbers), token, now, hello.knows)
        self._sessions[token] = self._numbered[session.number] = session

    def _submit(self, session: _Session, request: Open | Configure, body: bytes, size: int) -> None:
        def run() -> None:
            try:
                if isinstance(request, Open):
                    self._start(session, request, body)
                elif (slot := session.slots.get(request.epoch)) is not None:
                    streams = self._streams[slot][2]
                    answer = streams.configure(slot - streams.base, request, size)
                    self.outbox.append((session.token, protocol.encode(answer)))
            except StreamError as error:
                self._refuse(session.token, error, request.epoch)

        try:
            self.requests.submit((session.number, request.epoch), size, run)
        except StreamError as error:
            self.requests.drop(session.number, request.epoch)
            if request.epoch in session.slots:
                self._close(session.slots[request.epoch], "failed")
            self._refuse(session.token, error, request.epoch)

    def _hold_waiting(self) -> None:
        """A stream must not run past a change of its settings that has yet to be made."""
        for streams in self.served.values():
            streams.held.clear()
        for number, epoch in self.requests.waiting:
            if (slot := self._numbered[number].slots.get(epoch)) is not None:
                streams = self._streams[slot][2]
                streams.held.add(slot - streams.base)

    def _expect(self, session: _Session, request: Open, body: memoryview) -> None:
        self._check(session, request)  # now, and not only after all those pieces
        if request.size > protocol.MAX_SNAPSHOT:
            raise snapshots.refusal(protocol.too_large(request.size))
        self._transfers.expect(session.number, request, body)

    def _start(self, session: _Session, request: Open, snapshot: bytes) -> None:
        streams = self._check(session, request)
        pieces = "saved" in session.knows
        seated = request.live is not False and self._dispatcher.fits(streams.cost(request.rate))
        opened = streams.open(session.number, request, snapshot or None, pieces, seated)
        session.slots[request.epoch] = opened.slot
        session.ids.add(request.id)
        self._streams[opened.slot] = session, request, streams
        self.publisher.open(opened.slot, request)
        self._opened, self._newcomers = self._opened + 1, True
        self.outbox.append((session.token, protocol.encode(opened)))
        log("stream opened", "debug", id=request.id, model=streams.offer.name, offset=opened.offset)

    def _check(self, session: _Session, request: Open) -> ServedStreams:
        """Raises the reason, if the stream cannot open here."""
        self._transfers.drop(session.number, request.epoch)
        if request.epoch in session.slots:  # the error will be taken for that stream's end
            self._close(session.slots[request.epoch], "failed")
            raise protocol.malformed(f"epoch {request.epoch} is in use")
        if protocol.checked_id(request.id) in session.ids:
            raise StreamError("duplicate", f"there is already a stream {request.id!r}")
        name = next(iter(self.served)) if request.model is None else request.model
        if name not in self.served:
            raise unknown_model(name[:256], list(self.served))
        if self._draining:
            raise StreamError("draining", "the worker is stopping")
        if not self.free:
            raise StreamError("full", f"all {self.limits.slots} slots are in use")
        if len(session.slots) == self.limits.client_slots:
            raise StreamError("full", f"a client may have {len(session.slots)} streams on a worker")
        # A stream that is on the move and makes no claim to be a call is taken, and waits its turn.
        judged = request.live or (request.live is None and request.fingerprint is None)
        if judged and not self._has_time(self.served[name].cost(request.rate)):
            calls = self._dispatcher.calls
            raise StreamError("full", f"the worker has no time for more than its {calls:,} calls")
        return self.served[name]

    def _has_time(self, cost: float) -> bool:
        if self._newcomers and not self._dispatcher.fits(cost):
            self._take_mail()  # which may show that they are files
            self._newcomers = False
        return self._dispatcher.fits(cost)

    def _review(self) -> None:
        for number, notice in self._dispatcher.review():
            if "behind" in self._numbered[number].knows:
                self._send([(number, protocol.encode(notice))])

    def _deliver(self, streams: ServedStreams, turn: list[StepOutput]) -> None:
        for news in turn:
            self._send(streams.report(news))
            self.publisher.publish(news, streams.base)
            for slot, cause in news.errors.items():
                self._fail(streams.base + slot, StreamError("failed", cause))
            for slot in news.ended:
                if slot not in news.errors:
                    self._close(streams.base + slot, "finished")
            if frames := len(news.scores):
                self._frames += frames
                metrics.observe(self._batches, frames)

    def _close(self, slot: int, reason: str | None) -> None:
        session, request, streams = self._streams.pop(slot)
        del session.slots[request.epoch]
        session.ids.remove(request.id)
        streams.close(slot - streams.base)
        self._transfers.drop(session.number, request.epoch)
        self.requests.drop(session.number, request.epoch)
        self.publisher.close(slot, reason)
        log("stream closed", "debug", id=request.id, reason=reason or "moved")

    def _fail(self, slot: int, error: StreamError) -> None:
        session, request, _ = self._streams[slot]
        log("stream failed", "warning", id=request.id, code=error.code, cause=str(error))
        self._close(slot, "failed")
        self._refuse(session.token, error, request.epoch)

    def _send_large(self, now: float) -> None:
        """Take the large snapshots that are due, as far as there is room for them."""
        for streams in self.served.values():
            for slot in streams.owed_large():
                key = streams.owners.item(slot), streams.epochs.item(slot)
                if not self._transfers.may_send(key):
                    continue
                offset, snapshot = streams.large_snapshot(slot)
                if len(snapshot) > protocol.MAX_SNAPSHOT:
                    cause = f"its snapshot cannot travel: {protocol.too_large(len(snapshot))}"
                    self._fail(streams.base + slot, StreamError("snapshot", cause))
                else:
                    self._send([self._transfers.send(key, offset, snapshot, now)])

    def _post(self, session: _Session, message: Audio, body: memoryview, now: float) -> None:
        chunks, audio = protocol.table(body, CHUNK, message.count)
        if sum(chunks["size"].tolist()) != len(audio):
            raise protocol.malformed("its chunks' sizes do not add up to its audio")
        if message.floats != self._mail_floats or self._mail_size > MAX_MESSAGE:
            self._take_mail()
        self._mail.append((session.number, chunks, audio))
        self._mail_size += len(body)
        self._mail_floats = message.floats
        if self.waiting_since is None:
            self.waiting_since = now

    def _take_mail(self) -> None:
        if not self._mail:
            return
        numbers, parts, audio = zip(*self._mail, strict=True)
        self._mail, self._mail_size = [], 0
        senders = np.repeat(numbers, [len(part) for part in parts])
        chunks = np.frombuffer(b"".join([part.tobytes() for part in parts]), CHUNK)
        data = np.frombuffer(b"".join(audio), np.uint8)
        at = ragged.starts(chunks["size"].astype(np.int64))
        models, slots = np.divmod(chunks["slot"], self.limits.slots)
        stray = np.ones(len(chunks), np.bool_)
        for number, streams in enumerate(self.served.values()):
            own = (models == number) & (streams.owners[slots] == senders)
            own &= streams.epochs[slots] == chunks["epoch"]
            if own.any():
                stray &= ~own
                local = chunks.compress(own)
                local["slot"] = slots[own]
                faults = streams.feed(local, at[own], data, self._mail_floats, self._stall)
                for slot, error in faults.items():
                    self._fail(streams.base + slot, error)
        if stray.any():
            pairs = zip(senders[stray].tolist(), chunks["epoch"][stray].tolist(), strict=True)
            self._answer_strays(dict.fromkeys(pairs))

    def _answer_strays(self, strays: Iterable[tuple[int, int]]) -> None:
        answered = Counter[int]()
        for number, epoch in strays:
            if (session := self._numbered.get(number)) is None:
                continue
            if epoch in session.slots:
                self._fail(session.slots[epoch], protocol.malformed("a chunk has the wrong slot"))
            elif answered[number] < _MAX_STRAYS:
                answered[number] += 1
                self._refuse(session.token, StreamError("unknown", "no such stream is open"), epoch)

    def _send(self, messages: Iterable[tuple[int, bytes]]) -> None:
        self.outbox += [(self._numbered[number].token, data) for number, data in messages]

    def _refuse(self, token: bytes, error: StreamError, epoch: int | None = None) -> None:
        self._errors[error.code] += 1
        self.outbox.append((token, protocol.refusal(error, epoch)))
