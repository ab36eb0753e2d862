import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import media, whisper
from support.commands import SPEECH, run, start
from support.corpus import ECHO
from support.data import ROOT
from voxloom.stream import Pipeline
from voxloom.tools.main import COMMANDS

PCM, RATE = soundfile.read(SPEECH, dtype="int16")


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expected():
    return Pipeline.load("silero-vad").score(SPEECH)


@pytest.fixture(scope="module")
def segments(expected):
    return [(event.start, event.end) for event in expected.events if event.type == "speech"]


def found(*arguments, **options):
    """Each id's segments."""
    by_id = {}
    for line in run("score", "-f", "jsonl", *arguments, **options).stdout.splitlines():
        event = json.loads(line)
        assert list(event) == ["id", "type", "start", "end"]
        by_id.setdefault(event["id"], []).append((event["start"], event["end"]))
    return by_id


def test_the_sample_has_four_sentences(segments):
    assert len(segments) == 4
    assert found(SPEECH) == {"speech": segments}


def test_every_format_gives_the_same_segments(segments):
    def lines(style):
        return run("score", SPEECH, "--format", style).stdout.splitlines()

    rttm = [line.split(" ") for line in lines("rttm")]
    assert {(len(row), *row[:3], row[7]) for row in rttm} == {
        (10, "SPEAKER", "speech", "1", "speech")
    }
    for times in (
        [(row["start"], row["end"]) for row in csv.DictReader(lines("csv"))],
        [(row[3], float(row[3]) + float(row[4])) for row in rttm],
        [line.split("\t")[:2] for line in lines("audacity")],
        [line.split()[:2] for line in lines("table")[2:-1]],
    ):
        np.testing.assert_allclose(np.array(times, float), segments, atol=5e-4)


