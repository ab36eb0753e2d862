"""`voxloom listen`, through real PortAudio but for the last test."""

import json
import os
import pty
import signal
import subprocess
import time
from contextlib import contextmanager

import click
import numpy as np
import pytest
import scipy.signal
import soundfile

from support import ctc, tones
from support.commands import SPEECH, run, start
from support.data import package
from support.sound import BLOCK, RATE, StereoOnly, pretend_portaudio, sound_server
from voxloom.stream import Pipeline
from voxloom.tools.output.terminal import StatusLine


@pytest.fixture(scope="module")
def environment():
    package("_sounddevice")  # importing sounddevice itself would open this machine's own devices
    with sound_server() as variables:
        yield variables


@contextmanager
def listening(environment, *arguments, **options):
    with start("listen", *arguments, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def playing(environment, path):
    # With a long buffer, a busy machine puts no gaps in the speech.
    with subprocess.Popen(["paplay", "--latency-msec=5000", path], env=environment) as player:
        try:
            yield
        finally:
            player.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_speech_is_heard_and_a_signal_closes_the_last_segment(environment, tmp_path, number):
    events = Pipeline.load("silero-vad").score(SPEECH).events
    samples, rate = soundfile.read(SPEECH)
    soundfile.write(tmp_path / "two.wav", samples[: round(events[3].end * rate)], rate)
    # No silence is long enough to end a segment, so only the flush can.
    settings = ["--min-silence-duration-ms", "3600000"] if number == signal.SIGTERM else []
    with listening(environment, "--duration", 60, *settings) as process:
        while not (line := process.stderr.readline()).startswith(b"Listening"):
            assert line, "it ended before it listened"
        with playing(environment, tmp_path / "two.wav"):
            lines = [process.stdout.readline()]
            if not settings:  # a stall between the sentences' starts must not move the second
                process.send_signal(signal.SIGSTOP)
                time.sleep(0.5)
                process.send_signal(signal.SIGCONT)
                lines += [process.stdout.readline(), process.stdout.readline()]
            process.send_signal(number)
            lines += process.stdout.readlines()
        assert process.wait() == 0
        assert b"Traceback" not in process.stderr.read()
    heard = [json.loads(line) for line in lines]
    assert [event["type"] for event in heard] == ["speech_start", "speech"] * (1 if settings else 2)
    assert {event["id"] for event in heard} == {"microphone"}
    assert heard[-1]["start"] == heard[-2]["start"] < heard[-1]["end"] < 60
    if not settings:
        gap = events[2].start - events[0].start
        assert heard[2]["start"] - heard[0]["start"] == pytest.approx(gap, abs=0.2)


def test_a_terminal_gets_a_meter_and_a_summary(environment):
    screen, terminal = pty.openpty()
    variables = environment | {"TERM": "xterm"}
    with listening(variables, "--duration", 0.5, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while b"in 0.50 s" not in shown:
            shown += os.read(screen, 4096)
        assert process.wait() == 0
    os.close(screen)
    assert b"level" in shown
    assert b"score" in shown


def test_devices_are_listed_and_a_wrong_one_is_refused(environment):
    with listening(environment, "--list-devices") as process:
        assert b", default)" in process.communicate()[0]
    with listening(environment, "--device", "no such thing") as process:
        assert b"choose from" in process.communicate()[1]
        assert process.returncode == 1


def test_a_48_khz_stereo_device_that_overruns_keeps_the_clock(monkeypatch):
    sound = scipy.signal.resample_poly(soundfile.read(SPEECH)[0], 3, 1)

    def record(stream):
        stream.capture(2 * RATE // BLOCK, sound=sound)
        stream.capture(3 * RATE // BLOCK, skipped=RATE // 2, sound=sound)  # in the first pause

    pretend_portaudio(monkeypatch)
    monkeypatch.setattr(StereoOnly, "start", record)
    result = run("listen", status=1)
    heard = [json.loads(line) for line in result.stdout.splitlines()]
    expected = Pipeline.load("silero-vad").score(SPEECH).events
    np.testing.assert_allclose(
        [(event["start"], event["end"]) for event in heard[1::2]],
        [(event.start, event.end) for event in expected[1:4:2]],
        atol=0.033,  # a frame
    )
    assert "0.500 s of audio was lost, in 1 gap" in result.stderr
    assert "the device stopped after 5.5 s" in result.stderr


def test_lost_audio_alone_is_a_failure(monkeypatch):
    def record(stream):
        stream.capture(RATE // BLOCK, sound=(hum := np.full(3 * RATE, 0.01)))
        stream.capture(RATE // BLOCK, skipped=RATE // 2, sound=hum)

    pretend_portaudio(monkeypatch)
    monkeypatch.setattr(StereoOnly, "start", record)
    assert "error: 0.500 s of audio was lost" in run("listen", "--duration", 2, status=1).stderr


def test_a_kaldi_model_gives_partial_text_and_then_a_transcript(monkeypatch):
    sound = scipy.signal.resample_poly(tones.speak("eat a kite .")[0] / 32768, RATE // 8000, 1)
    pretend_portaudio(monkeypatch)
    monkeypatch.setattr(StereoOnly, "start", lambda x: x.capture(len(sound) // BLOCK, sound=sound))
    result = run("listen", "-m", tones.CASES / "model", status=1)  # it runs dry
    first, *_, last = ((x["type"], x["text"]) for x in map(json.loads, result.stdout.splitlines()))
    assert (first[0], last) == ("partial", ("transcript", "eat a kite"))


def test_the_words_so_far_are_shown_in_place(monkeypatch, tmp_path):
    text = "a sentence that is far too long for the one line of a narrow terminal"
    sound = scipy.signal.resample_poly(ctc.spoken(text + "." * 10), RATE // ctc.RATE, 1)
    pretend_portaudio(monkeypatch)
    monkeypatch.setattr(StereoOnly, "start", lambda x: x.capture(len(sound) // BLOCK, sound=sound))
    monkeypatch.setattr(StatusLine, "due", True)
    for name, value in ("FORCE_COLOR", "1"), ("TERM", "xterm"), ("COLUMNS", "70"):
        monkeypatch.setenv(name, value)
    result = run("listen", "-m", ctc.write_model(tmp_path), "-f", "text", status=1)  # it runs dry
    assert result.stdout == text + "\n"
    drawn = [x for x in click.unstyle(result.stderr).replace("\r", "\n").split("\n") if "dB" in x]
    assert any("dB  a sentence" in line for line in drawn)
    assert any("dB  ..." in line and "of a narrow" in line for line in drawn)
    assert max(map(len, drawn)) <= 70
