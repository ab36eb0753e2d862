"""The worker's side of the protocol, with no sockets."""

import json
import random
import struct
import zlib

import msgspec
import numpy as np
import pytest

from support import network, pipelines
from support.network import audio_message
from voxloom.engine.codegen import turn
from voxloom.stream import Pipeline, snapshots
from voxloom.stream.net import protocol
from voxloom.stream.net.client.subscriber import Sequencer
from voxloom.stream.net.protocol import ANSWER, END, SNAPSHOT, WINDOW, Error, Open, Opened
from voxloom.stream.net.worker.service import Limits, Service, default_slots

AUDIO = pipelines.bursts(3)
BYTES = AUDIO.tobytes()


class Peer(network.Peer):
    def check(self, epoch=1):
        expected = pipelines.tiny().score(AUDIO, 8000)
        assert epoch in self.ended
        assert self.scores[epoch] == expected.scores.tobytes()
        assert self.events[epoch] == expected.events != []


def serve(*others, **limits):
    return Service([pipelines.tiny(), *others], Limits(**{"slots": 8} | limits))


def codes(answers):
    return [(answer.code, answer.epoch) for answer in answers]


def test_no_stream_waits_for_a_resampler_to_be_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path))
    turn.entry.cache_clear()
    turn._library.cache_clear()
    peer = Peer(serve(), "a")
    compiled = set(tmp_path.glob("code/*"))
    for rate in 11_025, 16_000, 22_050, 44_100, 48_000:
        assert peer.open(rate, str(rate), rate=rate).rate == rate
    assert set(tmp_path.glob("code/*")) == compiled != set()


def test_with_no_number_of_slots_only_calls_may_be_many(monkeypatch, tmp_path):
    large = Pipeline.load(pipelines.write_large(tmp_path, 1 << 16))
    assert (default_slots(pipelines.tiny()), default_slots(large)) == (16_384, 2048)
    monkeypatch.setattr("voxloom.stream.net.worker.service.FEW_SLOTS", 2)
    peer = Peer(serve(slots=None), "a")
    lives = None, None, None, False, False, False, None, True
    answers = [peer.open(n, str(n), live=live) for n, live in enumerate(lives, 1)]
    assert codes(x for x in answers if not isinstance(x, Opened)) == [("full", 6), ("full", 7)]


def test_a_chunk_that_asks_is_answered_once_its_audio_has_run_well():
    peer = Peer(serve(), "a")
    opened = peer.open()
    peer.say(audio_message((opened, 0, BYTES[:10], 0)))
    assert peer.offsets == {}
    for first, last in (10, 10), (10, 21), (21, 40_000):  # no audio, no frame, and many steps
        peer.say(audio_message((opened, first, BYTES[first:last], ANSWER)))
        assert peer.offsets == {1: last}
    assert peer.saved == {}
    nans = np.float32([0] * 400 + [np.nan] * 80).tobytes()
    opened = peer.open(2, "bad", encoding="f32le")
    assert codes(peer.say(audio_message((opened, 0, nans, ANSWER)))) == [("failed", 2)]
    assert peer.offsets[2] < len(nans)


def test_version_1_stays_as_it_is():
    def message(head, body=b""):
        return b"VXL\x01" + struct.pack("<I", len(head)) + head + body

    service, token = serve(), b"t" * 16
    chunk = bytes.fromhex("00000000 07000000 0000000000000000 a0000000 01000000")
    for data in (
        message(b'{"type": "hello", "from the future": 1}'),
        message(b'{"type": "open", "epoch": 7, "id": "a", "encoding": "mulaw"}'),
        message(b'{"type": "audio", "count": 1}', chunk + b"\xff" * 160),
    ):
        service.receive(token, [data], 0)
    service.step()
    pong, opened, results = (data for _, data in service.outbox)
    assert pong == message(b'{"type":"pong","timeout":10.0}')
    assert json.loads(opened[8:]) | {"fingerprint": ""} == {
        **{"type": "opened", "epoch": 7, "slot": 0, "rate": 8000, "encoding": "mulaw", "offset": 0},
        **{"window": 32768, "width": 1, "audio": False, "fingerprint": "", "flags": 7},
        **{"configurable": True, "stages": None, "flushes": 0, "far_end": False},  # new fields
    }
    row = bytes.fromhex("07000000 02000000 00000000 00000000 a000000000000000")
    scores = pipelines.tiny().score(np.zeros(160), 8000).scores.tobytes()
    assert results == message(b'{"type":"results","count":1,"width":1,"ended":[7]}', row + scores)


