"""Stages that hear whole utterances: what they are given, and when their events come."""

import asyncio
import gc
import random
import threading
import zlib
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from support import stages, utterances
from support.pipelines import place_weights, tiny
from support.utterances import RATE, Judge, Measure, by_stage, of_type, talk, with_measure
from voxloom.stream import Event, ManifestError, Pipeline, StreamError
from voxloom.stream.results import joined
from voxloom.stream.runtime import chain
from voxloom.stream.stages.stage import linked
from voxloom.stream.utterances import UTTERANCE_MODELS

CALL = talk(1, "well", 0.4, "hello there", 2, "bye", 4, "one more thing", 0.4, "thanks")
LISTS = {
    "plain": ("vad",),
    "revised": ("tones", "vad"),
    "turns": ("vad", "judge"),
    "turns and partials": ("filter", "vad", "judge", "tones"),
    "gated": ("vad", ("tones", stages.ON_SPEECH), "filter"),
}


@pytest.fixture
def listed(tmp_path, monkeypatch):
    monkeypatch.setitem(UTTERANCE_MODELS, "judge", Judge)
    return lambda *names, **settings: utterances.listed(tmp_path, *names, **settings)


def spans(events, type="transcript"):
    return [(round(event.start, 1), round(event.end, 1)) for event in of_type(events, type)]


def live(pipeline, audio, **options):
    with pipeline.hub(1) as hub:
        call = hub.open("call", RATE, **options)
        call.feed(audio)
        return call.finish()


def test_short_pauses_stay_in_an_utterance_and_long_silences_are_not_heard():
    result = live(with_measure(tiny(), measure := Measure()), CALL)
    first, second, third, fourth, fifth = of_type(result.events, "speech")
    expected = [(first.start, second.end), (third.start, third.end), (fourth.start, fifth.end)]
    transcripts = of_type(result.events, "transcript")
    for heard, event, (start, end) in zip(measure.heard, transcripts, expected, strict=True):
        start, end = start - 0.2, min(end + 0.2, len(CALL) / RATE)
        assert (event.start, event.end) == pytest.approx((start, end))
        assert np.array_equal(heard.audio, CALL[round(start * RATE) : round(end * RATE)])
        assert type(event.words[0].confidence) is float


@pytest.mark.parametrize(("window", "calls"), [(30, 1), (4, 2), (0, 3)])
def test_a_window_gathers_utterances_and_keeps_their_times(window, calls):
    alone = live(with_measure(tiny()), CALL)
    gathered = live(with_measure(tiny(), measure := Measure(), window_s=window), CALL)
    assert len(measure.heard) == calls
    assert by_stage(gathered.events) == by_stage(alone.events)


def test_only_a_file_waits_to_fill_a_window_by_default():
    pipeline = with_measure(tiny(), measure := Measure(), window_s=None)
    for run_it, calls in [
        (lambda: pipeline.score(CALL, RATE), 1),
        (lambda: live(pipeline, CALL, live=False), 1),
        (lambda: live(pipeline, CALL), 3),
    ]:
        measure.heard.clear()
        run_it()
        assert len(measure.heard) == calls


def test_speech_with_no_pause_is_cut_where_it_is_quietest_and_none_is_lost():
    audio = talk(0.5, "a" * 700, 0.5)
    audio[20 * RATE : round(20.3 * RATE)] *= 0.5
    events = with_measure(tiny(), measure := Measure()).score(audio, RATE).events
    assert spans(events)[0] == (0.3, pytest.approx(20.15, abs=0.06))
    assert max(heard.duration for heard in measure.heard) <= 30
    joined_up = np.concatenate([heard.audio for heard in measure.heard])
    first = round(events[0].start * RATE - 0.2 * RATE)
    assert len(joined_up) > 70 * RATE
    assert np.array_equal(joined_up, audio[first : first + len(joined_up)])


def test_a_turn_ends_by_its_score_or_by_silence_and_flushes_the_recogniser(listed):
    pipeline = listed("vad", "judge", "tones", endpoint_ms=None)
    events = of_type(pipeline.score(CALL, RATE).events, "transcript", "turn_end")
    assert [event.text or event.type for event in events] == [
        *("well hello there", "turn_end", "bye", "turn_end", "one more thing", "turn_end"),
        *("thanks", "turn_end"),
    ]
    scored, silent = events[1], events[3]
    assert scored.score > 0.5 > silent.score
    assert 0.2 < scored.start - events[0].end < 0.5
    assert 3 < silent.start - events[2].end < 3.3


