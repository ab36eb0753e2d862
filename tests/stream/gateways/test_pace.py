"""A gateway's pace under a made-up load, and what it leaves to the others on its scoreboard."""

import asyncio
import tempfile
from unittest.mock import Mock

import pytest

from voxloom.stream.gateways import connections, scoreboard
from voxloom.stream.gateways.admission import Admission, Clocks
from voxloom.stream.gateways.connections import TICK, Connections, TcpConnection
from voxloom.stream.gateways.handlers import Handler
from voxloom.stream.gateways.scoreboard import ROW, Scoreboard, State
from voxloom.stream.gateways.sessions import ClientPool


class Load:
    """Calls that speak a tick after their handshakes, each of which costs as much as five calls."""

    def __init__(self, capacity, share=1.0):
        self.admission, self._capacity, self._share = Admission(), capacity, share
        self.calls = self.refused = self._new = self._wall = self._busy = 0

    def run(self, waiting, ticks=300, files=0):
        for _ in range(ticks):
            is_full = self.admission.state == State.FULL
            taken = min(waiting, 40 if is_full else round(self.admission.pace * TICK))
            load = min((self.calls + 5 * taken) / self._capacity + files, 1)
            self._wall, self._busy = self._wall + TICK, self._busy + load * TICK
            clocks = Clocks(self._wall, self._busy * self._share, self._busy)
            self.admission.sample(clocks, 0.002 / (1.1 - load), self.calls, files)
            self.calls, self._new = self.calls + self._new, taken * (not is_full)
            self.refused, waiting = self.refused + taken * is_full, waiting - taken
        assert not waiting


@pytest.mark.parametrize("share", [1, 0.3])
@pytest.mark.parametrize("capacity", [300, 1000, 5000])
def test_a_burst_fills_a_gateway_to_its_target_whatever_a_call_costs(capacity, share):
    load = Load(capacity, share)
    load.run(round(0.75 * capacity))
    assert not load.refused
    load.run(2 * capacity)
    assert 0.78 < load.calls / capacity < 0.9
    load.calls //= 2
    load.run(0, ticks=10)
    assert load.admission.state == State.LIGHT


def test_a_gateway_that_is_busy_but_prompt_takes_more():
    admission = Admission()
    for tick in range(20):
        admission.sample(Clocks(tick, tick, tick), 0.001, calls=200, files=0)
    assert admission.state == State.BUSY
    assert admission.pace > 0


def test_files_keep_no_calls_out():
    load = Load(1000)
    load.run(500, files=1)
    assert (load.calls, load.refused) == (500, 0)


@pytest.mark.parametrize("calls", [99, 100])
def test_a_gateway_that_runs_late_takes_no_more_until_it_has_caught_up(calls):
    admission, found = Admission(), []
    for tick, delay in enumerate([0, 1, 0, 0.05, 0.05, 0.05, 0.05, 0.05, 0]):
        admission.sample(Clocks(tick, 0, 0), delay, calls, files=1)
        found.append(admission.state == State.FULL)
    assert found == [False] * 7 + [calls == 100, False]


@pytest.fixture
def boards():
    with tempfile.TemporaryFile() as file:
        file.truncate(2 * ROW.itemsize)
        return [Scoreboard(file.fileno(), number) for number in range(2)]


def connected(peers):
    connection = TcpConnection(peers, lambda peer: Handler(ClientPool(None), peer))
    connection.connection_made(Mock(is_closing=lambda: False))
    return connection


def test_a_connection_is_refused_only_if_no_process_has_room_or_will_start(boards, monkeypatch):
    def outcomes():
        for peers in both:
            peers.board.report(peers.state)
        return ["waits" if not x.pace() else "refuses" if x.refusal() else "takes" for x in both]

    both = first, second = [Connections(1, 60, board) for board in boards]
    assert outcomes() == ["takes", "waits"]
    call = connected(first)
    assert outcomes() == ["waits", "takes"]
    connected(second)
    assert outcomes() == ["refuses", "refuses"]
    boards[0].growing = True
    assert outcomes() == ["waits", "waits"]
    first.discard(call)
    first.draining, boards[0].growing = True, False
    assert outcomes() == ["waits", "refuses"]
    monkeypatch.setattr(scoreboard, "_STALE", -1)
    assert outcomes() == ["refuses", "refuses"]


def test_what_a_process_held_ends_with_it_but_its_counters_do_not(boards):
    first, second = boards
    for board in boards:
        board.count_connection("twilio", 1)
        board.count("accepted", "twilio")
    for id in "abc":
        second.claim(id)
    second.release("b")
    assert [first.is_claimed(id) for id in "abcd"] == [True, False, True, False]
    first.clear(1)
    assert not first.is_claimed("a")
    assert first.connections() == [1, 0]
    assert first.counts() == {("connections", "twilio"): 1, ("accepted", "twilio"): 2}


def test_only_a_connection_that_needs_attention_is_checked_at_every_tick(monkeypatch):
    peers, ticks = Connections(8, 60), list(range(20))
    steady, ahead = connected(peers), connected(peers)
    ahead.ahead = True
    for each in steady, ahead:
        each.check = Mock(wraps=each.check)

    async def sleep(seconds):
        ticks.pop()
        steady._received = True

    monkeypatch.setattr(connections, "asyncio", Mock(sleep=sleep))
    with pytest.raises(IndexError):  # when the ticks run out
        asyncio.run(peers.watch())
    assert (steady.check.call_count, ahead.check.call_count) == (4, 20)
