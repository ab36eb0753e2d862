"""A client without its sockets: messages go in, and the outbox of each session fills."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from voxloom.stream.errors import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.client.machine import (
    LOST,
    NEW,
    RUNNING,
    SEARCHING,
    WITH_WORKER,
    StreamMachine,
    Timeouts,
)
from voxloom.stream.net.client.placement import RETRY, Placement, WorkerSearch
from voxloom.stream.net.client.table import EPOCHS, StreamTable
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT, Listing
from voxloom.stream.results import Batch

_OPENS = 64  # in one turn, so that a crowd of them does not hold up running streams


@dataclass(eq=False)
class WorkerSession:
    """A client's session with one worker, which all its streams there share."""

    number: int
    worker: Listing
    pinged: float
    silent_since: float | None  # when the oldest ping that has no answer was sent
    outbox: list[bytes]
    streams: dict[int, StreamMachine] = field(default_factory=dict)  # by epoch


class ClientCore:
    """Passes each message to its stream, and finds workers for the streams that have none."""

    def __init__(self, placement: Placement, table: StreamTable, timeouts: Timeouts) -> None:
        self.placement, self.table, self.timeouts = placement, table, timeouts
        self.streams: dict[Hashable, StreamMachine] = {}  # until the final result is delivered
        self.sessions: dict[str, WorkerSession] = {}  # by the worker's address
        self.searching: dict[StreamMachine, None] = {}  # oldest first
        self._finishing: set[StreamMachine] = set()  # whose slots will soon be free
        self._names: set[str] = set()  # the ids as they travel: any two may meet at a worker
        self._epochs, self._numbers = itertools.count(1), itertools.count(1)

    def check_unique(self, id: Hashable) -> None:
        if id in self.streams or str(id) in self._names:
            raise StreamError("duplicate", f"there is already a stream {id!r}")

    def add(
        self, id: Hashable, request: protocol.Open, snapshot: bytes, patience: float, now: float
    ) -> StreamMachine:
        """Start a stream. If the server is full, it waits `patience` seconds for a slot."""
        deadline, stale = now + self.timeouts.connect, self.placement.requested
        search = WorkerSearch(now, deadline, now + patience, stale)
        stream = StreamMachine(id, request, snapshot, search, self.table, self.timeouts)
        self.streams[id], self.searching[stream] = stream, None
        self._names.add(request.id)
        return stream

    def update(self, stream: StreamMachine) -> None:
        """After an event, pass on the stream's messages and file it under its new state."""
        if session := self.sessions.get(stream.worker):
            session.outbox += stream.outbox
            if stream.state in WITH_WORKER:
                session.streams[stream.request.epoch] = stream
            else:
                session.streams.pop(stream.request.epoch, None)
        stream.outbox.clear()
        if stream.state in SEARCHING:
            self.searching[stream] = None
        else:
            self.searching.pop(stream, None)

    def finish(self, stream: StreamMachine) -> None:
        stream.finish()
        self._finishing.add(stream)

    def abort(self, stream: StreamMachine) -> None:
        stream.abort()
        self.update(stream)
        self.table.results.take(stream.id)
        self.forget(stream)

    def forget(self, stream: StreamMachine) -> None:
        """Free the id and the row of a stream that is over."""
        stream.release_row()
        self.streams.pop(stream.id, None)
        self._names.discard(stream.request.id)
        self._finishing.discard(stream)

    def close(self) -> None:
        self.placement.broken = StreamError("closed", "the client is closed")
        for stream in self.streams.values():
            if stream.state in SEARCHING + WITH_WORKER:
                stream.fail(self.placement.broken)

    def receive(self, session: WorkerSession, data: bytes, now: float) -> None:
        """Take a message from a worker. Raises the reason, if that ends the session."""
        session.silent_since = None
        message, body = protocol.decode(data, protocol.FROM_WORKER)
        match message:
            case protocol.Results():
                self.table.receive(session.number, message, body)
                for epoch in message.ended:
                    # The table, too, takes results only for a stream that is running.
                    if (stream := session.streams.get(epoch)) and stream.state is RUNNING:
                        stream.end()
                        self.update(stream)
            case protocol.Pong():
                pass
            case protocol.Behind():
                self._report_delays(session, message)
            case protocol.Error(epoch=None):
                raise StreamError(message.code, message.message)
            case _ if stream := session.streams.get(message.epoch):
                stream.receive(message, body, now)
                self.update(stream)

    def overdue(self, session: WorkerSession, now: float) -> bool:
        """Silence counts from a ping, so that a stall of our own is not held against a worker."""
        since = session.silent_since
        return since is not None and now > since + self.timeouts.silence

    def keep_alive(self, session: WorkerSession, now: float) -> None:
        """Ping a worker if that is due. Raises the reason, if it has been silent too long."""
        if self.overdue(session, now):
            cause = f"no answer from {session.worker.address} in {self.timeouts.silence:g} s"
            raise StreamError("unreachable", cause)
        if now >= session.pinged + HEARTBEAT / 2:
            session.pinged, session.silent_since = now, session.silent_since or now
            session.outbox.append(protocol.encode(protocol.Ping()))

    def lose(self, session: WorkerSession, error: StreamError, now: float) -> None:
        del self.sessions[session.worker.address]
        self.placement.lose(session.worker.address, now)
        for stream in session.streams.values():
            stream.lose(error, now)
            self.update(stream)

    def send_audio(self) -> bool:
        """Put all the audio that credit allows in the outboxes, and say whether there was any."""
        outboxes = {session.number: session.outbox for session in self.sessions.values()}
        sent = False
        for number, message in self.table.outgoing():
            outboxes[number].append(message)
            sent = True
        return sent

    def search(self, now: float) -> float:
        """Take the next step for the streams that need a worker. Returns how soon to come back."""
        due = (stream for stream in self.searching if stream.search.retry <= now)
        streams = list(itertools.islice(due, _OPENS))
        for stream in streams:
            self._place(stream, now)
            self.update(stream)
        return 0 if len(streams) == _OPENS and self.placement.answered else RETRY / 2

    def _place(self, stream: StreamMachine, now: float) -> None:
        placement, search = self.placement, stream.search
        if stream.state is LOST and now > search.deadline:
            why = f"{search.cause}, and no worker took it over in {self.timeouts.failover:g} s"
            obstacle = search.mismatch or placement.obstacle(search)
            stream.fail(StreamError("failover", f"the stream is lost: {why} ({obstacle})"))
        elif worker := placement.choose(search, stream.liveness(now), now):
            session, epoch = self._session_with(worker, now), next(self._epochs) % EPOCHS
            stream.open(worker.address, session.number, epoch, placement.model, now)
        elif stream.state is NEW and (refusal := placement.refusal(search, self._freeing, now)):
            stream.fail(refusal)
        else:
            placement.postpone(search, now)

    def _freeing(self) -> bool:
        """Whether a stream that has finished is about to give up its slot."""
        return any(stream.state is RUNNING for stream in self._finishing)

    def _session_with(self, worker: Listing, now: float) -> WorkerSession:
        if worker.address not in self.sessions:
            number, hello = next(self._numbers), protocol.Hello(["saved", "behind"])
            session = WorkerSession(number, worker, now, now, [protocol.encode(hello)])
            self.sessions[worker.address] = session
        return self.sessions[worker.address]

    def _report_delays(self, session: WorkerSession, message: protocol.Behind) -> None:
        results, fallen = {}, 0
        for epoch, seconds in message.streams:
            if stream := session.streams.get(epoch):
                fallen += bool(seconds and not stream.behind)
                stream.fall_behind(seconds)
                if stream.behind:
                    results[stream.id] = replace(stream.empty_result(), behind=stream.behind)
        if results:
            self.table.results.batches.append(Batch.of(results))
        if fallen:
            log("calls behind", "warning", worker=session.worker.address, calls=fallen)
