import gc
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import data, sherpa
from support.pipelines import TINY, assert_same, bursts, from_catalogue, streamed, tiny, tiny_table
from voxloom.stream import AudioError, Pipeline, StreamError, snapshots
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.results import joined

_SPECTRA = {"type": "stft", "size": 16, "hop": 8, "scale": 0.5}
TABLES = {
    "speech": tiny_table(),
    "audio": {
        "frontend": _SPECTRA | {"size": 64, "hop": 24, "splice": [0, 2]},
        "decoder": {"type": "audio"},
    },
    "look-ahead": {
        "frontend": _SPECTRA | {"center": True, "edge": "reflect", "deltas": 1, "stack": 3}
    },
    "keywords": {
        "frontend": _SPECTRA,
        "decoder": {"type": "keywords", "threshold": 0.2, "smoothing_ms": 5, "refractory_ms": 9},
    },
    "ctc": {"frontend": _SPECTRA, "decoder": {"type": "ctc"}},
    "mean": {"frontend": _SPECTRA, "decoder": {"type": "labels", "over": "mean", "top": 3}},
    "last": {"frontend": _SPECTRA, "decoder": {"type": "labels", "over": "last"}},
}


def refusal(call, *args, **options):
    with pytest.raises(StreamError) as caught:
        call(*args, **options)
    return caught.value.code


@pytest.mark.parametrize("name", TABLES)
def test_a_stream_depends_on_nothing_but_its_audio(name):
    """Streams of all kinds come and go, in random packets, and move to new slots by snapshot."""
    pipeline = Pipeline.from_settings({"rates": [8000]} | TABLES[name], TINY.parent)
    random = np.random.default_rng(len(name))
    live, done, events = {}, 0, 0
    with pipeline.hub(7) as hub:
        for turn in range(100_000):
            if len(live) < 6 and random.random() < 0.2:
                rate, encoding = (
                    random.choice([8000, 8000, 6000, 11025]),
                    random.choice([*ENCODINGS]),
                )
                clip = bursts(random.choice([0, 0.001, 0.4, 0.9]), rate, turn)
                audio = (clip / np.float32(32768) if encoding == "f32le" else clip).tobytes()
                live[turn] = hub.open(turn, rate, encoding), audio, []
            for key, (stream, audio, results) in list(live.items()):
                size, move = random.choice([0, 1, 3, 160, 160, 721, 5000]), random.random() < 0.1
                if stream._finished:
                    continue
                stream.feed(audio[stream.offset :][:size])
                if stream.offset == len(audio):
                    results += filter(None, [stream.finish(wait=random.random() < 0.5)])
                elif move:
                    saved = stream.snapshot()
                    for other, result in hub.poll().items():
                        live[other][2].append(result)
                    stream.finish()
                    live[key] = hub.open(key, snapshot=saved), audio, results
            for key, result in (hub.poll() if random.random() < 0.7 else {}).items():
                live[key][2].append(result)
            for key in [key for key, (*_, got) in live.items() if got and got[-1].final]:
                stream, audio, results = live.pop(key)
                expected = pipeline.score(ENCODINGS[stream.encoding].decode(audio), stream.rate)
                assert_same(joined(results), expected)
                assert expected.error is None
                done, events = done + 1, events + len(expected.events)
            if done >= 25:
                break
    assert done >= 25
    assert events or name in ("audio", "look-ahead")


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_silero_gives_the_same_bits_for_any_chunks(rate):
    pipeline, clip = from_catalogue("silero-vad"), data.speech()[:45000]
    pcm = (clip * 32768).astype("<i2")
    expected = pipeline.score(clip, rate)
    assert_same(pipeline.score(pcm, rate), expected)
    with pipeline.hub(3) as hub:
        for sizes in [160], [0, 1, 720], [20805]:
            assert_same(streamed(hub, clip, sizes, rate=rate), expected)
        assert_same(streamed(hub, pcm.tobytes(), [1, 333, 1441], rate=rate), expected)


