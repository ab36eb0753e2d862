"""Uncompressed samples, with or without a WAV header, read in order and as they arrive.

libsndfile is not given these because it reads nothing from a WAV whose sizes were left at zero,
and waits for whole blocks on a pipe.
"""

import os
import re
import struct
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.sources import (
    BLOCK_BYTES,
    ByteSource,
    Decoder,
    SampleFormat,
    Samples,
    stands_in,
)
from voxloom.stream.errors import AudioError, warn

MAX_CHANNELS = 1024
MAX_CHUNKS = 1000  # before the samples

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
    sample_format: SampleFormat
    size: int | None = None  # bytes of samples; None for all that come


def is_wav(magic: bytes) -> bool:
    return bool(_START.match(magic))


def read_header(source: ByteSource, name: str) -> Layout | None:
    """Read up to the first sample. None if the samples are compressed."""
    magic = source.read(12)
    order = ">" if magic.startswith(b"RIFX") else "<"
    end = struct.unpack(order + "I", magic[4:8])[0] + 8
    position = len(magic)
    chunks: dict[bytes, bytes] = {}

    def take(count: int) -> bytes:
        nonlocal position
        data = source.read(count)
        if len(data) < count:
            raise AudioError(f"{name}: cut short in its WAV header, before any samples")
        position += count
        return data

    for _ in range(MAX_CHUNKS):
        kind, size = struct.unpack(order + "4sI", take(8))
        if kind == b"data":
            break
        size += size % 2
        body = take(min(size, 40))
        if kind in (b"fmt ", b"ds64"):
            chunks[kind] = body
        for left in range(size - len(body), 0, -BLOCK_BYTES):
            take(min(left, BLOCK_BYTES))
    else:
        raise AudioError(f"{name}: no samples in the first {MAX_CHUNKS:,} chunks of this WAV")

    if size == 0xFFFFFFFF and len(chunks.get(b"ds64", b"")) >= 16:
        end, size = struct.unpack_from("<QQ", chunks[b"ds64"])
        end += 8
    if size == 0:  # truly empty only if the writer went on to count chunks after the samples
        known = end > position and not stands_in(end)
    else:
        known = not stands_in(size) or (end == source.size() and position + size <= end)
    layout = _layout(chunks.get(b"fmt ", b""), order, size if known else None, name)
    if not layout and known and size < (source.size() or 0):  # other decoders stop there unawares
        source.seek(position + size)
        _look_past(source, name, f"{size:,} bytes")
    return layout


def _layout(fmt: bytes, order: str, size: int | None, name: str) -> Layout | None:
    if len(fmt) < 16:
        raise AudioError(f"{name}: its WAV header gives no format before the samples")
    tag, channels, rate, byte_rate, frame, bits = struct.unpack_from(order + "HHIIHH", fmt)
    if tag == _EXTENSIBLE and fmt[32:] == _GUID_TAIL:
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
    decode: Callable[[bytes], Samples]
    if tag == _PCM and 1 <= width <= 8:
        decode = partial(integers, width=width, order=order)
        stored = SampleFormat("integer", 8 * width)
    elif tag == _FLOAT and width in (4, 8):
        decode = partial(_floats, width=width, order=order)
        stored = SampleFormat("float", 8 * width)
    elif tag in (_ALAW, _MULAW) and width == 1:
        decode = ENCODINGS["alaw" if tag == _ALAW else "mulaw"].decode
        stored = SampleFormat()
    else:
        raise AudioError(f"{name}: WAV format {tag} with {bits} bits a sample is not supported")
    return Layout(rate, channels, width, decode, stored, size)


def integers(data: bytes, width: int, order: str) -> Samples:
    if width == 1:  # the only unsigned width
        return (np.frombuffer(data, np.uint8).astype(np.float32) - 128) / np.float32(128)
    if width in (2, 4, 8):
        values = np.frombuffer(data, f"{order}i{width}")
    else:
        cells = np.frombuffer(data, np.uint8).reshape(-1, width)
        wide = np.zeros((len(cells), 8), np.uint8)
        wide[:, 8 - width :] = cells if order == "<" else cells[:, ::-1]
        values = wide.view("<i8").ravel()
    return np.asarray(np.multiply(values, 2.0 ** (1 - 8 * values.itemsize), dtype=np.float32))


