"""Lists of stages, gates, utterances, and what each stream may ask for."""

import tracemalloc
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from support.pipelines import TINY, assert_same, from_catalogue, streamed, tiny
from support.stages import (
    COMMANDS,
    EVERYTHING,
    LISTS,
    ON_KEYWORD,
    ON_SPEECH,
    TALK,
    alone,
    listed,
    scene,
    write,
)
from voxloom.stream import ManifestError, Pipeline, StreamError, snapshots
from voxloom.stream.results import joined


def unnamed(result):
    return replace(result, events=[replace(event, stage=None) for event in result.events])


def refusal(call, *args, **options):
    with pytest.raises(StreamError) as caught:
        call(*args, **options)
    return f"{caught.value.code}: {caught.value}"


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_a_list_gives_the_bits_of_its_stages_one_after_another(tmp_path, rate):
    audio = scene(rate, *COMMANDS)
    result = listed(tmp_path, "runs", "filter", "vad", "whistle").score(audio, rate)
    clean = alone("filter").score(audio, rate).audio
    assert result.audio.tobytes() == result.stages["filter"].audio.tobytes() == clean.tobytes()
    for name, heard in ("runs", audio), ("vad", clean), ("whistle", clean):
        assert result.stages[name].events
        assert_same(unnamed(result.stages[name]), alone(name).score(heard, rate))
    assert result.scores is result.stages["whistle"].scores