@pytest.mark.parametrize("seed", range(4))
def test_interleaved_clients_with_repeats_get_their_own_results(seed):
    rng, service = random.Random(seed), serve()
    peers = [Peer(service, name) for name in "abc"]
    streams = [(peer, peer.open(n, f"call-{n}"), [0]) for n in (1, 2) for peer in peers]
    while live := [each for each in streams if each[2][-1] < len(BYTES)]:
        peer, chunks = rng.choice(live)[0], []
        for _, opened, cuts in rng.choices([each for each in live if each[0] is peer], k=3):
            if len(cuts) > 1 and rng.random() < 0.2:
                first = rng.randrange(len(cuts) - 1)
                chunks.append((opened, cuts[first], BYTES[cuts[first] : cuts[first + 1]], 0))
            elif (at := cuts[-1]) < len(BYTES):
                cuts.append(min(at + rng.choice([0, 1, 33, 320, 5001]), len(BYTES)))
                chunks.append((opened, at, BYTES[at : cuts[-1]], END * (cuts[-1] == len(BYTES))))
        peer.post(audio_message(*chunks))
        if rng.random() < 0.4:
            service.step()
    for peer in peers:
        assert peer.hear() == []
        peer.check(1)
        peer.check(2)
    assert service.free == 8


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"id": "taken"}, "duplicate"),
        ({"id": "x" * 257}, "id"),
        ({"id": ""}, "id"),
        ({"id": "a\0b"}, "id"),
        ({"model": "tinny"}, "model"),
        ({"rate": 5}, "rate"),
        ({"encoding": "opus"}, "encoding"),
        ({"snapshot": b"VXLS nonsense"}, "snapshot"),
        ({"fingerprint": "00"}, "snapshot"),
    ],
)
def test_refusals(fields, code):
    peer = Peer(serve(), "a")
    peer.open(1, "taken")
    assert codes([peer.open(2, **fields)]) == [(code, 2)]
    assert peer.service.free == 7


def test_limits_on_streams():
    service = serve(slots=3, client_slots=2)
    a, b = Peer(service, "a"), Peer(service, "b")
    answers = [peer.open(n, "é" * 127 + f"{n}.") for peer in (a, b) for n in (1, 2, 3)]
    assert [getattr(each, "code", None) for each in answers] == [None, None, "full", None] + [
        "full"
    ] * 2


@pytest.mark.parametrize(
    ("chunks", "floats", "code"),
    [
        ([(0, 10, 0), (12, 10, 0)], False, "gap"),
        ([(0, 10, 0), (8, 10, 0)], False, "gap"),
        ([(1 << 63, 2, 0)], False, "gap"),
        ([(0, 2 * WINDOW + 1, 0)], False, "credit"),
        ([(0, 10, END), (10, 10, 0)], False, "message"),
        ([(0, 10, 8)], False, "message"),
        ([(0, 10, 0)], True, "message"),
    ],
)
def test_a_chunk_that_breaks_a_rule_ends_its_stream_alone(chunks, floats, code):
    peer = Peer(serve(), "a")
    good, bad = peer.open(1, "good"), peer.open(2, "bad")
    audio = (AUDIO / np.float32(32768)).tobytes() if floats else BYTES
    faulty = [(bad, offset, bytes(size), flags) for offset, size, flags in chunks]
    assert codes(peer.say(audio_message(*faulty, (good, 0, audio, END), floats=floats))) == [
        (code, 2)
    ]
    peer.check(1)
    assert peer.service.free == 8


def test_bad_messages_are_answered():
    service = serve()
    peer, ping = Peer(service, "a"), protocol.encode(protocol.Ping())
    assert codes(peer.say(b"VXL\x02" + ping[4:])) == [("version", None)]
    for data in b"", b"GET / HTTP/1.1", ping[:-1], b"VXL\x01\x00\x00\x01\x00" + b"[" * 65536:
        assert codes(peer.say(data)) == [("message", None)]
    service.receive(peer.token, [ping, ping], 0)
    assert codes(peer.hear()) == [("message", None)]
    service.receive(b"short", [protocol.encode(protocol.Hello())], 0)
    assert b"routing id" in service.outbox.pop()[1]


