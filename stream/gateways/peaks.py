"""The outline of audio, for a peer that draws a file which it cannot decode."""

import numpy as np

from voxloom.stream.audio.sources import Samples

PER_SECOND = 50


class Peaks:
    """Gives the greatest magnitude in each 20 ms, however the samples are cut."""

    def __init__(self, rate: int) -> None:
        self._rate, self._count = rate, 0  # of the peaks given
        self._held = np.empty(0, np.float32)

    def of(self, samples: Samples) -> list[float]:
        held, first = np.concatenate([self._held, samples]), self._count * self._rate // PER_SECOND
        last = (first + len(held)) * PER_SECOND // self._rate
        edges = (
            np.arange(self._count, max(last, self._count) + 1) * self._rate // PER_SECOND - first
        )
        self._count, self._held = self._count + len(edges) - 1, held[edges[-1] :]
        peaks = np.fmin(np.maximum.reduceat(abs(held[: edges[-1]]), edges[:-1]), 1)
        return [round(peak, 3) for peak in peaks.tolist()]
