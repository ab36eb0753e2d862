"""The signal processing that front ends share."""

import math
from typing import Literal

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import ZERO, Array
from voxloom.stream.frontends.settings import MAX_SAMPLES

Taper = Literal["rectangular", "hann", "sqrt-hann", "hamming", "blackman", "povey", "vorbis"]

_PRIME, _ROOT = 4093, 209  # of a Lehmer generator, whose products are exact in float32
INT16_SCALE = 32768.0
_BAND = 8  # filters that share one run of bins


def taper(name: Taper, size: int, periodic: bool = False, blackman: float = 0.42) -> Array:
    """Make a window. A periodic one is a symmetric one of `size + 1` without its last point."""
    if name == "rectangular" or size == 1:
        return np.ones(size)
    if name == "vorbis":  # sampled between the points, so it is both symmetric and periodic
        return np.asarray(np.sin(np.pi / 2 * np.sin(np.pi * (np.arange(size) + 0.5) / size) ** 2))
    angle = 2 * np.pi * np.arange(size) / (size if periodic else size - 1)
    if name == "hamming":
        return 0.54 - 0.46 * np.cos(angle)
    if name == "blackman":
        return np.asarray(blackman - 0.5 * np.cos(angle) + (0.5 - blackman) * np.cos(2 * angle))
    exponent = {"hann": 1, "sqrt-hann": 0.5, "povey": 0.85}[name]
    return np.asarray((0.5 - 0.5 * np.cos(angle)) ** exponent)


def power(spectrum: Tensor) -> Tensor:
    real, imaginary = spectrum[..., 0], spectrum[..., 1]
    return real * real + imaginary * imaginary


def product(x: Tensor, y: Tensor) -> Tensor:
    """Multiply complex numbers, whose two parts lie along the last axis."""
    a, b, c, d = x[..., 0], x[..., 1], y[..., 0], y[..., 1]
    return x.builder.stack([a * c - b * d, a * d + b * c], axis=-1)


def noise(b: Builder, size: int) -> Tensor:
    """Make white noise of variance 1, which is new in each frame and the same in all streams."""

    def reduced(x: Tensor) -> Tensor:
        return x - b.map("floor", x / _PRIME) * _PRIME

    seed = b.memory("frontend/dither", np.ones(1))
    b.write("frontend/dither", reduced(seed * _ROOT))
    values = reduced(seed * np.random.RandomState(0).randint(1, _PRIME, size))
    return (values - _PRIME / 2) * (12**0.5 / _PRIME)


def floored_log(b: Builder, x: Tensor, floor: float) -> Tensor:
    return b.map("log", b.map("max", floor, x))


def triangles(corners: Array, points: Array) -> Array:
    """Make filters that rise from one corner to 1 at the next and fall to the third."""
    left, peak, right = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    rising, falling = (points - left) / (peak - left), (right - points) / (right - peak)
    return np.asarray(np.maximum(0, np.minimum(rising, falling)))


def slaney_corners(low: float, high: float, count: int) -> Array:
    """Space corners evenly, with 15 mels up to 1 kHz and then 27 for each factor of 6.4."""
    step = math.log(6.4) / 27
    first, last = (f * 0.015 if f < 1000 else 15 + math.log(f / 1000) / step for f in (low, high))
    mels = np.linspace(first, last, count)
    return np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * step))


def unit_areas(corners: Array) -> Array:
    """Give the factor on each triangle that makes its area 1."""
    return np.asarray(2 / (corners[2:] - corners[:-2])[:, None])


def filterbank(b: Builder, x: Tensor, filters: Array) -> Tensor:
    """Compute `filters @ x` for a few filters at a time, which read only the bins they cover."""
    count, bins = filters.shape
    bands = np.pad(filters, ((0, -count % _BAND), (0, 0))).reshape(-1, _BAND, bins)
    covered = bands.any(axis=1)
    taps = max(1, covered.sum(axis=1).max())
    chosen = np.argsort(~covered, axis=1, kind="stable")[:, :taps]
    cells = np.where(np.take_along_axis(covered, chosen, 1), x.cells[..., chosen], ZERO)
    weights = np.take_along_axis(bands, chosen[:, None], 2)
    sums = b.affine(Tensor(b, np.moveaxis(cells, -2, 0)), weights)
    return sums.move(np.moveaxis, 0, -2).reshape(*x.shape[:-1], -1)[..., :count]


def cepstral_matrix(coefficients: int, filters: int, lifter: float) -> Array:
    """Give the first rows of the orthonormal DCT-II, with sinusoidal liftering."""
    row = np.arange(coefficients)[:, None]
    matrix = np.cos(np.pi * row * (np.arange(filters) + 0.5) / filters)
    matrix *= np.sqrt(np.where(row, 2, 1) / filters)
    return np.asarray(
        matrix * (1 + lifter / 2 * np.sin(np.pi * row / lifter)) if lifter else matrix
    )


def power_of_two(size: int) -> int:
    """Give the least power of two that is no smaller than `size`."""
    return 1 << (size - 1).bit_length()


def whole_frames(samples: int, size: int, hop: int) -> int:
    """Count the frames that fit with no padding."""
    return max(0, 1 + (samples - size) // hop)


def covering_frames(samples: int, size: int, hop: int) -> int:
    """Count the frames that it takes to reach the last sample."""
    return 1 + max(0, -((size - samples) // hop)) if samples else 0


def checked_samples(key: str, samples: int, rate: int) -> int:
    """Check a length that was worked out from the duration under `key`."""
    if not 1 <= samples <= MAX_SAMPLES:
        raise ValueError(
            f"frontend.{key} comes to {samples:,} samples at {rate} Hz, "
            f"and must be 1 to {MAX_SAMPLES:,}: check its unit"
        )
    return samples


def check_band(keys: str, low: float, high: float, rate: int) -> None:
    if not low < high <= rate / 2:
        raise ValueError(
            f"frontend.{keys} give {low:g} to {high:g} Hz, "
            f"which is not a band within 0 to {rate / 2:g} Hz (half the sample rate)"
        )
