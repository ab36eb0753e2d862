"""A client's stream as a state machine, against a worker that is played here with no sockets."""

import pytest

from voxloom.stream import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.client.machine import (
    ABORTED,
    ENDED,
    FAILED,
    LOST,
    NEW,
    OPENING,
    RESUMING,
    RUNNING,
    TRANSITIONS,
    StreamMachine,
    StreamState,
    Timeouts,
)
from voxloom.stream.net.client.placement import WorkerSearch
from voxloom.stream.net.client.table import StreamTable
from voxloom.stream.net.protocol import (
    ANSWER,
    CHUNK,
    END,
    PIECE,
    SNAPSHOT,
    Close,
    Configure,
    Configured,
    Error,
    Fetch,
    Open,
    Opened,
    Saved,
    SnapshotPiece,
)

SECOND = 16_000  # bytes
GONE = StreamError("unreachable", "the worker is gone")


class Played:
    """A stream, and the other side of its conversation."""

    def __init__(self, snapshot=b"", **fields):
        self.table, self.epoch, timeouts = StreamTable(600), 0, Timeouts(10, 3, 30)
        request, search = Open(0, "a", **fields), WorkerSearch(0, 10)
        self.stream = StreamMachine("a", request, snapshot, search, self.table, timeouts)

    def sent(self):
        messages, self.stream.outbox = self.stream.outbox, []
        return [protocol.decode(data, protocol.TO_WORKER)[0] for data in messages]

    def tell(self, message, body=b"", now=0):
        self.stream.receive(message, body, now)
        return self.sent()

    def open(self, now=0):
        self.epoch += 1
        self.stream.open(f"worker {self.epoch}", 1, self.epoch, "tiny", now)
        (request,) = self.sent()
        return request

    def accept(self, offset=0, now=0, **fields):
        fields = {"flags": END | SNAPSHOT | ANSWER, "configurable": True} | fields
        opened = Opened(self.epoch, 0, 8000, "s16le", offset, 1 << 30, 1, False, "print", **fields)
        return self.tell(opened, now=now)

    def feed(self, size):
        assert self.table.offer(self.stream.row, self.stream.format, bytes(size), False)

    def chunks(self):
        """The offset, size and flags of each chunk that is due."""
        bodies = [protocol.decode(data, protocol.TO_WORKER)[1] for _, data in self.table.outgoing()]
        return [protocol.table(body, CHUNK, 1)[0].item()[2:] for body in bodies]


def played_to(state, **fields):
    played = Played(**fields)
    path = [played.open, played.accept, lambda: played.stream.lose(GONE, 0), played.open]
    steps = {NEW: 0, OPENING: 1, LOST: 3, RESUMING: 4}.get(state, 2)
    for step in path[:steps]:
        step()
    last = {ENDED: played.stream.end, ABORTED: played.stream.abort}
    last[FAILED] = lambda: played.stream.fail(GONE)
    if state in last:
        last[state]()
    assert played.stream.state is state
    played.sent()
    return played


def test_nothing_but_an_abort_follows_the_end_of_a_stream():
    moves = [move for each in TRANSITIONS.values() for move in each.items()]
    assert {after for before, after in moves if before in (ENDED, FAILED, ABORTED)} == {ABORTED}


@pytest.mark.parametrize("state", StreamState)
def test_an_abort_closes_the_stream_at_any_worker_that_may_have_it(state):
    played = played_to(state)
    played.stream.abort()
    assert played.sent() == [Close(played.epoch)] * (state in (OPENING, RUNNING, RESUMING))
    assert (played.stream.state, played.stream.final, played.chunks()) == (ABORTED, True, [])


def test_the_workers_mistakes_and_ours_raise_different_errors():
    running, opening = played_to(RUNNING), played_to(OPENING)
    for mistake in (
        running.accept,
        lambda: running.tell(Fetch(1, 0)),
        lambda: running.tell(Configured(1)),
        lambda: opening.tell(Saved(1, 0, PIECE)),
    ):
        with pytest.raises(StreamError, match="bad message"):
            mistake()
    with pytest.raises(RuntimeError, match="OPEN cannot happen") as caught:
        running.open()
    assert not isinstance(caught.value, StreamError)
    assert (running.stream.state, opening.stream.state) == (RUNNING, OPENING)


