"""Events with words, on their way from a decoder to a user."""

import io
import json
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import pytest

from support import stages
from voxloom.stream import Alternative, Event, Word
from voxloom.stream.adapters import vosk_json
from voxloom.stream.corpus import entries
from voxloom.stream.net import protocol
from voxloom.stream.results import said

WORDS = Word("déjà", 0.25, 0.5), Word('"vu"', 0.75, 1.0)
TRANSCRIPT = said("transcript", WORDS, 2.0)


def unsure(start, **shares):
    """A transcript with a reading of one word for each share."""
    readings = [Alternative(k, (Word(k, start, start + 0.1, x),), x) for k, x in shares.items()]
    return replace(said("transcript", readings[0].words, 0), alternatives=tuple(readings))


UNSURE = unsure(1.0, to=0.75, two=0.25)


class Greeter:
    def step(self, scores, start, end):
        return [said("partial", [Word("hello", start, end)], end)] if start == 0 else []

    def finish(self, end):
        return [said("transcript", [Word("hello", 0.0, 0.1), Word("there", 0.1, end + 1)], end)]


def test_a_transcript_spans_its_words():
    assert Event("transcript", 0.25, 1.0, text='déjà "vu"', words=WORDS) == TRANSCRIPT
    empty = {"type": "partial", "start": 2.0, "end": 2.0, "text": "", "words": []}
    assert said("partial", [], 2.0).as_dict() == empty


def test_the_words_of_a_gated_stage_are_on_the_inputs_clock(tmp_path):
    pipeline = stages.listed(tmp_path, "vad", ("frames", stages.ON_SPEECH)).with_decoder(Greeter)
    events = pipeline.score(stages.scene(8000, ("-", 1), ("t", 0.5)), 8000).events
    speech, partial, transcript = (
        next(each for each in events if each.type == kind)
        for kind in ("speech", "partial", "transcript")
    )
    assert abs(partial.words[0].start - (speech.start - 0.3)) < 1e-3
    assert transcript.words[0].start == transcript.start == partial.start
    assert transcript.words[-1].end == transcript.end == 1.5


def test_the_alternatives_of_a_gated_stage_are_on_the_inputs_clock(tmp_path):
    class Doubter(Greeter):
        def finish(self, end):
            return [unsure(0.0, to=0.75, two=0.25)]

    pipeline = stages.listed(tmp_path, "vad", ("frames", stages.ON_SPEECH)).with_decoder(Doubter)
    events = pipeline.score(stages.scene(8000, ("-", 1), ("t", 0.5)), 8000).events
    (event,) = (each for each in events if each.type == "transcript")
    assert event.start > 0.5
    words = [(x.start, x.confidence) for each in event.alternatives for x in each.words]
    assert words == [(event.start, 0.75), (event.start, 0.25)]


def test_words_pass_through_a_journal():
    file = io.BytesIO()
    for entry in entries.Update(0, [TRANSCRIPT, UNSURE], None), entries.End(2.0):
        entries.write(file, entry)
    file.seek(0)
    assert next(entries.read(file)).events == [TRANSCRIPT, UNSURE]


def test_words_that_a_job_stored_with_no_confidences_are_read():
    with (Path(__file__).parent / "corpus" / "version1-words.record").open("rb") as file:
        update, end = entries.read(file)
    assert (update.events, end) == ([TRANSCRIPT], entries.End(2.0))


def test_words_pass_over_the_wire_and_an_earlier_client_passes_over_them():
    @dataclass
    class Earlier:
        type: str
        start: float

    data = protocol.encode(protocol.Results(0, 0, [(7, UNSURE)]))
    assert protocol.decode(data, protocol.FROM_WORKER)[0].events == [(7, UNSURE)]
    event = msgspec.json.encode(json.loads(data[8:])["events"][0][1])
    assert msgspec.json.decode(event, type=Earlier) == Earlier("transcript", 1.0)


def test_vosks_json():
    assert vosk_json.dumps(vosk_json.result([], True, 0)) == '{\n  "text" : ""\n}'
    partial = vosk_json.partial_result([said("partial", WORDS[:1], 1)], timed=False)
    assert vosk_json.dumps(partial) == '{\n  "partial" : "déjà"\n}'
    both, text = [TRANSCRIPT, UNSURE], 'déjà "vu" to'
    listed = [
        {"conf": conf, "end": x.end, "start": x.start, "word": x.text}
        for x, conf in zip(WORDS + UNSURE.words, (1, 1, 0.75), strict=True)
    ]
    tables = vosk_json.result(both, True, 0), vosk_json.partial_result(both, True)
    final, partial = (json.loads(vosk_json.dumps(each)) for each in tables)
    assert list(final.items()) == [("result", listed), ("text", text)]
    assert list(partial.items()) == [("partial", text), ("partial_result", listed)]


def test_one_result_of_vosks_has_the_likeliest_readings_of_all_its_utterances():
    found = vosk_json.result([UNSURE, unsure(2.0, be=0.6, bee=0.4)], False, 3)["alternatives"]
    assert [each["text"] for each in found] == ["to be", "to bee", "two be"]
    assert [each["confidence"] for each in found] == pytest.approx([0.45, 0.3, 0.15])
