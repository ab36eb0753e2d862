"""Levels in bands on the ERB scale, and the lowest bins, each normalised by its own past."""

import math

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.stream.frontends import dsp
from voxloom.stream.frontends.base import Frame
from voxloom.stream.frontends.settings import Filters, Finite, Fraction, Lead, Positive, Samples
from voxloom.stream.frontends.spectral import Spectral

_CORNER = 24.7 * 9.265  # Hz, where the ERB scale turns from linear to logarithmic
_LEAST_MAGNITUDE = 1e-30  # a running mean decays to zero in digital silence


class Erb(Spectral, frozen=True, kw_only=True):
    """DeepFilterNet's features. The signal "low" has the real parts, and then the imaginary."""

    bands: Filters = 32
    min_bins: Samples = 2  # in a band
    low_bins: Lead = 0
    floor: Positive = 1e-10  # added to the power
    unit_db: Positive = 40.0
    decay: Fraction = 0.99  # of the running means, in a frame
    initial_db: tuple[Finite, Finite] = (-60.0, -90.0)  # from the lowest band to the highest
    initial_magnitude: tuple[Positive, Positive] = (1e-3, 1e-4)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chunk:
            raise ValueError("erb follows its running means frame by frame, so it takes no chunk")

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        spectrum = self.spectrum(b, frame)
        power = dsp.power(spectrum)
        members = self.band_of_bins(rate) == np.arange(self.bands)[:, None]
        means = dsp.filterbank(b, power, members / members.sum(axis=1, keepdims=True))
        levels = b.map("log", means + self.floor) * (10 / math.log(10))
        centred = levels - self._running_mean("frontend/level", levels, self.initial_db)
        signals = {"features": centred / self.unit_db, "spectrum": spectrum}
        if self.low_bins:
            magnitude = b.map("sqrt", power[: self.low_bins])
            mean = self._running_mean("frontend/magnitude", magnitude, self.initial_magnitude)
            root = b.map("sqrt", b.map("max", _LEAST_MAGNITUDE, mean))
            signals["low"] = spectrum[: self.low_bins].transpose() / root
        return signals

    def band_of_bins(self, rate: int) -> Array:
        """Give the number of each bin's band. One that is too narrow takes bins from the next."""
        bins = self._points // 2 + 1
        hertz = np.geomspace(_CORNER, _CORNER + rate / 2, self.bands + 1)[:-1] - _CORNER
        least = self.min_bins * np.arange(self.bands)
        starts = least + np.maximum.accumulate(np.rint(hertz * self._points / rate) - least)
        if max(starts[-1] + self.min_bins, self.low_bins) > bins:
            raise ValueError(
                f"frontend.bands, min_bins and low_bins ask for more than the FFT's {bins} bins"
            )
        return np.searchsorted(starts, np.arange(bins), side="right") - 1

    def _running_mean(self, name: str, x: Tensor, initial: tuple[float, float]) -> Tensor:
        """Give the mean of the frames so far, this one included."""
        before = x.builder.memory(name, np.linspace(*initial, x.size))
        mean = x * (1 - self.decay) + before * self.decay
        x.builder.write(name, mean)
        return mean
