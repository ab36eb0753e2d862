"""What /stream gives for a file beside its events, and the limits on files."""

import base64
import io

import numpy as np
import pytest
import soundfile

from support import ctc
from support.commands import run
from support.gateways import Gateway, pieces, rest, say
from voxloom.stream.audio.encodings import encode
from voxloom.stream.gateways.peaks import Peaks

TALK = ctc.spoken(".hi you..........how are you.")


def sent(gateway, data, **start):
    with gateway.websocket("/stream") as connection:
        say(connection, "start", model="tones", **start)
        for piece in pieces(data, 5000):
            connection.send(piece)
        say(connection, "end")
        return rest(connection)


def test_progress_input_and_subtitles(served, tmp_path):
    soundfile.write(path := tmp_path / "talk.flac", TALK, 8000)
    messages = sent(served, path.read_bytes(), want=["progress", "input", "subtitles"])
    progress = [each for each in messages if each["type"] == "progress"]
    samples = soundfile.read(path, dtype="float32")[0]
    assert b"".join(base64.b64decode(x["audio"]) for x in progress) == encode(samples, "s16le")
    peaks = [peak for each in progress for peak in each["peaks"]]
    np.testing.assert_allclose(peaks, abs(samples).reshape(-1, 160).max(axis=1), atol=1e-3)
    assert progress[-1]["seconds"] == progress[-1]["duration"] == len(TALK) / 8000
    assert progress[-1]["read"] == path.stat().st_size
    for style in "srt", "vtt":
        scored = run("score", path, "--model", ctc.write_model(tmp_path), "--format", style).stdout
        assert "".join(x[style] for x in messages if x["type"] == "subtitles") == scored
        assert scored.count("-->") == 2


@pytest.mark.parametrize("rate", [8000, 11025, 44100])
def test_peaks_do_not_depend_on_how_samples_are_cut(rate):
    chance = np.random.default_rng(rate)
    samples, peaks = chance.uniform(-1, 1, rate).astype("f") ** 99, Peaks(rate)
    blocks = np.split(samples, np.sort(chance.integers(0, rate, 200)))
    expected = [abs(samples[n * rate // 50 : (n + 1) * rate // 50]).max() for n in range(50)]
    np.testing.assert_allclose([x for y in blocks for x in peaks.of(y)], expected, atol=1e-3)


def test_a_files_name_tells_its_format_and_is_in_its_errors(served):
    messages = sent(served, encode(TALK, "alaw"), name="call.alaw")
    assert [x["text"] for x in messages if x["type"] == "transcript"] == ["hi you", "how are you"]
    assert sent(served, b"words", name="a\nb.wav")[-1]["message"].startswith("a\\nb.wav: not in")


def test_a_file_past_the_limit_is_refused_but_a_long_stream_is_not(served):
    soundfile.write(long := io.BytesIO(), np.zeros(140_000), 8000, "DOUBLE", format="WAV")
    with Gateway(served.address, "--max-upload=1") as gateway:
        assert sent(gateway, long.getvalue())[-1] == {"type": "end"}
        with gateway.websocket("/stream") as connection:
            say(connection, "start", size=(1 << 20) + 1)
            (error,) = rest(connection)
        assert (error["code"], "1 MiB" in error["message"]) == ("size", True)
