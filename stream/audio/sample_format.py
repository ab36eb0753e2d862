"""The arithmetic between a stream's bytes, samples and offsets.

An offset counts bytes in the stream's own encoding, even where samples were fed as float32.
A sample has a value for each channel.
"""

import functools
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import ENCODINGS, named

N = TypeVar("N", int, Array)

FLOAT_SIZE = 4


@dataclass(frozen=True, slots=True)
class SampleSize(Generic[N]):
    """The bytes of a sample, for one stream or for an array of them."""

    width: N  # as encoded
    float_width: N  # as float32

    def samples(self, offset: N) -> N:
        """Count the whole samples that lie before an offset."""
        return offset // self.width

    def offset(self, samples: N) -> N:
        return samples * self.width

    def spare(self, offset: N) -> N:
        """Count the bytes by which an offset reaches into a sample."""
        return offset % self.width

    def floor(self, offset: N) -> N:
        """Give the start of the sample in which an offset lies."""
        return self.offset(self.samples(offset))

    def advance(self, size: N, floats: bool) -> N:
        """Say how far a packet of `size` bytes moves the offset."""
        return size // self.float_width * self.width if floats else size

    def size(self, advance: N, floats: bool) -> N:
        """Give the size of the largest packet that moves the offset no further than `advance`."""
        return advance // self.width * self.float_width if floats else advance


@dataclass(frozen=True, slots=True)
class SampleFormat(SampleSize[int]):
    encoding: str
    channels: int

    @staticmethod
    @functools.lru_cache
    def of(encoding: str, channels: int = 1) -> "SampleFormat":
        """The encoding may have any of its usual spellings. Raises StreamError."""
        name = named(encoding)
        return SampleFormat(ENCODINGS[name].width * channels, FLOAT_SIZE * channels, name, channels)

    def seconds(self, offset: int, rate: int) -> float:
        return self.samples(offset) / rate


class SampleFormats:
    """The format of each slot, also in arrays for work on many slots at once."""

    def __init__(self, slots: int) -> None:
        blank = SampleFormat.of("s16le")
        self._formats = [blank] * slots
        self._widths = np.full(slots, blank.width)
        self._float_widths = np.full(slots, blank.float_width)

    def __getitem__(self, slot: int) -> SampleFormat:
        return self._formats[slot]

    def __setitem__(self, slot: int, format: SampleFormat) -> None:
        self._formats[slot] = format
        self._widths[slot], self._float_widths[slot] = format.width, format.float_width

    def of(self, slots: Array | slice = slice(None)) -> SampleSize[Array]:
        return SampleSize(self._widths[slots], self._float_widths[slots])
