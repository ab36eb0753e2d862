"""Audio that is written keeps the input's channels and depth."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import stages
from support.commands import run
from support.corpus import ECHO
from support.pipelines import TINY, bursts
from voxloom.stream import recordings
from voxloom.stream.recordings import OutputDepth, open_recording

DEPTHS = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 2, "PCM_32": 6, "FLOAT": 2, "DOUBLE": 3}  # channels


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("echo.toml").write_text(ECHO)


def master(subtype, channels=2, rate=16000):
    """Every bit is in use, and floats go beyond full scale."""
    fine = np.random.default_rng(0).normal(0, 1e-4, (2 * rate, channels))
    samples = bursts(2, rate)[:, None] / 32768 * np.linspace(1, 0.7, channels) + fine
    samples[rate // 2] = 0.9 if subtype.startswith("PCM") else 1.5
    soundfile.write("master.wav", samples, rate, subtype)
    return soundfile.read("master.wav", always_2d=True)[0]


def kind(path):
    found = soundfile.info(path)
    return found.format, found.subtype, found.channels


@pytest.mark.parametrize(("subtype", "channels"), DEPTHS.items())
def test_clips_are_exact_and_audio_keeps_the_depth(subtype, channels):
    samples = master(subtype, channels)
    run("score", "master.wav", "-m", TINY, "--clips", "clips")
    lines = [*map(json.loads, Path("clips/index.jsonl").read_text().splitlines())]
    assert len(lines) == 2
    for line in lines:
        path = Path("clips", line["audio_filepath"])
        expected = samples[round(line["start"] * 16000) : round(line["end"] * 16000)]
        assert kind(path) == ("WAV", subtype, channels)
        np.testing.assert_array_equal(soundfile.read(path, always_2d=True)[0], expected)
    for name, container in ("a.wav", "WAV"), ("a.rf64", "RF64"):
        assert not run("score", "master.wav", "-m", "echo.toml", "--audio", name).stderr
        assert kind(name) == (container, subtype, channels)
        np.testing.assert_allclose(soundfile.read(name, always_2d=True)[0], samples, atol=1e-7)


def test_flac_holds_what_it_can_and_names_the_cure_for_the_rest():
    call = ["score", "master.wav", "-m", "echo.toml", "--audio", "a.flac"]
    master("FLOAT")
    assert "--bits 24" in run(*call, status=1).stderr
    master("PCM_16", channels=9)
    assert "write a .wav" in run(*call, status=1).stderr
    assert not Path("a.flac").exists()
    for subtype in "PCM_U8", "PCM_24":
        samples = master(subtype)
        run(*call)
        assert kind("a.flac") == ("FLAC", subtype.replace("U", "S"), 2)
        np.testing.assert_array_equal(soundfile.read("a.flac")[0], samples)


def test_options_ask_for_other_channels_and_depths():
    master("FLOAT")
    call = ["score", "master.wav", "-m", "echo.toml", "--audio", "a.wav"]
    assert "2 samples were clipped" in run(*call, "--bits", 16).stderr
    with wave.open("a.wav") as file:
        assert file.getparams()[:4] == (2, 2, 16000, 32000)
    for option in ["--mono"], ["--channel", 1]:
        run(*call, *option)
        assert kind("a.wav") == ("WAV", "FLOAT", 1)


@pytest.mark.parametrize("order", [("filter", "vad"), ("vad", "filter", "whistle")])
def test_each_channel_is_denoised_and_speech_is_found_once_in_the_mix(tmp_path, order):
    master("PCM_24", rate=22050)
    call = ["score", "master.wav", "-m", stages.write(tmp_path, *order), "-f", "jsonl"]
    plain, heard = (
        run(*call, "--scores", "a.npz"),
        run(*call, "--scores", "b.npz", "--audio", "a.wav"),
    )
    assert '"speech"' in heard.stdout
    assert (heard.stdout, Path("b.npz").read_bytes()) == (plain.stdout, Path("a.npz").read_bytes())
    assert (plain.stderr, heard.stderr.count("master.wav: the denoiser runs at")) == ("", 1)
    for channel in range(2):
        run(*call, "--channel", channel, "--audio", "one.wav")
        both, one = soundfile.read("a.wav")[0], soundfile.read("one.wav")[0]
        np.testing.assert_array_equal(both[:, channel], one)


def test_a_gated_denoiser_writes_one_channel(tmp_path):
    master("PCM_16")
    model = stages.write(tmp_path, "vad", ("filter", stages.ON_SPEECH))
    call = ["score", "master.wav", "-m", model, "--audio", "a.wav"]
    assert "give --mono" in run(*call, status=1).stderr
    run(*call, "--mono")


@pytest.mark.parametrize("depth", [OutputDepth(24), OutputDepth(32, floats=True)])
def test_a_wav_that_outgrows_its_sizes_becomes_rf64(monkeypatch, depth):
    monkeypatch.setattr(recordings, "_MAX_WAV", 5000)
    monkeypatch.setattr(recordings, "_CHUNK", 999)
    samples = bursts(1)[:7001, None] / np.float32(32768)
    with open_recording(Path("a.wav"), 8000, 1, depth) as recording:
        for block in np.array_split(samples, 9):
            recording.write(block)
    assert kind("a.wav")[0] == "RF64"
    np.testing.assert_array_equal(soundfile.read("a.wav", always_2d=True)[0], samples)
