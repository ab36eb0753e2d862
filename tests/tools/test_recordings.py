"""The recordings that people really have, scored from end to end and compared with the WAV."""

import io
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import soundfile

from support.commands import run, start
from support.media import RATE, SECONDS, VOICE, encode, usual
from support.sound import program
from voxloom.stream import AudioError, Pipeline

CODED = 0.17  # seconds by which a codec and its delay may move an edge


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("s.wav", VOICE, RATE)


@pytest.fixture(scope="module")
def vad():
    return Pipeline.load("silero-vad")


def segments_of(result):
    return np.array([(event.start, event.end) for event in result.events if event.type == "speech"])


@pytest.fixture(scope="module")
def four(vad):
    segments = segments_of(vad.score(VOICE, RATE))
    assert len(segments) == 4
    return segments


def scored(*arguments, said="", status=0):
    """Each id's segments. Standard error is empty, unless it holds what is `said`."""
    result, by_id = run("score", "-f", "jsonl", *arguments, status=status), {}
    assert said in result.stderr if said else not result.stderr
    for event in map(json.loads, result.stdout.splitlines()):
        by_id.setdefault(event["id"], []).append((event["start"], event["end"]))
    return by_id


def assert_heard(name, data, expected):
    Path(name).write_bytes(data)
    np.testing.assert_allclose(scored(name)[Path(name).stem], expected, atol=CODED)


def test_a_variable_rate_mp3_with_no_length_header(four):
    data = encode("mp3", "libmp3lame", rate=44100, quality=True, write_xing="0")
    assert soundfile.info(io.BytesIO(data)).duration != pytest.approx(SECONDS, abs=1)
    assert_heard("a.mp3", data, four)


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.opus"])
def test_joined_mp3s_and_chained_oggs(vad, name):
    eight = segments_of(vad.score(np.tile(VOICE, 2), RATE))
    assert len(eight) == 8
    assert_heard(name, usual(name) * 2, eight)


def test_a_folder_gives_its_videos_and_counts_what_it_leaves_out():
    Path("in").mkdir()
    Path("s.wav").rename("in/s.wav")
    Path("in/v.MP4").write_bytes(usual("a.mp4"))
    for name in ("a.txt", "b.TXT", "c.jpg", "README", ".DS_Store"):
        Path("in", name).touch()
    found = scored("in", said="in: left out 2 .txt, 1 hidden, 1 with no suffix, 1 .jpg\n")
    assert {id: len(segments) for id, segments in found.items()} == {"s": 4, "v": 4}


@pytest.mark.parametrize(
    "name", ["a.m4a", "a.mp4", "a.wma", "a.oga", "g726.wav", "browser.webm", "browser.mp4"]
)
def test_phone_and_browser_recordings_and_videos(four, name):
    assert_heard(name, usual(name), four)


@pytest.mark.parametrize(
    ("name", "command"),
    [("a.amr", "sox s.wav -r 8000 -t amr-nb -"), ("a.spx", "speexenc --quiet s.wav -")],
)
def test_amr_and_speex(four, name, command):
    tool, *arguments = command.split()
    assert_heard(name, subprocess.check_output([program(tool), *arguments]), four)


def test_a_video_with_no_sound_says_so():
    Path("v.mp4").write_bytes(encode("mp4", "aac", [], video=1))
    assert not scored("v.mp4", said="v.mp4: this video has no sound", status=1)


def test_mp3_in_a_wav(four):
    assert_heard("a.wav", usual("mp3.wav"), four)


@pytest.mark.parametrize(
    ("suffix", "rate", "subtype"),
    [
        *[("ulaw", 8000, "ULAW"), ("ALAW", 8000, "ALAW"), ("gsm", 8000, "GSM610")],
        *[("sln", 8000, "PCM_16"), ("sln16", 16000, "PCM_16"), ("sln44", 44100, "PCM_16")],
        ("g722", 16000, None),
    ],
)
def test_a_telephony_suffix_gives_the_rate_and_encoding(four, suffix, rate, subtype):
    file = io.BytesIO(b"" if subtype else encode("g722", "g722"))
    if subtype:
        samples = scipy.signal.resample_poly(VOICE, rate, RATE)
        soundfile.write(
            file, samples, rate, subtype, "LITTLE" * (subtype == "PCM_16") or None, "RAW"
        )
    assert_heard(f"a.{suffix}", file.getvalue(), four)