def test_a_pause_is_not_cut_into_speech_that_has_begun_again(listed):
    pipeline = listed("vad", "judge", "tones", **{"judge.threshold": 0})
    events = pipeline.score(talk(0.5, "first ", 0.3, "second", 1), RATE).events
    assert len(of_type(events, "speech")) == 2
    assert [event.text for event in of_type(events, "transcript")] == ["first second"]


def test_a_turn_is_heard_whole_by_a_later_stage_whose_text_comes_before_its_end(listed):
    pipeline = with_measure(listed("vad", "judge"), measure := Measure(), window_s=None)
    events = of_type(live(pipeline, CALL).events, "transcript", "turn_end")
    assert len(measure.heard) == len(of_type(events, "turn_end")) == 4
    for end in of_type(events, "turn_end"):
        later = events[events.index(end) :]
        assert all(event.start >= end.start - 0.4 for event in later)


def test_partials_come_from_a_recogniser_and_transcripts_from_the_stage_after_it(listed):
    pipeline = with_measure(listed("tones", "vad", endpoint_ms=None))
    events = pipeline.score(talk(0.5, "one ", 0.7, "two", 1), RATE).events
    assert {event.stage for event in of_type(events, "transcript")} == {"measure"}
    words = [x for x in events if x.text]
    assert [x.text for x in words if x.type == "partial"][-1] == "two"
    assert words[-1].type == "transcript"


def test_a_stage_can_wait_for_a_keyword(tmp_path):
    pipeline = with_measure(stages.listed(tmp_path, "vad", "whistle"))
    *earlier, last = pipeline.stage_list
    pipeline = Pipeline("", linked([*earlier, replace(last, when="keyword")], ""))
    parts = ("t", 0.6), ("-", 1), ("w", 0.3), ("-", 1), ("t", 0.6), ("-", 1), ("t", 0.6), ("-", 1)
    assert spans(pipeline.score(stages.scene(RATE, *parts), RATE).events) == [(2.7, 3.8)]


@pytest.mark.filterwarnings("ignore:.*keeps the band")
@pytest.mark.parametrize("rate", [8000, 22050])
@pytest.mark.parametrize("name", LISTS)
def test_each_stage_gives_the_same_events_whatever_the_packets_and_snapshots(listed, name, rate):
    chance = random.Random(name)
    pipeline = with_measure(listed(*LISTS[name]), window_s=4)
    audio = np.interp(np.arange(0, len(CALL), RATE / rate), range(len(CALL)), CALL).astype("f")
    flushes = {round(2.3 * rate), round(7 * rate)}
    changed = round(5 * rate)

    def events(cuts, moving):
        with pipeline.hub(2) as hub:
            call, results, at = hub.open("call", rate), [], 0
            for cut in sorted({*cuts, *flushes, changed, len(audio)}):
                call.feed(audio[at : (at := cut)])
                if cut in flushes:
                    call.flush()
                if cut == changed:
                    call.configure({"measure.pad_ms": 100, "min_silence_duration_ms": 150})
                if moving and chance.random() < 0.3:
                    snapshot = call.snapshot()
                    results += hub.poll(0.002).values()
                    call.abort()
                    call = hub.open("call", snapshot=snapshot)
                elif moving:
                    results += hub.poll().values()
            return by_stage(joined([*results, call.finish()]).events)

    expected = events([], moving=False)
    assert len(of_type(expected["measure"], "transcript")) > 3
    assert len(of_type(expected[None], "flushed")) == 2
    assert events(chance.sample(range(len(audio)), 150), moving=True) == expected


def test_speech_is_not_held_up_by_an_answer_and_a_poll_wakes_for_it():
    with with_measure(tiny(), measure := Measure()).hub(1) as hub:
        measure.open.clear()
        call = hub.open("call", RATE)
        events = call.run(CALL).events
        assert (len(of_type(events, "speech_start")), spans(events)) == (5, [])
        call.finish(wait=False)
        assert not hub.poll()["call"].final
        with pytest.raises(StreamError, match="in use"):
            hub.open("next")
        threading.Timer(0.01, measure.open.set).start()
        results = [hub.poll(60)["call"]]
        while not results[-1].final:
            results.append(hub.poll(60)["call"])
        assert len(spans(joined(results).events)) == 3
        hub.open("next")


