"""One stream of a client, as a state machine. It does no I/O and reads no clock.

Events come in as calls: from the stream's owner, from the search for a worker, and from that
worker. Messages for the worker go out through `outbox`. Audio and results are not events, since
they come with every packet. They pass through the stream's row of the table.

    NEW <--> OPENING --> RUNNING --> ENDED
                         /     ^
                        v       \\
                     LOST <--> RESUMING

A stream asks one worker after another until one accepts it. If it loses that worker, it asks
again, now with its latest snapshot. It can fail at any time before its end, and be aborted at any
time at all. Being `finished` by its owner is no state: like audio, that waits for a worker.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.errors import StreamError
from voxloom.stream.net import pieces, protocol
from voxloom.stream.net.client.placement import WorkerSearch
from voxloom.stream.net.client.table import StreamTable
from voxloom.stream.net.protocol import ANSWER, END, PACE, SNAPSHOT
from voxloom.stream.results import Result


class StreamState(Enum):
    NEW = auto()  # It needs its first worker.
    OPENING = auto()  # It has asked a worker, and awaits the answer.
    RUNNING = auto()  # A worker has it. Only now is its audio sent.
    LOST = auto()  # It needs another worker.
    RESUMING = auto()  # It has asked another, and awaits the answer.
    ENDED = auto()  # Its last results have come.
    FAILED = auto()  # It has an `error`, and any more audio is dropped.
    ABORTED = auto()  # Its owner has dropped it.


class Trigger(Enum):
    OPEN = auto()  # The search has chosen a worker.
    FETCH = auto()  # The worker asks for a piece of the snapshot.
    ACCEPT = auto()  # The worker has opened the stream.
    REPORT = auto()  # The worker tells of a change, a flush, a large snapshot or a delay.
    END = auto()  # The worker has run all the audio.
    LOSE = auto()  # The worker has refused the stream, or is gone.
    FAIL = auto()
    ABORT = auto()


NEW, OPENING, RUNNING, LOST, RESUMING, ENDED, FAILED, ABORTED = StreamState
SEARCHING, WITH_WORKER = (NEW, LOST), (OPENING, RUNNING, RESUMING)

TRANSITIONS: dict[Trigger, dict[StreamState, StreamState]] = {
    Trigger.OPEN: {NEW: OPENING, LOST: RESUMING},
    Trigger.FETCH: {OPENING: OPENING, RESUMING: RESUMING},
    Trigger.ACCEPT: {OPENING: RUNNING, RESUMING: RUNNING},
    Trigger.REPORT: {RUNNING: RUNNING},
    Trigger.END: {RUNNING: ENDED},
    Trigger.LOSE: {OPENING: NEW, RUNNING: LOST, RESUMING: LOST},
    Trigger.FAIL: dict.fromkeys(SEARCHING + WITH_WORKER, FAILED),
    Trigger.ABORT: dict.fromkeys(StreamState, ABORTED),
}
_FROM_WORKER = Trigger.FETCH, Trigger.ACCEPT, Trigger.REPORT, Trigger.END

# Refusals that any other worker would give too.
_OUR_FAULT = {"duplicate", "encoding", "far_end", "id", "message", "settings", "want"}
_PATIENCE = 5.0  # seconds that a lost call waits for a worker that has time for it


class Timeouts(NamedTuple):
    connect: float  # seconds for a new stream to find a worker
    silence: float  # for a worker to answer a ping
    failover: float  # for a lost stream to find another


@dataclass(slots=True, eq=False)
class SettingsChange:
    """A change of settings, sent again after each failover until a snapshot covers it."""

    offset: int
    settings: dict[str, Any]
    answer: protocol.Configured | None = None


class _Flush(NamedTuple):
    """It too is sent again, unless the snapshot has made it."""

    offset: int
    number: int  # among the stream's flushes, from 0


@dataclass(slots=True, eq=False)
class _IncomingSnapshot:
    """A snapshot in pieces. Until it is whole, the one before it serves for failover."""

    pieces: pieces.Incoming
    offset: int
    counts: Array  # of the results that came before it
    saved: int  # the offset up to which it has every change of settings


class StreamMachine:
    def __init__(
        self,
        id: Hashable,
        request: protocol.Open,
        snapshot: bytes,
        search: WorkerSearch,
        table: StreamTable,
        timeouts: Timeouts,
    ) -> None:
        self.id, self.request, self.search = id, request, search
        self.state, self.finished = NEW, False
        self.error: StreamError | None = None
        self.outbox: list[bytes] = []
        self.worker, self._session = "", 0  # the address and session that it last asked
        self.row = 0  # in the table, from when it can be fed until its final result is delivered
        self.behind = 0.0  # seconds, by its worker's last word
        self._table, self._timeouts, self._live = table, timeouts, request.live
        self._snapshot, self._length = snapshot, 0  # for before and after it has a row
        self._opened: protocol.Opened | None = None  # the first answer, which fixes what it is
        self._accepted_at = 0.0
        self._saved_when_lost = -1
        self._asked: dict[int, int] = {}  # the offset at which ANSWER or SNAPSHOT was last asked
        self._changes: list[SettingsChange | _Flush] = []
        self.flushes = self.flushes_made = 0
        self._knows_flush = True  # whether its present worker does
        self._unanswered: list[SettingsChange] = []  # those sent to its present worker
        self._incoming: _IncomingSnapshot | None = None

    @property
    def offset(self) -> int:
        fed = self._table.fed(self.row)  # It is read first, since callers may not hold the lock.
        return fed if self.row else self._length

    @property
    def final(self) -> bool:
        """Whether no more results will come."""
        return self.state in (ENDED, ABORTED) or (self.state is FAILED and self.finished)

    def reached(self, flag: int) -> int:
        """The offset up to which ANSWER or SNAPSHOT has been satisfied."""
        offsets = self._table.offsets(self.row)
        return offsets.done if flag == ANSWER else offsets.saved

    def empty_result(self) -> Result:
        error = str(self.error) if self.error else None
        if self._opened is None:
            return Result(np.empty((0, 0), np.float32), [], None, error, self.final)
        scores = np.empty((0, self._opened.width), np.float32)
        audio = np.empty(0, np.float32) if self._opened.audio else None
        return Result(scores, [], audio, error, self.final, widths=self._opened.stages)

    # Events from its owner.

    def take_row(self, rate: int, encoding: str, offset: int, now: float) -> None:
        """Fix the format of its audio, so that it can be fed."""
        self.request.rate, self.request.encoding = rate, encoding
        self.rate, self.format = rate, SampleFormat.of(encoding, 1 + self.request.far_end)
        self.row = self._table.add(self.id, self.format, rate, offset, self._snapshot)
        self._snapshot, self._began_at = b"", now

    def release_row(self) -> None:
        if row := self.row:
            self._length, self.row = self.offset, 0
            self._table.remove(row)

    def ask(self, flag: int) -> None:
        """Ask for an ANSWER or a SNAPSHOT once all the audio fed so far has run."""
        offset = self._asked[flag] = self.offset
        if flag == SNAPSHOT and self._opened and self._opened.stages:
            self._outdate_snapshots(offset)  # An utterance stage may have answered since.
        if self.reached(flag) < offset:
            self._table.flag(self.row, flag)

    def configure(self, settings: dict[str, Any]) -> SettingsChange:
        self._add_change(change := SettingsChange(self.offset, settings))
        return change

    def flush(self) -> None:
        if self.state is RUNNING and not self._knows_flush:
            raise self._too_old()
        self._add_change(_Flush(self.offset, self.flushes))
        self.flushes += 1

    def finish(self) -> None:
        self._table.finish(self.row)
        self.finished = True  # No call lies between these two, so Ctrl-C cannot part them.
        if self.state is FAILED:
            self._table.report_failure(self.row, self.empty_result())

    def abort(self) -> None:
        if self.state in WITH_WORKER:
            self._send(protocol.Close(self.request.epoch))
        self._move(Trigger.ABORT)
        self.finished = True

    # Events from the search for a worker.

    def liveness(self, now: float) -> bool | None:
        """The `live` for its next `open`. A lost call must say so, or its replay passes for a file.

        One that has waited long makes no claim, and so is taken wherever there is a slot.
        """
        if self._opened is None or self._live is False:
            return self._live
        seconds = self.format.seconds(self.offset - self._opened.offset, self.rate)
        paced = self._live or seconds < PACE * (now - self._began_at) + 1
        patient = now - self.search.began < min(_PATIENCE, self._timeouts.failover / 2)
        return True if paced and patient else None

    def open(self, worker: str, session: int, epoch: int, model: str | None, now: float) -> None:
        self._move(Trigger.OPEN)
        self.worker, self._session, request = worker, session, self.request
        request.epoch, request.model, request.live = epoch, model, self.liveness(now)
        snapshot, request.frames, request.stage_events = self._latest_snapshot()
        request.events = sum(request.stage_events.values())
        if self._opened and self._table.offsets(self.row).kept > self._opened.offset:
            request.settings = None  # The snapshot holds them, and any later changes.
        request.size, head = 0, len(protocol.encode(request)) if request.settings else 0
        if head + len(snapshot) > protocol.MAX_INLINE:
            request.size, snapshot = len(snapshot), snapshot[: pieces.FIRST]
        self._send(request, snapshot)

    def fail(self, error: StreamError) -> None:
        self._move(Trigger.FAIL)
        self.error = error
        if self.row:
            self._table.report_failure(self.row, self.empty_result())

    # Events from its worker. One that is out of turn raises the reason to end the session.

    def receive(self, message: protocol.Message, body: Bytes, now: float) -> None:
        """Take any message that has this stream's epoch."""
        match message:
            case protocol.Opened():
                self._accept(message, now)
            case protocol.Fetch():
                self._move(Trigger.FETCH)
                self.outbox.append(pieces.answer(message, self._latest_snapshot()[0]))
            case protocol.Configured():
                self._move(Trigger.REPORT)
                self._settle_change(message)
            case protocol.Flushed(_, count):
                self._move(Trigger.REPORT)
                self._settle_flushes(count - self._earlier_flushes)
            case protocol.Saved(epoch, offset, size):
                self._move(Trigger.REPORT)
                incoming, counts = pieces.Incoming(epoch, size), self._table.counts(self.row)
                self._incoming = _IncomingSnapshot(incoming, offset, counts, saved=offset)
                self._fetch(self._incoming)
            case protocol.SnapshotPiece() if self._incoming:
                self._incoming.pieces.add(message, body)
                self._fetch(self._incoming)
            case protocol.Error(code, cause) if code in _OUR_FAULT or self.state is RUNNING:
                self.fail(StreamError(code, cause))
            case protocol.Error(code, cause):
                self.lose(StreamError(code, cause), now)

    def fall_behind(self, seconds: float) -> None:
        """Note how long its audio has waited at the worker. With 0, it has caught up."""
        self._move(Trigger.REPORT)
        # The worker cannot see the audio that waits here for credit.
        waiting = self.format.seconds(self.offset - self.reached(ANSWER), self.rate)
        self.behind = max(seconds, waiting) if seconds else 0.0

    def end(self) -> None:
        self._move(Trigger.END)

    def lose(self, error: StreamError, now: float) -> None:
        if self.state is RUNNING:
            # A stream that every worker soon loses, with no progress, keeps its first deadline.
            saved, began = self.reached(SNAPSHOT), self.search.began
            lasted = now > self._accepted_at + 2 * self._timeouts.silence
            if self.search.cause is None or lasted or saved > self._saved_when_lost:
                began, self._saved_when_lost = now, saved
            self.search = WorkerSearch(began, began + self._timeouts.failover, cause=error)
        elif error.code == "snapshot":
            self.search.mismatch = error
        self.search.refusals[self.worker] = error
        self._move(Trigger.LOSE)

    def _move(self, trigger: Trigger) -> None:
        if (state := TRANSITIONS[trigger].get(self.state)) is None:
            cause = f"{trigger.name} cannot happen to a stream that is {self.state.name}"
            raise protocol.malformed(cause) if trigger in _FROM_WORKER else RuntimeError(cause)
        if self.state is RUNNING and state is not RUNNING:
            self._table.detach(self.row)
            self._incoming = None
        self.state = state

    def _accept(self, opened: protocol.Opened, now: float) -> None:
        self._knows_flush = opened.flushes is not None
        fits = self._knows_flush or not self.flushes
        fits &= opened.far_end or not self.request.far_end
        if not (opened.configurable and opened.flags & ANSWER and fits):
            self._send(protocol.Close(opened.epoch))
            self.lose(self._too_old(), now)
            return
        if not self.row:
            self.request.far_end = opened.far_end  # which a snapshot decides
            self.take_row(opened.rate, opened.encoding, opened.offset, now)
        self._move(Trigger.ACCEPT)
        if self._opened is None:
            self._opened, self.request.fingerprint = opened, opened.fingerprint
        self._accepted_at, self._unanswered, self.behind = now, [], 0.0
        # Whatever the last worker left undone is asked of this one.
        flags = sum(flag for flag, offset in self._asked.items() if self.reached(flag) < offset)
        self._table.attach(self.row, self._session, opened, flags | END if self.finished else flags)
        self._settle_flushes(made := (opened.flushes or 0) - self._earlier_flushes)
        for change in self._changes:
            if isinstance(change, _Flush):
                is_lacking = change.number >= made
            else:
                is_lacking = change.offset >= opened.offset or change.answer is None
            if is_lacking:
                self._send_change(change)

    def _too_old(self) -> StreamError:
        cause = f"the worker at {self.worker} is of an earlier release: upgrade it"
        return StreamError("unsupported", cause)

    @property
    def _earlier_flushes(self) -> int:
        """Those of the snapshot that its owner opened it with."""
        return (self._opened and self._opened.flushes) or 0

    def _add_change(self, change: SettingsChange | _Flush) -> None:
        kept = self._table.offsets(self.row).kept
        self._changes = [x for x in self._changes if x.offset >= kept or self._is_unsettled(x)]
        self._changes.append(change)
        if self.state is RUNNING:
            self._send_change(change)

    def _is_unsettled(self, change: SettingsChange | _Flush) -> bool:
        if isinstance(change, _Flush):
            return change.number >= self.flushes_made
        return change.answer is None

    def _send_change(self, change: SettingsChange | _Flush) -> None:
        if isinstance(change, _Flush):
            self._send(protocol.Flush(self.request.epoch, change.offset))
        else:
            self._send(protocol.Configure(self.request.epoch, change.offset, change.settings))
            self._unanswered.append(change)

    def _settle_flushes(self, made: int) -> None:
        for change in self._changes:
            if isinstance(change, _Flush) and self.flushes_made <= change.number < made:
                self._outdate_snapshots(change.offset)
        self.flushes_made = max(self.flushes_made, made)

    def _outdate_snapshots(self, offset: int) -> None:
        """Note that the snapshots so far may lack a change at this offset."""
        self._table.outdate_snapshot(self.row, offset)
        if self._incoming:
            self._incoming.saved = min(self._incoming.saved, offset - 1)

    def _settle_change(self, answer: protocol.Configured) -> None:
        if not self._unanswered:
            raise protocol.malformed("it answers no change of settings")
        change = self._unanswered.pop(0)
        was_accepted, change.answer = change.answer is not None, answer
        if answer.refusal is None:
            self._outdate_snapshots(change.offset)
        elif was_accepted:  # An earlier worker took it, so this one would give other results.
            self._send(protocol.Close(self.request.epoch))
            self.fail(StreamError("settings", answer.refusal))
        elif change in self._changes:
            self._changes.remove(change)

    def _fetch(self, incoming: _IncomingSnapshot) -> None:
        self.outbox += map(protocol.encode, incoming.pieces.requests())
        if incoming.pieces.whole:
            self._incoming, data = None, incoming.pieces.data
            self._table.keep(self.row, incoming.offset, data, incoming.counts, incoming.saved)

    def _latest_snapshot(self) -> tuple[Bytes, int, dict[str, int]]:
        return self._table.snapshot(self.row) if self.row else (memoryview(self._snapshot), 0, {})

    def _send(self, message: protocol.Message, *body: Bytes) -> None:
        self.outbox.append(protocol.encode(message, *body))