def test_arrays_and_bytes_can_be_mixed_and_are_copied():
    clip = bursts(1)
    with tiny().hub(1) as hub:
        stream = hub.open("a")
        for piece in clip[:1000].copy(), clip[1000:2000] / 32768:
            stream.feed(piece)
            piece[:] = 1
        packet = bytearray(clip[2000:3000].tobytes())
        stream.feed(packet[:-1])
        with pytest.raises(AudioError, match="part way"):
            stream.feed(clip)
        stream.feed(memoryview(packet)[-1:])
        packet[-1] = 99
        for wrong in clip.astype(np.int32), np.zeros((4, 2)), "text":
            with pytest.raises(AudioError):
                stream.feed(wrong)
        stream.feed(clip[3000:, None])
        assert_same(stream.finish(), tiny().score(clip, 8000))


@pytest.mark.parametrize("rate", [8000, 11025])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e38])
def test_a_bad_value_fails_only_its_stream(bad, rate):
    clips = [bursts(1, rate, seed) / np.float32(32768) for seed in range(8)]
    clips[3][int(0.6 * rate)] = bad
    with tiny().hub(8) as hub:
        streams, results = [hub.open(i, rate) for i in range(8)], [[] for _ in clips]
        for at in range(0, rate, 1000):
            for stream, clip in zip(streams, clips, strict=True):
                stream.feed(clip[at : at + 1000])
            for i, result in hub.poll().items():
                results[i].append(result)
        assert "NaN" in results[3][-1].error
        assert [event.type for event in joined(results[3]).events] == ["speech_start", "speech"]
        assert refusal(streams[3].snapshot) == "failed"
        for i, stream in enumerate(streams):
            result = joined([*results[i], stream.finish()])
            assert_same(result, tiny().score(clips[i], rate))
            assert (result.error is None) == (i != 3)
            assert np.isfinite(result.scores).all()
        for i in range(7):
            hub.open(i)
        assert_same(streamed(hub, clips[0], [999], rate=rate), tiny().score(clips[0], rate))


def test_denormals_are_flushed_and_the_callers_flags_kept():
    with tiny().hub(1) as hub:
        stream = hub.open("a")
        stream.feed(bursts(1))
        stream.feed(np.zeros(60 * 8000, np.float32))
        stream.feed(np.full(8000, 1e-40, np.float32))
        state = snapshots.decode(stream.snapshot()).arrays["engine.network0/level"]
    assert state == bytes(4)
    assert np.float32(1e-40) * np.float32(2) > np.float32(1e-40)


def test_streams_share_weights_and_start_no_threads():
    pipeline, threads = from_catalogue("silero-vad"), threading.active_count()
    with pipeline.hub(300) as hub:
        for i in range(100):  # enough for the turn's working memory to reach its full size
            hub.open(i).feed(np.zeros(512))
        hub.poll()
        tracemalloc.start()
        for i in range(100, 300):
            hub.open(i).feed(np.zeros(512))
        assert len(hub.poll()) == 200
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert held < 200 * 2000
        assert threading.active_count() == threads


