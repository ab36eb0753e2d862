"""Utterance stages and flushes on a server: each event comes once, whatever befalls a worker."""

import asyncio
import os
import random
import signal

import numpy as np
import pytest

from support import ctc, utterances
from support.network import PATIENCE, Gathered, Peer, Server, audio_message, run_dry
from support.pipelines import TINY, tiny
from support.sound import wait_until
from support.utterances import RATE, Judge, Measure, by_stage, of_type, talk, with_measure
from voxloom.stream import AsyncClient, Pipeline, StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.client.core import ClientCore
from voxloom.stream.net.client.machine import Timeouts
from voxloom.stream.net.client.placement import Placement
from voxloom.stream.net.client.subscriber import Sequencer
from voxloom.stream.net.client.table import StreamTable
from voxloom.stream.net.protocol import Directory, Open
from voxloom.stream.net.worker.service import Limits, Service
from voxloom.stream.results import joined
from voxloom.stream.utterances import UTTERANCE_MODELS

CALL = talk(1, "well", 0.4, "hello there", 2, "bye", 1, "one more thing", 0.4, "thanks", 1)
BYTES = np.round(CALL * 32767).astype("<i2").tobytes()
FLUSHES = 32_001, 32_001, 90_000  # bytes
GONE = StreamError("unreachable", "the worker is gone")
SLOW = '''
import os, pathlib, time
from voxloom.stream import Event

def level(heard):
    """While a file named "hold" lies beside it, it leaves its process's id there and waits."""
    hold = pathlib.Path(__file__).with_name("hold")
    if hold.exists():
        hold.with_name(f"{os.getpid()}.pid").touch()
    while hold.exists():
        time.sleep(0.01)
    return [Event("level", 0, heard.duration, score=heard.audio.std())]
'''


def unbroken(pipeline, flushes=FLUSHES):
    with pipeline.hub(1) as hub:
        call = hub.open(0, RATE)
        for end in flushes:
            call.feed(BYTES[call.offset : end])
            call.flush()
        call.feed(BYTES[call.offset :])
        return by_stage(call.finish().events)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["recogniser", "turns"])
def test_no_event_is_lost_or_repeated_wherever_a_worker_is_lost(tmp_path, monkeypatch, kind, seed):
    monkeypatch.setitem(UTTERANCE_MODELS, "judge", Judge)
    chance, measure = random.Random(seed), Measure()
    pipeline = Pipeline.load(ctc.write_model(tmp_path))
    if kind == "turns":
        pipeline = with_measure(utterances.listed(tmp_path, "vad", "judge", "tones"), measure)
    service = Service([pipeline], Limits(slots=4, by_load=False), "a")
    service.publisher.subscribe([b"\1events/"])
    core = ClientCore(Placement(None, lambda: GONE), StreamTable(600), Timeouts(10, 3, 1e6))
    stream = core.add(0, Open(0, "0", rate=RATE, snapshots=True, opening="x"), b"", 0, 0)
    flushes, parts, losses = [*FLUSHES], [], 0

    def feed():
        if flushes and stream.offset == flushes[0]:
            flushes.pop(0)
            stream.flush()
            core.update(stream)
        elif packet := BYTES[stream.offset : (*flushes, None)[0]][: chance.choice([1, 320, 9000])]:
            assert core.table.offer(stream.row, stream.format, packet, False)
        else:
            core.finish(stream)

    now = 0
    while not stream.final:
        now += 1
        (measure.open.set if chance.random() < 0.3 else measure.open.clear)()
        if stream.row and not stream.finished:
            feed()
        if request := core.placement.request(True, now):
            core.placement.update(Directory(request.request, True, [service.listing()]))
        core.send_audio()
        core.search(now)
        for session in list(core.sessions.values()):
            token, broke = b"%016d" % session.number, losses < 12 and chance.random() < 0.2
            for message in session.outbox:
                service.receive(token, [message], 0)
            session.outbox.clear()
            run_dry(service)
            answers = [data for _, data in service.outbox]
            for answer in answers[: chance.randint(0, len(answers))] if broke else answers:
                core.receive(session, answer, now)
            if broke:
                losses += 1
                core.lose(session, GONE, now)
                service.dismiss(token, None)
            service.outbox.clear()
        parts += core.table.results.take_results().values()

    measure.open.set()
    assert (stream.error, losses > 2) == (None, True)
    assert by_stage(joined(parts).events) == unbroken(pipeline)
    sequencer, published = Sequencer(), []
    for data in service.publisher.outbox:
        message, body = protocol.decode(data.partition(b"\0")[2], protocol.PUBLISHED)
        if notice := sequencer.admit("events", message, body):
            published.append(notice)
    assert [(x.message.sequence, x.missed) for x in published] == [
        (n, 0) for n in range(len(published))
    ]
    assert by_stage(x.message.event for x in published[:-1]) == unbroken(pipeline)


