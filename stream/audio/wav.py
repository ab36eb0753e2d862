"""Uncompressed samples, with or without a WAV header, read in order and as they arrive.

libsndfile is not given these because it reads nothing from a WAV whose sizes were left at zero,
and waits for whole blocks on a pipe.
"""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.sources import (
    ByteSource,
    DamageError,
    Decoder,
    Depth,
    Samples,
)
from voxloom.stream.errors import AudioError

MAX_CHANNELS = 1024

_START = re.compile(rb"(?s)(?:RIFF|RIFX|RF64|BW64)....WAVE")
_PCM, _FLOAT, _ALAW, _MULAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_GUID_TAIL = bytes.fromhex("800000aa00389b71")  # of the sub-formats that wrap a plain tag


@dataclass(frozen=True)
class Layout:
    """How bytes become frames."""

    rate: int
    channels: int
    width: int  # bytes a sample
    decode: Callable[[bytes], Samples]
    depth: Depth


def is_wav(magic: bytes) -> bool:
    return bool(_START.match(magic))


def layout_of(fmt: bytes, order: str, name: str) -> Layout | None:
    """From a WAV's format chunk. None if the samples are compressed."""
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


def linear(rate: int, channels: int, stored: Depth, order: str) -> Layout:
    width = stored.bits // 8
    decode = integers if stored.kind == "integer" else _floats
    return Layout(
        rate, channels, width, partial(decode, width=width, order=order, dtype=stored.dtype), stored
    )


def encoded(rate: int, channels: int, encoding: str) -> Layout:
    """Samples in one of the encodings of raw audio."""
    width, decode = ENCODINGS[encoding].width, ENCODINGS[encoding].decode
    stored = {"s16le": Depth("integer", 16), "f32le": Depth("float", 32)}
    return Layout(rate, channels, width, decode, stored.get(encoding, Depth()))


def integers(data: bytes, width: int, order: str, dtype: type = np.float32) -> Samples:
    if width == 1:  # the only unsigned width
        return (np.frombuffer(data, np.uint8).astype(np.float32) - 128) / np.float32(128)
    if width in (2, 4, 8):
        values = np.frombuffer(data, f"{order}i{width}")
    else:
        cells = np.frombuffer(data, np.uint8).reshape(-1, width)
        wide = np.zeros((len(cells), 8), np.uint8)
        wide[:, 8 - width :] = cells if order == "<" else cells[:, ::-1]
        values = wide.view("<i8").ravel()
    return np.asarray(np.multiply(values, 2.0 ** (1 - 8 * values.itemsize), dtype=dtype))


def _floats(data: bytes, width: int, order: str, dtype: type) -> Samples:
    return np.frombuffer(data, f"{order}f{width}").astype(dtype)


class Plain(Decoder):
    """A source that holds nothing but frames."""

    def __init__(self, source: ByteSource, layout: Layout, name: str) -> None:
        self._source, self._layout, self._name = source, layout, name
        self.rate, self.channels = layout.rate, layout.channels
        self.depth = layout.depth
        self._frame = layout.width * layout.channels
        self.byte_rate = self._frame * self.rate
        if (size := source.size()) is not None:
            self.length = size // self._frame
        source.forget()

    def seek(self, frame: int) -> bool:
        if self.length is not None:
            self._source.seek(min(frame, self.length) * self._frame)
        return self.length is not None

    def blocks(self, frames: int) -> Iterator[Samples]:
        frame, held, count = self._frame, b"", 0
        while more := self._source.read1(frames * frame):
            held += more
            if whole := len(held) - len(held) % frame:
                yield self._layout.decode(held[:whole]).reshape(-1, self.channels)
                held, count = held[whole:], count + whole // frame
        if held.strip(b"\0"):  # A zero may pad an odd length.
            cause = "cut short in the middle of a sample, or its encoding or channels are others"
            raise DamageError(f"{self._name}: {cause}", count / self.rate)
