"""Snapshots of megabytes, through a worker's service and through a real server."""

import os
import signal

import numpy as np
import pytest

from support.memory import resident
from support.network import Gathered, Peer, Server, alive, audio_message
from support.pipelines import assert_same, bursts, write_large
from support.sound import wait_until
from voxloom.stream import ManifestError, Pipeline
from voxloom.stream.net import pieces, protocol
from voxloom.stream.net.protocol import END, PIECE, SNAPSHOT, Fetch, Open, Saved, SnapshotPiece
from voxloom.stream.net.worker import saving, streams
from voxloom.stream.net.worker.service import Limits, Service
from voxloom.stream.results import joined

SIZE = 3 << 20
AUDIO = bursts(20)
SECOND = 16_000  # bytes


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_large(tmp_path_factory.mktemp("large"), SIZE // 4)


@pytest.fixture(scope="module")
def pipeline(path):
    return Pipeline.load(path)


@pytest.fixture
def service(pipeline):
    return Service([pipeline], Limits(slots=8))


def snapshot_of(pipeline, samples):
    with pipeline.hub(1) as hub:
        stream = hub.open(0)
        return stream.run(AUDIO[:samples]), stream.snapshot()


def fetched(peer, saved):
    """The snapshot, and the other answers that came meanwhile."""
    incoming, others = pieces.Incoming(saved.epoch, saved.size), []
    while not incoming.whole:
        for request in incoming.requests():
            peer.post(request)
        outbox, peer.service.outbox = peer.service.outbox, []
        for _, data in outbox:
            assert len(data) < protocol.MAX_MESSAGE
            message, body = protocol.decode(data, protocol.FROM_WORKER)
            if isinstance(message, SnapshotPiece):
                incoming.add(message, body)
            else:
                others.append(message)
    return bytes(incoming.data), others


def test_large_snapshots_are_rarer_and_are_those_of_a_hub(service, pipeline, monkeypatch):
    monkeypatch.setattr(saving, "_SMALL", SIZE // 10)
    peer, offsets = Peer(service, "a", ["saved"]), []
    opened = peer.open(snapshots=True)
    for at in range(0, AUDIO.nbytes, SECOND):
        for saved in peer.say(audio_message((opened, at, AUDIO.tobytes()[at:][:SECOND], 0))):
            offsets.append(saved.offset / SECOND)
            assert fetched(peer, saved) == (snapshot_of(pipeline, saved.offset // 2)[1], [])
    # One falls due after 2 s times the root of 10, and is taken after that turn. A turn's size
    # depends on the clock, and is at most a packet of 1 s.
    assert all(6.3 <= seconds < 7.4 for seconds in np.diff([0, *offsets])), offsets
    assert offsets[-1] >= 13


def test_a_client_that_knows_no_pieces_gets_a_large_snapshot_only_by_asking(service, pipeline):
    peer = Peer(service, "a")
    opened = peer.open(snapshots=True)
    for at in range(0, 8 * SECOND, SECOND):
        assert peer.say(audio_message((opened, at, AUDIO.tobytes()[at:][:SECOND], 0))) == []
    assert peer.saved == {}
    assert peer.say(audio_message((opened, 8 * SECOND, b"", SNAPSHOT))) == []
    assert peer.saved[1] == snapshot_of(pipeline, 4 * SECOND)[1]


def test_a_worker_holds_few_snapshots_and_drops_a_client_that_leaves_one(pipeline):
    service = Service([pipeline], Limits(slots=24))
    idlers = [Peer(service, f"idle {n}", ["saved"]) for n in range(22)]  # to hold over 64 MiB
    for idle in idlers:
        assert len(idle.say(audio_message((idle.open(), 0, b"", SNAPSHOT)))) == 1
    busy = Peer(service, "busy", ["saved"])
    asking = [(busy.open(n, str(n)), 0, b"", SNAPSHOT) for n in (1, 2)]
    assert busy.say(audio_message(*asking)) == []
    later = service.clock() + 11
    for peer in *idlers, busy:
        peer.post(protocol.Ping(), now=later)
    service.expire(later)
    assert all("stalled" in idle.hear()[-1].message for idle in idlers)
    _, first = busy.hear()
    assert fetched(busy, first)[1] == [Saved(3 - first.epoch, 0, first.size)]


def test_snapshots_go_to_a_worker_one_after_another(service, pipeline):
    peer, (before, snapshot) = Peer(service, "a"), snapshot_of(pipeline, 8000)
    for epoch in 1, 2:
        peer.post(Open(epoch, str(epoch), size=len(snapshot)), snapshot[:16])
    answers, opened = peer.hear(), []
    assert answers == [Fetch(1, 16 + n * PIECE) for n in range(8)]
    assert service.free == 6
    while answers:
        answer = answers.pop(0)
        if isinstance(answer, Fetch):
            answers += peer.say(pieces.answer(answer, snapshot))
        else:
            opened.append(answer)
    assert [(each.epoch, each.offset) for each in opened] == [(1, SECOND), (2, SECOND)]
    peer.say(audio_message((opened[1], SECOND, AUDIO[8000:24_000].tobytes(), END)))
    expected = pipeline.score(AUDIO[:24_000], 8000).scores
    assert before.scores.tobytes() + peer.scores[2] == expected.tobytes()


def test_what_cannot_travel_is_refused_before_it_is_sent(service, pipeline, monkeypatch):
    peer = Peer(service, "a")
    assert peer.open(size=protocol.MAX_SNAPSHOT + 1).code == "snapshot"
    assert peer.open(size=SIZE, model="other").code == "model"
    assert len(peer.say(Open(1, "a", size=SIZE))) == 8
    assert peer.say(SnapshotPiece(1, 5), bytes(PIECE))[0].code == "message"
    assert peer.say(protocol.Close(1)) == []
    assert service.free == 8
    monkeypatch.setattr(streams, "MAX_STATE", 2 << 20)
    with pytest.raises(ManifestError, match="state takes 3 MiB, and a server can move 2 MiB"):
        Service([pipeline], Limits())


def test_large_streams_outlive_their_workers(path, pipeline):
    before, snapshot = snapshot_of(pipeline, 8000)
    options = "--workers=2", "--slots=10000", "--admit-by=slots"  # so they start sooner
    with Server(*options, models=[str(path)]) as server, server.client() as client:
        assert all(resident(pid) < 1 << 30 for pid in server.children("worker"))
        gathered = Gathered(client)
        calls = [client.open(n, snapshot=snapshot, timeout=None) for n in range(3)]
        for seconds, blow in (9, signal.SIGKILL), (11, signal.SIGTERM):
            wait_until(lambda: sum(alive(w.load.pid) for w in server.workers().values()) == 2)
            for call in calls:
                call.feed(AUDIO[call.offset // 2 : seconds * 8000])
                if blow == signal.SIGKILL:  # It then resumes from a snapshot that came in pieces.
                    assert len(call.snapshot()) > SIZE
            wait_until(lambda: calls[0].worker)
            os.kill(pid := server.workers()[calls[0].worker].load.pid, blow)
            wait_until(lambda pid=pid: not alive(pid))
        assert calls[0].snapshot() == snapshot_of(pipeline, 11 * 8000)[1]
        for call in calls:
            call.feed(AUDIO[call.offset // 2 :])
            assert_same(joined([before, gathered.finish(call)]), pipeline.score(AUDIO, 8000))