def test_one_client_cannot_read_feed_or_close_anothers_stream():
    service = serve()
    owner, other = Peer(service, "owner"), Peer(service, "other")
    theirs = owner.open()
    assert codes(other.say(audio_message((theirs, 0, BYTES[:999], END | SNAPSHOT)))) == [
        ("unknown", 1)
    ]
    other.say(protocol.Close(1))
    assert other.open().slot != theirs.slot  # the same id and epoch, yet another stream
    assert codes(other.say(audio_message((theirs, 0, BYTES[:999], END)))) == [("message", 1)]
    other.say(protocol.Bye())
    owner.say(audio_message((theirs, 0, BYTES, END)))
    owner.check()
    assert other.hear() == []
    assert other.scores == other.saved == {}


def test_a_late_chunk_does_not_reach_the_slots_next_stream():
    peer = Peer(serve(), "a")
    old = peer.open(2)
    peer.post(audio_message((old, 0, b"\x7f" * 800, 0)))
    peer.post(protocol.Close(2))
    new, error = peer.say(Open(1, "call"))
    assert (new.slot, error.code) == (old.slot, "unknown")
    peer.say(audio_message((new, 0, BYTES, END)))
    peer.check()


def test_a_silent_client_expires():
    service = serve()
    silent, chatty = Peer(service, "silent"), Peer(service, "chatty")
    opened, _ = silent.open(), chatty.open()
    chatty.post(protocol.Ping(), now=9)
    service.expire(10.5)
    assert codes(silent.hear()) == [("expired", None)]
    assert codes(silent.say(audio_message((opened, 0, BYTES, 0)))) == [("expired", None)]
    assert service.free == 7


def test_a_backlog_does_not_starve_a_live_stream():
    service = serve(slots=64)
    bulk, live = Peer(service, "bulk"), Peer(service, "live")
    files, call = [bulk.open(n, str(n)) for n in range(60)], live.open()
    for opened in files:
        bulk.post(audio_message((opened, 0, BYTES, 0)))
    live.post(audio_message((call, 0, BYTES[:320], 0)))
    service.step()
    assert live.token in dict(service.outbox)
    assert service.listing().load.queued > 60 * 2  # seconds: the files have had only a turn each


def test_snapshots_are_staggered_and_a_drain_hands_them_over():
    service = serve()
    peer, moments = Peer(service, "a"), {}
    streams = [peer.open(n, str(n), snapshots=True) for n in range(8)]
    for at in range(0, 32_320, 320):
        peer.say(audio_message(*((opened, at, BYTES[at : at + 320], 0) for opened in streams)))
        moments = dict.fromkeys(peer.saved, at) | moments
    assert len(set(moments.values())) == 8
    service.drain()
    assert codes(peer.hear()) == [("draining", None)]

    heir = Peer(serve(), "b")
    heir.scores, heir.events = peer.scores, peer.events
    opened = heir.open(snapshot=peer.saved[1])
    assert opened.offset == 32_320
    heir.say(audio_message((opened, opened.offset, BYTES[opened.offset :], END)))
    heir.check()


def test_a_snapshot_of_another_model_is_refused():
    other = Pipeline.load(pipelines.TINY, {"decoder.threshold": 0.7})
    with other.hub(1) as hub:
        snapshot = hub.open("a").snapshot()
    assert codes([Peer(serve(), "a").open(snapshot=snapshot)]) == [("snapshot", 1)]


def test_a_bad_value_fails_its_stream_alone():
    peer = Peer(serve(), "a")
    good, bad = peer.open(1, "good"), peer.open(2, "bad", encoding="f32le", snapshots=True)
    nans = np.full(20_000, np.nan, np.float32).tobytes()
    answers = peer.say(audio_message((bad, 0, nans, SNAPSHOT), (good, 0, BYTES, END)))
    assert codes(answers) == [("failed", 2)]
    peer.check()


def published(service):
    sequencer = Sequencer()
    for data in service.publisher.outbox:
        topic, _, rest = data.partition(b"\0")
        kind = topic.decode().partition("/")[0]
        yield sequencer.admit(kind, *protocol.decode(rest, protocol.PUBLISHED))