def test_catalogue_names_are_joined_by_a_plus():
    audio = scene(16000, *TALK)
    clean = from_catalogue("gtcrn").score(audio, 16000).audio
    expected = from_catalogue("silero-vad").score(clean, 16000)
    pipeline = Pipeline.load("gtcrn+silero-vad")
    assert (pipeline.name, pipeline.stages) == ("gtcrn+silero-vad", ("gtcrn", "silero-vad"))
    assert_same(unnamed(pipeline.score(audio, 16000)), replace(expected, audio=clean))


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("rate", [8000, 11025])
def test_nothing_depends_on_chunks_neighbours_or_snapshots(tmp_path, name, rate):
    pipeline, audio = listed(tmp_path, *LISTS[name]), scene(rate, *COMMANDS, ("-", 0.4), *TALK)
    random, expected = np.random.default_rng(rate), pipeline.score(audio, rate)
    assert {event.stage for event in expected.events} >= {"vad", "runs"}
    with pipeline.hub(3) as hub:
        streams = {id: hub.open(id, rate, want=EVERYTHING) for id in range(3)}
        found = {id: [] for id in streams}
        while streams:
            for id, stream in list(streams.items()):
                size = random.choice([[1, 7, 200], [160], [3, 900, 9000]][id])
                stream.feed(audio[stream.offset // 2 :][:size])
                if stream.offset == 2 * len(audio):
                    found[id].append(streams.pop(id).finish())
                elif random.random() < 0.01 * (1 + 5 * id):
                    saved = stream.snapshot()
                    found[id].append(stream.run(b""))
                    stream.abort()
                    streams[id] = hub.open(id, snapshot=saved)
            for id, result in hub.poll().items():
                found[id].append(result)
    for result in map(joined, found.values()):
        assert_same(result, expected)
        for stage, own in expected.stages.items():
            assert_same(result.stages[stage], own)
        heard = expected.stages["filter"].audio if LISTS[name][0] == "filter" else audio
        for event in (event for event in result.events if event.type == "speech"):
            span = slice(round(event.start * rate), round(event.end * rate))
            assert event.audio.tobytes() == heard[span].tobytes()


def test_a_gate_runs_its_stage_afresh_on_each_stretch_of_speech(tmp_path):
    audio = scene(8000, *TALK)
    result = listed(tmp_path, "vad", ("frames", ON_SPEECH | {"pre_roll_ms": 100})).score(
        audio, 8000
    )
    segments = [event for event in result.events if event.type == "speech"]
    assert len(segments) == 3
    heard = result.scores.ravel()
    for segment in segments:
        # The end of speech is known 100 ms of silence and a frame after it, less its padding.
        span = audio[round((segment.start - 0.1) * 8000) : round((segment.end + 0.08) * 8000)]
        assert heard[: len(span)].tobytes() == span.tobytes()
        heard = heard[len(span) :]
    assert len(heard) < 40


@pytest.mark.parametrize(
    ("parts", "start", "end"),
    [
        ([("-", 0.2), ("w", 0.3), ("-", 1), ("t", 0.5), ("-", 1), ("t", 1)], 0.2, 2.15),
        ([("-", 0.2), ("w", 0.3), ("t", 0.9), ("-", 1), ("t", 1)], 0.2, 1.55),
        ([("-", 0.2), ("w", 0.3), ("-", 6), ("t", 1)], 0.2, 5.2),
        ([("-", 0.2), ("w", 0.3), ("-", 4.2), ("t", 1.5), ("-", 1)], 0.2, 6.35),
    ],
)
def test_a_keyword_opens_a_gate_until_the_speech_after_it_ends(tmp_path, parts, start, end):
    result = listed(tmp_path, "vad", "whistle", ("runs", ON_KEYWORD)).score(
        scene(8000, *parts), 8000
    )
    runs = result.stages["runs"].events
    assert (runs[0].start, runs[-1].end) == pytest.approx((start, end), abs=0.08)


def test_a_stage_that_waits_has_no_state_and_history_stays_short(tmp_path):
    class Counted:
        made = 0

        def __init__(self):
            Counted.made += 1

    pipeline = listed(tmp_path, "vad", ("runs", ON_SPEECH)).with_decoder(Counted)
    with pipeline.hub(4) as hub:
        stream = hub.open("quiet", 8000, want=EVERYTHING)
        stream.run(bytes(1600))
        tracemalloc.start()
        try:
            for _ in range(300):
                assert not len(stream.run(bytes(1600)).scores)
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert Counted.made == 0
        assert held < 4 * 4 * 8000  # four seconds of floats, after thirty have come
        assert len(stream.snapshot()) < 4 * 8000


def test_an_utterance_is_cut_at_its_bound_and_says_so():
    audio = scene(8000, ("-", 0.2), ("t", 61.5), ("-", 0.5))
    with tiny().hub(1) as hub:
        _, speech, cut = streamed(hub, audio, [1600], want=["utterances"]).events
    assert speech.audio.tobytes() == audio[round(speech.start * 8000) :][: 60 * 8000].tobytes()
    assert (cut.type, cut.start, cut.end) == ("utterance_cut", speech.start + 60, speech.end)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("vad", {"threshold": 0.995, "min_silence_duration_ms": 400, "speech_pad_ms": 0}),
        ("whistle", {"threshold": 9, "smoothing_ms": 60, "refractory_ms": 100}),
        ("runs", {"over": "mean", "top": 2}),
        ("filter", {"attenuation_limit_db": 3}),
    ],
)
def test_a_streams_own_settings_give_the_bits_of_a_pipeline_loaded_with_them(name, keys):
    audio = scene(8000, *COMMANDS)
    with alone(name).hub(3) as hub:
        own, plain = hub.open("own", 8000, settings=keys), hub.open("plain", 8000)
        for stream in own, plain:
            stream.feed(audio[:9000])
        saved = own.snapshot()
        early = hub.poll()
        own.abort()
        streams = {"own": hub.open("own", snapshot=saved), "plain": plain}
        for stream in streams.values():
            stream.feed(audio[9000:])
        ends = {id: stream.finish() for id, stream in streams.items()}
    for id, expected in ("own", alone(name, **keys)), ("plain", alone(name)):
        assert_same(joined([early[id], ends[id]]), expected.score(audio, 8000))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_change_holds_from_the_next_sample_fed_however_much_waits(tmp_path, backend):
    audio, pipeline = scene(8000, *TALK), listed(tmp_path, "runs", "vad")
    results = []
    with pipeline.hub(2, backend=backend) as hub:
        for prompt in False, True:
            stream, found = hub.open(prompt, 8000), []
            for part, threshold in zip(np.split(audio, [9000, 16000]), (1, 0.5, 1), strict=True):
                found += [stream.run(part)] if prompt else [stream.feed(part)][:0]
                stream.configure({"vad.threshold": threshold})
            results.append(joined([*found, stream.finish()]))
    assert_same(*results)
    starts = [event.start for event in results[0].events if event.type == "speech"]
    assert starts == pytest.approx([0.47, 2.27], abs=0.03)


def test_changes_that_wait_at_one_place_all_hold_also_in_a_snapshot(tmp_path):
    audio, pipeline = scene(8000, *TALK), listed(tmp_path, "runs", "vad")
    changes = {"vad.threshold": 1}, {"speech_pad_ms": 0}, {"vad.threshold": 0.5}
    with pipeline.hub() as hub:
        results = []
        for moves in False, True:
            stream = hub.open("a", 8000, settings={"vad.threshold": 1})
            stream.feed(audio[:9000])
            for change in changes:
                stream.configure(change)
            if moves:
                saved = stream.snapshot()
                stream.abort()
                stream = hub.open("a", snapshot=saved)
            stream.feed(audio[9000:])
            results.append([event for event in stream.finish().events if event.type == "speech"])
    assert results[0] == results[1]
    assert [event.start for event in results[0]] == pytest.approx([1.3, 2.3], abs=0.02)