def _floats(data: bytes, width: int, order: str) -> Samples:
    with np.errstate(over="ignore", invalid="ignore"):  # the stream fails on such values later
        return np.frombuffer(data, f"{order}f{width}").astype(np.float32)


class Plain(Decoder):
    """The frames from where a source stands. If some are missing, it raises after the last."""

    def __init__(self, source: ByteSource, layout: Layout, name: str) -> None:
        self._source, self._layout, self._name = source, layout, name
        self.rate, self.channels = layout.rate, layout.channels
        self.sample_format = layout.sample_format
        self._frame = layout.width * layout.channels
        self._count = 0  # bytes
        if (end := source.size()) is not None:
            start = source.seek(0, os.SEEK_CUR)
            size = end - start if layout.size is None else min(end - start, layout.size)
            source.seek(start + size)
            if not _from_next_wav(source.read(BLOCK_BYTES)):
                self.length = size // self._frame
            source.seek(start)
        source.forget()

    def seek(self, frame: int) -> bool:
        if self.length is not None:
            self._count = min(frame, self.length) * self._frame
            self._source.seek(self._count, os.SEEK_CUR)
        return self.length is not None

    def blocks(self, frames: int) -> Iterator[Samples]:
        source, total = self._source, 0
        while following := (yield from self._part(frames)):
            total += self._count // self._frame
            source.restart(following)
            layout = read_header(source, self._name)
            source.forget()
            if not layout or (layout.rate, layout.channels) != (self.rate, self.channels):
                raise AudioError(
                    f"{self._name}: a WAV of another rate, codec or number of channels is joined "
                    f"to it at {total / self.rate:.3f} s; join the originals with `sox`"
                )
            self._layout, self._frame, self._count = layout, layout.width * layout.channels, 0

    def _part(self, frames: int) -> Generator[Samples, None, bytes]:
        """Returns what has been read of another WAV that is joined to this one."""
        name, frame, size, held = self._name, self._frame, self._layout.size, b""
        most = frames * frame
        while more := self._source.read1(most if size is None else min(most, size - self._count)):
            held += more
            self._count += len(more)
            if whole := len(held) - len(held) % frame:
                yield self._layout.decode(held[:whole]).reshape(-1, self.channels)
                held = held[whole:]
        if size is None:
            if held.strip(b"\0"):  # a zero may pad an odd length
                warn(f"{name}: ends in the middle of a sample")
            return b""
        announced = size // frame / self.rate
        if self._count < size:
            raise AudioError(f"{name}: {cut_short(self._count // frame / self.rate, announced)}")
        return _look_past(self._source, name, f"{announced:.3f} s")


def _look_past(source: ByteSource, name: str, announced: str) -> bytes:
    """Warn of stray data after the samples. Returns what was read of a WAV that follows."""
    rest = source.read(BLOCK_BYTES)
    following = _from_next_wav(rest)
    if _is_stray(rest.removesuffix(following)):
        warn(
            f"{name}: the data after the {announced} that its header announces "
            "was not read; if it is audio, `sox --ignore-length` mends the file"
        )
    return following


def _from_next_wav(rest: bytes) -> bytes:
    found = _START.search(rest)
    return rest[found.start() :] if found else b""


def _is_stray(rest: bytes) -> bool:
    """Whether what follows the samples is something other than a chunk or a tag."""
    rest = rest.removeprefix(b"\0")
    if len(rest) < 8 or rest.startswith((b"ID3", b"TAG")):
        return False
    return not all(32 <= byte < 127 for byte in rest[:4])


def cut_short(held: float, announced: float) -> str:
    return f"cut short: it holds {held:.3f} s of the {announced:.3f} s that its header announces"