@pytest.mark.parametrize("limit", [2**31, 2**32])
@pytest.mark.parametrize("rate", [8000, 48000])
def test_times_stay_exact_on_a_very_long_stream(limit, rate):
    seconds, clip = limit // 8000 - 1, bursts(3, rate)
    with tiny().hub(2) as hub:
        young = hub.open("young", rate)
        young.feed(np.zeros(rate // 10))
        saved = snapshots.decode(young.snapshot())
        paces = {"taken": rate, "resampler.seen": rate, "framer.seen": 8000, "rows": 100}
        for name in paces.keys() & saved.arrays.keys():
            count = np.frombuffer(saved.arrays[name], np.int64) + seconds * paces[name]
            saved.arrays[name] = count.tobytes()
        old = hub.open("old", snapshot=snapshots.encode(saved))
        assert old.offset == young.offset + 2 * seconds * rate
        hub.poll()
        young.feed(clip)
        old.feed(clip)
        early, late = young.finish(), old.finish()
    assert late.scores.tobytes() == early.scores.tobytes()
    assert len(early.events) == 6
    for a, b in zip(early.events, late.events, strict=True):
        assert b.start == (round(a.start * 8000) + seconds * 8000) / 8000


def test_speech_at_hang_up_is_closed_and_delivered():
    with tiny().hub(1) as hub:
        stream = hub.open("a", 44100)
        stream.feed(bursts(0.7, 44100)[:30001])
        assert [event.type for event in hub.poll()["a"].events] == ["speech_start"]
        assert stream.finish(wait=False) is None
        assert refusal(hub.open, "a") == "duplicate"
        hub.open("b")  # the slot is free, although the result has not been fetched
        result = hub.poll()["a"]
        assert (result.final, result.events[0].end) == (True, 30001 / 44100)
        assert hub.poll() == {}


def test_refusals_have_codes():
    with tiny().hub(1, buffer_seconds=1) as hub:
        assert refusal(hub.open, "a", rate=0) == refusal(hub.open, "a", rate=8000.5) == "rate"
        assert refusal(hub.open, "a", encoding="opus") == "encoding"
        stream = hub.open("a")
        assert refusal(hub.open, "a") == "duplicate"
        assert refusal(hub.open, "b") == refusal(hub.open, "b", timeout=0.01) == "full"
        assert refusal(hub.open, "b", timeout=None, wait=False, live=True) == "full"
        stream.feed(bursts(2))  # an empty buffer takes a packet of any length
        assert refusal(stream.feed, b"ab", timeout=0) == "overflow"
        assert_same(stream.finish(), tiny().score(bursts(2), 8000))
        assert refusal(stream.feed, b"") == refusal(stream.finish) == "finished"
        stream = hub.open("a")
    assert refusal(stream.feed, b"") == refusal(hub.open, "c") == "closed"
    assert hub.poll(None) == {}


def test_a_long_feed_takes_turns_and_finish_keeps_others_news():
    with tiny().hub(3) as hub:
        long, live, other = (hub.open(name) for name in ("long", "live", "other"))
        long.feed(bursts(120))
        live.feed(np.zeros(80))
        other.feed(np.zeros(800))
        assert len(other.finish().scores) == 10
        news = hub.poll()
        assert news.keys() == {"long", "live"}
        assert len(news["long"].scores) < 1000
        results = [news["long"]]
        while news := hub.poll():
            results.append(news["long"])
        assert len(joined(results).scores) == 12000


def test_threads_feed_while_another_polls():
    clips = [bursts(1.5, seed=seed) for seed in range(8)]
    results = [[] for _ in clips]

    def call(i):
        stream = hub.open(i, timeout=None)
        for at in range(0, len(clips[i]), 160):
            stream.feed(clips[i][at : at + 160], timeout=None)
        stream.finish(wait=False)

    with ThreadPoolExecutor(6) as pool, tiny().hub(3, buffer_seconds=0.1) as hub:
        calls = [pool.submit(call, i) for i in range(len(clips))]
        while not all(own and own[-1].final for own in results):
            news = hub.poll(60)
            assert news, [each.exception(0) for each in calls]
            for i, result in news.items():
                results[i].append(result)
        waiting = pool.submit(hub.poll, None)
    assert waiting.result() == {}
    for own, clip in zip(results, clips, strict=True):
        assert_same(joined(own), tiny().score(clip, 8000))


def test_memory_is_flat_over_an_hour_of_speech_and_many_streams():
    minute = np.tile(bursts(0.7)[2000:5200], 150)

    def work(minutes, streams):
        for _ in range(minutes):
            talker.feed(minute)
            while hub.poll():
                pass
        for i in range(streams):
            stream = hub.open(object(), 8000 + i % 2 * 8000)
            stream.feed(minute[:200])
            stream.finish()
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 names that NumPy makes for one lookup
        return tracemalloc.get_traced_memory()[0]

    with tiny().hub(2) as hub:
        talker = hub.open("talker")
        tracemalloc.start()
        before, after = work(2, 100), work(58, 600)
        tracemalloc.stop()
        assert after - before < 30_000
        assert talker.finish().events[0].end == 3600


def test_scoring_frees_its_buffers_without_the_collector():
    pipeline, audio = tiny(), np.tile(bursts(0.7), 20)
    pipeline.score(audio, 48000)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            pipeline.score(audio, 48000)
        assert tracemalloc.get_traced_memory()[0] < audio.nbytes // 4
    finally:
        tracemalloc.stop()
        gc.enable()


def test_the_array_calls_do_no_python_work_for_each_stream():
    def calls(streams):
        seen = []
        with tiny().hub(streams) as hub:
            ids = [hub.open(i, 8000, ["mulaw", "alaw"][i % 2]).id for i in range(streams)]
            for profile in None, lambda *event: seen.append(event[1]):
                sys.setprofile(profile)
                hub.feed_many(ids, b"\xff" * 200 * streams)
                (batch,) = hub.poll_batches()
                sys.setprofile(None)
        assert batch.frames.min() > 0
        return len(seen)

    assert calls(1000) < calls(10) + 50


def test_batches_that_are_ready_do_not_wait_for_another_streams_backlog():
    with tiny().hub(2) as hub:
        call, file = hub.open("call", 8000), hub.open("file", 8000, want=["events"])
        call.feed(bursts(1))
        call.snapshot()  # This runs its audio, and leaves the results for a poll.
        file.feed(bytes(16000 * 60))
        file.finish(wait=False)
        assert [id for batch in hub.poll_batches() for id, _ in batch.results()] == ["call"]


def test_damaged_and_foreign_snapshots_are_refused():
    with tiny().hub(2) as hub:
        stream = hub.open("a")
        stream.feed(bursts(0.5))
        saved = stream.snapshot()
        for at in range(len(saved)):
            flipped = saved[:at] + bytes([saved[at] ^ 4]) + saved[at + 1 :]
            for damaged in flipped, saved[:at]:
                assert refusal(hub.open, "b", snapshot=damaged) == "snapshot"
        assert refusal(hub.open, "b", 16000, snapshot=saved) == "snapshot"
        short = snapshots.decode(saved)
        short.arrays["rows"] = b"1"
        assert refusal(hub.open, "b", snapshot=snapshots.encode(short)) == "snapshot"
        assert hub.open("b", snapshot=saved).offset == 8000
    with Pipeline.load(TINY, {"decoder.threshold": 0.6}).hub(1) as hub:
        assert refusal(hub.open, "b", snapshot=saved) == "snapshot"


def test_a_snapshot_follows_the_weights_and_not_their_name(tmp_path):
    model, saved = (TINY.with_suffix(end).read_bytes() for end in (".onnx", ".snapshot"))
    (tmp_path / "same.onnx").write_bytes(model)
    (tmp_path / "other.onnx").write_bytes(
        model.replace(*np.float32([[60], [61]]).view("V4")[:, 0].tolist())
    )
    same, other = (
        Pipeline.load(TINY, {"network.path": str(tmp_path / name)})
        for name in ("same.onnx", "other.onnx")
    )
    assert same.hub(1).open("a", snapshot=saved).rate == 11025
    assert refusal(other.hub(1).open, "a", snapshot=saved) == "snapshot"


@pytest.mark.parametrize(
    ("file", "rate", "offset"), [("tiny", 11025, 12001), ("tiny-44100", 44100, 48001)]
)
def test_a_version_1_snapshot_resumes(file, rate, offset):
    time = np.arange(2 * rate) / (rate // 11025)
    clip = (8000 * np.sin(time * 0.3) * (time > 2000)).astype("<i2")
    with tiny().hub(1) as hub:
        stream = hub.open("a", snapshot=TINY.with_name(f"{file}.snapshot").read_bytes())
        assert (stream.rate, stream.encoding, stream.offset) == (rate, "s16le", offset)
        stream.feed(clip.tobytes()[offset:])
        result, whole = stream.finish(), tiny().score(clip, rate)
    assert result.events == whole.events[1:]
    np.testing.assert_allclose(result.scores, whole.scores[53:], atol=1e-4)


def test_files_of_a_slow_decoder_share_a_step_a_whole_chunk_each(tmp_path):
    pipeline = Pipeline.load(f"sherpa:{sherpa.write(tmp_path, 'zipformer2')}")
    with pipeline.hub(16) as hub:
        for id in range(16):
            hub.open(id, 16_000).feed(np.zeros(48_000, np.int16))
        assert [len(result.scores) for result in hub.poll().values()] == [1] * 16
