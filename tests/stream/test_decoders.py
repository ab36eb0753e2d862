import ast
import copy
import functools
import itertools
import math

import numpy as np
import pytest

from support import data
from support.pipelines import bursts, tiny
from voxloom.stream import Event, StreamError
from voxloom.stream.decoders import DECODERS
from voxloom.stream.decoders.base import Layout, Rows
from voxloom.stream.decoders.speech import Rules, SegmenterState, Speech


@functools.cache
def silero_segmenter():
    """The makers' function, without the rest of its module, which imports PyTorch."""
    name = "get_speech_timestamps_from_probs"
    module = ast.parse((data.silero().parents[1] / "utils_vad.py").read_text())
    module.body = [node for node in module.body if getattr(node, "name", None) == name]
    scope = {"List": list}
    exec(compile(module, "utils_vad.py", "exec"), scope)
    return scope[name]


def decode(kind, settings, scores, cuts=(), rate=1000, step=10, length=None, locate=None):
    """Each event, and how many rows had been given when it came."""
    scores = np.asarray(scores, np.float32).reshape(len(scores), -1)
    length = len(scores) * step if length is None else length
    layout = Layout(rate, step, scores.shape[1], locate)
    decoder = DECODERS[kind](**settings).create(layout, 3)
    decoder.open(2, None)
    found = []
    for first, last in itertools.pairwise([0, *cuts, len(scores)]):
        rows = Rows.of(2, first, min(last * step, length), scores[first:last])
        if last > first:
            decoder.decode(rows)
        found += [(event, last) for event in rows.events.pop(2, [])]
    decoder.finish(rows, 2, len(scores), length)
    return found + [(event, math.inf) for event in rows.events.get(2, [])]


def events(*args, **options):
    return [event for event, _ in decode(*args, **options)]


def speech_settings(random):
    choices = {
        "threshold": [0.5, 0.5, 0.1, 0.3, 0.75, 0.0, 1.0],
        "neg_threshold": [None, None, 0.25, 0.6],
        "min_speech_duration_ms": [0, 32, 64, 250, 700],
        "max_speech_duration_s": [math.inf, 0.01, 0.2, 0.5, 1.0, 2.5],
        "min_silence_duration_ms": [0, 32, 100, 300, 2000],
        "speech_pad_ms": [0, 16, 30, 33.3, 100, 400, 1500],
        "min_silence_at_max_speech": [0, 32, 98, 200],
        "use_max_poss_sil_at_max_speech": [True, False],
    }
    return {key: values[random.integers(len(values))] for key, values in choices.items()}


def speech_scores(random):
    levels = random.choice([0, 0.05, 0.25, 0.35, 0.4, 0.5, 0.75, 0.9, 1], 30)
    runs = random.geometric(random.choice([0.1, 0.3, 0.7]), 30)
    return levels.repeat(runs).astype(np.float32)


@pytest.mark.parametrize("seed", range(4))
def test_segments_equal_sileros(seed):
    random = np.random.default_rng(seed)
    segments = 0
    for _ in range(1000):
        settings = speech_settings(random)
        rate, step = [(8000, 256), (16000, 512)][random.integers(2)]
        scores = speech_scores(random)
        length = len(scores) * step - int(random.integers(step))
        cuts = np.sort(random.integers(len(scores), size=random.choice([0, 3, 40]))).tolist()

        found = events("speech", settings, scores, cuts, rate, step, length)
        expected = silero_segmenter()(
            scores.tolist(), rate, audio_length_samples=length, **settings
        )
        pairs = [(each["start"] / rate, each["end"] / rate) for each in expected]
        assert found[0::2] == [Event("speech_start", start) for start, _ in pairs], settings
        assert found[1::2] == [Event("speech", *pair) for pair in pairs], settings
        segments += len(pairs)
    assert segments > 3000


def test_an_idle_row_is_one_on_which_the_rules_do_nothing():
    random, idle = np.random.default_rng(0), 0
    for _ in range(400):
        rules, track = (
            Rules(Speech(**speech_settings(random)), Layout(8000, 256, 1, None)),
            SegmenterState(),
        )
        for row, score in enumerate(speech_scores(random).tolist()):
            low, high, until = rules.idle(track)
            before = copy.copy(track)
            found = rules.advance(track, row, score, (row + 1) * 256)
            if low <= score < high and row < until:
                assert (found, track) == ([], before)
                idle += track.pause is not None
    assert idle > 500


