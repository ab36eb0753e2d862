"""What a hub and a client both do, tested on each."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import data, pipelines
from support.network import PATIENCE, Gathered, Server
from support.pipelines import assert_same, bursts, streamed, tiny
from voxloom.stream import (
    AsyncClient,
    AudioError,
    Client,
    Event,
    Hub,
    HubLike,
    Stream,
    StreamError,
    StreamLike,
)
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.net.client.asynchronous import AsyncStream
from voxloom.stream.net.client.blocking import RemoteStream
from voxloom.stream.results import joined

SLOTS = 64


@pytest.fixture(scope="module")
def server():
    with Server("--workers=1", f"--slots={SLOTS}", models=["tiny", "silero-vad", "dtln"]) as server:
        yield server


@pytest.fixture(params=["hub", "client"])
def make(request):
    """Makes a hub or a client, of a model."""
    if request.param == "client":
        return request.getfixturevalue("server").client

    def hub(model=None, **options):
        return (pipelines.from_catalogue(model) if model else tiny()).hub(SLOTS, **options)

    return hub


def refusal(call, *arguments, **options):
    with pytest.raises(StreamError) as caught:
        call(*arguments, **options)
    return caught.value.code


def by_batches(hub, count):
    """The whole results of so many streams that have been finished, through `poll_batches`."""
    parts, ended = {}, 0
    while ended < count:
        batches = hub.poll_batches(PATIENCE)
        assert batches
        for batch in batches:
            assert len(set(batch.ids)) == len(batch.ids) == len(batch.frames) == len(batch.samples)
            assert batch.frames.sum() == len(batch.scores)
            assert batch.samples.sum() == (0 if batch.audio is None else len(batch.audio))
            ended += len(batch.ended)
            for id, result in batch.results():
                parts.setdefault(id, []).append(result)
    return {id: joined(own) for id, own in parts.items()}


@pytest.mark.parametrize(
    ("interface", "kinds"),
    [(HubLike, [Hub, Client, AsyncClient]), (StreamLike, [Stream, RemoteStream, AsyncStream])],
)
def test_the_calls_take_the_same_arguments(interface, kinds):
    def parameters(function):
        return [(x.name, x.default) for x in inspect.signature(function).parameters.values()]

    for name, call in inspect.getmembers(interface, inspect.isfunction):
        for kind in [] if name.startswith("_") else kinds:
            assert parameters(getattr(kind, name)) == parameters(call)


@pytest.mark.parametrize("model", ["silero-vad", "dtln"])
@pytest.mark.parametrize("rate", [16_000, 8000, 44_100])
def test_results_are_those_of_score(make, model, rate):
    audio = (data.speech()[:100_000] * 32767).astype(np.int16)
    expected = pipelines.from_catalogue(model).score(audio, rate)
    with make(model) as hub:
        assert_same(streamed(hub, audio.tobytes(), [321, 0, 1, 90_001], rate=rate), expected)


@pytest.mark.parametrize("encoding", ["s16le", "f32le", "mulaw"])
def test_arrays_and_bytes_mix_and_are_copied(make, encoding):
    random = np.random.default_rng(0)
    floats, shorts = random.normal(0, 0.1, 40_000).astype(np.float32), bursts(1)
    raw = floats[:300].tobytes() if encoding == "f32le" else random.bytes(1200)
    decoded = ENCODINGS[encoding].decode(raw)
    whole = np.concatenate([floats, decoded, shorts / 32768, floats[:5], [0.5], decoded] * 2)
    with make() as hub:
        stream = hub.open(("any", "id"), encoding=encoding)
        for _ in range(2):
            packets = [floats.copy(), raw[:7], bytearray(raw[7:]), shorts.copy()]
            for packet in *packets, floats[:5, None], [0.5], memoryview(raw):
                stream.feed(packet)
            packets[0][:] = packets[2][0] = packets[3][:] = 1
        for wrong in np.zeros((9, 2)), np.zeros(9, np.int64), "text":
            with pytest.raises(AudioError):
                stream.feed(wrong)
        assert_same(stream.finish(), tiny().score(whole, 8000))
        hub.open("next").feed(raw)  # in its place
    assert (stream.id, stream.rate) == (("any", "id"), 8000)
    assert stream.offset == len(whole) * ENCODINGS[encoding].width


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize(("encoding", "form"), [("s16le", np.array), ("f32le", bytes)])
def test_floats_at_int16_scale_fail_their_stream(make, many, encoding, form):
    loud = form(bursts(1).astype(np.float32))
    with make() as hub:
        stream = hub.open("a", encoding=encoding)
        hub.feed_many(["a"], loud) if many else stream.feed(loud)
        assert "int16 scale" in stream.finish().error


def test_half_a_sample_at_the_end_gives_a_warning_event(make):
    with make() as hub:
        *events, last = streamed(hub, bursts(1).tobytes() + b"\0", [999]).events
    assert events == tiny().score(bursts(1), 8000).events
    assert last == Event("warning", 1.0, text="the audio ends in the middle of a sample")


def test_the_usual_rates_are_free_whatever_odd_ones_are_held():
    with tiny().hub() as hub:
        for rate in range(8001, 8065):
            hub.open(rate, rate)
        with pytest.raises(StreamError, match="64 unusual rates are in use"):
            hub.open("odd", 9001)
        for rate in 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 96000, 192000, 8064:
            assert streamed(hub, bursts(0.1, rate), [1000], rate=rate).error is None


def test_an_array_cannot_follow_part_of_a_sample(make):
    with make() as hub:
        stream = hub.open("a")
        stream.feed(b"\0")
        for samples in np.zeros(4), np.zeros(4, np.int16):
            with pytest.raises(AudioError, match="part way"):
                stream.feed(samples)
            with pytest.raises(AudioError, match="part way"):
                hub.feed_many(["a"], samples)
        assert stream.offset == 1


@pytest.mark.parametrize("model", [None, "dtln"])
@pytest.mark.parametrize("encodings", [["s16le"], ["s16le", "f32le", "mulaw"]])
def test_the_array_calls_give_what_score_does(make, model, encodings):
    random, ids = np.random.default_rng(len(encodings)), ["a", 1, (2, 3), "d", 4.5]
    clips = {id: bursts(3, seed=seed) for seed, id in enumerate(ids)}
    with make(model) as hub:
        streams = [hub.open(id, 8000, random.choice(encodings)) for id in ids]
        hub.feed_many(ids, np.stack([clip[:800] for clip in clips.values()]))
        hub.feed_many([], b"")
        fed = dict.fromkeys(ids, 800)
        for turn in range(30):
            some = [ids[i] for i in random.permutation(5)[: random.integers(1, 6)]]
            sizes = random.choice([0, 1, 160, 777], len(some)).tolist()
            audio = np.concatenate(
                [clips[x][fed[x] :][:n] for x, n in zip(some, sizes, strict=True)]
            )
            if turn % 3 == 0 and encodings == ["s16le"]:
                hub.feed_many(some, audio.tobytes(), np.array(sizes) * 2)
            else:
                hub.feed_many(some, audio if turn % 2 else audio / 32768, sizes)
            fed |= {id: fed[id] + size for id, size in zip(some, sizes, strict=True)}
        for stream in streams:
            assert stream.offset == fed[stream.id] * ENCODINGS[stream.encoding].width
            stream.finish(wait=False)
        results = by_batches(hub, len(ids))
        assert hub.open("a").offset == 0  # its id is free again
    pipeline = pipelines.from_catalogue(model) if model else tiny()
    for id, clip in clips.items():
        assert_same(results[id], pipeline.score(clip[: fed[id]], 8000))


def test_feed_many_feeds_all_or_none(make):
    with make(buffer_seconds=1) as hub:
        a, full, ended = (hub.open(id) for id in ("a", "full", "ended"))
        full.feed(bursts(2))
        ended.finish(wait=False)
        for other, code in ("full", "overflow"), ("ended", "finished"), ("absent", "unknown"):
            assert refusal(hub.feed_many, ["a", other], bytes(4), timeout=0) == code
        with pytest.raises(ValueError, match="more than once"):
            hub.feed_many(["a", "a"], bytes(4))
        with pytest.raises(ValueError, match="add up"):
            hub.feed_many(["a"], bytes(4), [2])
        assert (a.offset, full.offset) == (0, 32_000)
    assert refusal(hub.feed_many, ["a"], bytes(4)) == "closed"


def test_run_takes_one_streams_news_and_leaves_the_others(make):
    audio = bursts(2)
    expected = tiny().score(audio, 8000)
    with make(buffer_seconds=2) as hub:
        a, b = hub.open("a"), hub.open("b")
        hub.feed_many(["a", "b"], np.stack([audio[:4000]] * 2))
        parts = [a.run(audio[4000:]), a.run(b"")]
        assert [len(part.scores) for part in parts] == [200, 0]
        assert_same(joined([*parts, a.finish()]), expected)
        b.feed(audio[4000:])
        b.finish(wait=False)
        assert_same(by_batches(hub, 1)["b"], expected)
        assert "NaN" in hub.open("c").run(np.float32([0] * 400 + [np.nan] * 80)).error


def test_a_snapshot_resumes_and_its_results_still_come(make):
    audio = bursts(3).tobytes()
    with make() as hub:
        first, news = hub.open("first"), Gathered(hub)
        first.feed(audio[:9001])
        saved = first.snapshot()
        news.until(lambda: news.frames("first") == 56)
        second = hub.open("second", snapshot=saved)
        second.feed(audio[second.offset :])
        assert_same(joined([*news.parts["first"], second.finish()]), tiny().score(bursts(3), 8000))
        assert refusal(hub.open, "x", snapshot=saved[:-1] + b"?") == "snapshot"
    with make("dtln") as hub:
        assert refusal(hub.open, "x", snapshot=saved) == "snapshot"


def test_refusals(make):
    with make() as hub:
        stream = hub.open("a")
        assert hub.slots == SLOTS
        assert refusal(hub.open, "a") == "duplicate"
        assert refusal(hub.open, "b", rate=7) == refusal(hub.open, "b", rate=8000.5) == "rate"
        assert refusal(hub.open, "b", encoding="opus") == "encoding"
        assert stream.finish().final
        assert refusal(stream.feed, b"..") == refusal(stream.run, b"..") == "finished"
        assert refusal(stream.snapshot) == refusal(stream.finish) == "finished"
        stream = hub.open("a")
    assert refusal(stream.feed, b"") == refusal(hub.open, "b") == "closed"
    assert (hub.poll(None), hub.poll_batches(None)) == ({}, [])


def test_a_failed_stream_says_so_and_leaves_the_others(make):
    with make() as hub:
        good, bad, news = hub.open("good"), hub.open("bad"), Gathered(hub)
        good.feed(bursts(2))
        bad.feed(np.full(800, np.nan))
        news.until(lambda: any(result.error for result in news.parts.get("bad", [])))
        bad.feed(bursts(1))
        hub.feed_many(["bad"], bursts(1))
        assert (refusal(bad.snapshot), bad.offset) == ("failed", 33_600)
        result = bad.finish()
        assert result.final
        assert "NaN" in result.error
        assert_same(news.finish(good), tiny().score(bursts(2), 8000))


def test_feed_waits_at_the_buffers_limit_and_takes_nothing(make):
    with make(buffer_seconds=2) as hub:
        stream, news, audio = hub.open("a"), Gathered(hub), bursts(3)
        stream.feed(audio[:16_000])
        assert refusal(stream.feed, audio[16_000:], timeout=0.05) == "overflow"
        with ThreadPoolExecutor() as pool:
            feeding = pool.submit(stream.feed, audio[16_000:], timeout=PATIENCE)
            news.until(feeding.done)
        assert_same(news.finish(stream), tiny().score(audio, 8000))


def test_threads_share_it_and_closing_wakes_a_poll(make):
    def call(seed):
        stream, audio = hub.open(seed), bursts(2, seed=seed)
        for packet in np.split(audio, 50):
            stream.feed(packet)
        assert_same(stream.finish(), tiny().score(audio, 8000))

    with ThreadPoolExecutor(9) as pool:
        with make() as hub:
            list(pool.map(call, range(16)))
            waiting = pool.submit(hub.poll, None)
        assert waiting.result(PATIENCE) == {}


def test_streams_that_have_finished_make_way_and_keep_their_results(make):
    with make() as hub:
        for n in range(SLOTS + 10):
            stream = hub.open(n)
            stream.feed(bursts(0.7))
            stream.finish(wait=False)
        assert refusal(hub.open, 0) == "duplicate"
        results = by_batches(hub, SLOTS + 10)
    for result in results.values():
        assert_same(result, tiny().score(bursts(0.7), 8000))


def test_abort_frees_the_id_and_the_slot_and_drops_what_was_unread(make):
    audio = bursts(1)
    with make() as hub:
        for ending in [False, True] * SLOTS:
            stream = hub.open("call", timeout=PATIENCE)
            stream.feed(audio)
            if ending:
                stream.finish(wait=False)
            stream.abort()
        again = hub.open("call", timeout=PATIENCE)
        stream.abort()
        assert refusal(stream.feed, b"") == "finished"
        assert hub.poll() == {}
        again.feed(audio)
        assert_same(again.finish(), tiny().score(audio, 8000))


def test_settings_and_wants_that_cannot_be_are_refused(make):
    with make() as hub:
        assert refusal(hub.open, "call", settings={"threshold": 2}) == "settings"
        assert refusal(hub.open, "call", settings={"threshold": object()}) == "settings"
        assert refusal(hub.open, "call", want=["words"]) == "want"
        stream = hub.open("call")
        assert refusal(stream.configure, {"treshold": 0.2}) == "settings"
        before = stream.snapshot()
        stream.configure({"min_speech_duration_ms": 900})
        saved = stream.snapshot()
        for id, snapshot, count in ("before", before, 2), ("after", saved, 0):
            assert len(hub.open(id, snapshot=snapshot).run(bursts(1.2)).events) == count
