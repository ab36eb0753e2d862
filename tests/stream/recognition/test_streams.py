"""A recogniser is a stage like any other."""

import os
import signal

import numpy as np
import pytest

from support import stages, tones
from support.network import Gathered, Server
from support.pipelines import assert_same, streamed
from support.tones import CASES, RATE, transcripts
from voxloom.stream import ManifestError, Pipeline, StreamError
from voxloom.stream.results import joined

AUDIO, WORDS = tones.speak("eat a kite . tin [unk] net")
TEXTS = ["eat a kite", "tin [unk] net"]
MODEL = {"model": f"vosk:{CASES / 'model'}"}


@pytest.fixture
def hub():
    with tones.pipeline().hub(8) as hub:
        yield hub


@pytest.fixture(scope="module")
def whole():
    with tones.pipeline().hub(1) as hub:
        return streamed(hub, AUDIO, [len(AUDIO)])


def test_partial_text_comes_while_someone_speaks(hub):
    stream, seen = hub.open("a"), {}
    for end in range(160, len(AUDIO), 160):
        for event in stream.run(AUDIO[end - 160 : end]).events:
            seen.setdefault((event.type, event.text), end / RATE)
    assert seen["partial", "eat"] < seen["partial", "eat a kite"] < WORDS[2][2] + 0.5
    assert 0.6 < seen["transcript", "eat a kite"] - WORDS[2][2] < 2.3


def test_features_are_not_given_as_scores(whole):
    assert transcripts(whole.events) == TEXTS
    assert whole.scores.size == 0


@pytest.mark.parametrize("sizes", [[80], [1, 333, 4001], [1920]])
def test_any_chunking_gives_the_same_events(hub, whole, sizes):
    assert_same(streamed(hub, AUDIO, sizes), whole)


def test_neighbours_change_nothing(hub, whole):
    random, parts = np.random.default_rng(0), []
    own, *others = (hub.open(n, settings={"phrases": ["tea"] * (n % 2)}) for n in range(6))
    for packet in np.array_split(AUDIO, 23):
        own.feed(packet)
        for other in others:
            other.feed(random.choice(AUDIO, random.integers(3000)))
        parts += [result for id, result in hub.poll().items() if id == 0]
    assert_same(joined([*parts, own.finish()]), whole)


@pytest.mark.parametrize("length", [0, 100, 200, 700, 2300])
def test_a_very_short_stream_has_no_words(hub, length):
    result = streamed(hub, tones.sound(" ", 1)[:length], [999])
    assert (result.events, result.error) == ([], None)


