"""Stages, settings and wants through a server, also one that loses a worker."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.network import PATIENCE, Gathered, Server, alive
from support.pipelines import assert_same
from support.sound import wait_until
from support.stages import COMMANDS, EVERYTHING, LISTS, TALK, scene, write
from voxloom.stream import Pipeline, StreamError
from voxloom.stream.net import protocol
from voxloom.stream.results import joined

AUDIO = scene(8000, *COMMANDS, ("-", 0.4), *TALK, *COMMANDS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("stages"), *LISTS["gated"])


@pytest.fixture(scope="module")
def server(path):
    with Server("--workers=2", "--admit-by=slots", models=[str(path)]) as server:
        yield server


def call(hub, between=lambda stream: None):
    """A call whose settings change twice, the first time before any snapshot."""
    stream = hub.open("call", 8000, settings={"speech_pad_ms": 80}, want=EVERYTHING)
    changes = {4000: {"refractory_ms": 100}, 44_000: {"min_silence_duration_ms": 600}}
    results = []
    for at in range(0, len(AUDIO), 4000):
        if at in changes:
            stream.configure(changes[at] | {"max_speech_duration_s": float("inf")})
            with pytest.raises(StreamError, match="no stage has the setting 'loudness'"):
                stream.configure({"loudness": 11})
        results.append(stream.run(AUDIO[at : at + 4000]))
        if at in (8000, 48_000):
            between(stream)
    return joined([*results, stream.finish()])


def kill(server, stream):
    pid = server.workers()[stream.worker].load.pid
    wait_until(lambda: sum(alive(each.load.pid) for each in server.workers().values()) == 2)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not alive(pid))


def test_a_call_through_killed_workers_gives_the_bits_of_a_hub(server, path):
    with Pipeline.load(path).hub() as hub, server.client() as client:
        expected, found = call(hub), call(client, lambda stream: kill(server, stream))
    assert expected.events != Pipeline.load(path).score(AUDIO, 8000).events
    assert_same(found, expected)
    for name, own in expected.stages.items():
        assert own.audio is not None or len(own.scores)
        assert_same(found.stages[name], own)
    for ours, theirs in zip(found.events, expected.events, strict=True):
        assert (ours.audio is not None) == (ours.type == "speech")
        assert ours.audio is None or ours.audio.tobytes() == theirs.audio.tobytes()


def test_a_stream_fails_over_in_an_utterance_too_long_for_one_message(server, path):
    def talk(hub, between):
        stream = hub.open("call", 48000, settings={"speech_pad_ms": 80}, want=EVERYTHING)
        stream.feed(scene(48000, ("-", 0.5), ("t", 6)))
        assert len(stream.snapshot()) > protocol.MAX_MESSAGE
        between(stream)
        return stream.finish()

    with Pipeline.load(path).hub() as hub, server.client() as client:
        assert_same(found := talk(client, lambda stream: kill(server, stream)), talk(hub, id))
    assert [event.type for event in found.events].count("warning") == 1  # of the denoiser's band


def test_settings_as_long_as_ten_thousand_phrases_travel_alone_and_beside_a_snapshot(server, path):
    def labels(size):
        return {"whistle.labels": [str(n).ljust(size // 81, "x") for n in range(81)]}

    def talk(hub):
        first = hub.open("first", 8000, settings=labels(990_000))
        first.configure(labels(500_000))
        first.run(AUDIO[:8000])
        second = hub.open("second", snapshot=first.snapshot(), settings=labels(990_000))
        second.feed(AUDIO[8000:])
        return second.finish()

    with Pipeline.load(path).hub() as hub, server.client() as client:
        assert_same(talk(client), talk(hub))
        assert protocol.checked_settings({"phrases": ["nineteen" * 12] * 10_000})
        with pytest.raises(StreamError, match=r"are 1,000,\d+ bytes .* takes 1,000,000") as caught:
            client.open("more", settings=labels(1_000_000))
    assert caught.value.code == "settings"


@pytest.mark.parametrize("ending", ["abort", "finish"])
def test_a_stream_can_be_ended_while_another_thread_waits_in_run(server, ending):
    with ThreadPoolExecutor(3) as pool, server.client(worker_timeout=PATIENCE) as client:
        stream = client.open("call", 8000)
        pid = server.workers()[stream.worker].load.pid
        os.kill(pid, signal.SIGSTOP)
        try:
            running = pool.submit(stream.run, AUDIO[:800])
            wait_until(lambda: stream.offset)
            stream.feed(AUDIO)
            ended = pool.submit(getattr(stream, ending))
            wait_until(lambda: pool.submit(stream.feed, b"").exception())  # It has ended.
        finally:
            os.kill(pid, signal.SIGCONT)
        while not ended.done():
            assert client.poll(0.001) == {}
        assert running.exception().code == "finished"
        assert ending == "abort" or ended.result().final
        assert client.open("call").finish().final


def test_what_is_not_wanted_is_not_sent(server, path, monkeypatch):
    sizes, decode = [], protocol.decode

    def measuring(data, expected):
        sizes.append(len(data) if expected is protocol.FROM_WORKER else 0)
        return decode(data, expected)

    monkeypatch.setattr(protocol, "decode", measuring)
    with server.client() as client:
        stream = client.open("call", 8000, want=["events"])
        stream.feed(AUDIO[:1000])
        result = Gathered(client).finish(stream)
    assert (result.scores.size, result.audio.size, result.others) == (0, 0, None)
    assert sum(sizes) < 1000