@pytest.mark.parametrize(
    ("at", "change"), [(4, {"speech_pad_ms": 3000}), (8.5, {"max_speech_duration_s": 4.5})]
)
def test_a_change_starts_no_utterance_in_audio_that_is_gone(at, change):
    audio = scene(8000, ("-", 4.2), ("t", 0.5), ("-", 0.3), ("t", 4.5), ("-", 0.2))
    with alone("vad", min_silence_duration_ms=600).hub() as hub:
        stream = hub.open("call", 8000, want=EVERYTHING)
        before, after = np.split(audio, [int(at * 8000)])
        found = [stream.run(before)]
        stream.snapshot()  # which drops the history that is not needed
        stream.configure(change)
        events = joined([*found, stream.run(after), stream.finish()]).events
    spoken = [event for event in events if event.type == "speech"]
    assert spoken
    for event in spoken:
        expected = audio[round(event.start * 8000) : round(event.end * 8000)]
        np.testing.assert_array_equal(event.audio, expected)


def test_a_stream_gets_only_what_it_wants(tmp_path):
    audio, pipeline = scene(8000, *TALK), listed(tmp_path, "filter", "vad", "runs")
    whole = pipeline.score(audio, 8000)
    with pipeline.hub() as hub:
        wants = ["scores"], ["events"], ["audio"], []
        streams = [hub.open(n, 8000, want=want) for n, want in enumerate(wants)]
        for stream in streams:
            stream.feed(audio)
        for stream, want in zip(streams, wants, strict=True):
            result = stream.finish()
            assert result.events == (whole.events if "events" in want else [])
            assert result.audio.tobytes() == whole.audio.tobytes() * ("audio" in want)
            for name in "vad", "runs":
                expected = whole.stages[name].scores.tobytes() * ("scores" in want)
                assert result.stages[name].scores.tobytes() == expected


def test_a_failure_names_its_stage_and_spares_other_streams(tmp_path):
    class Broken:
        def step(self, scores, start, end):
            if scores.any():
                raise ValueError("loud")

    with listed(tmp_path, "vad", "frames").with_decoder(Broken).hub() as hub:
        loud, quiet = hub.open("loud"), hub.open("quiet")
        assert loud.run(scene(8000, *TALK)).error == "frames: the decoder failed: ValueError: loud"
        assert not len(loud.run(bytes(999)).scores)
        assert "loud" in loud.finish().error
        quiet.feed(bytes(800))
        assert (len((result := quiet.finish()).scores), result.error) == (10, None)


def test_what_a_stream_cannot_have_is_refused_by_name(tmp_path):
    with listed(tmp_path, "filter", "vad", "whistle").hub(1) as hub:
        for settings, message in [
            (
                {"threshold": 1},
                "'threshold' is ambiguous: set 'vad.threshold' or 'whistle.threshold'",
            ),
            (
                {"speech_pad": 1},
                "no stage has the setting 'speech_pad': did you mean 'speech_pad_ms'",
            ),
            ({"vad.threshold": 2}, "vad: threshold: expected float <= 1"),
            ({"vad.thresh": 2}, "vad: unknown key 'thresh'"),
            ({"vad.frontend.hop": 2}, "vad: 'frontend.hop' is the same for all streams"),
            ({"delay": 2}, "filter: 'delay' is the same for all streams"),
            ({"labels": "list.toml"}, "whistle: 'labels' is the same for all streams"),
            ({"column": 1}, "vad: there is no column 1"),
        ]:
            assert message in refusal(hub.open, "a", settings=settings)
        assert refusal(hub.open, "a", want=["event"]).endswith("did you mean 'events'?")
        saved = hub.open("a", 8000).snapshot()
    with (
        tiny().hub() as hub,
        alone("runs").hub() as other,
        listed(tmp_path, "vad", "runs").hub() as two,
    ):
        assert "other stages" in refusal(hub.open, "a", snapshot=saved)
        assert "other stages" in refusal(two.open, "a", snapshot=hub.open("a").snapshot())
        assert "no stage always listens" in refusal(other.open, "a", want=["utterances"])


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([("runs", ON_SPEECH), "vad"], "'runs' waits for speech, but no stage before it"),
        (["vad", ("runs", ON_KEYWORD)], "'runs' waits for a keyword, but no stage before it"),
        (["whistle", ("runs", ON_KEYWORD)], "'runs' must run until speech ends"),
        (["vad", ("filter", ON_SPEECH), "runs"], "'runs' would hear 'filter', whose gate"),
        (["vad", ("runs", {"name": "vad"})], "'vad' has the name of an earlier one"),
        (["vad", ("runs", {"pre_roll_ms": 5})], "'runs' has a pre_roll_ms, but no when"),
        (["vad", ("runs", {"when": "speach"})], "stage.1.when cannot be 'speach': did you mean"),
        ([("vad", {"settings": {"treshold": 1}})], "unknown key 'decoder.treshold'"),
        (["vad", "list"], "it is a list of stages, and cannot be one of them"),
        (["vad", "absent"], "absent.toml: No such file"),
        (["vad"] * 17, "length 1 to 16, got 17"),
    ],
)
def test_a_list_that_makes_no_sense_is_refused_by_name(tmp_path, stages, message):
    with pytest.raises(ManifestError, match=f"list.toml: .*{message}"):
        listed(tmp_path, *stages)


