"""What `Pipeline.score` may be given, as mono blocks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import as_samples
from voxloom.stream.errors import AudioError

Given = str | os.PathLike[str] | ArrayLike

BULK = 1 << 20  # samples of a whole recording in one step, to spread the cost of a step
_MAX_CHANNELS = 64  # An array with more is probably (channels, samples).


@contextmanager
def opened(
    audio: Given, rate: int | None, channel: int | None
) -> Iterator[tuple[str, Iterable[Array], int]]:
    """A name for messages, mono blocks, and their rate."""
    from voxloom.stream.audio.files import mono, open_audio

    if isinstance(audio, str | os.PathLike):
        name = os.fspath(audio)
        with open_audio(name) as file:
            if rate not in (None, file.rate):
                raise AudioError(f"{name}: its rate is {file.rate} Hz, not {rate}")
            yield name, mono(file.blocks(BULK), name, channel), file.rate
        return
    if rate is None:
        raise TypeError("samples need their sample rate: pass rate=")
    samples = np.asarray(audio)
    samples = samples[:, None] if samples.ndim == 1 else samples
    if samples.ndim != 2 or not 1 <= samples.shape[1] <= _MAX_CHANNELS:
        raise AudioError(f"give (samples,) or (samples, channels), not {np.shape(audio)}")
    blocks = (as_samples(samples[at : at + BULK]) for at in range(0, len(samples), BULK))
    yield "the samples", mono(blocks, "the samples", channel), rate
