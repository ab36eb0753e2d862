"""Raw windows, short-time spectra and mel spectrograms. Lengths are in samples."""

import math
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.layers.fourier import irfft, rfft
from voxloom.stream.frontends import dsp
from voxloom.stream.frontends.base import Frame, Framing
from voxloom.stream.frontends.processing import Processed
from voxloom.stream.frontends.settings import Filters, Hertz, Lead, Positive, Samples

_LOG_UNITS = {"ln": 1.0, "log10": 1 / math.log(10), "db": 10 / math.log(10)}


class Window(Processed, frozen=True, kw_only=True):
    """The samples themselves."""

    size: Samples = 512
    hop: Samples | None = None
    lead: Lead = 0  # samples before the start of the stream, in the first frame
    center: bool = False  # frame j is centred on sample j * hop, as in PyTorch and librosa
    edge: Literal["zero", "mirror", "reflect"] = "zero"
    pad_end: bool = True
    window: dsp.Taper = "rectangular"
    periodic: bool = True
    scale: Positive = 1.0

    _OVERLAPS: ClassVar[int] = 1  # frames that hold each sample, unless `hop` says otherwise

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lead >= self.size:
            raise ValueError(f"lead ({self.lead}) must be less than size ({self.size})")
        if self.center and (self.lead or not self.pad_end):
            raise ValueError("center decides both ends, so leave out lead and pad_end")

    def framing(self, rate: int) -> Framing:
        size, points = self.size, self._points
        hop = self.hop or max(1, (size - self.lead) // self._OVERLAPS)
        lead = points // 2 - self._offset if self.center else self.lead

        def count(samples: int) -> int:
            if self.center:
                return 1 + (samples - points % 2) // hop if samples else 0
            if not self.pad_end:
                return dsp.whole_frames(samples + lead, size, hop)
            return -(-samples // hop) if lead else dsp.covering_frames(samples, size, hop)

        return Framing(size, hop, lead, count, self.edge)

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        window = self.analysis_window
        return {"features": frame.samples if (window == 1).all() else frame.samples * window}

    def synthesis_window(self, rate: int) -> Array:
        """Give the window with which overlap-add undoes this front end's window and scale."""
        window = self.analysis_window
        phase = np.arange(self.size) % self.framing(rate).hop
        overlap = np.bincount(phase, window**2)[phase]
        return np.asarray(window / np.maximum(overlap, 1e-10 * overlap.max()))

    @property
    def analysis_window(self) -> Array:
        return self.scale * dsp.taper(self.window, self.size, self.periodic)

    @property
    def _points(self) -> int:
        """The length of a frame, once it is padded for its transform."""
        return self.size

    @property
    def _offset(self) -> int:
        """How much of that padding comes first."""
        return (self._points - self.size) // 2 if self.center else 0


class Spectral(Window, frozen=True, kw_only=True):
    """A front end that has the signal "spectrum", and can turn one back into samples."""

    window: dsp.Taper = "hann"
    fft_size: Samples | None = None
    max_delay_ms: Annotated[float, Meta(ge=0, le=2000)] = (
        600  # for which a far end may be held back
    )

    _OVERLAPS: ClassVar[int] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._points < self.size:
            raise ValueError(f"fft_size ({self.fft_size}) must be at least size ({self.size})")

    @property
    def _points(self) -> int:
        return self.fft_size or self.size

    def spectrum(self, b: Builder, frame: Frame) -> Tensor:
        padding = (self._offset, 0)
        samples = frame.samples.move(np.pad, [(0, 0)] * (frame.samples.ndim - 1) + [padding])
        return rfft(b, samples, self._points, np.pad(self.analysis_window, padding))

    def inverse(self, b: Builder, spectrum: Tensor) -> Tensor:
        """Turn a spectrum into `size` samples, which are still under the analysis window."""
        return irfft(b, spectrum, self._points)[self._offset : self._offset + self.size]


class Stft(Spectral, frozen=True, kw_only=True):
    """The short-time Fourier transform. The signal "spectrum" is always the complex one."""

    output: Literal["magnitude", "power", "log10-power", "complex"] = "magnitude"
    floor: Positive = 1e-12  # of the power, under a logarithm

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        features = spectrum = self.spectrum(b, frame)
        if self.output != "complex":
            features = dsp.power(spectrum)
        if self.output == "magnitude":
            features = b.map("sqrt", features)
        elif self.output == "log10-power":
            features = dsp.floored_log(b, features, self.floor) * _LOG_UNITS["log10"]
        return {"features": features, "spectrum": spectrum}


class Mel(Spectral, frozen=True, kw_only=True):
    """A mel spectrogram, with librosa's filters or torchaudio's."""

    bins: Filters = 80
    low_freq: Hertz = 0.0
    high_freq: Hertz | None = None
    mel_scale: Literal["slaney", "htk"] = "slaney"
    norm: Literal["slaney", "none"] = "slaney"
    power: Literal[1, 2] = 2
    log: Literal["none", "ln", "log10", "db"] = "none"
    floor: Positive = 1e-10
    top_db: Positive | None = None  # nothing lies further below the peak of its frame or chunk

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        spectrum = self.spectrum(b, frame)
        x = dsp.power(spectrum)
        x = dsp.filterbank(b, x if self.power == 2 else b.map("sqrt", x), self._filters(rate))
        if self.top_db:
            peak = b.reduce("max", x.reshape(-1))
            x = b.map("max", x, peak * 10 ** (-self.top_db * self.power / 20))
        if self.log != "none":
            unit = _LOG_UNITS[self.log] * (2 / self.power if self.log == "db" else 1)
            x = dsp.floored_log(b, x, self.floor) * unit
        return {"features": x, "spectrum": spectrum}

    def _filters(self, rate: int) -> Array:
        low, high = self.low_freq, self.high_freq or rate / 2
        dsp.check_band("low_freq and high_freq", low, high, rate)
        if self.mel_scale == "htk":
            corners = np.geomspace(700 + low, 700 + high, self.bins + 2) - 700
        else:
            corners = dsp.slaney_corners(low, high, self.bins + 2)
        filters = dsp.triangles(corners, np.fft.rfftfreq(self._points, 1 / rate))
        if self.norm == "slaney":
            filters *= dsp.unit_areas(corners)
        return filters
