"""A client's I/O thread. It owns the sockets, finds each stream a worker, and fails over."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import zmq

from voxloom.stream.errors import StreamError
from voxloom.stream.net import coordinator, pieces, protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.placement import Placement
from voxloom.stream.net.client.result_queue import ResultQueue, packed
from voxloom.stream.net.client.session import Session
from voxloom.stream.net.client.stream_state import Change, Download, StreamState
from voxloom.stream.net.client.table import NEVER, StreamTable
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import ANSWER, END, HEARTBEAT, SNAPSHOT
from voxloom.stream.net.sockets import Bell, Sockets, wait, waiting
from voxloom.stream.results import Batch

_PACE = 0.002  # seconds between messages of audio, so that each carries many streams
_RETRY = 0.1  # seconds between rounds of a search for a worker
_OPENS = 64  # in one turn, so that a crowd of them does not hold up running streams
_MAKING_WAY = 1.0  # seconds for finished streams to leave a worker that has no time
_FAREWELL = 0.5  # seconds for a goodbye to leave
_OUR_FAULT = {
    "duplicate",
    "encoding",
    "id",
    "message",
    "settings",
    "want",
}  # any worker would say the same
_THREADS: "weakref.WeakSet[IoThread]" = weakref.WeakSet()


def _after_fork() -> None:
    """Asking for the process's id instead would be a system call for every packet."""
    for thread in _THREADS:
        thread.forked = True


os.register_at_fork(after_in_child=_after_fork)


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    buffer: float
    connect: float
    silence: float
    failover: float


def too_old(worker: str | None) -> StreamError:
    cause = "is of a release that has no settings or want for each stream: upgrade it"
    return StreamError("unsupported", f"the worker at {worker} {cause}")