def test_only_what_is_subscribed_to_is_published():
    service = serve()
    peer = Peer(service, "a")
    service.publisher.subscribe([b"\1" + protocol.topic("events", "call-1")])
    streams = [peer.open(n, f"call-{n}", opening="x") for n in (1, 10)] + [peer.open(2, "private")]
    service.publisher.subscribe([b"\1" + protocol.topic("scores")])
    peer.say(audio_message(*((opened, 0, BYTES, END) for opened in streams)))
    notices = list(published(service))
    assert not any(notice.missed for notice in notices)
    *events, end = [notice.message for notice in notices if notice.kind == "events"]
    assert [(each.id, each.event) for each in events] == [("call-1", e) for e in peer.events[1]]
    assert (end.sequence, end.reason) == (len(events), "finished")
    scores = [each for each in notices if each.scores is not None]
    assert {each.message.id for each in scores} == {"call-1", "call-10"}
    rows = [each.scores.tobytes() for each in scores if each.message.id == "call-1"]
    assert b"".join(rows) == peer.scores[1]


def test_a_subscriber_drops_repeats_and_tells_gaps():
    sequencer = Sequencer()

    def scores(first, count):
        body = memoryview(np.arange(first, first + count, dtype="<f4").tobytes())
        notice = sequencer.admit("scores", protocol.Scores("a", "x", first, count, 1), body)
        return notice and (notice.missed, notice.scores.ravel().tolist())

    assert scores(1, 2) == (1, [1, 2])
    assert scores(0, 3) is None
    assert scores(2, 3) == (0, [3, 4])
    assert scores(7, 1) == (2, [7])
    end = protocol.End("a", "x", 9, "finished")
    assert sequencer.admit("scores", end, b"").missed == 1
    assert sequencer.admit("scores", end, b"") is None


ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    1 << 32,
    1 << 70,
    1.5,
    "",
    "\ud800",
    "tiny",
    "f32le",
    [],
    {},
    44_100,
]


def mangled(rng, data):
    """A message with its bytes, or one field of its head, changed."""
    size = struct.unpack_from("<I", data, 4)[0]
    if rng.random() < 0.4:
        head = json.loads(data[8 : 8 + size])
        head[rng.choice(list(head))] = rng.choice(ODD)
        text = json.dumps(head).encode()
        return data[:4] + struct.pack("<I", len(text)) + text + data[8 + size :]
    edited = bytearray(data)
    for _ in range(rng.randrange(3)):
        at = rng.choice([rng.randrange(len(data)), 8 + size + rng.randrange(48)])
        edited[at : at + rng.choice([1, 1, 1, 0, 9])] = rng.choice([rng.randbytes(1), b"\0", b"\1"])
    return bytes(edited)


@pytest.mark.parametrize("seed", range(6))
def test_no_malformed_message_stops_the_worker_or_touches_another_stream(seed):
    rng, service = random.Random(seed), serve()
    victim, noisy = Peer(service, "victim"), Peer(service, "noisy")
    theirs, seen = victim.open(), set()
    known = [theirs]
    service.publisher.subscribe([b"\1"])
    for at in range(0, len(BYTES), 80):
        victim.post(audio_message((theirs, at, BYTES[at : at + 80], 0)))
        chunks = [
            (each, rng.choice([0, 0, 4, 400]), rng.randbytes(rng.choice([0, 4, 400])), flags)
            for each, flags in zip(rng.choices(known[-4:], k=2), [0, rng.randrange(4)], strict=True)
        ]
        request = Open(rng.randrange(6), str(rng.randrange(9)), snapshots=True, opening="x")
        messages = [
            audio_message(*chunks, floats=rng.random() < 0.3),
            protocol.encode(request, rng.choice([b"", b"", *noisy.saved.values()])),
            protocol.encode(protocol.Close(rng.randrange(6))),
            protocol.encode(protocol.Hello()),
            protocol.encode(protocol.Bye()),
        ]
        noisy.post(mangled(rng, rng.choices(messages, [40, 40, 4, 8, 1])[0]))
        if rng.random() < 0.5:
            answers = noisy.hear()
            known += [each for each in answers if isinstance(each, Opened)]
            seen |= {each.code for each in answers if isinstance(each, Error)}
    assert victim.say(audio_message((theirs, len(BYTES), b"", END))) == []
    victim.check()
    assert seen >= {"message", "gap", "unknown"}
    noisy.say(protocol.Bye())
    assert service.free == 8


