"""Hotwords, keywords and alternatives that a call chooses for itself, through a real server."""

import json
import os
import signal

import pytest
import soundfile

from support import ctc
from support.commands import run
from support.gateways import rest, say
from support.network import PATIENCE
from voxloom.stream.audio.encodings import as_int16
from voxloom.stream.net.protocol import Offer
from voxloom.stream.results import joined
from voxloom.tools.options.remote import as_set

PAUSE = "." * 9
CALL = [
    ({"hotwords": ["one", "r2"], "alternatives": 2}, f"one two{PAUSE}"),
    ({"keywords": ["Hey, Nova!", "c3"]}, "so hey no"),  # The worker is killed in this keyword.
    ({}, f"va{PAUSE}"),
    ({"keywords": [], "hotwords": []}, "three"),
]
PARTS = [(settings, as_int16(ctc.spoken(text))) for settings, text in CALL]


def test_changes_in_mid_call_outlive_the_worker(served):
    def talk(call, parts):
        return [call.configure(settings) or call.run(audio) for settings, audio in parts]

    def send(socket, parts):
        for settings, audio in parts:
            say(socket, "configure", settings=settings)
            socket.send(audio.tobytes())

    with served.pipelines["tones"].hub(1) as hub:
        call = hub.open("a")
        expected = joined([*talk(call, PARTS), call.finish()]).events
    told = [x.text or x.label for x in expected if x.type != "partial"]
    assert told == ["r2", "one two", "c3", "Hey, Nova!", "three"]
    assert expected[-1].alternatives[0].words[0].confidence > 0

    with served.client("tones") as client, served.websocket("/stream") as socket:
        say(socket, "start", model="tones", rate=ctc.RATE)
        send(socket, PARTS[:2])
        messages = []
        while {"type": "unknown_word", "start": 1.6, "label": "c3"} not in messages:
            messages.append(json.loads(socket.recv(PATIENCE)))
        results = talk(call := client.open("a"), PARTS[:2])
        (worker,) = served.workers().values()
        os.kill(worker.load.pid, signal.SIGKILL)
        send(socket, PARTS[2:])
        say(socket, "end")
        assert joined([*results, *talk(call, PARTS[2:]), call.finish()]).events == expected
        events = [each for each in messages + rest(socket) if "start" in each]
    assert events == [each.as_dict() for each in expected]


@pytest.mark.parametrize("style", ["table", "csv", "ctm"])
def test_send_prints_keywords_as_score_does_and_warns_once(served, tmp_path, style):
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.wav", ctc.spoken("so hey nova."), ctc.RATE)
    options = tmp_path, f"--format={style}", "--set=keywords=-hey nova, r2"
    sent = run("send", *options, "--jobs=1", "--model=tones", "--server", served.address)
    scored = run("score", *options, "--jobs=1", "--model", ctc.write_model(tmp_path))
    assert sent.stdout == scored.stdout
    assert sent.stdout.count({"csv": ",'-hey nova,", "ctm": " -hey_nova"}.get(style, "hey")) == 2
    assert sent.stderr.count("'r2'") == scored.stderr.count("'r2'") == 1


def test_a_streams_keywords_decide_what_its_stage_finds():
    subjects = {"wake": "events", "asr": "words"}
    offer = Offer("a", [], False, "words", ["hi"], subjects=subjects, spellers=["wake"])
    assert as_set(offer, {"keywords": ["hello"]}) == offer
    assert as_set(offer, {"wake.keywords": []}).subjects == {"wake": "words", "asr": "words"}
    offer.spellers = ["asr"]
    assert as_set(offer, {"asr.decoder.keywords": ["hello"]}).subject == "events"
    assert offer.spotter is None  # The stage may hear nothing until "hi".