def test_a_snapshot_of_version_2_still_opens(hub, whole):
    saved = (CASES.parents[1] / "version2" / "recogniser.snapshot").read_bytes()
    stream = hub.open("a", snapshot=saved)
    stream.feed(AUDIO[stream.offset // 2 :])
    events = stream.finish().events
    assert transcripts(events) == TEXTS
    assert [x.text for x in events] == [x.text for x in whole.events[-len(events) :]]
    # It has no rivals for the utterance that was under way.
    first, second = (x.words for x in events if x.type == "transcript")
    assert {word.confidence for word in first} == {None}
    assert second == whole.events[-1].words


@pytest.mark.parametrize("phrases", [[], ["eat a kite", "né", "nee", "[unk]"]])
def test_confidences_and_alternatives_survive_any_chunking_and_snapshots(hub, phrases):
    audio, settings = tones.speak("eat né . nee tin")[0], {"alternatives": 4, "phrases": phrases}
    expected = streamed(hub, audio, [len(audio)], settings=settings)
    stream, parts = hub.open(0, settings=settings), []
    for packet in np.array_split(audio, 17):
        parts.append(stream.run(packet))
        saved = stream.snapshot()
        stream.abort()
        stream = hub.open(0, snapshot=saved)
    assert_same(joined([*parts, stream.finish()]), expected)
    event = next(x for x in expected.events if x.type == "transcript")
    assert {x.text for x in event.alternatives[:2]} == {"eat né", "eat nee"}
    assert event.words[0].confidence > 0.9 > event.words[1].confidence > 0.3


def test_a_stream_goes_on_from_a_snapshot_at_any_point(hub, whole):
    stream, parts = hub.open(0), []
    for packet in np.array_split(AUDIO, 41):
        parts.append(stream.run(packet))
        saved = stream.snapshot()
        stream.abort()
        stream = hub.open(0, snapshot=saved)
    assert_same(joined([*parts, stream.finish()]), whole)


def test_a_snapshot_is_refused_by_another_graph(hub, tmp_path):
    (stream := hub.open(0)).run(AUDIO[:5000])
    other = Pipeline.load(tones.copy(tmp_path / "model", "const"))
    with other.hub(1) as second, pytest.raises(StreamError, match="snapshot"):
        second.open(0, snapshot=stream.snapshot())


def test_calls_survive_a_killed_worker(whole):
    with Server("--workers=2", models=[MODEL["model"]]) as server, server.client() as client:
        stream, gathered = client.open("a", RATE), Gathered(client)
        stream.feed(AUDIO[:38_000])
        gathered.until(lambda: any(transcripts(x.events) for x in gathered.parts.get("a", [])))
        os.kill(server.workers()[first := stream.worker].load.pid, signal.SIGKILL)
        stream.feed(AUDIO[38_000:])
        assert_same(gathered.finish(stream), whole)
        assert stream.worker != first


def test_unbroken_speech_has_a_bounded_state(hub):
    speech = tones.speak(" ".join(np.random.default_rng(0).choice(tones.WORDS, 100)))[0]
    stream, sizes, count = hub.open(0, settings={"endpoints": []}), [], 0
    for _ in range(12):
        count += len(transcripts(stream.run(speech).events))
        sizes.append(len(stream.snapshot()))
    assert count == 12 * len(speech) // RATE // 300 == 2
    assert max(sizes[6:]) < 1.2 * max(sizes[:6])


def test_phrases_restrict_one_stream(hub):
    result = streamed(hub, AUDIO, [4000], settings={"phrases": ["eat a", "zebra", "[unk]"]})
    assert [x.label for x in result.events if x.type == "unknown_word"] == ["zebra"]
    assert {*" ".join(transcripts(result.events)).split()} == {"eat", "a", "[unk]"}
    assert transcripts(streamed(hub, AUDIO, [4000]).events) == TEXTS


def test_phrases_choose_between_words_that_sound_alike_and_can_change(hub):
    audio, stream, parts = tones.speak("né")[0], hub.open(0), []
    for word in "né", "nee", "né":
        stream.configure({"phrases": [word]})
        parts.append(stream.run(np.append(audio, tones.sound(" ", 0.3))))
    assert transcripts(joined([*parts, stream.finish()]).events) == ["né", "nee", "né"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"phrases": ["zebra"]}, "no word of the phrases: 'zebra'"),
        ({"phrases": [" "]}, "they are blank"),
        ({"phrases": ["a"] * 10_001}, "phrases"),
        ({"max_active": 3001}, "cannot raise max_active"),
        (
            {"beam": 1e6, "beam_delta": 1e6},
            "cannot raise beam above 28 or raise beam_delta above 2",
        ),
        ({"acoustic_scale": 0.01}, "cannot lower acoustic_scale below 0.5"),
        ({"phrases": ["zebra", "[unk]"]}, "no word of the phrases: 'zebra'"),
        ({"phrases": ["a " * 11] * 10_000}, "110,000 words: the limit is 100,000"),
        ({"phrases": ["a" * 101] * 10_000}, "1,010,000 characters: the limit is 1,000,000"),
        ({"graph": "other.fst"}, "graph"),
    ],
)
def test_what_a_stream_cannot_ask_for(hub, settings, message):
    with pytest.raises(StreamError, match=message):
        hub.open(0, settings=settings)


