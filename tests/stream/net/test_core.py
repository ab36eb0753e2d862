"""A client's core with no sockets: where it puts streams, and how they fare at real workers."""

import random

import pytest

from support.network import run_dry
from support.pipelines import assert_same, bursts, tiny
from voxloom.stream import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.client.core import ClientCore
from voxloom.stream.net.client.machine import Timeouts
from voxloom.stream.net.client.placement import Placement, WorkerSearch
from voxloom.stream.net.client.table import StreamTable
from voxloom.stream.net.protocol import Directory, Listing, Offer, Open, Opened
from voxloom.stream.net.worker.service import Limits, Service
from voxloom.stream.results import joined

GONE = StreamError("unreachable", "the worker is gone")


def core_of(workers):
    core = ClientCore(Placement(None, lambda: GONE), StreamTable(600), Timeouts(10, 3, 1000))
    listed = [Listing(name, None, [Offer("tiny", [8000], False)], 64, 64) for name in workers]
    core.placement.update(Directory(core.placement.request(False, 0).request, True, listed))
    return core


def added(core, id):
    return core.add(id, Open(0, str(id), snapshots=True), b"", 0, 0)


def test_a_burst_is_placed_by_load_and_not_by_slots():
    workers = [
        Listing(name, None, [Offer("m", [8000], False, cost=cost)], 2048, free, used=used)
        for name, cost, free, used in [("slow", 0.1, 2040, 0.6), ("fast", 0.01, 2020, 0.3)]
    ]
    placement = core_of([]).placement
    placement.update(Directory(1, True, workers))
    chosen = [placement.choose(WorkerSearch(0, 10), None, 0).address for _ in range(60)]
    assert set(chosen[:25]) == {"fast"}
    assert chosen.count("slow") in (3, 4)


def test_calls_are_spread_even_by_lists_that_do_not_show_them_yet():
    offers = [Offer("m", [8000], False, cost=0.1)]
    stale = Directory(1, True, [Listing(name, None, offers, 8, 8) for name in "abcdefgh"])
    placement, chosen = core_of([]).placement, set()
    for now in range(1, 9):
        placement.update(stale)
        chosen.add(placement.choose(WorkerSearch(0, 10), None, now).address)
    assert len(chosen) == 8


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (protocol.Error("full", "all slots are in use", 1), "full"),
        (Opened(1, 0, 8000, "s16le", 0, 1, 1, False, ""), "unsupported"),  # of an earlier release
    ],
)
def test_a_refusal_needs_a_new_list_but_no_second_round(answer, code):
    core = core_of("a")
    stream = added(core, 0)
    core.search(0)
    core.receive(core.sessions["a"], protocol.encode(answer), 0)
    core.search(0)
    assert stream.error is None
    request = core.placement.request(True, 0)
    core.placement.update(Directory(request.request, True, core.placement.listed))
    core.search(0)
    assert stream.error.code == code
    assert (core.searching, core.sessions["a"].streams) == ({}, {})


def test_silence_counts_from_a_ping_and_not_from_a_stall_of_the_client():
    core = core_of("a")
    added(core, 0)
    core.search(0)
    session = core.sessions["a"]
    core.receive(session, protocol.encode(protocol.Pong(10)), 0)
    for now in 100, 102:
        core.keep_alive(session, now)
    with pytest.raises(StreamError, match="no answer from a in 3 s"):
        core.keep_alive(session, 103.1)


@pytest.mark.parametrize("seed", range(4))
def test_no_result_is_lost_or_repeated_wherever_a_conversation_is_cut(seed):
    chance, core, audio = random.Random(seed), core_of("ab"), bursts(12).tobytes()
    services = {name: Service([tiny()], Limits(slots=64, by_load=False)) for name in "ab"}
    change, changed_at = {"min_silence_duration_ms": 600}, 100_000
    streams, parts, losses = [added(core, id) for id in range(4)], {}, 0

    def feed(stream):
        if stream.offset == len(audio):
            core.finish(stream)
            return
        if stream.offset == changed_at:
            stream.configure(change)
            core.update(stream)
        limit = changed_at if stream.offset < changed_at else None
        packet = audio[stream.offset : limit][: chance.choice([1, 320, 9000])]
        assert core.table.offer(stream.row, stream.format, packet, False)

    def exchange(session, now):
        """Returns whether the connection broke, in which case only some answers have come."""
        service, token = services[session.worker.address], b"%016d" % session.number
        for message in session.outbox:
            service.receive(token, [message], 0)
        session.outbox.clear()
        run_dry(service)
        answers = [data for _, data in service.outbox]
        broke = chance.random() < 0.05 or now % 10 == 5  # Chance alone might break too few.
        for answer in answers[: chance.randint(0, len(answers))] if broke else answers:
            core.receive(session, answer, now)
        if broke:
            core.lose(session, GONE, now)
            service.receive(token, [protocol.encode(protocol.Bye())], 0)
        service.outbox.clear()
        return broke

    for now in range(500):
        for stream in streams:
            if stream.row and not stream.finished:
                feed(stream)
        core.send_audio()
        core.search(now)
        losses += sum(exchange(session, now) for session in list(core.sessions.values()))
        for id, result in core.table.results.take_results().items():
            parts.setdefault(id, []).append(result)
        if all(stream.final for stream in streams):
            break

    with tiny().hub(1) as hub:
        unbroken = hub.open(0)
        unbroken.feed(audio[:changed_at])
        unbroken.configure(change)
        unbroken.feed(audio[changed_at:])
        expected = unbroken.finish()
    assert losses > 2
    for stream in streams:
        assert_same(joined(parts[stream.id]), expected)
    assert not any(session.streams for session in core.sessions.values())