def test_the_home_of_an_unknown_user_is_a_file_that_is_missing():
    with pytest.raises(ManifestError, match="~nobody-at-all"):
        Pipeline.load("silero-vad+~nobody-at-all/x.toml")
    with pytest.raises(ManifestError, match="is not a file"):
        Pipeline.load("silero-vad", {"network.path": "~nobody-at-all/x.onnx"})


def test_settings_find_their_stage(tmp_path):
    path = write(
        tmp_path, ("vad", {"settings": {"threshold": 0.9, "decoder": {"speech_pad_ms": 5}}}), "vad"
    )
    pipeline = Pipeline.load(path, {"vad-2.decoder.threshold": 0.2, "vad.speech_pad_ms": 7})
    found = [(part.decoder.threshold, part.decoder.speech_pad_ms) for part in pipeline.stage_list]
    assert found == [(0.9, 7), (0.2, 30)]
    (tmp_path / "vad.toml").rename(odd := tmp_path / "a+b.toml")
    assert Pipeline.load(str(odd)).stages == ("a+b",)
    assert Pipeline.load(f"{tmp_path / 'runs.toml'}+{TINY}").stages == ("runs", "tiny")


def test_a_list_is_quantised_and_saved_as_one_file(tmp_path):
    audio = scene(8000, *COMMANDS)
    pipeline = listed(tmp_path, *LISTS["gated"]).quantize("int16", [(audio, 8000)])
    pipeline.save(tmp_path / "all.vlm")
    for manifest in tmp_path.glob("*.toml"):
        manifest.unlink()
    loaded = Pipeline.load(tmp_path / "all.vlm")
    assert (loaded.stages, loaded.precision) == (pipeline.stages, "int16")
    assert_same(loaded.score(audio, 8000), pipeline.score(audio, 8000))
    deaf = Pipeline.load(tmp_path / "all.vlm", {"vad.min_speech_duration_ms": 9000})
    assert deaf.score(audio, 8000).events == []


def test_files_of_version_2_still_open():
    folder = TINY.parents[1] / "version2"
    audio = scene(8000, *TALK)
    expected = Pipeline.load(folder / "list.toml").score(audio, 8000)
    assert {event.stage for event in expected.events} == {"tiny", "again"}
    assert_same(Pipeline.load(folder / "list.vlm").score(audio, 8000), expected)
    with Pipeline.load(folder / "list.toml").hub() as hub:
        stream = hub.open("a", snapshot=(folder / "list.snapshot").read_bytes())
        stream.feed(audio[stream.offset // 2 :])
        events = stream.finish().events
    assert events == expected.events[2:]
    assert events[0].audio.tobytes() == audio[3840 : round(events[0].end * 8000)].tobytes()


def test_a_forged_snapshot_is_refused_or_harms_no_other_stream(tmp_path):
    random, audio = np.random.default_rng(0), scene(8000, *COMMANDS)
    values = [0, 1, 3, 9999, 1 << 40, 1 << 52, -1, 1e300, -np.inf, np.nan, None, True, b"", b"1234"]

    def spoil(node):
        key = list(node if isinstance(node, dict) else range(len(node)))[random.integers(len(node))]
        if isinstance(node[key], dict | list) and node[key] and random.random() < 0.95:
            return spoil(node[key])
        node[key] = [*values, {}, []][random.integers(len(values) + 2)]

    pipeline, outcomes = (
        listed(tmp_path, "vad", ("whistle", ON_SPEECH), ("runs", ON_KEYWORD)),
        set(),
    )
    with pipeline.hub() as hub:
        victim = hub.open("victim", 8000, settings={"speech_pad_ms": 30}, want=EVERYTHING)
        victim.feed(audio[:9500])
        saved = victim.snapshot()
        for _ in range(400):
            more = msgspec.msgpack.decode(snapshots.decode(saved).more)
            spoil(more if random.random() < 0.2 else more["course"])
            try:
                forged = hub.open(
                    "forged", snapshot=snapshots.extended(saved, msgspec.msgpack.encode(more))
                )
            except StreamError as error:
                outcomes.add(error.code)
                continue
            forged.run(audio[9500:16000])
            forged.snapshot()
            outcomes.add(forged.finish().error)
        victim.feed(audio[9500:])
        assert_same(victim.finish(), pipeline.score(audio, 8000))
    assert {None, "snapshot"} <= outcomes
