"""What Whisper makes of utterances, against what LibriSpeech says of its clips."""

import itertools
import sys

import msgspec
import numpy as np
import pytest
import soundfile

from benchmarks.noises import noises
from support import data, whisper
from support.commands import run
from support.pipelines import place_weights
from support.whisper import RATE, clip
from support.words import said
from voxloom.stream import Word
from voxloom.stream.audio.encodings import as_int16
from voxloom.stream.subtitles import cues
from voxloom.stream.utterances import log_mel, whisper_repeats, whisper_words
from voxloom.stream.utterances.base import Utterance
from voxloom.stream.utterances.whisper_network import Draft
from voxloom.stream.utterances.whisper_words import Span, Spoken, Unit
from voxloom.tools.scoring.error_rates import edits, normalized

SILLY, ACCOUNT, FATHER = (f"1688-142285-000{n}" for n in (2, 3, 8))


def utterance(*pieces):
    joins = np.cumsum([len(piece) for piece in pieces])[:-1] / RATE
    return Utterance(np.concatenate(pieces), RATE, tuple(joins))


def settings(**keys):
    return msgspec.structs.replace(whisper.manifest().recipes[RATE].decoder, **keys)


def heard(*pieces, **keys):
    return whisper.model()(utterance(*pieces), settings(**keys))


def assert_each_piece_has_its_words(events, names):
    edges = np.cumsum([0, *(len(clip(name)[0]) for name in names)]) / RATE
    for event, name, (start, end) in zip(events, names, itertools.pairwise(edges), strict=True):
        assert edits(clip(name)[1], normalized([event.text])).wer < 1 / 3
        times = [time for word in event.words for time in (word.start, word.end)]
        assert times == sorted(times)
        assert start <= event.start == times[0] < start + 0.8
        assert end - 0.9 < event.end == times[-1] <= end


def test_its_features_are_faster_whispers():
    peer, audio = data.package("faster_whisper.feature_extractor"), clip(SILLY)[0][:-77]
    for bands in 80, 128:
        expected = peer.FeatureExtractor(bands)(audio, padding=0)
        np.testing.assert_allclose(log_mel.features(audio, bands), expected, atol=1e-4)


def test_each_piece_gets_a_transcript_whatever_the_batch_and_the_threads():
    names = SILLY, ACCOUNT, FATHER
    pieces = [clip(name)[0] for name in names]
    events = heard(*pieces)
    assert_each_piece_has_its_words(events, names)
    assert events[0].text.startswith("You don't mean")
    assert events[0].text[-1] in ".?!"
    assert {event.language for event in events} == {"en"}
    assert all(x.text == " ".join(word.text for word in x.words) for x in events)
    assert 0.6 < np.mean([word.confidence for x in events for word in x.words]) < 1
    batch = [utterance(*pieces[:0:-1]), utterance(np.zeros(0, "f")), utterance(*pieces)]
    assert whisper.model(threads=2).many(batch, settings())[1:] == [[], events]


@pytest.mark.parametrize("name", ["hiss", "pink noise", "DTMF", "melody"])
def test_what_is_no_speech_gives_no_words_and_no_hotwords(name):
    assert heard(noises(4)[name], hotwords=("Thornton",)) == []


@pytest.mark.parametrize("fault", ["stop", "loop"])
def test_speech_after_an_early_stop_or_a_loop_is_not_lost(monkeypatch, fault):
    network = whisper.model()._network
    tokens = network.tokens(" You don't mean that you thought me so silly.")
    tokens += tokens[-4:] * 50 * (fault == "loop")

    def faulty(*arguments):
        monkeypatch.undo()
        return [Draft(tokens, 0.9, 0.01, is_cut=fault == "loop")]

    monkeypatch.setattr(network, "decode", faulty)
    names = SILLY, ACCOUNT
    assert_each_piece_has_its_words(heard(*(clip(x)[0] for x in names), language="en"), names)


def test_a_long_text_is_kept_though_the_model_doubts_that_it_is_speech(monkeypatch):
    network, (audio, words) = whisper.model()._network, clip("1688-142285-0001")
    drafts = iter([[Draft(network.tokens(" " + " ".join(words)), 0.44, 0.86, is_cut=False)]])
    monkeypatch.setattr(network, "decode", lambda *_: next(drafts, [Draft([], 0, 1, False)]))
    assert heard(audio, language="en")[0].text.split() == words


def test_what_is_said_twice_is_written_twice():
    events = heard(*[clip(SILLY)[0]] * 2, language="en")
    assert_each_piece_has_its_words(events, [SILLY] * 2)