def forged(rng, snapshot):
    """Changed, but with a checksum that fits."""
    saved = msgspec.msgpack.decode(snapshot[5:-4])
    arrays = saved["arrays"]
    numbers = [0, 1, 79, 5000, 100_000, 1 << 31, 1 << 45, -1]
    for _ in range(rng.choice([1, 1, 2])):
        name = rng.choice([*arrays, "decoder"])
        if name != "decoder" and len(arrays[name]) == 8:
            old = int.from_bytes(arrays[name], "little", signed=True)
            arrays[name] = struct.pack("<q", rng.choice([*numbers, old + 1, old - 1]))
        elif name != "decoder":
            arrays[name] = rng.choice(
                [rng.randbytes(len(arrays[name])), b"\xc0" * len(arrays[name])]
            )
        elif saved["decoder"]:
            track = msgspec.msgpack.decode(saved["decoder"])
            key = rng.choice(list(track) if isinstance(track, dict) else range(len(track)))
            track[key] = rng.choice([*numbers, (1 << 64) - 1, None, True])
            saved["decoder"] = msgspec.msgpack.encode(track)
    body = snapshot[:5] + msgspec.msgpack.encode(saved)
    return body + zlib.crc32(body).to_bytes(4, "little")


@pytest.mark.parametrize(
    ("model", "rate"), [("tiny", 11_025), ("dtln", 8000), ("keywords", 8000), ("labels", 8000)]
)
def test_no_forged_snapshot_stops_the_worker_or_touches_another_stream(model, rate):
    rng = random.Random(rate)
    if model in ("keywords", "labels"):
        table = pipelines.tiny_table() | {"name": model, "decoder": {"type": model}}
        service = serve(Pipeline.from_settings(table, pipelines.TINY.parent))
    else:
        service = serve(*[pipelines.from_catalogue(name) for name in {model} - {"tiny"}])
    victim, noisy = Peer(service, "victim"), Peer(service, "noisy")
    theirs = victim.open()
    noisy.say(audio_message((noisy.open(0, model=model, rate=rate), 0, BYTES[:9000], SNAPSHOT)))
    genuine, kinds = noisy.saved[0], set()
    assert snapshots.decode(genuine).offset == 9000
    for epoch, at in enumerate(range(0, len(BYTES), 320), 1):
        victim.post(audio_message((theirs, at, BYTES[at : at + 320], 0)))
        answer = noisy.open(epoch, "forged", forged(rng, genuine), model=model)
        kinds.add(type(answer))
        if isinstance(answer, Opened):
            noisy.say(audio_message((answer, answer.offset, BYTES[:4000], SNAPSHOT)))
            noisy.say(audio_message((answer, answer.offset + 4000, BYTES[:999], END)))
    assert victim.say(audio_message((theirs, len(BYTES), b"", END))) == []
    victim.check()
    assert kinds == {Opened, Error}


def test_audio_waits_for_a_change_of_settings_that_waits_its_turn():
    service, settings = serve(), {"speech_pad_ms": 100}
    peer, other = Peer(service, "a"), Peer(service, "b")
    ours, theirs = peer.open(), other.open()
    peer.post(protocol.Configure(1, 0, settings), bytes(2000))  # a large one is not run at once
    peer.post(audio_message((ours, 0, BYTES, END)))
    other.post(audio_message((theirs, 0, BYTES, END)))
    service.step()
    while service.behind:
        service.step()
    assert peer.read() == other.read() == []
    other.check()
    assert peer.scores == {}
    assert peer.hear() == [protocol.Configured(1)]
    expected = Pipeline.load(pipelines.TINY, {"decoder.speech_pad_ms": 100}).score(AUDIO, 8000)
    assert peer.events[1] == expected.events != other.events[1]


def test_changes_that_wait_for_their_audio_have_a_bound():
    peer, change = Peer(serve(), "a"), protocol.Configure(1, 100, {"speech_pad_ms": 100})
    opened = peer.open()
    answers = [peer.say(change, bytes(1_000_000))[0].refusal for _ in range(18)]
    assert answers == [None] * 17 + ["16 MiB of changes wait already"]
    peer.say(audio_message((opened, 0, BYTES[:100], 0)))
    assert peer.say(change, bytes(1_000_000)) == [protocol.Configured(1)]
