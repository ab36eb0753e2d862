"""Vosk's small English model on real speech. The peer is the `vosk` wheel."""

import json

import pytest
import soundfile

from benchmarks.accuracy import accuracy, clips
from support import data
from support.commands import SPEECH
from support.gateways import Served, pieces, rest
from voxloom.stream import Pipeline
from voxloom.stream.adapters import vosk as ours

COMMANDS = "yes", "no", "left", "right"


@pytest.fixture(scope="module")
def model():
    return ours.Model(data.vosk_english())


@pytest.fixture(scope="module")
def peer():
    return data.package("vosk").Model(str(data.vosk_english()))


@pytest.fixture(scope="module")
def speech():
    """Short clips of several speakers, each with its words."""
    listed = clips(data.shared("audio/librispeech")).items()
    short = [(path, words) for path, words in listed if 8 <= len(words) <= 14][::5]
    return [(soundfile.read(path, dtype="int16")[0].tobytes(), words) for path, words in short]


def results(vosk, model, audio, *grammar, alternatives=0):
    recognizer = vosk.KaldiRecognizer(model, 16000, *grammar)
    recognizer.SetWords(True)
    recognizer.SetMaxAlternatives(alternatives)
    answers = [recognizer.Result() for x in pieces(audio, 6400) if recognizer.AcceptWaveform(x)]
    return [*map(json.loads, [*answers, recognizer.FinalResult()])]


def heard(results):
    return [(x["word"], x["conf"]) for each in results for x in each.get("result", [])]


def test_words_and_confidences_are_as_good_as_vosks(model, peer, speech):
    own, theirs = (
        accuracy((said, heard(results(*each, audio))) for audio, said in speech)
        for each in [(ours, model), (data.package("vosk"), peer)]
    )
    assert own.wer < theirs.wer + 0.05
    assert own.auc > max(0.75, theirs.auc - 0.03)
    assert own.miscalibration < 0.15


def test_alternatives_are_much_like_vosks(model, peer, speech):
    audio = speech[0][0]
    own, theirs = (
        results(*each, audio, alternatives=10)[0]["alternatives"]
        for each in [(ours, model), (data.package("vosk"), peer)]
    )
    texts, shares = [x["text"] for x in own], [x["confidence"] for x in own]
    assert len(set(texts)) == 10
    assert texts[0] == results(ours, model, audio)[0]["text"]
    assert shares == sorted(shares, reverse=True)
    assert 0 < sum(shares) <= 1
    assert {x["text"] for x in theirs[:2]} <= set(texts)
    assert own[1].keys() == theirs[1].keys()
    assert own[1]["result"][0].keys() == theirs[1]["result"][0].keys()


@pytest.mark.parametrize("more", [[], ["[unk]"]])
def test_speech_outside_a_grammar_can_be_rejected(model, more):
    def accepted(name, count):
        """Each second of a file is a clip, and these are far enough apart to differ in speaker."""
        path = data.shared(f"audio/commands/{name}.opus")
        seconds = (soundfile.read(path, 16000, n * 400_000, dtype="int16")[0] for n in range(count))
        words = heard(results(ours, model, b"".join(seconds), json.dumps([*COMMANDS, *more])))
        return [word for word, confidence in words if confidence >= 0.5 and word != "[unk]"]

    assert sum(accepted(name, 4).count(name) for name in COMMANDS) >= 13
    assert len(accepted("unknown", 16)) <= 2


def test_the_gateway_gives_what_the_drop_in_does(model, speech):
    audio = speech[0][0]
    with Served({"vosk": f"vosk:{data.vosk_english()}"}) as served:
        for count in 0, 3:
            with served.websocket("/vosk") as connection:
                config = {"sample_rate": 16000, "words": True, "max_alternatives": count}
                for message in json.dumps({"config": config}), *pieces(audio, 6400), '{"eof" : 1}':
                    connection.send(message)
                first = next(x for x in rest(connection) if "partial" not in x)
            assert first == results(ours, model, audio, alternatives=count)[0]


def test_a_transcript_says_if_it_was_cut_for_its_length():
    def marks(**settings):
        events = Pipeline.load(f"vosk:{data.vosk_english()}", settings).score(SPEECH).events
        return [event.continues for event in events if event.type == "transcript"]

    assert set(marks()) == {None}
    assert set(marks(max_utterance_s=2)) == {True, None}
