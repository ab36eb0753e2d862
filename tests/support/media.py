"""Recordings as phones, browsers and editors write them, and reading them back."""

import functools
import io
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import scipy.signal
import soundfile

from support.commands import SPEECH
from voxloom.stream.audio.files import open_audio

VOICE, RATE = soundfile.read(SPEECH, dtype="float32")
SECONDS = len(VOICE) / RATE


def encode(
    format, codec, tracks=(VOICE,), *, rate=RATE, layout="mono", start=0, hole=None, video=0,
    default=None, piped=False, quality=False, languages=(), **options,
):  # fmt: skip
    """A file's bytes. Its audio begins at `start`, and lacks the packets within `hole`.

    `video` is the seconds of picture. A `piped` writer cannot go back to finish its header.
    """
    file = io.BytesIO()
    target = SimpleNamespace(write=file.write) if piped else file
    with av.open(target, "w", format, container_options=options) as container:
        streams = [container.add_stream(codec, rate, layout=layout) for _ in tracks]
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default
        for stream, language in zip(streams, languages, strict=False):
            stream.metadata["language"] = language
        packets = _pictures(container, video) if video else []
        for stream, samples in zip(streams, tracks, strict=True):
            if quality:  # a variable rate
                stream.options = {"flags": "+qscale", "global_quality": "236"}
            stream.codec_context.bit_rate = 4 * rate * max(len(stream.layout.channels) // 2, 1)
            samples = np.float32(scipy.signal.resample_poly(samples, rate, RATE))
            rows = np.tile(samples, (len(stream.layout.channels), 1))
            frame = av.AudioFrame.from_ndarray(rows, "fltp", layout)
            frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start * rate
            packets += [*stream.encode(frame), *stream.encode()]
        for packet in sorted(packets, key=lambda packet: packet.dts * packet.time_base):
            if not (hole and hole[0] <= packet.pts * packet.time_base < hole[1]):
                container.mux(packet)
    return file.getvalue()


def _pictures(container, seconds):
    stream = container.add_stream("mpeg4", 5, width=32, height=32)
    frames = [
        av.VideoFrame.from_ndarray(np.zeros((48, 32), np.uint8), "yuv420p")
        for _ in range(5 * seconds)
    ]
    for number, frame in enumerate(frames):
        frame.pts = number
    return [packet for frame in [*frames, None] for packet in stream.encode(frame)]


def vorbis(samples=VOICE, rate=RATE):
    soundfile.write(file := io.BytesIO(), samples, rate, format="OGG")
    return file.getvalue()


_MAKERS = {
    "a.mp3": lambda: encode("mp3", "libmp3lame"),
    "a.m4a": lambda: encode("ipod", "aac"),
    "a.aac": lambda: encode("adts", "aac"),
    "a.ogg": vorbis,
    "a.opus": lambda: encode("opus", "libopus"),
    "a.flac": lambda: encode("flac", "flac"),
    "a.oga": lambda: encode("ogg", "flac"),
    "a.wma": lambda: encode("asf", "wmav2"),
    "a.webm": lambda: encode("webm", "libopus"),
    "a.mkv": lambda: encode("matroska", "aac", video=13),
    "a.mp4": lambda: encode("mp4", "aac", video=13),
    "a.ts": lambda: encode("mpegts", "aac"),
    "browser.webm": lambda: encode("webm", "libopus", rate=48000, piped=True),
    "browser.mp4": lambda: encode(
        "mp4", "aac", piped=True, movflags="empty_moov", frag_duration="500000"
    ),
    "g726.wav": lambda: encode("wav", "g726", rate=8000),
    "mp3.wav": lambda: encode("wav", "libmp3lame"),
}


@functools.cache
def usual(name):
    return _MAKERS[name]()


def pipe(data, size=4097):
    """Gives `size` bytes at a time, and cannot seek."""
    file = io.BytesIO(data)
    return SimpleNamespace(read=lambda most: file.read(min(most, size)), given=file.tell)


def read(source, **options):
    """(frames, channels), and the rate."""
    with open_audio(io.BytesIO(source) if isinstance(source, bytes) else source, **options) as file:
        return np.concatenate(list(file.blocks())), file.rate


def place_of(part, samples, rate, near=0.0):
    """The time at which `part`, at RATE, is found in `samples`, within a second of `near`."""
    heard = scipy.signal.resample_poly(samples.mean(axis=1), RATE, rate)
    lags = scipy.signal.correlation_lags(len(heard), len(part)) / RATE
    likeness = scipy.signal.correlate(heard, part) * (abs(lags - near) < 1)
    assert likeness.max() > 0.8 * np.dot(part, part)
    return lags[likeness.argmax()]
