"""Uncompressed samples, with or without a WAV header, read in order and as they arrive.

libsndfile is not given these because it reads nothing from a WAV whose sizes were left at zero,
and waits for whole blocks on a pipe.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.sources import AudioFile, ByteSource, DamageError, Decode, Depth, Samples
from voxloom.stream.errors import AudioError

MAX_CHANNELS = 1024

_START = re.compile(rb"(?s)(?:RIFF|RIFX|RF64|BW64)....WAVE")
_PCM, _FLOAT, _ALAW, _MULAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_GUID_TAIL = bytes.fromhex("800000aa00389b71")  # of the sub-formats that wrap a plain tag


class PcmFormat(NamedTuple):
    """How bytes become frames."""

    rate: int
    channels: int
    width: int  # bytes a sample
    decode: Callable[[bytes], Samples]
    depth: Depth

    @property
    def frame_bytes(self) -> int:
        return self.width * self.channels


def is_wav(magic: bytes) -> bool:
    return bool(_START.match(magic))


def pcm_format(fmt: bytes, order: str, name: str) -> PcmFormat | None:
    """Reads a WAV's format chunk. Returns None if the samples are compressed."""
    if len(fmt) < 16:
        raise AudioError(f"{name}: its WAV header gives no format before the samples")
    tag, channels, rate, byte_rate, frame, bits = struct.unpack_from(order + "HHIIHH", fmt)
    if tag == _EXTENSIBLE and fmt[32:40] == _GUID_TAIL:
        (tag,) = struct.unpack_from(order + "I", fmt, 24)
    if tag not in (_PCM, _FLOAT, _ALAW, _MULAW):
        return None
    if not 1 <= channels <= MAX_CHANNELS or not rate:
        raise AudioError(f"{name}: its WAV header gives {channels} channels at {rate} Hz")
    width = -(-bits // 8)
    # Samples may sit in wider cells than their bits need. The bytes a second break the tie.
    if frame % channels == 0 and frame // channels > width and byte_rate == rate * frame:
        width = frame // channels
    elif width * channels != frame and width * channels * rate != byte_rate:
        raise AudioError(
            f"{name}: its WAV header contradicts itself: "
            f"{channels} channels of {bits} bits in frames of {frame} bytes"
        )
    if tag == _PCM and 1 <= width <= 8:
        return linear(rate, channels, Depth("integer", 8 * width), order)
    if tag == _FLOAT and width in (4, 8):
        return linear(rate, channels, Depth("float", 8 * width), order)
    if tag in (_ALAW, _MULAW) and width == 1:
        return encoded(rate, channels, "alaw" if tag == _ALAW else "mulaw")
    raise AudioError(f"{name}: WAV format {tag} with {bits} bits a sample is not supported")


def linear(rate: int, channels: int, depth: Depth, order: str, signed: bool = False) -> PcmFormat:
    """Describes integers or floats. Samples of one byte are unsigned, unless `signed` is set."""
    width = depth.bits // 8

    def decode(data: bytes) -> Samples:
        if depth.kind == "float":
            return np.frombuffer(data, f"{order}f{width}").astype(depth.dtype)
        return integers(data, width, order, depth.dtype, signed)

    return PcmFormat(rate, channels, width, decode, depth)


def encoded(rate: int, channels: int, encoding: str) -> PcmFormat:
    """Describes samples in one of the encodings of raw audio."""
    width, decode = ENCODINGS[encoding].width, ENCODINGS[encoding].decode
    stored = {"s16le": Depth("integer", 16), "f32le": Depth("float", 32)}
    return PcmFormat(rate, channels, width, decode, stored.get(encoding, Depth()))


def integers(
    data: bytes, width: int, order: str, dtype: type = np.float32, signed: bool = False
) -> Samples:
    if width == 1 and not signed:
        return (np.frombuffer(data, np.uint8).astype(np.float32) - 128) / np.float32(128)
    if width in (1, 2, 4, 8):
        values = np.frombuffer(data, f"{order}i{width}")
    else:
        cells = np.frombuffer(data, np.uint8).reshape(-1, width)
        wide = np.zeros((len(cells), 8), np.uint8)
        wide[:, 8 - width :] = cells if order == "<" else cells[:, ::-1]
        values = wide.view("<i8").ravel()
    samples: Samples = values.astype(dtype)
    samples *= 2.0 ** (1 - 8 * values.itemsize)
    return samples


def open_pcm(source: ByteSource, pcm: PcmFormat, name: str) -> AudioFile:
    """Opens a source that holds nothing but frames."""
    size, frame_bytes = source.size(), pcm.frame_bytes
    length = None if size is None else size // frame_bytes
    source.forget()

    def decode(frames: int) -> Iterator[Samples]:
        held, count = b"", 0
        while more := source.read1(frames * frame_bytes):
            held += more
            if whole := len(held) - len(held) % frame_bytes:
                yield pcm.decode(held[:whole]).reshape(-1, pcm.channels)
                held, count = held[whole:], count + whole // frame_bytes
        if held.strip(b"\0"):  # A zero may pad an odd length.
            cause = "cut short in the middle of a sample, or its encoding or channels are others"
            raise DamageError(f"{name}: {cause}", count / pcm.rate)

    def seek(frame: int) -> Decode:
        source.seek(min(frame, length or 0) * frame_bytes)
        return decode

    seeking = seek if source.seekable else None
    return AudioFile(name, pcm.rate, pcm.channels, decode, length, pcm.depth, seeking)
