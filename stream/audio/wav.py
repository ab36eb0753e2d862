"""Uncompressed samples, with or without a WAV header, read in order and as they arrive.

libsndfile reads every other format. It is not given these because it reads nothing from a WAV
whose sizes were left at zero, and waits for whole blocks on a pipe.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase

import numpy as np
from numpy.typing import NDArray

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.errors import AudioError, warn

Samples = NDArray[np.float32]

BLOCK_BYTES = 1 << 16
MAX_CHANNELS = 1024
MAX_CHUNKS = 1000  # before the samples

_PCM, _FLOAT, _ALAW, _MULAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_GUID_TAIL = bytes.fromhex("800000aa00389b71")  # of the sub-formats that wrap a plain tag


@dataclass(frozen=True)
class Layout:
    """How bytes become frames."""

    rate: int
    channels: int
    width: int  # bytes a sample
    decode: Callable[[bytes], Samples]
    size: int | None = None  # bytes of samples; None for all that come


def is_wav(magic: bytes) -> bool:
    return magic[:4] in (b"RIFF", b"RIFX", b"RF64", b"BW64") and magic[8:12] == b"WAVE"


def read_header(
    read: Callable[[int], bytes], magic: bytes, name: str, length: int | None
) -> Layout | None:
    """Read from the end of the 12 bytes of `magic` to the first sample. None if compressed.

    `length` is that of the whole file, where it is known.
    """
    order = ">" if magic.startswith(b"RIFX") else "<"
    end = struct.unpack(order + "I", magic[4:8])[0] + 8
    position = len(magic)
    chunks: dict[bytes, bytes] = {}

    def take(count: int) -> bytes:
        nonlocal position
        data = read(count)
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
        known = not stands_in(size) or (end == length and position + size <= end)
    return _layout(chunks.get(b"fmt ", b""), order, size if known else None, name)


def stands_in(size: int) -> bool:
    """Whether this is a size that writers put when they cannot seek back to give the real one.

    Some take their header off it, or round it to whole frames.
    """
    usual = (2_000_000_000, 0x7F000000, 1 << 31, 1 << 32)
    return size >= 1 << 62 or any(abs(size - value) <= 1 << 17 for value in usual)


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
        decode = partial(_integers, width=width, order=order)
    elif tag == _FLOAT and width in (4, 8):
        decode = partial(_floats, width=width, order=order)
    elif tag in (_ALAW, _MULAW) and width == 1:
        decode = ENCODINGS["alaw" if tag == _ALAW else "mulaw"].decode
    else:
        raise AudioError(f"{name}: WAV format {tag} with {bits} bits a sample is not supported")
    return Layout(rate, channels, width, decode, size)


def _integers(data: bytes, width: int, order: str) -> Samples:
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


def read_blocks(
    file: BufferedIOBase, layout: Layout, name: str, start: bytes, frames: int
) -> Iterator[Samples]:
    """The frames in `start` and then `file`. If some are missing, raises after the last one."""
    frame = layout.width * layout.channels
    size, held, count = layout.size, start, len(start)
    while True:
        if whole := len(held) - len(held) % frame:
            yield layout.decode(held[:whole]).reshape(-1, layout.channels)
            held = held[whole:]
        more = file.read1(frames * frame if size is None else min(frames * frame, size - count))
        if not more:
            break
        held += more
        count += len(more)
    if size is None:
        if held.strip(b"\0"):  # a zero may pad an odd length
            warn(f"{name}: ends in the middle of a sample")
    elif count < size:
        raise cut_short(name, count // frame, size // frame, layout.rate)
    elif _is_stray(file.read(64)):
        warn(
            f"{name}: the data after the {size // frame / layout.rate:.3f} s that its header "
            "announces was not read; if it is audio, `sox --ignore-length` mends the file"
        )


def _is_stray(rest: bytes) -> bool:
    """Whether what follows the samples is something other than a chunk or a tag."""
    rest = rest.removeprefix(b"\0")
    if len(rest) < 8 or rest.startswith((b"ID3", b"TAG")):
        return False
    return is_wav(rest) or not all(32 <= byte < 127 for byte in rest[:4])


def cut_short(name: str, frames: int, announced: int, rate: int) -> AudioError:
    return AudioError(
        f"{name}: cut short: it holds {frames / rate:.3f} s "
        f"of the {announced / rate:.3f} s that its header announces"
    )
