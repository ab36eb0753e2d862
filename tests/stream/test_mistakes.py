"""What people feed by mistake, and the names that they give encodings."""

import io

import av
import numpy as np
import pytest
import soundfile

from support.pipelines import assert_same, bursts, streamed, tiny
from voxloom.stream import AudioError

AUDIO = bursts(1)


def encoded(container, codec):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(AUDIO[None], layout="mono")
        frame.rate = 8000
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def wav(rate=8000, subtype="PCM_16", channels=1, kind="WAV"):
    file = io.BytesIO()
    soundfile.write(file, np.tile(AUDIO[:, None], channels), rate, subtype, format=kind)
    return file.getvalue()


@pytest.mark.parametrize("size", [1, 3, 320, 1 << 20])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("WebM", lambda: encoded("webm", "libopus")),
        ("Ogg", lambda: encoded("ogg", "libopus")),
        ("MP4", lambda: encoded("mp4", "aac")),
        ("MP3", lambda: encoded("mp3", "mp3")),
        ("FLAC", lambda: wav(kind="FLAC")),
        ("WAV file .s16le, 44100 Hz, mono", lambda: wav(rate=44100)),
        ("WAV file .f32le, 8000 Hz, 2 channels", lambda: wav(subtype="FLOAT", channels=2)),
    ],
)
def test_a_file_fed_as_raw_samples_is_refused_by_name(name, make, size):
    data = make()
    with tiny().hub(2) as hub:
        with pytest.raises(AudioError, match=f"stream 'streamed': it was fed an? {name}"):
            streamed(hub, data, [size])
        hub.open("many")
        with pytest.raises(AudioError, match=f"stream 'many': it was fed an? {name}"):
            [hub.feed_many(["many"], data[at : at + size]) for at in range(0, 200, size)]


@pytest.mark.parametrize("size", [1, 320])
@pytest.mark.parametrize("kind", ["WAV", "WAVEX"])
def test_a_wav_header_that_agrees_with_its_stream_is_taken(kind, size):
    data = wav(kind=kind)
    with tiny().hub(1) as hub:
        assert_same(streamed(hub, data, [size]), tiny().score(np.frombuffer(data, "<i2"), 8000))


def test_a_wav_of_floats_is_refused_since_its_header_is_no_audio():
    with tiny().hub(1) as hub, pytest.raises(AudioError, match=r"it was fed a WAV file \(f32le"):
        streamed(hub, wav(subtype="FLOAT"), [320], encoding="f32le")


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("rate", [8000, 11025])
@pytest.mark.parametrize("scale", [2**15, 2**31])
def test_floats_at_an_integer_scale_fail_their_stream_at_one_place(scale, rate, backend):
    audio = (AUDIO[:4000] / 32768).astype("<f4")
    audio[2000:] *= scale
    with tiny().hub(1, backend=backend) as hub:
        results = [
            streamed(hub, data, sizes, rate=rate, encoding=encoding)
            for data, encoding in [(audio, "s16le"), (audio.tobytes(), "f32le")]
            for sizes in ([1 << 20], [13, 160])
        ]
        assert streamed(hub, audio[:2000], [160], rate=rate).error is None  # in the same slot
    assert "int16 scale" in results[0].error
    assert "int32 scale" in results[0].error
    for result in results:
        assert_same(result, results[0])
        assert result.error == results[0].error


def test_floats_somewhat_over_full_scale_are_audio():
    with tiny().hub(1) as hub:
        assert streamed(hub, np.float32([32, -32, 4, 0] * 1000), [160]).error is None


def test_encodings_go_by_their_usual_names():
    names = {"ulaw": "mulaw", "PCMU": "mulaw", "\u03bc-law": "mulaw", "A-law": "alaw"}
    names |= {"pcm16": "s16le", "linear16": "s16le", "pcm_s16le": "s16le", "float32": "f32le"}
    with tiny().hub() as hub:
        assert {name: hub.open(name, encoding=name).encoding for name in names} == names