def test_a_stream_can_widen_its_search(hub):
    wider = {"beam": 28, "beam_delta": 2, "min_active": 3000, "acoustic_scale": 0.5}
    assert transcripts(streamed(hub, AUDIO, [4000], settings=wider).events) == TEXTS


def test_partial_text_gets_rarer_as_an_utterance_grows(hub):
    speech = tones.speak(" ".join(np.random.default_rng(0).choice(tones.WORDS, 150)))[0]
    settings = {"endpoints": [], "partial_ms": 300}
    result = streamed(hub, speech, [len(speech)], settings=settings)
    assert_same(streamed(hub, speech, [7001], settings=settings), result)
    assert len(transcripts(result.events)[0].split()) == 150
    looks = np.array([x.end for x in result.events if x.type == "partial"])
    assert (looks > 60).sum() <= (len(speech) / RATE - 60) / 1.2 + 2 < (looks < 20).sum()


def test_a_static_graph_takes_no_phrases():
    with pytest.raises(ManifestError, match=r"phrases need a model with HCLr\.fst"):
        Pipeline.load(CASES / "nnet1.toml", {"phrases": ["a"]})


def test_behind_a_denoiser_it_hears_the_denoised_audio(tmp_path):
    pipeline = stages.listed(tmp_path, "filter", ("words", MODEL))
    result = pipeline.score(AUDIO, RATE)
    alone = tones.pipeline().score(result.audio, RATE)
    assert [x.words for x in result.stages["vosk"].events] == [x.words for x in alone.events]
    assert transcripts(alone.events) == TEXTS


def test_gated_by_speech(tmp_path):
    detector = "vad", {"settings": {"min_silence_duration_ms": 400}}
    pipeline = stages.listed(tmp_path, detector, ("words", MODEL | stages.ON_SPEECH))
    with pipeline.hub(2) as hub:
        result = streamed(hub, AUDIO, [len(AUDIO)])
        assert_same(streamed(hub, AUDIO, [1, 777]), result)
        first = (stream := hub.open("a")).run(AUDIO[:9000])
        (stream := hub.open("b", snapshot=stream.snapshot())).feed(AUDIO[9000:])
        assert_same(joined([first, stream.finish()]), result)
    starts = [word.start for x in result.events if x.type == "transcript" for word in x.words]
    assert transcripts(result.events) == TEXTS
    assert starts == pytest.approx([start for _, start, _ in WORDS], abs=0.061)
    assert result.scores.shape[1] == 1
    assert result.stages["vosk"].scores.size == 0


def test_gated_by_a_keyword(tmp_path):
    pipeline = stages.listed(
        tmp_path,
        ("vad", {"settings": {"min_silence_duration_ms": 400}}),
        ("whistle", {"settings": {"threshold": 18}}),
        ("words", MODEL | stages.ON_KEYWORD),
    )
    whistle = (stages.scene(RATE, ("w", 0.02)) * 32767).astype(np.int16)
    before, after = tones.speak("eat a kite .")[0], tones.speak("tin net . tea")[0]
    audio = np.concatenate([before, np.tile(whistle, 2), after])
    assert transcripts(pipeline.score(audio, RATE).events) == ["tin net"]


def test_nan_fails_a_stream_unless_no_frame_covers_it(hub):
    rate = tones.pipeline().rates[0]
    clean = np.resize(AUDIO, 3 * rate).astype(np.float32) / 32768
    results = []
    for back in 1, rate // 100:
        audio = clean.copy()
        audio[-back] = np.nan
        (stream := hub.open(back, rate, "f32le")).feed(audio)
        results.append(stream.finish())
    assert (results[0].error, results[0].events) == (
        None,
        tones.pipeline().score(clean, rate).events,
    )
    assert "NaN" in results[1].error