@pytest.mark.parametrize(
    ("before", "code", "after"),
    [
        (OPENING, "full", NEW),
        (OPENING, "settings", FAILED),
        (RESUMING, "snapshot", LOST),
        (RUNNING, "failed", FAILED),
    ],
)
def test_another_worker_is_tried_only_if_it_might_answer_otherwise(before, code, after):
    played = played_to(before)
    assert played.tell(Error(code, "no", played.epoch)) == []
    assert played.stream.state is after
    assert (played.stream.error or played.stream.search.refusals[played.stream.worker]).code == code


@pytest.mark.parametrize("lacking", [{"configurable": False}, {"flags": END | SNAPSHOT}])
def test_a_worker_of_an_earlier_release_is_left(lacking):
    played = played_to(OPENING)
    assert played.accept(**lacking) == [Close(1)]
    assert played.stream.state is NEW
    assert "upgrade it" in str(played.stream.search.refusals["worker 1"])


def test_a_failure_is_reported_when_it_happens_and_again_as_the_final_result():
    played = played_to(FAILED)
    played.feed(601 * SECOND)
    played.stream.finish()
    results = [(x.error, x.final) for x in played.table.results.take("a")]
    assert results == [(str(GONE), False), (str(GONE), True)]


def test_the_next_worker_is_asked_for_all_that_the_last_left_undone():
    played = played_to(RUNNING, settings={"threshold": 0.1})
    played.feed(100)
    played.stream.configure({"threshold": 0.2})
    played.stream.configure({"threshold": 7})
    played.tell(Configured(1))
    played.tell(Configured(1, "out of range"))
    played.stream.ask(ANSWER)
    played.stream.ask(SNAPSHOT)
    assert played.chunks() == [(0, 100, ANSWER | SNAPSHOT)]

    played.stream.lose(GONE, 0)
    played.feed(50)
    played.stream.finish()
    request = played.open()
    assert (request.fingerprint, request.settings) == ("print", {"threshold": 0.1})
    assert played.chunks() == []
    assert played.accept() == [Configure(2, 100, {"threshold": 0.2})]
    assert played.chunks() == [(0, 150, ANSWER | SNAPSHOT | END)]
    # Its results would now differ from those that it has given.
    assert played.tell(Configured(2, "not here")) == [Close(2)]
    assert played.stream.error.code == "settings"


@pytest.mark.parametrize("whole", [False, True])
def test_a_snapshot_in_pieces_serves_for_failover_once_it_is_whole(whole):
    played, size = played_to(RUNNING, settings={"threshold": 0.1}), 4 * PIECE
    played.feed(300)
    requests = played.tell(Saved(1, 200, size))
    assert requests == [Fetch(1, start) for start in range(0, size, PIECE)]
    for request in requests if whole else requests[:-1]:
        played.tell(SnapshotPiece(1, request.start), bytes(PIECE))
    assert played.table.offsets(played.stream.row).kept == 200 * whole
    played.stream.lose(GONE, 0)
    request = played.open()
    assert (request.size, request.settings) == ((size, None) if whole else (0, {"threshold": 0.1}))
    if whole:
        assert played.tell(Fetch(2, 16)) == [SnapshotPiece(2, 16)]


def test_a_snapshot_from_before_a_change_of_settings_satisfies_no_caller():
    played = played_to(RUNNING)
    played.feed(200)
    played.tell(Saved(1, 200, PIECE))
    played.stream.configure({"threshold": 0.2})
    played.tell(Configured(1))
    played.tell(SnapshotPiece(1, 0), bytes(PIECE))
    assert played.stream.reached(SNAPSHOT) < 200


def test_a_stream_that_every_worker_soon_loses_keeps_its_first_deadline():
    played, deadlines = Played(), []
    for accepted, lost in (0, 1), (2, 3), (4, 11):
        played.open(accepted)
        played.accept(now=accepted)
        played.stream.lose(GONE, lost)
        deadlines.append(played.stream.search.deadline)
    assert deadlines == [31, 31, 41]


def test_a_lost_call_says_so_until_it_has_waited_long_and_a_file_does_not():
    played = played_to(RUNNING)
    played.feed(10 * SECOND)
    played.stream.lose(GONE, 10)
    assert [played.stream.liveness(now) for now in (10, 14, 16)] == [True, True, None]
    played.feed(50 * SECOND)
    assert played.stream.liveness(10) is None


def test_a_delay_includes_the_audio_that_the_worker_has_not_seen():
    played = played_to(RUNNING)
    played.feed(5 * SECOND)
    played.stream.fall_behind(0.3)
    assert played.stream.behind == 5
    played.stream.fall_behind(0)
    assert played.stream.behind == 0
