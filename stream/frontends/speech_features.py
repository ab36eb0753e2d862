"""The front ends of `python_speech_features`, with its names and defaults."""

import math
from functools import partial

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.layers.fourier import rfft
from voxloom.stream.frontends import dsp
from voxloom.stream.frontends.base import Frame, Framing
from voxloom.stream.frontends.processing import Processed
from voxloom.stream.frontends.settings import (
    Filters,
    Fraction,
    Hertz,
    NonNegative,
    Positive,
    Samples,
)

_NFFT = 512
_EPSILON = float(np.finfo(np.float64).eps)  # stands in for an energy of exactly zero


def _rounded(samples: float) -> int:
    """A half goes up, and not to the even number."""
    return math.floor(samples) + (samples % 1 >= 0.5)


def mel_filters(count: int, points: int, rate: int, low: float, high: float) -> Array:
    """Make triangles that are evenly spaced in HTK's mels, with their corners on whole bins."""
    first, last = (2595 * np.log10(1 + hertz / 700) for hertz in (low, high))
    mels = np.linspace(first, last, count + 2)
    corners = np.floor((points + 1) * (700 * (10 ** (mels / 2595) - 1)) / rate)[:, None]
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(points // 2 + 1)
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    return np.asarray(np.where(bins < peak, rising, falling).clip(min=0))


class Fbank(Processed, frozen=True, kw_only=True):
    """Mel filterbank energies. The signal "energy" is the whole frame's."""

    winlen: Positive = 0.025
    winstep: Positive = 0.01
    nfilt: Filters = 26
    nfft: Samples | None = None  # by default large enough; a smaller one cuts the frame
    lowfreq: Hertz = 0.0
    highfreq: Hertz | None = None
    preemph: Fraction = 0.97
    winfunc: dsp.Taper = "rectangular"
    scale: Positive = dsp.INT16_SCALE

    def framing(self, rate: int) -> Framing:
        size = dsp.checked_samples("winlen", _rounded(self.winlen * rate), rate)
        hop = dsp.checked_samples("winstep", _rounded(self.winstep * rate), rate)
        # Pre-emphasis needs the sample before the frame.
        return Framing(size + 1, hop, 1, partial(dsp.covering_frames, size=size, hop=hop))

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        x = frame.samples[..., 1:]
        size = x.shape[-1]
        if self.preemph:
            # Neighbours subtract exactly, so this form rounds far less than `x - preemph * before`.
            before = frame.samples[..., :-1]
            x = (x - before) + (1 - self.preemph) * before
            # The package pads after pre-emphasis, so the last sample leaves no echo in the padding.
            x = b.where(frame.filled > np.arange(1, size + 1), x, 0)
        points = self.nfft or max(_NFFT, dsp.power_of_two(size))
        window = dsp.taper(self.winfunc, size) * self.scale / np.sqrt(points)
        power = dsp.power(rfft(b, x, points, window))

        high = self.highfreq or rate / 2
        dsp.check_band("lowfreq and highfreq", self.lowfreq, high, rate)
        filters = mel_filters(self.nfilt, points, rate, self.lowfreq, high)
        energies = {"features": dsp.filterbank(b, power, filters)}
        energies["energy"] = b.reduce("add", power, keepdims=True)
        return {name: b.where(b.map("equal", e, 0), _EPSILON, e) for name, e in energies.items()}


class LogFbank(Fbank, frozen=True, kw_only=True):
    """The logarithms of those energies."""

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        return {name: b.map("log", x) for name, x in super().signals(b, frame, rate).items()}


class Mfcc(LogFbank, frozen=True, kw_only=True):
    """Mel-frequency cepstral coefficients."""

    numcep: Filters = 13
    ceplifter: NonNegative = 22.0
    appendEnergy: bool = True  # replaces the first coefficient

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.numcep > self.nfilt:
            raise ValueError(f"numcep ({self.numcep}) cannot exceed nfilt ({self.nfilt})")

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        logs = super().signals(b, frame, rate)
        matrix = dsp.cepstral_matrix(self.numcep, self.nfilt, self.ceplifter)
        cepstra = b.affine(logs["features"], matrix)
        if self.appendEnergy:
            cepstra = b.concat([logs["energy"], cepstra[..., 1:]], -1)
        return {**logs, "features": cepstra}