def test_calls_are_refused_once_their_utterances_would_fill_a_core():
    service = Service([with_measure(tiny()), tiny()], Limits(slots=16))
    service.warm_up()
    (answerer,) = service._served["tiny+measure"].heard.answerers.values()
    assert answerer.seconds > 0
    answerer.seconds, peer = 1.0, Peer(service, "a")
    for epoch in range(3):
        peer.open(epoch, f"call-{epoch}", live=True)
    (refusal,) = peer.say(Open(3, "late", live=True))
    assert refusal.code == "full"
    peer.open(4, "file", live=False)
    peer.open(5, "other", model="tiny", live=True)


def test_a_stream_that_waits_for_its_last_answer_is_not_saved_or_flushed():
    service = Service([with_measure(tiny(), measure := Measure())], Limits(slots=1, by_load=False))
    measure.open.clear()
    peer = Peer(service, "a")
    opened = peer.open(rate=RATE)
    peer.say(audio_message((opened, 0, BYTES[:50_000], protocol.END | protocol.SNAPSHOT)))
    peer.say(protocol.Flush(1, 0))
    assert (peer.ended, peer.saved, service.free) == ([], {}, 0)
    measure.open.set()
    wait_until(lambda: (peer.hear(), peer.ended)[1])
    assert len(of_type(peer.events[1], "transcript")) == service.free == 1


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "slow.py").write_text(SLOW)
    model = f"{TINY}+python:{folder / 'slow.py'}:level"
    with Server("--workers=2", "--admit-by=slots", models=[model]) as server:
        try:
            yield server, Pipeline.load(model), folder / "hold"
        finally:
            (folder / "hold").unlink(missing_ok=True)


def test_a_snapshot_takes_an_unanswered_utterance_with_it(served):
    server, pipeline, hold = served
    with server.client() as client:
        hold.touch()
        call = client.open("call", RATE)
        call.feed(BYTES[:32_001])
        call.flush()
        before = call.run(b"").events
        assert [event.type for event in before] == ["speech_start", "speech"]
        snapshot = call.snapshot()
        hold.unlink()
        assert not client.poll(0.2)
        call.abort()
        call = client.open("resumed", snapshot=snapshot)
        call.feed(BYTES[32_001:])
        assert by_stage([*before, *call.finish().events]) == unbroken(pipeline, FLUSHES[:1])


def test_events_can_be_awaited_from_a_server(served):
    server, pipeline, _ = served

    async def main():
        async with AsyncClient(server.address, connect_timeout=PATIENCE) as client:

            async def feed(call):
                for end in FLUSHES:
                    await call.feed(BYTES[call.offset : end])
                    await call.flush()
                await call.feed(BYTES[call.offset :])
                await call.finish(wait=call.id)

            async def events(call):
                return by_stage([event async for event in call])

            calls = [await client.open(wait, RATE) for wait in (False, True)]
            return (await asyncio.gather(*map(events, calls), *map(feed, calls)))[:2]

    assert asyncio.run(main()) == [unbroken(pipeline)] * 2


def test_a_worker_is_killed_while_it_hears_an_utterance(served):
    server, pipeline, hold = served
    for old in hold.parent.glob("*.pid"):
        old.unlink()
    with server.client() as client:
        call, gathered = client.open("call", RATE), Gathered(client)
        hold.touch()
        for end in FLUSHES:
            call.feed(BYTES[call.offset : end])
            call.flush()
        call.feed(BYTES[call.offset :])
        gathered.until(lambda: gathered.frames("call") > 500 and any(hold.parent.glob("*.pid")))
        os.kill(int(next(hold.parent.glob("*.pid")).stem), signal.SIGKILL)
        hold.unlink()
        assert by_stage(gathered.finish(call).events) == unbroken(pipeline)
