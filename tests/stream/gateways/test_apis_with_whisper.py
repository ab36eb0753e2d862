"""The manual's examples of both APIs, with Whisper on real speech."""

import re
import shlex
import subprocess

import pytest

from support import whisper
from support.apis import deepgram_at, finals, kill_busy_worker, listened, openai_at
from support.commands import SPEECH
from support.data import ROOT
from support.gateways import Served
from support.manual import MANUAL, blocks
from support.sound import program, wait_until
from voxloom.stream import Pipeline

PAGE = MANUAL / "gateways.md"


@pytest.fixture(scope="module")
def served():
    whisper.pipeline()
    with Served({"whisper": "whisper:tiny"}) as served:
        yield served


def scored(path):
    """The text of a sample as a file, and the texts of its utterances."""
    live = Pipeline.load("whisper:tiny", {"window_s": 0, "language": "en"})
    results = [x.score(path) for x in (whisper.pipeline(), live)]
    whole, each = ([x.text for x in result.events if x.type == "transcript"] for result in results)
    return " ".join(whole), each


def test_the_examples_give_scores_words(served, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    port, (whole, each) = str(served.ports["http"]), scored("samples/talk.flac")
    for block in blocks(PAGE, "python"):
        if "api_key" in block:
            exec(block.replace("8080", port), {})
    assert capsys.readouterr().out.splitlines() == [whole, whole, *each]
    for line in re.findall(r"^curl (.*)", blocks(PAGE, "sh")[0].replace("8080", port), re.M):
        command = [program("curl"), "--noproxy", "*", *shlex.split(line)]
        assert (
            each[-1].split()[-1] in subprocess.run(command, capture_output=True, text=True).stdout
        )


def test_the_language_is_detected(served):
    with openai_at(served) as client:
        answer = client.audio.transcriptions.create(model="gpt-transcribe", file=SPEECH)
    assert [language.code for language in answer.languages] == ["en"]
    media = deepgram_at(served).listen.v1.media
    answer = media.transcribe_file(request=SPEECH.read_bytes(), detect_language=True)
    assert answer.results.channels[0].detected_language == "en"


def test_a_call_goes_on_when_its_worker_is_killed(served):
    wait_until(lambda: not served.streams())
    audio = SPEECH.read_bytes()
    steps = audio[: len(audio) // 2], lambda _: kill_busy_worker(served), audio[len(audio) // 2 :]
    messages = listened(deepgram_at(served), *steps, vad_events="true")
    assert finals(messages) == scored(SPEECH)[1]
    assert [x.type for x in messages].count("SpeechStarted") == 4
