"""The bridge's rules, on a local hub."""

import math

import numpy as np
import pytest

from support.pipelines import bursts, tiny
from voxloom.stream.gateways.bridge import Bridge

AUDIO = bursts(3)
BYTES = AUDIO.tobytes()


@pytest.fixture
def hub():
    with tiny().hub(slots=2, buffer_seconds=1) as hub:
        yield hub


def events(bridge):
    found = {}
    while not bridge.idle:
        bridge.expire(math.inf)
        for id, event in bridge.events():
            found.setdefault(id, []).append(event)
    return found


def logged(caplog):
    return [(record.what, record.fields) for record in caplog.records]


def test_a_topic_is_matched_whole(hub):
    bridge = Bridge(hub, 8000, "s16le", 10, {b"call-1"}, ())
    for at in range(0, len(BYTES) + 999, 999):
        for topic in b"call-1", b"call-10":
            bridge.receive([topic, BYTES[at : at + 999]], 0)
    assert events(bridge) == {"call-1": tiny().score(AUDIO, 8000).events}
    assert not bridge.losses


@pytest.mark.parametrize("form", [lambda n: b"%d" % n, lambda n: n.to_bytes(8, "little")])
def test_gaps_are_reported_and_filled_and_repeats_dropped(hub, caplog, form):
    bridge = Bridge(hub, 8000, "s16le", 10)
    for first, last in (320, 8000), (6000, 9000), (24_000, 48_000):
        bridge.receive([b"a", BYTES[first:last], form(first)], 0)
    heard = AUDIO.copy()
    heard[:160] = heard[4500:12_000] = 0
    assert events(bridge) == {"a": tiny().score(heard, 8000).events}
    gaps = [(x["offset"], x["bytes"]) for what, x in logged(caplog) if what == "gap"]
    assert gaps == [(0, 320), (9000, 15_000)]


def test_a_stream_ends_when_idle_and_its_topic_can_begin_again(hub):
    bridge = Bridge(hub, 8000, "s16le", 10)
    bridge.receive([b"a", BYTES[:6000]], 0)
    bridge.expire(9)
    bridge.receive([b"a", BYTES[6000:12_000]], 9)
    bridge.expire(20)
    bridge.receive([b"a", BYTES[:12_000]], 20)
    assert events(bridge) == {"a": tiny().score(AUDIO[:6000], 8000).events * 2}


def test_what_cannot_be_run_is_reported(hub, caplog):
    bridge = Bridge(hub, 8000, "f32le", 10)
    bridge.receive([b"nan", np.full(800, np.nan, np.float32).tobytes()], 0)
    bridge.receive([b"late", bytes(8), b"8" * 19], 0)
    for parts in [b"x"], [b"x", b"..", b"-1"], [b"full", b"...."], [b"\0", b"...."]:
        bridge.receive(parts, 0)
    events(bridge)
    assert [what for what, _ in logged(caplog)] == [
        *("joined late", "message ignored", "message ignored", "stream refused", "stream refused"),
        *("audio dropped", "audio dropped", "stream failed"),
    ]
