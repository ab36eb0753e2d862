"""Sample formats of raw audio: linear PCM, floats and G.711."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream.errors import AudioError, StreamError

Bytes = bytes | bytearray | memoryview

_INT16_STEP = np.float32(1 / 32768)


@dataclass(frozen=True)
class Encoding:
    width: int  # bytes in a sample
    decode: Callable[[Bytes], Array]  # whole samples to new float32, full scale being 1
    silence: bytes = b"\0"  # repeated


def _s16le(data: Bytes) -> Array:
    return np.asarray(np.frombuffer(data, "<i2") * _INT16_STEP)


def _f32le(data: Bytes) -> Array:
    return np.frombuffer(data, "<f4").astype(np.float32)


def _mulaw_levels() -> Array:
    code = np.arange(256) ^ 0xFF  # Every bit is sent inverted.
    segment, step = code >> 4 & 7, code & 15
    magnitude = ((2 * step + 33) << segment) - 33
    return np.asarray(np.where(code & 0x80, -4, 4) * magnitude)


def _alaw_levels() -> Array:
    code = np.arange(256) ^ 0x55  # Every other bit is sent inverted.
    segment, step = code >> 4 & 7, code & 15
    magnitude = np.where(segment, (2 * step + 33) << segment >> 1, 2 * step + 1)
    return np.asarray(np.where(code & 0x80, 8, -8) * magnitude)


def _companded(levels: Array, silence: bytes) -> Encoding:
    table = levels.astype(np.float32) * _INT16_STEP
    # No byte is out of range, and "wrap" is the quickest way of saying so.
    return Encoding(1, lambda data: table.take(np.frombuffer(data, np.uint8), mode="wrap"), silence)


ENCODINGS = {
    "s16le": Encoding(2, _s16le),
    "f32le": Encoding(4, _f32le),
    "mulaw": _companded(_mulaw_levels(), b"\xff"),
    "alaw": _companded(_alaw_levels(), b"\xd5"),
}
_SPELLINGS = {
    "s16le": "pcm16 pcm16le pcms16le linear16 slin int16 s16",
    "f32le": "pcmf32le float32 f32",
    "mulaw": "ulaw pcmu pcmmulaw g711u g711ulaw",
    "alaw": "pcma pcmalaw g711a g711alaw",
}


def named(text: str) -> str:
    """Finds the encoding that goes by this name, in any case and with any punctuation."""
    plain = "".join(filter(str.isalnum, str(text).casefold().replace("\u03bc", "u")))
    for name, spellings in _SPELLINGS.items():
        if plain in (name, *spellings.split()):
            return name
    raise StreamError("encoding", f"there is no encoding {text!r}: use {', '.join(ENCODINGS)}")


def as_samples(given: ArrayLike) -> Array:
    """Copies an array of int16, or of floats with a full scale of 1, to float32."""
    array = np.asarray(given)
    if array.dtype.kind == "i" and array.itemsize == 2:
        return np.asarray(array * _INT16_STEP)
    if array.dtype.kind != "f":
        raise AudioError(
            f"samples must be int16 or floats, not {array.dtype}, whose scale is unknown"
        )
    if array.itemsize <= 4:
        return array.astype(np.float32)
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def as_int16(samples: Array) -> Array:
    """Rounds and clips floats with a full scale of 1 to int16."""
    return np.asarray(np.rint(samples * 32768).clip(-32768, 32767), np.int16)


def encode(samples: Array, encoding: str) -> bytes:
    """Encodes floats with a full scale of 1, each as the nearest value that the encoding has."""
    if encoding == "f32le":
        return samples.astype("<f4").tobytes()
    whole = as_int16(samples)
    return (whole.astype("<i2") if encoding == "s16le" else _codes(encoding)[whole]).tobytes()


@functools.cache
def _codes(encoding: str) -> Array:
    """Makes a table of the byte for each int16. Zero gets the encoding's usual silence."""
    levels = ENCODINGS[encoding].decode(bytes(range(256)))
    order, values = np.argsort(levels), np.arange(1 << 16).astype(np.int16) * _INT16_STEP
    codes = order[((levels[order][1:] + levels[order][:-1]) / 2).searchsorted(values)]
    codes[levels[codes] == 0] = codes[0] = ord(ENCODINGS[encoding].silence)
    return np.asarray(codes, np.uint8)