def test_a_hotword_is_found_in_a_list_too_long_for_a_prompt():
    audio = clip("1688-142285-0005")[0]
    others = tuple(f"item {number}" for number in range(5000))
    assert "Helstone" not in heard(audio, language="en")[0].text
    assert "Helstone" in heard(audio, language="en", hotwords=(*others, "Helstone"))[0].text


def test_a_gpu_that_fails_gives_way_to_the_cpu_unless_it_was_asked_for(monkeypatch):
    locate, runtime = whisper.manifest().locate, sys.modules["ctranslate2"]
    real = runtime.models.Whisper

    def without_cuda(folder, device, **options):
        if device == "cuda":
            raise RuntimeError("Library libcublas.so.12 is not found")
        return real(folder, device, **options)

    monkeypatch.setattr(runtime, "get_cuda_device_count", lambda: 1)
    monkeypatch.setattr(runtime.models, "Whisper", without_cuda)
    with pytest.warns(UserWarning, match="runs on the CPU, since .*libcublas"):
        settings().load(locate, 1)
    with pytest.raises(ValueError, match=r"on cuda: .*libcublas"):
        settings(device="cuda").load(locate, 1)


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        (" It|'s| 3|.|5|%|,| so|-|so|.", " It's| 3.5%,| so-so."),
        (" Oui| ?| «|Non|»| ¿|Qué|?", " Oui ?| «Non»| ¿Qué?"),
        ("今天|好|。|「|iPhone|」|です", "今天|好。|「iPhone」|です"),
        ("เ|ด|ี|ย", "เดี|ย"),
        (" ...", ""),
    ],
)
def test_words_keep_their_punctuation_and_their_scripts_spacing(units, expected):
    units = [Unit(text, 5 * n, 5 * n + 5, [1]) for n, text in enumerate(units.split("|"))]
    words = whisper_words.words(units, [Span(0, 100)], np.ones(100, bool), "en")
    assert "|".join(word.text for word in words) == expected


def test_only_repeats_that_take_no_time_are_dropped():
    def kept(*frames):
        texts = zip(["No,", "no,", "no.", "Go", "on.", "Go", "on."], frames, strict=True)
        words = [Spoken(text, 0, count, 1, "en") for text, count in texts]
        return " ".join(word.text for word in whisper_repeats.without_echoes(words))

    assert kept(9, 8, 9, 9, 9, 9, 9) == "No, no, no. Go on. Go on."
    assert kept(9, 1, 1, 9, 9, 2, 1) == "No, Go on."


def test_a_recording_becomes_subtitles_on_its_own_clock(tmp_path):
    whisper.manifest()
    place_weights("silero-vad")
    names, pause = (SILLY, FATHER), 40 * RATE
    audio = np.concatenate([np.pad(clip(name)[0], (pause, 0)) for name in names])
    soundfile.write(path := tmp_path / "talk.wav", audio, RATE)
    shown = run("score", path, "--model", "whisper:tiny", "--format", "srt").stdout
    first, second = data.package("srt").parse(shown)
    assert "You don't mean" in first.content
    assert "father" in second.content
    assert first.start.total_seconds() == pytest.approx(40.2, abs=0.4)
    assert second.end.total_seconds() == pytest.approx(len(audio) / RATE - 0.4, abs=0.4)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (
            "Margaret said to Mr. Hale that he was quite right",
            ["Margaret said to Mr. Hale", "that he was quite right"],
        ),
        (
            "His poor father, dying in miserable circumstances",
            ["His poor father,", "dying in miserable circumstances"],
        ),
    ],
)
def test_a_cues_first_line_ends_at_a_stop_where_it_can(text, lines):
    words = [Word(each, n / 4, (n + 1) / 4) for n, each in enumerate(text.split())]
    assert [cue[2] for cue in cues(words, text)] == [lines]


def test_a_short_reply_is_heard_in_the_language_of_its_call():
    opening = said("Guten Tag, ich möchte heute Abend einen Tisch für zwei Personen.", "de")
    pause, reply = np.zeros(RATE, np.int16), said("Vielen Dank.", "de")

    def languages(*parts):
        with whisper.pipeline().hub() as hub:
            (call := hub.open(0)).feed(np.concatenate(parts))
            return [event.language for event in call.finish().events if event.text]

    assert languages(reply) != ["de"]
    assert languages(opening, pause, reply, pause, as_int16(clip(SILLY)[0])) == ["de", "de", "en"]