class IoThread:
    """Everything here is guarded by `lock`, which the thread releases only to wait."""

    def __init__(
        self, sockets: Sockets, address: Address, model: str | None, limits: Limits
    ) -> None:
        self.forked = False  # whether this is a child process, where the thread does not exist
        _THREADS.add(self)
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.listeners: set[Callable[[], None]] = set()  # told once, of the next change
        self.placement = Placement(model)
        self.limits = limits
        self.table, self.results = StreamTable(), ResultQueue()
        self.finishing: set[StreamState] = set()  # whose slots will soon be free
        self.broken: StreamError | None = None  # why no new stream can open
        self.sessions: dict[str, Session] = {}
        self._sockets = sockets
        self._homeless: dict[StreamState, None] = {}
        self._epochs, self._numbers = itertools.count(1), itertools.count(1)
        self._notes: list[tuple[Session, protocol.Message]] = []  # to send before any more audio
        self._poller = zmq.Poller()
        self._front = sockets.dial_server(zmq.DEALER, address, sndhwm=2)
        self._front.watch(self._poller)
        self._bell = Bell(self._poller)
        self._listed = self._flushed = -HEARTBEAT  # when we last asked for workers, and sent audio
        self._curious = False  # whether anybody has asked for the workers' counters
        self._stopping = self._alert = False  # alert: it will look for audio without a call
        self._thread = threading.Thread(target=self._run, name="voxloom-client", daemon=True)
        self._thread.start()

    # For callers, who hold the lock.

    def add(self, stream: StreamState, wait: bool) -> None:
        if wait:  # Audio goes first, since a worker takes a stream for a call until it sees more.
            self._flushed = -math.inf
        stream.asked, stream.since = self.placement.requested, time.monotonic()
        self._homeless[stream] = None
        self._bell.ring()

    def enter(self, stream: StreamState, opened: protocol.Opened) -> None:
        """Give it a row, so that it can be fed."""
        if not stream.row:
            stream.row = self.table.add(stream.id, opened, stream.snapshot, self.limits.buffer)
            stream.snapshot, stream.began = b"", (time.monotonic(), opened.offset)

    def ask_for_loads(self) -> int:
        """Returns the number of the first list that will have them."""
        self._listed, self._curious = -math.inf, True
        self._bell.ring()
        return self.placement.requested + 1

    def wake(self) -> None:
        """There is something to send."""
        if not self._alert:
            self._bell.ring()
            self._alert = True

    def abandon(self, stream: StreamState) -> None:
        if stream.worker is not None:
            self._notes.append((self.sessions[stream.worker], protocol.Close(stream.request.epoch)))
            self._bell.ring()
        self._detach(stream)

    def configure(self, stream: StreamState, change: Change) -> None:
        if stream.placed and stream.worker is not None:
            note = protocol.Configure(stream.request.epoch, change.offset, change.settings)
            self._notes.append((self.sessions[stream.worker], note))
            stream.unanswered.append(change)
            self._bell.ring()

    def report_failure(self, stream: StreamState) -> None:
        """Once when it fails, and again when its owner finishes it."""
        stream.final, self.table.unread[stream.row] = stream.finished, True
        self.results.batches.append(Batch.of(stream.id, stream.empty_result()))

    def announce(self) -> None:
        self.changed.notify_all()
        while self.listeners:
            self.listeners.pop()()

    def silence(self) -> StreamError:
        return coordinator.silence(self._front.address, self.limits.connect)

    def stop(self) -> None:
        """Without the lock."""
        if not self.forked:
            self._stopping = True
            self._bell.ring()
            if threading.current_thread() is not self._thread:  # garbage is collected anywhere
                self._thread.join()

    # The thread.

    def _run(self) -> None:
        ready: dict[object, int] = {}
        try:
            while not self._stopping:
                with self.lock:
                    pause = self._turn(ready, time.monotonic())
                ready = wait(self._poller, pause)
        finally:
            with self.lock:  # after a bug too, so that no caller waits for ever
                self.broken = StreamError("closed", "the client is closed")
                placed = [x for session in self.sessions.values() for x in session.streams.values()]
                for stream in [*placed, *self._homeless]:
                    self._fail(stream, self.broken)
                self.announce()
            for session in self.sessions.values():
                session.send(protocol.Bye())
                session.connection.close(_FAREWELL)
            self._bell.close()
            self._sockets.close()

    def _turn(self, ready: dict[object, int], now: float) -> float:
        """Do what is due, and return how long to wait."""
        if ready.pop(self._bell.descriptor, 0):
            self._bell.clear()
        if self._front.socket in ready or self._front.monitor in ready:
            self._read_front()
        for session in list(self.sessions.values()):
            try:
                self._tend(session, ready, now)
            except StreamError as error:
                self._lose(session, error, now)
        for session, note in self._notes:
            if self.sessions.get(session.worker) is session:
                session.send(note)
        self._notes.clear()

        searching = bool(self._homeless)
        if now >= self._flushed + _PACE:
            connections = {session.number: session.connection for session in self.sessions.values()}
            for number, message in self.table.outgoing():
                connections[number].send(message)
                self._flushed = now
        pause = self._place(now) if searching else HEARTBEAT / 4
        if now >= self._listed + (_RETRY if self._homeless else HEARTBEAT):
            self.placement.requested += 1
            self._front.send(
                protocol.encode(protocol.List(self.placement.requested, self._curious))
            )
            self._listed = now
        if ready or searching or self.results.batches:
            self.announce()
        self._alert = now < self._flushed + _PACE
        return min(pause, self._flushed + _PACE - now) if self._alert else pause

    def _read_front(self) -> None:
        try:
            for parts in waiting(self._front.socket):
                self.placement.update(coordinator.directory(parts))
                self.broken = None
        except StreamError as error:
            self.broken = error
        if (trouble := self._front.trouble()) and trouble.code == "denied":
            self.broken = trouble

    def _tend(self, session: Session, ready: dict[object, int], now: float) -> None:
        """Raises the reason, if the session is over."""
        trouble = session.connection.trouble() if session.connection.monitor in ready else None
        # Counted from a ping, so that a stall of our own is not held against the worker.
        late = session.unanswered is not None and now > session.unanswered + self.limits.silence
        if session.connection.socket in ready or trouble or late:
            for parts in waiting(session.connection.socket, 64 if trouble is None else 10_000):
                session.unanswered, late = None, False
                self._handle(session, protocol.only(parts), now)
        if trouble:
            raise trouble
        if late:
            cause = f"no answer from {session.worker} in {self.limits.silence:g} s"
            raise StreamError("unreachable", cause)
        if now >= session.pinged + HEARTBEAT / 2:
            session.pinged, session.unanswered = now, session.unanswered or now
            session.send(protocol.Ping())

    def _handle(self, session: Session, data: bytes, now: float) -> None:
        message, body = protocol.decode(data, protocol.FROM_WORKER)
        match message:
            case protocol.Results():
                if batch := self.table.receive(session.number, message, body):
                    self.results.batches.append(batch)
                for epoch in session.streams.keys() & message.ended:
                    session.streams[epoch].final = True
                    self._detach(session.streams[epoch])
            case protocol.Opened(epoch=epoch) if epoch in session.streams:
                self._start(session.streams[epoch], session, message, now)
            case protocol.Configured(epoch=epoch) if epoch in session.streams:
                self._settle(session.streams[epoch], message)
            case protocol.Behind():
                self._tell_of_delays(session, message)
            case protocol.Saved(epoch=epoch) if epoch in session.streams:
                stream, incoming = session.streams[epoch], pieces.Incoming(epoch, message.size)
                counts = self.table.counts(stream.row)
                stream.download = Download(incoming, message.offset, counts, message.offset)
                self._download(stream, session, stream.download)
            case protocol.Piece(epoch=epoch) if epoch in session.streams:
                if download := session.streams[epoch].download:
                    download.incoming.add(message, body)
                    self._download(session.streams[epoch], session, download)
            case protocol.Fetch(epoch=epoch) if epoch in session.streams:
                session.connection.send(
                    pieces.answer(message, self._latest(session.streams[epoch]))
                )
            case protocol.Error(epoch=None):
                raise StreamError(message.code, message.message)
            case protocol.Error(epoch=int(epoch)) if epoch in session.streams:
                stream, error = session.streams[epoch], StreamError(message.code, message.message)
                if error.code in _OUR_FAULT or stream.placed:
                    self._fail(stream, error)
                else:
                    self._dislodge(stream, error, now)

    def _start(
        self, stream: StreamState, session: Session, opened: protocol.Opened, now: float
    ) -> None:
        asks = stream.settings or stream.changes or stream.request.want is not None
        if asks and not opened.configurable:
            session.send(protocol.Close(opened.epoch))
            self._dislodge(stream, too_old(session.worker), now)
            return
        if stream.opened is None:
            self.enter(stream, opened)
            stream.opened, stream.deadline, request = opened, None, stream.request
            request.rate, request.encoding = opened.rate, opened.encoding
            request.fingerprint = opened.fingerprint
        stream.placed, stream.since, stream.barrier = True, now, opened.flags & ANSWER or SNAPSHOT
        # Whatever was asked of the last worker is asked of this one.
        flags = END * stream.finished | stream.barrier * (stream.id in self.results.claimed)
        flags |= SNAPSHOT * (stream.wanted > self.table.saved.item(stream.row))
        self.table.attach(stream.row, session.number, opened, flags)
        stream.configurable, stream.unanswered, stream.behind = opened.configurable, [], 0.0
        for change in stream.changes:
            if change.offset >= opened.offset or change.answer is None:
                self.configure(stream, change)

    def _tell_of_delays(self, session: Session, notice: protocol.Behind) -> None:
        results, fallen = {}, 0
        for epoch, seconds in notice.streams:
            if stream := session.streams.get(epoch):
                # The worker cannot see the audio that waits here for credit.
                unrun = stream.seconds(self._fed(stream) - self.table.done.item(stream.row))
                fallen += bool(seconds and not stream.behind)
                stream.behind = seconds and max(seconds, unrun)
                if stream.behind:
                    results[stream.id] = replace(stream.empty_result(), behind=stream.behind)
        if results:
            self.results.batches.append(packed(results))
        if fallen:
            log("calls behind", "warning", worker=session.worker, calls=fallen)

    def _download(self, stream: StreamState, session: Session, download: Download) -> None:
        for request in download.incoming.requests():
            session.send(request)
        if download.incoming.whole:
            stream.download = None
            if self.table.keep(
                stream.row, download.offset, download.incoming.data, download.counts
            ):
                self.table.saved[stream.row] = download.saved

    def _fed(self, stream: StreamState) -> int:
        return int(self.table.audio.fed[stream.row])

    def _latest(self, stream: StreamState) -> memoryview:
        return self.table.snapshot(stream.row)[0] if stream.row else memoryview(stream.snapshot)

    def _settle(self, stream: StreamState, answer: protocol.Configured) -> None:
        if not stream.unanswered:
            raise protocol.malformed("it answers no change of settings")
        change = stream.unanswered.pop(0)
        again, change.answer, saved = change.answer, answer, self.table.saved
        if answer.refusal is None:  # A snapshot from before this does not count as the latest.
            saved[stream.row] = min(saved[stream.row], change.offset - 1)
            if stream.download:
                stream.download.saved = min(stream.download.saved, change.offset - 1)
        elif again:
            self.abandon(stream)
            self._fail(stream, StreamError("settings", answer.refusal))
        elif change in stream.changes:
            stream.changes.remove(change)

    def _lose(self, session: Session, error: StreamError, now: float) -> None:
        if session.streams:
            log("worker lost", "warning", worker=session.worker, code=error.code, cause=str(error))
        for stream in list(session.streams.values()):
            self._dislodge(stream, error, now)
        del self.sessions[session.worker]
        self.placement.lose(session.worker, now)
        session.connection.watch(self._poller, 0)
        session.connection.close()

    def _dislodge(self, stream: StreamState, error: StreamError, now: float) -> None:
        """Its worker has refused it, or has been lost."""
        assert stream.worker is not None
        if stream.placed:
            # One that every worker soon loses, with no progress, keeps its deadline.
            saved = self.table.saved.item(stream.row)
            lasted = saved > stream.saved or now > stream.since + 2 * self.limits.silence
            if stream.deadline is None or lasted:
                stream.deadline, stream.saved = now + self.limits.failover, saved
            stream.refusals, stream.cause, stream.misfit = {}, error, None
        elif error.code == "snapshot":
            stream.misfit = error
        stream.refusals[stream.worker] = error
        self._detach(stream)
        self._homeless[stream] = None

    def _detach(self, stream: StreamState) -> None:
        if stream.worker is not None:
            del self.sessions[stream.worker].streams[stream.request.epoch]
        self._homeless.pop(stream, None)
        self.table.detach(stream.row)
        stream.worker, stream.placed, stream.download = None, False, None

    def _fail(self, stream: StreamState, error: StreamError) -> None:
        self._detach(stream)
        stream.error = error
        if stream.row:  # from now on, its audio is counted and dropped
            self.table.audio.kept[stream.row] = self.table.limit[stream.row] = NEVER
            self.report_failure(stream)

    def _place(self, now: float) -> float:
        """Returns how soon to come back."""
        due = list(islice((stream for stream in self._homeless if stream.retry <= now), _OPENS))
        for stream in due:
            late = stream.deadline is not None and now > stream.deadline
            if stream.opened is not None:
                stream.request.live = stream.claim(self._fed(stream), now, self.limits.failover)
            if late and stream.opened is not None:
                why = f"{stream.cause}, and no worker took it over in {self.limits.failover:g} s"
                obstacle = stream.misfit or self.placement.obstacle(stream)
                self._fail(
                    stream, StreamError("failover", f"the stream is lost: {why} ({obstacle})")
                )
            elif worker := self.placement.choose(stream, now):
                self._open(stream, worker, now)
            elif stream.opened is None and (refusal := self._refusal(stream, late, now)):
                self._fail(stream, refusal)
            elif self.placement.answered <= stream.asked and now < stream.since + _RETRY:
                # A refusal needs a new list, and a bridge holds up its calls while it waits.
                if self.placement.requested == stream.asked:
                    self._listed = -math.inf
            elif self.placement.answered:
                stream.refusals, stream.retry = {}, now + _RETRY
        return 0 if len(due) == _OPENS and self.placement.answered else _RETRY / 2

    def _refusal(self, stream: StreamState, late: bool, now: float) -> StreamError | None:
        """A new stream has no worker left to try: its owner's error, unless it may wait."""
        if self.broken:
            return self.broken
        obstacle = self.placement.obstacle(stream)
        informed = self.placement.answered > stream.asked
        # As in a hub, a stream that has finished makes way. But a file frees no time for a call.
        hopeful = now < stream.since + _MAKING_WAY or not self.placement.overloaded()
        if obstacle.code == "full" and (
            now < stream.patience or (hopeful and any(each.placed for each in self.finishing))
        ):
            return None
        if late:
            return obstacle if informed or stream.refusals else self.silence()
        if obstacle.code in ("unavailable", "unreachable", "draining", "expired"):
            return None  # a worker may be starting
        return obstacle if informed and self.placement.settled else None

    def _open(self, stream: StreamState, worker: protocol.Listing, now: float) -> None:
        if (session := self.sessions.get(worker.address)) is None:
            try:
                session = Session(next(self._numbers), self._sockets, worker, now)
            except StreamError as error:
                stream.refusals[worker.address] = error
                return
            self.sessions[worker.address] = session
            session.connection.watch(self._poller)
        request, snapshot = stream.request, self._latest(stream)
        request.epoch, request.model = next(self._epochs) % (1 << 32), self.placement.model
        later = stream.opened and self.table.audio.kept[stream.row] > stream.opened.offset
        request.settings = None if later else stream.settings  # a later snapshot holds them
        if stream.row:
            _, request.frames, request.events = self.table.snapshot(stream.row)
        request.size, beside = 0, len(protocol.encode(request)) if request.settings else 0
        if len(snapshot) > protocol.MAX_INLINE - beside:
            request.size = len(snapshot)
        message = protocol.encode(request, snapshot[: pieces.FIRST] if request.size else snapshot)
        del self._homeless[stream]
        stream.worker, session.streams[request.epoch] = session.worker, stream
        session.connection.send(message)
