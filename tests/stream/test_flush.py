"""Ending an utterance in mid-stream."""

import random

import numpy as np
import pytest

from support import ctc, data, stages, utterances
from support.pipelines import bursts, streamed, tiny
from support.utterances import RATE, of_type, talk
from voxloom.stream import Pipeline, StreamError
from voxloom.stream.results import joined, shifted


def recogniser(name, folder):
    if name == "ctc":
        return (
            Pipeline.load(ctc.write_model(folder)),
            talk(0.2, "one two three four five", 0.1),
            RATE,
        )
    model = f"vosk:{data.vosk_english()}"
    model = model if name == "kaldi" else f"sherpa:{data.shared('models/zipformer')}"
    return Pipeline.load(model), data.speech()[:80_000], 16_000


@pytest.mark.parametrize("name", ["ctc", "transducer", "kaldi"])
def test_a_recogniser_gives_at_a_flush_what_it_would_at_an_end(tmp_path, name):
    pipeline, audio, rate = recogniser(name, tmp_path)
    cut = len(audio) * 3 // 8 + 7
    first, second = (pipeline.score(part, rate).events for part in (audio[:cut], audio[cut:]))
    assert of_type(first, "transcript")
    with pipeline.hub() as hub:
        call, queued = hub.open("call", rate), hub.open("queued", rate)
        call.feed(audio[:cut])
        call.flush()
        *before, flushed = call.run(b"").events
        assert (before, flushed.type, flushed.start) == (first, "flushed", cut / rate)
        resumed = hub.open("resumed", snapshot=call.snapshot())
        for stream in call, resumed:
            stream.feed(audio[cut:])
            assert stream.finish().events == (later := [shifted(x, cut / rate) for x in second])
        queued.feed(audio[:cut])
        queued.flush()
        queued.feed(audio[cut:])
        assert queued.finish().events == [*before, flushed, *later]


def test_speech_ends_at_the_sample_and_its_scores_go_on_unchanged():
    audio = bursts(2)
    with tiny().hub() as hub:
        call = hub.open("call", RATE, want=["scores", "utterances"])
        call.feed(audio[:4003])
        call.flush()
        call.flush()
        call.feed(audio[4003:])
        result = call.finish()
        plain = streamed(hub, audio, [len(audio)], rate=RATE)
    assert result.scores.tobytes() == plain.scores.tobytes()
    whole, last = of_type(plain.events, "speech")
    cut = 4003 / RATE
    parts = [(whole.start, cut), (cut, whole.end), (last.start, last.end)]
    assert [(x.start, x.end) for x in of_type(result.events, "speech")] == parts
    assert [x.type for x in result.events[1:4]] == ["speech", "flushed", "flushed"]
    heard = np.concatenate([x.audio for x in of_type(result.events, "speech")[:2]])
    assert np.array_equal(heard * 32768, audio[round(whole.start * RATE) : round(whole.end * RATE)])


@pytest.mark.parametrize("names", [("vad", ("tones", stages.ON_SPEECH)), ("vad", "tones")])
def test_no_word_is_lost_or_heard_twice(tmp_path, names):
    chance, audio = random.Random(0), talk(0.5, "abc def ghi jkl mno", 1)
    data = np.round(audio * 32767).astype("<i2").tobytes()
    with utterances.listed(tmp_path, *names).hub() as hub:
        call, results = hub.open("call", RATE), []
        for end in 2 * round(1.28 * RATE) + 1, 2 * round(2.08 * RATE), len(data):
            while call.offset < end:
                results.append(call.run(data[call.offset : end][: chance.randrange(900)]))
            call.flush()
        events = joined([*results, call.finish()]).events
    texts = [event.text or "|" for event in of_type(events, "transcript", "flushed")]
    assert "".join(texts).replace(" ", "") == "abcdef|ghijkl|mno|"


def test_flushes_that_wait_are_limited_and_none_follows_the_end():
    with tiny().hub() as hub:
        call = hub.open("call")
        call.feed(bytes(2))
        for _ in range(1024):
            call.flush()
        with pytest.raises(StreamError, match="1024 flushes"):
            call.flush()
        assert len(of_type(call.finish().events, "flushed")) == 1024
        with pytest.raises(StreamError, match="finished"):
            call.flush()


def test_a_failure_after_a_flush_is_timed_from_the_start_of_the_stream(tmp_path):
    with Pipeline.load(ctc.write_model(tmp_path)).hub() as hub:
        call = hub.open("call", RATE)
        call.feed(talk(2))
        call.flush()
        call.feed(np.append(talk(1), np.full(RATE, np.nan)))
        assert "failed at 3.000 s" in call.finish().error