@pytest.mark.parametrize("frames", [0, 1, RATE])
def test_the_table_says_when_there_is_no_speech(frames):
    soundfile.write("quiet.wav", np.zeros(frames), RATE)
    table = run("score", "quiet.wav", "--scores", "out.npz").stdout
    assert table == f"quiet.wav\n  no speech in {frames / RATE:.2f} s\n"
    assert np.load("out.npz")["quiet"].shape == (-(-frames // 512), 1)


def test_odd_names_stay_text(segments):
    names = ["a b", 'c,"d"', "=1+1", "e\nf", "g\rh", "\x1b[31mi", os.fsdecode(b"caf\xe9"), "声"]
    Path("in").mkdir()
    for name in names:
        shutil.copy(SPEECH, f"in/{name}.flac")
    ids = [name.replace("\udce9", "\\xe9") for name in sorted(names)]
    assert found("in", "--scores", "out.npz") == dict.fromkeys(ids, segments)
    assert list(np.load("out.npz")) == ids

    def text(style):
        return run("score", "in", "-f", style).stdout_bytes.decode()

    cells = [row["id"] for row in csv.DictReader(io.StringIO(text("csv"), newline=""))]
    assert cells[::4] == [id.replace("=", "'=") for id in ids]
    assert [len(line.split()) for line in text("rttm").splitlines()] == [10] * 32
    assert [line.count("\t") for line in text("audacity").splitlines()] == [2] * 32
    assert len(text("table").splitlines()) == 8 * 8 - 1


def test_bad_files_are_reported_and_the_rest_are_untouched(expected):
    soundfile.write("cut.wav", PCM, RATE)
    os.truncate("cut.wav", 44 + 2 * RATE)
    soundfile.write("nan.wav", np.full(RATE, np.nan), RATE, "FLOAT")
    soundfile.write("slow.wav", PCM[:10], 2_000_000_000 // 2)
    Path("words.wav").write_text("not audio")
    bad = ["cut.wav", "nan.wav", "slow.wav", "words.wav", "gone.wav"]
    result = run("score", *bad, SPEECH, "--scores", "out.npz", status=1)
    errors = [line.split(": ")[:3] for line in result.stderr.splitlines()]
    assert errors == [["voxloom", "error", name] for name in bad]
    assert "of speech in 1.00 s" in result.stdout  # what the cut file does hold
    with np.load("out.npz") as stored:
        assert list(stored) == ["speech"]
        np.testing.assert_array_equal(stored["speech"], expected.scores)


def test_channels(expected, segments):
    soundfile.write("two.wav", np.stack([0 * PCM, PCM], axis=1), RATE)
    assert found("two.wav", "--channel", "0") == {}
    assert found("two.wav", "--channel", "1") == {"two": segments}
    assert found("two.wav", "--channel", "split", "--scores", "out.npz") == {"two-ch1": segments}
    np.testing.assert_array_equal(np.load("out.npz")["two-ch1"], expected.scores)
    assert "channel 0: no speech" in run("score", "two.wav", "--channel", "split").stdout
    assert "no channel 2" in run("score", "two.wav", "--channel", "2", status=1).stderr


def test_an_inverted_channel_cancels_nothing(segments):
    soundfile.write("two.wav", np.stack([PCM, -PCM], axis=1), RATE)
    assert found("two.wav") == {"two": segments}


def test_a_warning_is_one_plain_line():
    Path("muted.webm").write_bytes(media.encode("webm", "libopus", hole=(2, 4)))
    (line,) = run("score", "muted.webm").stderr.splitlines()
    assert line.startswith("voxloom: warning: muted.webm: has no audio for")


def test_decoder_settings(segments):
    joined = {"speech": [(segments[0][0], len(PCM) / RATE)]}
    assert found(SPEECH, "--min-silence-duration-ms", "2000") == joined
    assert found(SPEECH, "--set", "decoder.min_silence_duration_ms=2000") == joined
    assert found(SPEECH, "--threshold", "0.99") != {"speech": segments}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model silero", "silero-vad"),
        ("--set decoder.treshold=1", "threshold"),
        ("--set threshold", "KEY=VALUE"),
        ("--encoding mulaw", "needs --rate"),
        ("--scores ark:in.flac", "is an input"),
        ("--audio in.flac", "is an input"),
        ("--audio out.wav", "makes no audio"),
        ("other.wav --audio out.wav", "needs a folder"),
        ("--scores ark:- -f csv", "standard output"),
    ],
)
def test_a_wrong_call_changes_nothing(arguments, message):
    shutil.copy(SPEECH, "in.flac")
    assert message in run("score", "in.flac", *arguments.split(), status=2).stderr
    assert [file.read_bytes() for file in Path().iterdir()] == [SPEECH.read_bytes()]


def test_scores_on_standard_output(expected):
    key, _, *values, _ = run("score", SPEECH, "--scores", "ark,t:-").stdout.split()
    assert key == "speech"
    np.testing.assert_array_equal(np.array(values, np.float32), expected.scores.ravel())


def test_audio_is_aligned_with_its_input_and_as_long():
    Path("echo.toml").write_text(ECHO)
    stereo = np.stack([PCM, PCM[::-1]], axis=1)
    for folder, samples in [("a", PCM), ("b", stereo)]:
        Path(folder).mkdir()
        soundfile.write(f"{folder}/call.wav", samples, RATE)
    run("score", "a", "-m", "echo.toml", "--audio", "one.flac")
    run("score", "a", "b", "-m", "echo.toml", "--audio", "out", "--channel", "split")
    for path, samples in [("one.flac", PCM), ("out/a/call.wav", PCM), ("out/b/call.wav", stereo)]:
        np.testing.assert_array_equal(soundfile.read(path, dtype="int16")[0], samples)


def test_standard_input_is_scored_as_it_arrives(segments):
    with start("score", "-", "--rate", RATE, "-f", "jsonl") as process:
        process.stdin.write(PCM[: 3 * RATE].tobytes())
        process.stdin.flush()
        first = process.stdout.readline()
        rest, errors = process.communicate(PCM[3 * RATE :].tobytes())
    events = [json.loads(line) for line in (first + rest).splitlines()]
    assert [(event["start"], event["end"]) for event in events] == segments
    assert (process.returncode, errors) == (0, b"")


def test_a_failure_is_reported_while_its_pipe_is_still_open():
    with start("score", "-", "--rate", RATE, "--encoding", "f32le") as process:
        process.stdin.write(np.full(1000, np.nan, np.float32).tobytes())
        process.stdin.flush()
        assert process.wait(60) == 1
        assert b"NaN" in process.stderr.read()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_partial_output(number):
    Path("out.npz").write_bytes(b"older")
    with start("score", "-", "--rate", RATE, "--scores", "out.npz") as process:
        process.stdin.write(PCM[:RATE].tobytes())
        process.stdin.flush()
        process.stdout.readline()
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", 128 + number)
    assert [file.read_bytes() for file in Path().iterdir()] == [b"older"]


def test_a_closed_pipe_ends_it_quietly():
    with start("score", SPEECH) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_with_examples(name):
    assert f"  voxloom {name}" in run(name, "--help").stdout
    assert name in run("--help").stdout


def test_version_and_models(expected):
    assert run("--version").stdout.startswith("voxloom 0.")
    _, row = run("models", "--fetch", "silero-vad").stdout.splitlines()
    assert row.split()[:5] == ["silero-vad", "8,", "16", "MIT", "yes"]
    assert "silero-vad" in run("models", "silero", status=2).stderr


def test_a_published_model_is_fetched_by_its_name():
    whisper.manifest()
    assert run("models", "--fetch", "whisper:tiny").stdout == "whisper:tiny is ready\n"


@pytest.mark.parametrize(("sample", "calls"), [("score_file.py", 1), ("many_calls.py", 16)])
def test_the_samples_run(segments, sample, calls):
    output = subprocess.check_output([sys.executable, ROOT / "samples" / sample], text=True)
    for start_time, end_time in segments:
        assert output.count(f"speech from {start_time:.3f} to {end_time:.3f} s") == calls
