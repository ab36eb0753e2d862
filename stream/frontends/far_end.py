"""Lining the far end up with its echo, which a device's buffers and a network make late.

Each signal is reduced to how its spectrum changes from frame to frame. A running correlation of the
two over all lags shows where the echo is, and a delay line holds the far end back to just before
that. It is all memories of the graph, so it is batched and saved like a network's state.
"""

import math

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.timing import EVERY_STEP, Timeline
from voxloom.stream.frontends import dsp
from voxloom.stream.frontends.base import Frame
from voxloom.stream.frontends.spectral import Spectral

# A canceller does best if the far end comes a little before its echo. Between the least and the
# most lead, the far end is left where it is. These are in seconds, like all the times below.
_LEAST_LEAD, _LEAD, _MOST_LEAD = 0.024, 0.040, 0.072
_LAG_STEP = 0.016

_BANDS, _LOW, _HIGH = 32, 125, 2125  # Hz. Speech is strongest here, and telephones carry it.
_FLOOR = 6e-6  # the power of a sample, below which a band counts as silent
_SMOOTHING = 0.016  # of the level from which a change is measured
_COMMON = 0.7  # So much of a change that all bands share is dropped, as any two talkers have those.
_STEADY = 0.15  # the mean square of a change that is too small to be given full weight
_MEMORY = 0.8  # of the correlation. It counts only the time in which the far end is active,
_HANGOVER = 0.4  # which goes on for about this long after each sound.
_RATIO, _MARGIN = 1.15, 0.1  # by which another lag must beat those that are covered now


def aligned(
    time: Timeline, frontend: Spectral, rate: int, microphone: Tensor, far_end: Frame
) -> Frame:
    """Give the far end's frame that goes with this spectrum of the microphone."""
    b, hop = time.builder, frontend.framing(rate).hop
    most = math.ceil(frontend.max_delay_ms / 1000 * rate / hop)
    if not most:
        return far_end
    spectra = b.stack([microphone, frontend.spectrum(b, far_end)])
    changes = _changes(b, _levels(b, frontend, rate, spectra), hop / rate)
    delay = _delay(time, changes, most, hop / rate)
    return Frame(_delayed(time, far_end.samples, delay, most, hop), far_end.filled)


def _levels(b: Builder, frontend: Spectral, rate: int, spectra: Tensor) -> Tensor:
    """Give the logarithm of the power in each band, which is 0 in silence."""
    spacing = rate / 2 / (spectra.shape[1] - 1)
    first, width = math.ceil(_LOW / spacing), max(round((_HIGH - _LOW) / _BANDS / spacing), 1)
    bands = min(_BANDS, (spectra.shape[1] - first) // width)
    bins = spectra[:, first : first + bands * width].reshape(2, bands, width, 2)
    power = sum((dsp.power(bins[:, :, n]) for n in range(1, width)), dsp.power(bins[:, :, 0]))
    return b.map("log", 1 + power / (_FLOOR * width * np.square(frontend.analysis_window).sum()))


def _changes(b: Builder, levels: Tensor, step: float) -> Tensor:
    """Give how each band has just risen or fallen, as a vector with a length of up to 1."""
    bands, before = levels.shape[1], b.memory("far_end/levels", np.zeros(levels.shape))
    change = levels - before
    b.write("far_end/levels", before + change * -math.expm1(-step / _SMOOTHING))
    change = change - b.reduce("add", change, keepdims=True) * (_COMMON / bands)
    return change / b.map("sqrt", b.reduce("add", change * change, keepdims=True) + _STEADY * bands)


def _delay(time: Timeline, changes: Tensor, most: int, step: float) -> Tensor:
    """Follow the number of frames by which to hold the far end back."""
    b, (near, far) = time.builder, (changes[0], changes[1])
    lags = np.arange(0, most + round(_MOST_LEAD / step) + 1, max(round(_LAG_STEP / step), 1))

    def at_each_lag(name: str, x: Tensor) -> Tensor:
        return time.window(name, x, EVERY_STEP, int(lags[-1]), 0, "zero")[0][-1 - lags]

    energy = b.reduce("add", far * far)
    active = b.memory("far_end/active", np.zeros(())) * math.exp(-step / _HANGOVER)
    b.write("far_end/active", active := b.map("max", active, energy))

    def running_sum(name: str, x: Tensor) -> Tensor:
        total = b.memory(name, np.zeros(x.shape)) * (1 - active * min(step / _MEMORY, 1)) + x
        b.write(name, total)
        return total

    products = b.product(near[None, None], at_each_lag("far_end/changes", far)[None]).reshape(-1)
    correlation = running_sum("far_end/correlation", products)
    heard = running_sum("far_end/heard", at_each_lag("far_end/energy", energy))
    # Dividing by what each lag has heard so far lets the very first sound of an echo decide.
    return _chosen(b, correlation / b.map("sqrt", heard + 1), lags, most, step)


def _chosen(b: Builder, scores: Tensor, lags: Array, most: int, step: float) -> Tensor:
    """Keep the delay that is in use, unless the echo is clearly at a lag that it does not cover."""
    least_lead, lead, most_lead = (round(x / step) for x in (_LEAST_LEAD, _LEAD, _MOST_LEAD))
    delay = b.memory("far_end/delay", np.zeros(()))
    covered = (lags <= delay + most_lead) * (lags >= b.where(delay, delay + least_lead, 0))
    peaks = b.reduce("max", b.stack([scores, scores * covered]))
    best = b.reduce("min", b.where(scores < peaks[0], most, (lags - lead).clip(0, most)))
    delay = b.where(peaks[0] > b.map("max", 0, peaks[1]) * _RATIO + _MARGIN, best, delay)
    b.write("far_end/delay", delay)
    return delay


def _delayed(time: Timeline, frame: Tensor, delay: Tensor, most: int, hop: int) -> Tensor:
    """Give the frame of `delay` steps ago, from a line that holds each sample once."""
    b, rows = time.builder, math.ceil(frame.size / hop)
    line, _ = time.window("far_end/line", frame[-hop:], EVERY_STEP, most + rows - 1, 0, "zero")
    earlier = b.gather(line[:-1], most - b.map("max", delay, 1) + np.arange(rows))
    return b.where(delay, earlier.reshape(-1)[-frame.size :], frame)
