"""What is fed to streams, and the checks that a hub and a client make of it."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import Bytes, as_samples
from voxloom.stream.audio.sample_format import FLOAT_SIZE, SampleFormat, SampleSize
from voxloom.stream.errors import AudioError, StreamError


class Packets(NamedTuple):
    """A packet for each of some streams, one after another in `data`."""

    ids: Sequence[Hashable]
    data: bytes
    sizes: Array  # in bytes
    floats: bool  # whether they are float32 samples, and not in the streams' encodings

    def check_whole(self, formats: SampleSize[Array], fed: Array) -> None:
        """Refuse floats for a stream whose bytes so far end inside a sample."""
        if self.floats and (split := formats.spare(fed) > 0).any():
            id = self.ids[int(split.argmax())]
            raise AudioError(f"stream {id!r} is part way through a sample's bytes")
        if self.floats and (uneven := self.sizes % formats.float_width > 0).any():
            id = self.ids[int(uneven.argmax())]
            raise AudioError(f"stream {id!r} has two channels, and was fed half of a sample")

    def overflowing(
        self, formats: SampleSize[Array], waiting: Array, limits: Array, slack: int = 0
    ) -> list[Hashable]:
        """List the streams that would have more bytes waiting than their limits.

        One that has at most `slack` samples waiting takes a packet of any size.
        """
        over = waiting + formats.advance(self.sizes, self.floats) > limits
        over &= waiting > formats.width * slack
        return [self.ids[i] for i in np.flatnonzero(over).tolist()]


def overflow(id: Hashable, seconds: float) -> StreamError:
    cause = f"stream {id!r} would have over {seconds:g} s of audio waiting"
    return StreamError("overflow", f"{cause}: call poll(), then feed this again")


def as_packet(audio: Bytes | ArrayLike, format: SampleFormat) -> tuple[bytes, bool]:
    """Copy what is fed to one stream, and say whether that is float32 samples."""
    if isinstance(audio, np.ndarray) and audio.dtype == np.uint8 and format.width == 1:
        return audio.tobytes(), False
    if isinstance(audio, Bytes):
        return bytes(audio), False
    samples = as_samples(audio)
    if (samples.shape[1:] or (1,)) != (format.channels,) or not samples.ndim:
        channels = (
            "one channel" if format.channels == 1 else "a row of two channels for each sample"
        )
        raise AudioError(f"a stream takes {channels}, not an array of shape {samples.shape}")
    return samples.tobytes(), True


def as_packets(
    ids: Sequence[Hashable], audio: Bytes | ArrayLike, sizes: ArrayLike | None
) -> Packets:
    """Check and copy the arguments of `feed_many`."""
    count, floats = len(ids), False
    if isinstance(audio, Bytes):
        data = bytes(audio)
    else:
        array = np.asarray(audio)
        if array.ndim != 1 and (array.ndim != 2 or len(array) != count):
            raise AudioError(f"an array of shape {array.shape} has no row for each of {count} ids")
        floats = array.dtype != np.uint8
        data = (as_samples(array) if floats else array).tobytes()
    unit = FLOAT_SIZE if floats else 1
    lengths = _lengths(sizes, count, len(data) // unit)
    if len(set(ids)) < count:
        raise ValueError("an id is given more than once")
    return Packets(ids, data, lengths * unit, floats)


def _lengths(sizes: ArrayLike | None, count: int, total: int) -> Array:
    if sizes is None:
        if total % count if count else total:
            raise ValueError(f"audio of length {total} does not divide among {count} ids")
        return np.full(count, total // max(count, 1))
    lengths = np.asarray(sizes)
    whole = lengths.dtype.kind in "iu" or not count
    if lengths.shape != (count,) or not whole or ((lengths < 0) | (lengths > total)).any():
        raise ValueError(f"sizes must be a whole number from 0 to {total} for each of {count} ids")
    if lengths.sum() != total:
        raise ValueError(f"sizes add up to {lengths.sum()}, but the audio's length is {total}")
    return lengths.astype(np.int64)