def test_a_stream_that_is_far_ahead_of_its_answers_is_held_back_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(chain, "MAX_LAG", 5)
    pipeline = with_measure(tiny(), measure := Measure())
    with pipeline.hub(2, buffer_seconds=20) as hub:
        measure.open.clear()
        call, results, fed = hub.open("call", RATE), [], 0

        def flood():
            nonlocal fed
            while fed < 10:
                call.feed(CALL, timeout=0)
                fed += 1
                while found := hub.poll():
                    results.extend(found.values())

        with pytest.raises(StreamError, match="20 s"):
            flood()
        assert len(hub.open("other", RATE).run(CALL).scores)
        measure.open.set()
        results.append(call.finish())
    expected = pipeline.score(np.tile(CALL, fed), RATE)
    assert by_stage(joined(results).events) == by_stage(expected.events)


@pytest.mark.parametrize("fails", [False, True])
def test_flushes_do_not_pile_up_behind_an_answer(monkeypatch, fails):
    monkeypatch.setattr(chain, "MAX_MARKERS", 4)
    measure = Measure()
    with with_measure(tiny(), lambda heard: [*measure(heard), *["no event"] * fails]).hub() as hub:
        measure.open.clear()
        call, results = hub.open("call", RATE), []
        call.feed(talk(0.5, "hello"))
        for _ in range(20):
            call.flush()
            results += hub.poll().values()
        assert hub._chain.flushes(0) == 4
        measure.open.set()
        result = joined([*results, call.finish()])
        assert result.error if fails else len(of_type(result.events, "flushed")) == 20


def test_calls_are_answered_before_files():
    with with_measure(tiny(), measure := Measure()).hub() as hub:
        measure.open.clear()
        streams = [hub.open(n, RATE, live=n == 3) for n in range(4)]
        for stream in streams:
            stream.run(talk("a" * (stream.id + 4), 1))
        measure.open.set()
        for stream in streams:
            stream.finish()
    lengths = [heard.duration for heard in measure.heard]
    assert lengths.index(max(lengths)) <= 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda heard: 1 / 0, "ZeroDivisionError"),
        (Mock(side_effect=OSError("no caf\udce9.txt")), r"OSError: no caf\udce9.txt"),
        (lambda heard: ["text"], "not an Event"),
        (lambda heard: [Event("level", float("nan"))], "start"),
    ],
)
def test_a_function_that_fails_fails_its_stream(function, cause):
    pipeline = tiny().with_utterance_stage(function, "mine")
    for result in live(pipeline, CALL), pipeline.score(CALL, RATE):
        assert result.final
        assert result.error.startswith("mine: the utterance at 0.7")
        assert cause in result.error


def test_what_was_said_before_a_failure_is_still_answered():
    audio = np.concatenate([talk(0.5, "hello"), [np.nan] * 200, talk("more")]).astype("f")
    result = live(with_measure(tiny()), audio)
    assert "NaN" in result.error
    (transcript,) = of_type(result.events, "transcript")
    assert float(transcript.text) > 0


def test_a_transcript_says_if_it_was_cut_for_its_length(listed):
    result = live(with_measure(listed("vad"), max_utterance_s=2), talk("a" * 30, 1, "aaaa"))
    *cut, paused, last = (event.continues for event in of_type(result.events, "transcript"))
    assert (set(cut), paused, last) == ({True}, None, None)


