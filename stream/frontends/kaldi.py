"""Kaldi's `compute-fbank-feats` and `compute-mfcc-feats`, with their options' names."""

import math
from functools import partial
from typing import Literal

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.timing import Clock, Timeline
from voxloom.engine.layers.fourier import rfft
from voxloom.stream.frontends import dsp
from voxloom.stream.frontends.base import Frame, Framing
from voxloom.stream.frontends.processing import Processed
from voxloom.stream.frontends.settings import (
    Filters,
    Finite,
    Fraction,
    Hertz,
    NonNegative,
    Positive,
)

_EPSILON = float(np.finfo(np.float32).eps)  # the floor under every logarithm
_Window = Literal["povey", "hamming", "hanning", "hann", "sine", "blackman", "rectangular"]


class _Kaldi(Processed, frozen=True, kw_only=True):
    frame_length: Positive = 25.0  # milliseconds
    frame_shift: Positive = 10.0
    snip_edges: bool = True
    dither: NonNegative = 0.0
    remove_dc_offset: bool = True
    preemphasis_coefficient: Fraction = 0.97
    window_type: _Window = "povey"
    blackman_coeff: Fraction = 0.42
    round_to_power_of_two: bool = True
    num_mel_bins: Filters = 23
    low_freq: Hertz = 20.0
    high_freq: Finite = 0.0  # zero or less counts down from half the sample rate
    is_librosa: bool = False  # its filters in place of Kaldi's, as in kaldi-native-fbank
    use_energy: bool = False
    raw_energy: bool = True  # measured before pre-emphasis and the window
    energy_floor: NonNegative = 0.0
    htk_compat: bool = False
    scale: Positive = dsp.INT16_SCALE

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.snip_edges and self.frame_shift > self.frame_length:
            raise ValueError("with snip_edges = false, frame_shift cannot exceed frame_length")

    def framing(self, rate: int) -> Framing:
        size, hop = (
            dsp.checked_samples(
                key, int(rate * 0.001 * float(np.float32(getattr(self, key)))), rate
            )
            for key in ("frame_length", "frame_shift")
        )
        if self.snip_edges:
            return Framing(size, hop, 0, partial(dsp.whole_frames, size=size, hop=hop))
        return Framing(size, hop, size // 2 - hop // 2, lambda n: (n + hop // 2) // hop, "mirror")

    def _analyse(self, b: Builder, frame: Frame) -> tuple[Tensor, Tensor]:
        """Give the power spectrum, and the log energy."""
        x = raw = frame.samples
        size = x.shape[-1]
        if self.dither:
            x = raw = x + dsp.noise(b, x.size).reshape(*x.shape) * (self.dither / self.scale)
        if self.remove_dc_offset:
            raw = x - b.reduce("add", x, keepdims=True) / size
        if self.preemphasis_coefficient:
            # Neighbours subtract exactly, and their difference holds no offset: little is rounded.
            before = np.maximum(np.arange(size) - 1, 0)
            x = (x - x[..., before]) + (1 - self.preemphasis_coefficient) * raw[..., before]
        else:
            x = raw
        window = self._window(size)
        measured = raw if self.raw_energy else x * window
        energy = b.reduce("add", measured * measured, keepdims=True) * self.scale**2
        power = dsp.power(rfft(b, x, self._points(size), window * self.scale))
        return power, dsp.floored_log(b, energy, max(_EPSILON, self.energy_floor))

    def _window(self, size: int) -> Array:
        if self.window_type in ("hanning", "hann"):
            return dsp.taper("hann", size, periodic=self.window_type == "hann")
        if self.window_type == "sine":
            return dsp.taper("sqrt-hann", size)
        return dsp.taper(self.window_type, size, blackman=self.blackman_coeff)

    def _points(self, size: int) -> int:
        return dsp.power_of_two(size) if self.round_to_power_of_two else size

    def _filters(self, rate: int) -> Array:
        """Make triangles on the mel scale. Kaldi's never use the last bin of the spectrum."""
        points = self._points(self.framing(rate).size)
        high = self.high_freq if self.high_freq > 0 else rate / 2 + self.high_freq
        dsp.check_band("low_freq and high_freq", self.low_freq, high, rate)
        hertz = np.fft.rfftfreq(points, 1 / rate)
        if self.is_librosa:
            corners = dsp.slaney_corners(self.low_freq, high, self.num_mel_bins + 2)
            return np.asarray(dsp.triangles(corners, hertz) * dsp.unit_areas(corners))
        corners = np.linspace(_mel(self.low_freq), _mel(high), self.num_mel_bins + 2)
        filters = dsp.triangles(corners, _mel(hertz))
        filters[:, -1] = 0
        if not filters.any():
            raise ValueError("frontend.frame_length is too short: no mel filter holds a bin")
        return filters

    def _deltas(self, time: Timeline, x: Tensor, clock: Clock) -> tuple[Tensor, Clock]:
        """As in `add-deltas`, each order is one long filter over features with repeated ends."""
        if not self.deltas:
            return x, clock
        reach = self.deltas * self.delta_window
        frames, clock = time.window("frontend/deltas", x, clock, reach, reach, "repeat")
        filters = [np.eye(2 * reach + 1)[reach]]
        for _ in range(self.deltas):
            filters.append(np.convolve(filters[-1], self._slope, "same"))
        slopes = time.builder.affine(frames.transpose(), np.array(filters[1:]))
        return time.builder.concat([frames[reach], slopes.transpose().reshape(-1)]), clock


class KaldiFbank(_Kaldi, frozen=True, kw_only=True):
    """Kaldi's mel filterbank energies."""

    use_log_fbank: bool = True
    use_power: bool = True
    log_offset: Positive | None = None  # added under the logarithm, in place of the floor

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        power, energy = self._analyse(b, frame)
        x = dsp.filterbank(
            b, power if self.use_power else b.map("sqrt", power), self._filters(rate)
        )
        if self.use_log_fbank:
            offset = self.log_offset
            x = b.map("log", x + offset) if offset else dsp.floored_log(b, x, _EPSILON)
        if self.use_energy:
            x = b.concat([x, energy] if self.htk_compat else [energy, x], -1)
        return {"features": x, "energy": energy}


class KaldiMfcc(_Kaldi, frozen=True, kw_only=True):
    """Kaldi's mel-frequency cepstral coefficients."""

    num_ceps: Filters = 13
    cepstral_lifter: NonNegative = 22.0
    use_energy: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_ceps > self.num_mel_bins:
            raise ValueError(
                f"num_ceps ({self.num_ceps}) cannot exceed num_mel_bins ({self.num_mel_bins})"
            )

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        power, energy = self._analyse(b, frame)
        logs = dsp.floored_log(b, dsp.filterbank(b, power, self._filters(rate)), _EPSILON)
        matrix = dsp.cepstral_matrix(self.num_ceps, self.num_mel_bins, self.cepstral_lifter)
        if self.htk_compat:
            matrix[0] *= math.sqrt(2)
        x = b.affine(logs, matrix)
        if self.use_energy:
            x = b.concat([energy, x[..., 1:]], -1)
        return {"features": x.move(np.roll, -1, -1) if self.htk_compat else x, "energy": energy}


def _mel(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))