def test_speech_events_come_as_soon_as_they_are_certain():
    scores = [0] * 10 + [1] * 50 + [0] * 40
    assert decode("speech", {}, scores, range(100)) == [
        (Event("speech_start", 0.07), 36),  # 26 rows are the first to exceed 250 ms
        (Event("speech", 0.07, 0.63), 71),  # the row that starts 100 ms into the silence
    ]


def test_keywords_are_smoothed_and_then_rest():
    yes = np.zeros(100)
    yes[[5, *range(20, 40), *range(45, 50), *range(80, 90)]] = 1
    settings = {"labels": ["_", "yes"], "ignore": ["_"], "threshold": 0.75, "smoothing_ms": 40}
    found = events("keywords", settings | {"refractory_ms": 300}, np.stack([1 - yes, yes], 1))
    assert found == [
        Event("keyword", 0.19, 0.23, "yes", 0.75),
        Event("keyword", 0.79, 0.83, "yes", 0.75),
    ]


def test_ctc_joins_repeats_and_drops_blanks(tmp_path):
    (tmp_path / "tokens.txt").write_bytes("\ufeff-\r\na\r\né\r\n\r\n".encode())
    scores = np.eye(3)[[1, 1, 0, 1, 2, 2, 0, 0, 2]]
    found = events("ctc", {"labels": "tokens.txt"}, scores, locate=tmp_path.joinpath)
    spans = [("a", 0, 0.02), ("a", 0.03, 0.04), ("é", 0.04, 0.06), ("é", 0.08, 0.09)]
    assert [(event.label, event.start, event.end) for event in found] == spans


def test_labels_of_runs_and_of_whole_clips():
    scores = [[0.75, 0.25], [1, 0], [0.25, 0.75], [0.375, 0.625]]

    def labels(**settings):
        return [(e.label, e.score, e.end) for e in events("labels", settings, scores)]

    assert labels() == [("0", 1, 0.02), ("1", 0.75, 0.04)]
    assert labels(over="last") == [("1", 0.625, 0.04)]
    assert labels(over="mean", top=2) == [("0", 0.59375, 0.04), ("1", 0.40625, 0.04)]


def test_a_plugged_in_decoder_sees_every_frame_and_survives_a_snapshot():
    class Count:
        frames = 0

        def step(self, scores, start, end):
            self.frames += 1
            if self.frames % 100 == 0:
                yield Event("tick", start, end, score=float(scores[0]))

        def finish(self, end):
            return [Event("total", 0, end, str(self.frames))]

        def save(self):
            return b"%d" % self.frames

        def restore(self, saved):
            self.frames = int(saved)

    pipeline, audio = tiny().with_decoder(Count), bursts(1.5)
    result = pipeline.score(audio, rate=8000)
    tick = Event("tick", 0.99, 1.0, score=float(result.scores[99, 0]))
    assert result.events == [tick, Event("total", 0, 1.5, "150")]
    with pipeline.hub(2) as hub:
        first = hub.open("first")
        first.feed(audio[:4000])
        second = hub.open("second", snapshot=first.snapshot())
        second.feed(audio[4000:])
        assert second.finish().events == result.events


def test_a_plugged_in_decoder_that_raises_fails_only_its_stream():
    class Fussy:
        def step(self, scores, start, end):
            if scores[0] > 0.5:
                raise KeyError("too loud")

    with tiny().with_decoder(Fussy).hub(2) as hub:
        loud, quiet = hub.open("loud"), hub.open("quiet")
        loud.feed(bursts(1))
        quiet.feed(np.zeros(8000))
        news = hub.poll()
        assert "KeyError: 'too loud'" in news["loud"].error
        assert (news["quiet"].error, len(news["quiet"].scores)) == (None, 100)
        assert "too loud" in loud.finish().error
        with pytest.raises(StreamError, match=r"save\(\)"):
            quiet.snapshot()
