"""A transducer's search."""

import functools
import itertools
from collections import defaultdict

import msgspec
import numpy as np
import pytest
import soundfile
from scipy.special import softmax

from support import data, transducers
from support.pipelines import streamed
from support.transducers import audio_of
from voxloom.stream import ManifestError, Pipeline, StreamError
from voxloom.stream.decoders.base import Rows
from voxloom.stream.results import joined

LABELS = ["_", "▁a", "▁b"]
TABLE = np.random.default_rng(0).normal(0, 1, (3, 3))
WIDE = {"beam": 128, "margin": 100, "token_bonus": 0, "endpoint_ms": None}


def transcripts(events):
    return [event for event in events if event.type == "transcript"]


def text_of(events):
    return " ".join(event.text for event in transcripts(events))


def chances_of_texts(scores, symbols):
    """Add up every alignment. A frame ends with a blank, or with its last token."""
    paths = {(): 1.0}
    for frame in scores:
        left = defaultdict(float)
        for _ in range(symbols):
            longer = defaultdict(float)
            for tokens, chance in paths.items():
                blank, *others = softmax(frame + TABLE[tokens[-1] if tokens else 0])
                left[tokens] += chance * blank
                for token, own in enumerate(others, 1):
                    longer[(*tokens, token)] += chance * own
            paths = longer
        paths = {x: left.get(x, 0) + paths.get(x, 0) for x in {*left, *paths}}
    return {" ".join("_ab"[token] for token in x): chance for x, chance in paths.items()}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return functools.partial(transducers.load, tmp_path_factory.mktemp("model"), LABELS, TABLE)


@pytest.fixture(scope="module")
def trained():
    return Pipeline.load(f"sherpa:{data.shared('models/zipformer')}")


def babble(seed, frames):
    """Scores of doubtful speech, with a pause every few seconds."""
    scores = np.random.default_rng(seed).normal(0, 2, (frames, 3))
    return audio_of(scores + np.outer(np.arange(frames) % 90 > 60, [12, 0, 0]))


@pytest.mark.parametrize(("symbols", "frames"), [(1, 5), (2, 2)])
def test_alternatives_have_the_chances_of_all_their_alignments(load, symbols, frames):
    pipeline, random = load(symbols=symbols, alternatives=5, **WIDE), np.random.default_rng(1)
    for _ in range(25):
        scores = random.normal(0, 1.5, (frames, 3)) - [1, 0, 0]
        chances = chances_of_texts(scores, symbols)
        best = sorted(chances, key=chances.get, reverse=True)[:5]
        if best[0]:
            (event,) = transcripts(pipeline.score(audio_of(scores), 8000).events)
            assert [x.text for x in event.alternatives] == best
            assert event.alternatives[0].words == event.words
            found = [x.confidence for x in event.alternatives]
            assert found == pytest.approx([chances[x] for x in best], rel=1e-3)


def test_a_close_call_between_a_word_and_none_goes_to_the_word(load):
    audio = audio_of(np.array([[0.2, 0, -9]]) - TABLE[0])
    assert text_of(load().score(audio, 8000).events) == "a"
    assert text_of(load(token_bonus=0).score(audio, 8000).events) == ""


@pytest.mark.parametrize("symbols", [1, 3])
def test_a_beam_of_one_is_the_greedy_search(load, symbols):
    scores, last, expected = np.random.default_rng(2).normal(0, 1, (200, 3)), 0, []
    for number, frame in enumerate(scores):
        for _ in range(symbols):
            chances = softmax(frame + TABLE[last])
            if not (token := chances.argmax()):
                break
            expected.append(("_ab"[last := token], number * transducers.SECONDS, chances.max()))
    pipeline = load(symbols=symbols, beam=1, delay_ms=0, max_utterance_s=1, endpoint_ms=80)
    events = transcripts(pipeline.score(audio_of(scores), 8000).events)
    found = [(x.text, x.start, x.confidence) for event in events for x in event.words]
    assert len(events) > 5
    assert found == [pytest.approx(each, abs=1e-4) for each in expected]


@pytest.mark.parametrize("own", [{}, {"hotwords": ["a b b"]}, {"keywords": ["b a", "a a a"]}])
def test_results_depend_on_no_chunking_batch_or_snapshot(load, own):
    pipeline, calls = load(alternatives=3, **own), [babble(seed, 200) for seed in range(3)]
    whole = [pipeline.score(audio, 8000).events for audio in calls]
    assert all(len(events) > 5 for events in whole)
    results, cuts = defaultdict(list), np.sort(np.random.default_rng(3).choice(64000, 25))
    with pipeline.hub(3) as first, pipeline.hub(5) as second:
        assert streamed(first, calls[0], [77, 1000]).events == whole[0]
        saved = [None] * 3
        for hub, *pieces in zip(
            itertools.cycle([first, second]), *(np.split(x, cuts) for x in calls), strict=False
        ):
            streams = [hub.open(n, snapshot=saved[n]) for n in range(3)]
            for stream, piece in zip(streams, pieces, strict=True):
                stream.feed(piece)
            while found := hub.poll():
                for n, result in found.items():
                    results[n].append(result)
            saved = [stream.snapshot() for stream in streams]
            for stream in streams:
                stream.abort()
        for n in range(3):
            results[n].append(first.open(n, snapshot=saved[n]).finish())
    assert [joined(results[n]).events for n in range(3)] == whole