def test_long_speech_may_be_cut_after_its_denoiser_has_failed(listed):
    audio = talk("a" * 30)
    audio[RATE * 6 // 10] = np.nan
    result = live(with_measure(listed("filter", "vad"), max_utterance_s=1), audio)
    assert "NaN" in result.error


def test_a_turn_may_end_after_its_recogniser_has_failed(listed):
    audio = talk(0.5, "hello", 4)
    audio[2 * RATE] = np.nan
    assert "NaN" in live(listed("vad", "judge", "tones"), audio).error


def test_a_snapshot_sleeps_while_a_change_waits_for_an_answer(listed, monkeypatch):
    judge = Measure()
    monkeypatch.setattr(Judge, "load", lambda *_: lambda heard, _: judge(heard))
    with listed("vad", "judge", "tones").hub() as hub:
        judge.open.clear()
        call = hub.open("call", RATE)
        call.run(talk(0.5, "hello", 1))
        call.configure({"judge.threshold": 0.6})
        sleep = hub._changed.wait
        monkeypatch.setattr(hub._changed, "wait", lambda x: (judge.open.set(), sleep(x)))
        assert call.snapshot()
        assert judge.open.is_set()


def test_ctrl_c_while_a_finish_waits_leaves_the_results_to_poll(monkeypatch):
    with with_measure(tiny(), measure := Measure()).hub() as hub:
        measure.open.clear()
        call = hub.open("call", RATE)
        call.feed(CALL)
        with monkeypatch.context() as patch:
            patch.setattr(hub._changed, "wait", Mock(side_effect=KeyboardInterrupt))
            with pytest.raises(KeyboardInterrupt):
                call.finish()
        measure.open.set()
        results = [hub.poll(60)["call"]]
        while not results[-1].final:
            results.append(hub.poll(60)["call"])
        assert len(spans(joined(results).events)) == 3


def test_answers_still_come_once_the_main_thread_has_ended(monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)  # as Python then does
    assert len(spans(live(with_measure(tiny()), CALL).events)) == 3


def test_a_damaged_snapshot_is_refused_or_runs(listed):
    pipeline, chance = with_measure(listed("vad", "judge", "tones")), random.Random(0)
    with pipeline.hub() as hub:
        call = hub.open("call", RATE)
        call.feed(CALL[: round(3.3 * RATE)])
        saved = call.snapshot()
        start = saved.rindex(b"agendas")
        for n in range(100):
            damaged = bytearray(saved[:-4])
            damaged[chance.randrange(start, len(damaged))] = chance.randrange(256)
            damaged += zlib.crc32(damaged).to_bytes(4, "little")
            try:
                resumed = hub.open(n, snapshot=bytes(damaged))
            except StreamError:
                continue
            resumed.feed(CALL[:RATE])
            assert resumed.finish().final


def test_events_can_be_awaited_while_another_task_feeds():
    async def main(hub):
        async def feed(call):
            for packet in np.array_split(CALL, 50):
                call.feed(packet)
                await asyncio.sleep(0)
            call.finish(wait=call.id)

        async def events(call):
            return [event async for event in call]

        calls = [hub.open(wait, RATE) for wait in (False, True)]
        return (await asyncio.gather(*map(events, calls), *map(feed, calls)))[:2]

    pipeline = with_measure(tiny())
    with pipeline.hub() as hub:
        for events in asyncio.run(main(hub)):
            assert by_stage(events) == by_stage(pipeline.score(CALL, RATE).events)


def test_leaving_a_loop_loses_no_event_and_a_failure_is_raised():
    async def first(call):
        async for event in call:
            return event

    with tiny().hub() as hub:
        call, failing = hub.open(0, RATE), hub.open(1, RATE)
        call.feed(CALL)
        assert [asyncio.run(first(call)), *call.finish().events] == tiny().score(CALL, RATE).events
        failing.feed(np.full(RATE, np.nan))
        with pytest.raises(StreamError, match="NaN"):
            asyncio.run(first(failing))


def test_a_file_is_freed_once_it_is_scored_and_not_at_some_later_collection():
    def held():
        return sum(type(each) is chain.UtteranceStages for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = held()
        assert of_type(with_measure(tiny(), Measure()).score(CALL, RATE).events, "transcript")
        assert held() <= before
    finally:
        gc.enable()


def test_a_function_is_named_on_the_command_line_but_never_by_a_manifest(tmp_path):
    place_weights("silero-vad")
    script = tmp_path / "mine.py"
    script.write_text(
        "from voxloom.stream import Event\n"
        "def level(heard):\n"
        "    return [Event('level', 0, heard.duration, score=abs(heard.audio).max())]\n"
    )
    pipeline = Pipeline.load(f"python:{script}:level", {"threshold": 0.6, "pause_ms": 1500})
    assert (pipeline.name, pipeline.stages) == ("level", ("silero-vad", "level"))
    assert len(of_type(pipeline.score("samples/speech.flac").events, "level")) == 1
    with pytest.raises(ManifestError, match="cannot run Python"):
        Pipeline.from_settings({"version": 2, "stage": [{"model": f"python:{script}:level"}]})
    with pytest.raises(ManifestError, match="no function 'other'"):
        Pipeline.load(f"python:{script}:other")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("vad", "judge", "filter", "tones"), "must hear the same speech as 'judge'"),
        (("vad", "whistle", ("judge", stages.ON_KEYWORD)), "cannot wait for a keyword"),
    ],
)
def test_a_list_that_cannot_work_is_refused(listed, names, cause):
    with pytest.raises(ManifestError, match=cause):
        listed(*names)
