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


@pytest.mark.parametrize("sizes", [[4000], [3, 6]])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_floats_at_int16_scale_give_one_warning(as_bytes, sizes, recwarn):
    for scale, warnings in (1 / 32768, 0), (1, 1):
        audio = (AUDIO[1500:2500] * scale).astype("<f4")
        with tiny().hub(1) as hub:
            streamed(hub, audio.tobytes() if as_bytes else audio, sizes, encoding="f32le")
        assert ["int16 scale" in str(each.message) for each in recwarn] == [True] * warnings


def test_encodings_go_by_their_usual_names():
    names = {"ulaw": "mulaw", "PCMU": "mulaw", "\u03bc-law": "mulaw", "A-law": "alaw"}
    names |= {"pcm16": "s16le", "linear16": "s16le", "pcm_s16le": "s16le", "float32": "f32le"}
    with tiny().hub() as hub:
        assert {name: hub.open(name, encoding=name).encoding for name in names} == names
