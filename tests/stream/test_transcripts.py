"""Events with words, on their way from a decoder to a user."""

import io
import json
from dataclasses import dataclass

import msgspec

from support import stages
from voxloom.stream import Event, Word
from voxloom.stream.adapters.vosk_json import vosk_json
from voxloom.stream.corpus import entries
from voxloom.stream.net import protocol
from voxloom.stream.results import said

WORDS = Word("déjà", 0.25, 0.5), Word('"vu"', 0.75, 1.0)
TRANSCRIPT = said("transcript", WORDS, 2.0)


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


def test_words_pass_through_a_journal():
    file = io.BytesIO()
    for entry in entries.Update(0, [TRANSCRIPT], None), entries.End(2.0):
        entries.write(file, entry)
    file.seek(0)
    assert next(entries.read(file)).events == [TRANSCRIPT]


def test_words_pass_over_the_wire_and_an_earlier_client_passes_over_them():
    @dataclass
    class Earlier:
        type: str
        start: float

    data = protocol.encode(protocol.Results(0, 0, [(7, TRANSCRIPT)]))
    assert protocol.decode(data, protocol.FROM_WORKER)[0].events == [(7, TRANSCRIPT)]
    event = msgspec.json.encode(json.loads(data[8:])["events"][0][1])
    assert msgspec.json.decode(event, type=Earlier) == Earlier("transcript", 0.25)


def test_vosks_json():
    assert vosk_json([], final=True, timed=True) == '{\n  "text" : ""\n}'
    assert vosk_json(WORDS[:1], final=False, timed=False) == '{\n  "partial" : "déjà"\n}'
    listed = [{"conf": 1, "end": x.end, "start": x.start, "word": x.text} for x in WORDS]
    final, partial = (json.loads(vosk_json(WORDS, final, True)) for final in (True, False))
    assert list(final.items()) == [("result", listed), ("text", TRANSCRIPT.text)]
    assert list(partial.items()) == [("partial", TRANSCRIPT.text), ("partial_result", listed)]