def test_options_override_a_suffix_and_a_bare_raw_file_still_asks():
    soundfile.write("a.ulaw", VOICE, RATE, "ULAW", format="RAW")
    soundfile.write("a.wav", VOICE, RATE, "ULAW")
    assert scored("a.ulaw", "--rate", RATE) == scored("a.wav")
    assert scored("a.ulaw", "--rate", RATE, "--encoding", "PCMU") == scored("a.wav")
    assert not scored("a.ulaw", "--rate", RATE, "--encoding", "mp3", said="use s16le", status=2)
    for name in ("a.raw", "a.pcm"):
        soundfile.write(name, VOICE, RATE, "PCM_16", format="RAW")
        assert not scored(name, said="need a rate and encoding", status=1)


@pytest.mark.parametrize("scale", [2**15, 2**31])
def test_floats_at_an_integer_scale_fail(vad, scale):
    loud = VOICE * scale
    soundfile.write("loud.wav", loud, RATE, "FLOAT")
    Path("loud.raw").write_bytes(loud.tobytes())
    for arguments in ["loud.wav"], ["loud.raw", "--rate", RATE, "--encoding", "f32le"]:
        assert run("score", *arguments, status=1).stderr.count(str(scale)) == 1
    assert str(scale) in run("features", "loud.wav", "--frontend=mfcc", "-oa.npz", status=1).stderr
    for samples in loud, np.stack([loud, -loud]), loud.tolist():
        with pytest.raises(AudioError, match=str(scale)):
            vad.score(samples, RATE)
    for integers in loud.astype(np.int32), loud.astype(int).tolist():
        with pytest.raises(AudioError, match="whose scale is unknown"):
            vad.score(integers, RATE)


@pytest.mark.parametrize("name", ["s.wav", "a.m4a", "a.flac"])
def test_an_open_file_or_its_bytes_score_as_the_file(vad, name):
    if name != "s.wav":
        Path(name).write_bytes(usual(name))
    data, expected = Path(name).read_bytes(), vad.score(name).scores
    with Path(name).open("rb") as file:
        for given in (file, io.BytesIO(data), data, bytearray(data), memoryview(data)):
            np.testing.assert_array_equal(vad.score(given).scores, expected)
    with Path(name).open() as file, pytest.raises(TypeError, match='"rb"'):
        vad.score(file)
    with pytest.raises(AudioError, match="the bytes: not in a known audio format"):
        vad.score(b"words " * 99, RATE)


@pytest.mark.parametrize("channels", [1, 2])
def test_an_array_may_have_its_channels_first(vad, channels):
    rows = np.stack([VOICE, VOICE[::-1]])[:channels]
    for channel in (None, channels - 1):
        first, last = (vad.score(each, RATE, channel=channel).scores for each in (rows, rows.T))
        np.testing.assert_array_equal(first, last)


def heard_in(vad, start, end):
    return segments_of(vad.score(VOICE[round(start * RATE) : round(end * RATE)], RATE))


@pytest.mark.parametrize("jobs", [1, 2])
def test_each_span_of_a_kaldi_folder_or_a_nemo_manifest_is_an_input(vad, jobs):
    Path("data").mkdir()
    Path("data/wav.scp").write_text("call s.wav\n")
    Path("data/segments").write_text("one call 0.5 5\ntwo call 5.0 -1\n")
    lines = [{"offset": 0.5, "duration": 4.5}, {"offset": 5, "duration": None}]
    Path("m.json").write_text(
        "".join(json.dumps({"audio_filepath": "s.wav"} | x) + "\n" for x in lines)
    )
    found = scored("data", "m.json", "--jobs", jobs)
    assert list(found) == ["one", "two", "s-00000500-00005000", "s-00005000"]
    for segments, span in zip(found.values(), [(0.5, 5), (5, 11)] * 2, strict=True):
        np.testing.assert_allclose(segments, heard_in(vad, *span), atol=1e-6)


def test_commands_in_a_wav_scp_run_only_when_allowed(four):
    Path("wav.scp").write_text(f"call touch ran; {program('sox')} s.wav -t wav - |\n")
    assert not scored("wav.scp", said="never run without --allow-commands", status=1)
    assert not Path("ran").exists()
    np.testing.assert_allclose(scored("wav.scp", "--allow-commands")["call"], four, atol=1e-6)


def test_a_track_is_chosen_by_its_number():
    Path("v.mkv").write_bytes(encode("matroska", "aac", [0 * VOICE, VOICE], video=1))
    assert not scored("v.mkv", said="choose one with --track", status=1)
    assert len(scored("v.mkv", "--track", 1)["v"]) == 4


def test_a_browser_recording_on_standard_input_is_scored_as_it_arrives(four):
    data = usual("browser.webm")
    with start("score", "-", "-f", "jsonl") as process:
        process.stdin.write(data[: len(data) // 2])
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["end"] == pytest.approx(four[0, 1], abs=CODED)
        process.terminate()  # while it waits inside the decoder
        assert (process.wait(), process.stderr.read()) == (143, b"")
