"""The bridge's rules, on a local hub."""

from functools import partial

import numpy as np
import pytest

from support.handlers import converse
from support.pipelines import bursts, tiny
from voxloom.stream.gateways.bridge import Bridge

AUDIO = bursts(3)
BYTES = AUDIO.tobytes()


def bridged(messages, encoding="s16le", **topics):
    """The events by id. Among the messages, a number is the time, with 10 s allowed for idling."""
    found, bridges = {}, []

    def talk(bridge):
        bridges.append(bridge)
        for message in messages:
            if isinstance(message, list):
                bridge.receive(message)
            else:
                bridge.now = message
                bridge.expire(message - 10)

    make = partial(Bridge, model=None, rate=8000, encoding=encoding, **topics)
    converse(tiny(), make, talk, slots=2, buffer_seconds=1)
    for id, event in bridges[0].events:
        found.setdefault(id, []).append(event)
    return found


def logged(caplog):
    return [(record.what, record.fields) for record in caplog.records]


def test_a_topic_is_matched_whole(caplog):
    places = range(0, len(BYTES) + 999, 999)
    messages = [[id, BYTES[at : at + 999]] for at in places for id in (b"call-1", b"call-10")]
    found = bridged(messages, names={b"call-1"}, prefixes=())
    assert found == {"call-1": tiny().score(AUDIO, 8000).events}
    assert not logged(caplog)


@pytest.mark.parametrize("form", [lambda n: b"%d" % n, lambda n: n.to_bytes(8, "little")])
def test_gaps_are_reported_and_filled_and_repeats_dropped(caplog, form):
    spans = (320, 8000), (6000, 9000), (24_000, 48_000)
    found = bridged([[b"a", BYTES[first:last], form(first)] for first, last in spans])
    heard = AUDIO.copy()
    heard[:160] = heard[4500:12_000] = 0
    assert found == {"a": tiny().score(heard, 8000).events}
    gaps = [(x["offset"], x["bytes"]) for what, x in logged(caplog) if what == "gap"]
    assert gaps == [(0, 320), (9000, 15_000)]


def test_a_stream_ends_when_idle_and_its_topic_can_begin_again():
    found = bridged(
        [[b"a", BYTES[:6000]], 9, [b"a", BYTES[6000:12_000]], 20, [b"a", BYTES[:12_000]]]
    )
    assert found == {"a": tiny().score(AUDIO[:6000], 8000).events * 2}


def test_a_warning_is_logged_and_not_printed_as_an_event(caplog):
    assert bridged([[b"a", BYTES + b"."]]) == {"a": tiny().score(AUDIO, 8000).events}
    text = "the audio ends in the middle of a sample"
    assert logged(caplog) == [("stream warning", {"id": "a", "text": text})]


def test_what_cannot_be_run_is_reported(caplog):
    messages = [b"nan", np.full(800, np.nan, np.float32).tobytes()], [b"late", bytes(8), b"8" * 19]
    bridged(
        [*messages, [b"x"], [b"x", b"..", b"-1"], [b"full", b"...."], [b"\0", b"...."]], "f32le"
    )
    assert sorted(what for what, _ in logged(caplog)) == [
        *("audio dropped", "audio dropped", "joined late", "message ignored", "message ignored"),
        *("stream failed", "stream refused", "stream refused"),
    ]