@pytest.mark.parametrize("own", [{}, {"keywords": ["b a"]}])
def test_the_state_stays_small_through_speech_with_no_pause(load, own):
    scores, sizes = np.random.default_rng(4).normal(0, 2, (3000, 3)), []
    with load(max_utterance_s=4, **own).hub(1) as hub:
        call = hub.open("call")
        for piece in np.split(audio_of(scores), 100):
            call.run(piece)
            sizes.append(len(call.snapshot()))
    assert max(sizes[50:]) < 1.2 * max(sizes[:20])


def test_times_are_exact_after_a_month(load):
    stage, days = load().stage_at(8000), 30 * 86400
    rows, found = babble(5, 100).reshape(100, -1), []
    for first in 25, (days + 1) * 25:
        decoder = stage.decoder.create(stage.layout, 1)
        decoder.open(0, None)
        state = msgspec.msgpack.decode(decoder.save(0)) | {"began": first, "frames": first}
        decoder.open(0, msgspec.msgpack.encode(state))
        decoder.decode(own := Rows.of(0, first, 320 * (first + 100), rows))
        found.append([x.start for event in transcripts(own.events[0]) for x in event.words])
    assert len(found[0]) > 10
    assert found[1] == pytest.approx([time + days for time in found[0]], abs=1e-8, rel=0)


@pytest.mark.parametrize(("symbols", "most"), [(1, 1), (3, 20)])
def test_words_start_before_their_tokens_and_stay_in_order(load, symbols, most):
    pipelines = (load(symbols=symbols, max_utterance_s=most, delay_ms=x) for x in (200, 0))
    results = (transcripts(pipeline.score(babble(6, 300), 8000).events) for pipeline in pipelines)
    words = [[x for event in events for x in event.words] for events in results]
    assert max(late.start - x.start for x, late in zip(*words, strict=True)) == pytest.approx(0.2)
    assert all(0 <= x.start < x.end for x in words[0])
    assert all(x.end <= y.start or x.start == y.start for x, y in itertools.pairwise(words[0]))


def test_a_stream_whose_search_meets_nan_fails_alone(tmp_path):
    table = np.zeros((3, 3))
    table[2, 0] = np.inf
    pipeline = transducers.load(tmp_path, LABELS, table, beam=1)
    good, bad = (audio_of(10 * np.eye(3)[path]) for path in ([1, 0, 1, 0], [1, 2, 0, 0]))
    with pipeline.hub(2) as hub:
        first, second = hub.open("bad"), hub.open("good")
        first.feed(bad)
        second.feed(good)
        assert "NaN or infinity" in hub.poll()["bad"].error
        assert text_of(second.finish().events) == "a a"


def test_a_snapshot_with_another_predictors_state_is_refused(load):
    stage = load().stage_at(8000)
    damaged = msgspec.msgpack.encode({"beam": [[[], [], 0, -np.inf, [], b"1234"]]})
    with pytest.raises(StreamError, match="damaged"):
        stage.decoder.create(stage.layout, 1).open(0, damaged)


def test_labels_that_do_not_fit_the_joiner_are_refused(tmp_path):
    with pytest.raises(ManifestError, match="blank is column 400"):
        transducers.load(tmp_path, LABELS, blank=400).hub(1).open(0)


def test_a_stream_cut_off_after_its_last_word_keeps_it_and_gains_none(trained):
    folder = data.shared("audio/librispeech")
    for path in sorted(folder.glob("*.flac"))[:3]:
        audio, rate = soundfile.read(path, dtype="int16")
        words = [x for event in transcripts(trained.score(audio, rate).events) for x in event.words]
        assert words[-1].start < len(audio) / rate - 0.2
        cut = audio[: round(words[-1].end * rate)]
        kept = [x for event in transcripts(trained.score(cut, rate).events) for x in event.words]
        assert len(kept) >= len(words)
        assert all(x.start < x.end <= y.start for x, y in itertools.pairwise(kept))
        assert kept[-1].start < kept[-1].end <= len(cut) / rate


def test_silence_has_no_words_even_after_a_flush(trained):
    with trained.hub(1) as hub:
        call = hub.open("call", 16000)
        for samples in 16000, 5000, 400:
            call.feed(np.zeros(samples, np.int16))
            call.flush()
        assert {event.type for event in call.finish().events} == {"flushed"}
