"""Real Fourier transforms of any length, as a few small affine stages (Cooley-Tukey).

The first stage transforms short, interleaved subsequences of the signal. Each later stage joins
`radix` half-spectra of one length into one of `radix` times that length. Twiddles, conjugation
and the window are all in the weights, and the shuffles between stages only pick cells.
"""

import functools
import math

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import ZERO, Array, Cells

_STAGE_COST = 10  # what storing and loading a value between stages is worth, in multiply-adds


def rfft(b: Builder, x: Tensor, n: int | None = None, window: Array | None = None) -> Tensor:
    """`np.fft.rfft(x * window, n)`, as real and imaginary parts: `(..., n // 2 + 1, 2)`."""
    size = x.shape[-1]
    n = size if n is None else n
    length, *radices = _plan(n, x.shape[:-1])
    cells = _fitted(x.cells.reshape(-1, size), n)
    rows, parts = len(cells), n // length

    weights, kept = _dense(length)
    if window is not None and (window != 1).any():  # or else all parts share their weights
        taper = _fitted(np.broadcast_to(window, size), n)
        weights = weights * taper.reshape(length, parts).T[:, None]
    short = Tensor(b, cells.reshape(rows, length, parts).transpose(2, 0, 1))
    cells = np.full((rows, parts, *kept.shape), ZERO)
    cells[:, :, kept] = b.affine(short, weights).cells.swapaxes(0, 1)

    for radix in radices:
        weights, group, output = _butterflies(length, radix)
        parts, length = parts // radix, length * radix
        cells = cells.reshape(rows, radix, parts, -1, 2).transpose(3, 0, 2, 1, 4)
        joined = b.affine(Tensor(b, cells.reshape(-1, rows, parts, 2 * radix)), weights)
        cells = joined.cells.reshape(-1, rows, parts, radix, 2).transpose(1, 2, 0, 3, 4)
        cells = _real_ends(cells[:, :, group, output], length)
    return Tensor(b, cells.reshape(*x.shape[:-1], n // 2 + 1, 2))


def irfft(b: Builder, spectrum: Tensor, n: int) -> Tensor:
    """`np.fft.irfft`, from `(..., n // 2 + 1, 2)` to `(..., n)`: `rfft`'s stages, undone."""
    first, *radices = _plan(n, spectrum.shape[:-2])
    if spectrum.shape[-2:] != (n // 2 + 1, 2):
        raise ModelError(
            f"a spectrum of {n} points has shape {(n // 2 + 1, 2)}, not {spectrum.shape[-2:]}"
        )
    cells = spectrum.cells.reshape(-1, 1, n // 2 + 1, 2)
    rows, parts, length = len(cells), 1, n

    for radix in reversed(radices):
        shorter = length // radix
        weights, group, output = _butterflies(shorter, radix)
        # The inverse is the transpose, once each bin counts for its mirror image too.
        gain = np.zeros((len(weights), radix))
        gain[group, output] = _copies(length) / (radix * _copies(shorter)[group])
        weights = (weights * gain.repeat(2, axis=1)[..., None]).swapaxes(1, 2)
        joined = np.full((rows, parts, len(weights), radix, 2), ZERO)
        joined[:, :, group, output] = _real_ends(cells, length)
        joined = joined.transpose(2, 0, 1, 3, 4).reshape(-1, rows, parts, 2 * radix)
        cells = b.affine(Tensor(b, joined), weights).cells.reshape(-1, rows, parts, radix, 2)
        parts, length = parts * radix, shorter
        cells = cells.transpose(1, 3, 2, 0, 4).reshape(rows, parts, -1, 2)

    weights, kept = _dense(first)
    gain = _copies(first)[np.nonzero(kept)[0]] / first
    short = b.affine(Tensor(b, cells[:, :, kept]), weights.T * gain)
    return short.transpose(0, 2, 1).reshape(*spectrum.shape[:-2], n)


def _plan(n: int, leading: tuple[int, ...]) -> tuple[int, ...]:
    """Choose the length of the first stage, then the radices. A prime length is one stage."""
    if n < 1:
        raise ModelError(f"a Fourier transform needs at least one point, not {n}")
    limits.check_size((*leading, n))
    plan = _cheapest(n)[1]
    if n * max(plan) > limits.MAX_TENSOR:
        raise ModelError(
            f"a Fourier transform of {n:,} points is too large: "
            "choose a shorter one, or a length with only small prime factors"
        )
    return plan


@functools.cache
def _cheapest(n: int) -> tuple[int, tuple[int, ...]]:
    """Find the least cost for each sample, and the plan that has it."""
    options: list[tuple[int, tuple[int, ...]]] = [(n, (n,))]
    for small in range(2, math.isqrt(n) + 1):
        if n % small == 0:
            for radix in small, n // small:
                cost, plan = _cheapest(n // radix)
                options.append((cost + 2 * radix + _STAGE_COST, (*plan, radix)))
    return min(options)


def _dense(n: int) -> tuple[Array, Array]:
    """The `(n, n)` matrix of a real DFT, and which of the `(bins, 2)` values its rows give."""
    kept = _real_ends(np.ones((n // 2 + 1, 2), np.int64), n).astype(bool)
    cos, sin = _roots(np.outer(np.arange(n // 2 + 1), np.arange(n)), n)
    return np.stack([cos, -sin], axis=1)[kept], kept


def _butterflies(length: int, radix: int) -> tuple[Array, Array, Array]:
    """A stage's weights, and the group and complex output that hold each bin of its result.

    Group k turns bin k of `radix` spectra into bins k, k + length, ... of the longer one. Those
    past the middle come out conjugated, which makes them the bins that no other group gives.
    """
    n = length * radix
    made = np.arange(length // 2 + 1)[:, None] + length * np.arange(radix)
    cos, sin = _roots(made[..., None] * np.arange(radix), n)
    sign = np.where(2 * made > n, -1, 1)[..., None]
    real, imaginary = np.stack([cos, sin], -1), np.stack([-sin * sign, cos * sign], -1)
    weights = np.stack([real, imaginary], axis=2).reshape(-1, 2 * radix, 2 * radix)
    bins = np.arange(n // 2 + 1)
    output, group = np.divmod(np.where(bins % length <= length // 2, bins, n - bins), length)
    return weights, group, output


def _roots(steps: Array, n: int) -> tuple[Array, Array]:
    """The cosine and sine of `steps / n` of a turn, with exact zeros."""
    angle = 2 * np.pi * (steps % n) / n
    return np.cos(angle).round(15), np.sin(angle).round(15)


def _copies(n: int) -> Array:
    """Count how often each bin of a half-spectrum occurs in the whole one."""
    return np.where(2 * np.arange(n // 2 + 1) % n, 2, 1)


def _real_ends(cells: Cells, n: int) -> Cells:
    """Mark the imaginary parts of a half-spectrum that must be zero, for kernels to skip."""
    cells = cells.copy()
    cells[..., _copies(n) == 1, 1] = ZERO
    return cells


def _fitted(values: Array, n: int) -> Array:
    """Cut the last axis, or pad it with zeros, to length n."""
    values = values[..., :n]
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, n - values.shape[-1])])
