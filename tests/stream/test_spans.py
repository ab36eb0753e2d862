import shlex

import numpy as np
import pytest
import soundfile

from support.media import RATE, SECONDS, VOICE, read, usual
from voxloom.stream.audio.spans import Span
from voxloom.stream.corpus.job import Input
from voxloom.stream.errors import AudioError

pytestmark = pytest.mark.filterwarnings("error")


def samples_of(source, span, **fields):
    with Input("x", source, span, **fields).open() as audio:
        return np.concatenate(list(audio.blocks()))


@pytest.fixture(params=["a.wav", "a.aiff", "a.flac", "a.mp3", "a.webm"])
def path(request, tmp_path):
    path = tmp_path / request.param
    if path.suffix in (".wav", ".aiff"):
        soundfile.write(path, np.stack([VOICE, VOICE[::-1]], axis=1), RATE)
    else:
        path.write_bytes(usual(path.name))
    return path


def test_a_span_has_the_samples_that_the_whole_has_there(path):
    whole = read(path)[0]
    for start, end in np.sort(np.random.default_rng(0).integers(len(whole), size=(8, 2))):
        span = Span(start / RATE, end / RATE)
        np.testing.assert_array_equal(samples_of(path, span), whole[start:end])
    last = whole.shape[1] - 1
    np.testing.assert_array_equal(samples_of(path, Span(9, None, last)), whole[9 * RATE :, last:])


def test_a_span_may_pass_the_end_only_by_rounding(path):
    assert len(samples_of(path, Span(10, SECONDS + 0.4))) == len(read(path)[0]) - 10 * RATE
    for span, cause in (
        (Span(10, 12), r"ends at 10\.40. s"),
        (Span(11, 11.2), "ends before this span"),
        (Span(0, 1, 2), "no channel 2"),
    ):
        with pytest.raises(AudioError, match=cause):
            samples_of(path, span)


def test_a_file_that_has_changed_is_decoded_again(tmp_path):
    path = tmp_path / "a"
    for name in ("a.mp3", "a.webm"):
        path.write_bytes(usual(name))
        np.testing.assert_array_equal(samples_of(path, Span(0, 1)), read(path)[0][:RATE])


@pytest.mark.parametrize("name", ["a.opus", "a.flac", "a.mp3"])
def test_only_the_spans_that_damage_may_touch_fail(tmp_path, name):
    data = bytearray(usual(name))
    data[len(data) // 2 : len(data) // 2 + 1000] = bytes(1000)
    (path := tmp_path / name).write_bytes(data)
    np.testing.assert_array_equal(samples_of(path, Span(1, 2)), read(usual(name))[0][RATE:][:RATE])
    with pytest.raises(AudioError, match="damaged"):
        samples_of(path, Span(3, 8))


def test_a_command_runs_once_for_all_its_spans(tmp_path):
    soundfile.write(tmp_path / "a.wav", VOICE, RATE)
    command = f"cd {shlex.quote(str(tmp_path))} && echo >>runs && cat a.wav"
    for start in (3, 1, 2):
        samples = samples_of("cat a.wav |", Span(start, 4), command=command)
        np.testing.assert_array_equal(samples[:, 0], VOICE[start * RATE : 4 * RATE])
    assert (tmp_path / "runs").read_text() == "\n"
    with pytest.raises(AudioError, match="failed with status 3"):
        samples_of("cat a.wav |", None, command=f"{command}; exit 3")
