"""Whisper's features, which Smart Turn takes too."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxloom.engine.graph.cells import Array
from voxloom.stream.frontends import dsp

RATE, HOP = 16000, 160
_SIZE = 400
_RANGE = 8.0  # decades of power below the loudest bin, at which all are floored


def check_rate(rate: int) -> None:
    if rate != RATE:
        raise ValueError(f"this model hears {RATE} Hz: set rates = {RATE}")


def features(audio: Array, bands: int) -> Array:
    """Give `bands` rows, with a column for each whole hop."""
    frames = sliding_window_view(np.pad(audio, _SIZE // 2, "reflect"), _SIZE)[::HOP][:-1]
    spectrum = np.fft.rfft(frames * dsp.taper("hann", _SIZE, periodic=True))
    power = _filters(bands) @ (spectrum.real**2 + spectrum.imag**2).T
    logs = np.log10(np.maximum(power, 1e-10))
    return np.asarray((np.maximum(logs, logs.max() - _RANGE) + 4) / 4, np.float32)


@functools.cache
def _filters(bands: int) -> Array:
    """A sparse product uses no BLAS, whose threads would spin and could change the sums."""
    from scipy.sparse import csr_array  # slow to import

    corners = dsp.slaney_corners(0, RATE / 2, bands + 2)
    dense = dsp.triangles(corners, np.fft.rfftfreq(_SIZE, 1 / RATE)) * dsp.unit_areas(corners)
    return csr_array(dense)  # type: ignore[no-any-return]
