"""Deepgram's messages for pipelines whose transcripts come late, or end with turns."""

import math

import pytest

from voxloom.stream import Event, Word
from voxloom.stream.gateways.deepgram import Job
from voxloom.stream.gateways.deepgram_channel import Channel
from voxloom.stream.gateways.inventory import Inventory
from voxloom.stream.gateways.requests import Request
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.net.protocol import Offer

SUBJECTS = {"vad": "speech", "turn": "turns", "stream": "words", "late": "words"}


def job_of(stages, query, name="m", **more):
    subjects, inventory = {name: SUBJECTS[name] for name in stages.split()}, Inventory()
    late = [name for name in subjects if name in ("turn", "late")]
    own = {"subjects": subjects, "recogniser": stages.split()[-1], "utterance_stages": late}
    inventory.offers = [Offer(name, [8000], False, "words", **own, **more)]
    request = Request("GET", f"/v1/listen?{query}", {"upgrade": "websocket"})
    return Job(request, inventory, GatewaySettings())


def told(stages, *steps, query="utterance_end_ms=1000"):
    """A number is the audio heard so far. A "!" marks `speech_final`, and a "~" an interim."""
    messages = []
    channel = Channel(job_of(stages, query), (0, 1), messages.append)
    for step in steps:
        if step == "Finalize":
            channel.finalizes += 1
        else:
            channel.take(step) if isinstance(step, Event) else channel.hear(step)

    def brief(message):
        if message["type"] != "Results":
            return message["type"]
        marks = "~" * (not message["is_final"]) + "!" * message["speech_final"]
        return (
            message["channel"]["alternatives"][0]["transcript"]
            + marks
            + "F" * message["from_finalize"]
        )

    return [*map(brief, messages)]


def said(text, start, end, type="transcript", **more):
    return Event(type, start, end, text=text, words=(Word(text, start, end),) * bool(text), **more)


def speech(start, end):
    return Event("speech_start", start, stage="vad"), Event("speech", start, end, stage="vad")


def test_an_utterance_does_not_end_while_speech_waits_for_its_transcript():
    first = *speech(0, 1), speech(1.7, 2)[0], said("a", 0, 1), 2.6, speech(1.7, 2)[1], 4
    assert told("vad late", *first) == ["a!"]
    assert told("vad late", *first, said("b", 1.7, 2), 4) == ["a!", "b!", "UtteranceEnd"]
    assert told("vad late", *first, 7) == ["a!", "UtteranceEnd"]  # It was noise.


def test_noise_does_not_hold_up_a_streaming_recogniser():
    assert told("vad stream", speech(0, 9)[0], said("a", 0, 1), 2.5) == ["a!", "UtteranceEnd"]


def test_a_late_transcript_leaves_later_partials_waiting():
    steps = said("a", 0, 1, "partial"), said("b", 1.6, 3, "partial"), said("A", 0, 1), math.pi
    query = "utterance_end_ms=1000&interim_results=true"
    assert told("vad stream late", *steps, query=query) == ["a~", "b~", "A!"]
    assert told("vad stream late", *steps, said("", 4, 4), 4)[-1] == "UtteranceEnd"


def test_speech_that_was_cut_for_its_length_ends_even_if_no_word_follows():
    assert told("stream", said("a", 0, 20, continues=True), 21, query="") == ["a"]
    assert told("stream", said("a", 0, 20, continues=True), 22, query="") == ["a", "!"]
    assert told("vad late", speech(0, 40)[0], said("a", 0, 20, continues=True), 30) == ["a"]


def test_with_a_model_of_turns_speech_ends_with_the_turn():
    steps = said("a", 0, 1), 3, said("b", 3, 4), Event("turn_end", 4.2), Event("turn_end", 9)
    assert told("vad turn stream", *steps, query="") == ["a", "b", "!"]
    flushed = "Finalize", *steps[:4], Event("flushed", 5)
    assert told("vad turn stream", *flushed, query="") == ["a", "b!F"]


def test_speech_starts_when_the_detector_says_so():
    steps = *speech(0, 1), said("a", 0, 1, "partial"), said("a", 0, 1)
    assert told("vad stream", *steps, query="vad_events=true") == ["SpeechStarted", "a!"]


@pytest.mark.parametrize(
    ("query", "settings"),
    [
        ("language=de-AT&endpointing=900", {"late.language": "de", "late.pause_ms": 900}),
        ("language=multi&keyterm=a+b", {"late.language": "auto", "late.hotwords": ["a b"]}),
        ("language=en&detect_language=true", {"late.language": "auto"}),
        ("detect_language=false&endpointing=25", {"late.language": "en"}),
    ],
)
def test_the_settings_of_a_model_of_many_languages(query, settings):
    job = job_of("vad late", query, languages=["en", "de"], hotwords=True, detects=True)
    assert job.recogniser.settings == settings


def test_a_language_that_the_server_sets_is_kept():
    assert not job_of("vad late", "", languages=["en", "de"]).recogniser.settings


@pytest.mark.parametrize("name", ["vad%2Bsherpa:my%20model", "vad+sherpa:my+model"])
def test_a_models_name_may_hold_a_plus_and_a_space(name):
    job = job_of("stream", f"model={name}", name="vad+sherpa:my model")
    assert job.recogniser.offer.name == "vad+sherpa:my model"
