"""What `Pipeline.score` may be given, as mono blocks."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import as_samples
from voxloom.stream.audio.far_end import FarEndReader
from voxloom.stream.audio.files import File, open_audio
from voxloom.stream.audio.reader import ChannelReader
from voxloom.stream.audio.sources import AudioFile, Samples
from voxloom.stream.errors import AudioError

Given = File | bytes | ArrayLike

BULK = 1 << 20  # samples of a whole recording in one step, to spread the cost of a step
_MAX_CHANNELS = 64  # An axis that is longer is time.


def _open_array(given: ArrayLike, rate: int) -> AudioFile:
    samples = np.asarray(given)
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.ndim == 2 and 0 < len(samples) <= _MAX_CHANNELS < samples.shape[1]:
        samples = samples.T  # as PyTorch and librosa have them
    if samples.ndim != 2 or not 1 <= samples.shape[1] <= _MAX_CHANNELS:
        raise AudioError(
            f"give (samples,), (samples, channels) or (channels, samples), with up to "
            f"{_MAX_CHANNELS} channels, not {np.shape(given)}"
        )

    def decode(frames: int) -> Iterator[Samples]:
        return (as_samples(samples[at : at + frames]) for at in range(0, len(samples), frames))

    return AudioFile("the samples", rate, samples.shape[1], decode)


def _open(given: Given, rate: int | None, track: int | None = None) -> AudioFile:
    if isinstance(given, bytes | bytearray | memoryview) and memoryview(given).itemsize == 1:
        return open_audio(io.BytesIO(given), name="the bytes", track=track)
    if isinstance(given, str | os.PathLike) or hasattr(given, "read"):
        return open_audio(cast(File, given), track=track)
    if rate is None:
        raise TypeError("samples need their sample rate: pass rate=")
    if track:
        raise TypeError("only a file has tracks")
    return _open_array(given, rate)


@contextmanager
def opened(
    given: Given,
    rate: int | None,
    channel: int | None,
    track: int | None = None,
    far_end: Given | None = None,
) -> Iterator[tuple[str, Iterator[Array], int]]:
    """Opens a recording, and gives its name for messages, its mono blocks, and their rate.

    With a far end, the blocks have that as a second column. If it is samples, it has their rate.
    """
    with _open(given, rate, track) as audio, ExitStack() as others:
        if rate not in (None, audio.rate):
            raise AudioError(f"{audio.name}: its rate is {audio.rate} Hz, not {rate}")
        chunks = ChannelReader(audio, channel, block=BULK).chunks(BULK)
        blocks: Iterator[Array] = (samples for (samples,) in chunks)
        if far_end is not None:
            played = others.enter_context(_open(far_end, audio.rate))
            blocks = map(FarEndReader.of(played, audio.rate).beside, blocks)
        yield audio.name, blocks, audio.rate
