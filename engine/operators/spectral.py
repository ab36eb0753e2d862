"""Fourier transforms and their windows."""

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.layers import fourier
from voxloom.engine.layers.convolution import SlidingWindow, pad
from voxloom.engine.operators.call import Call, Value, axis_of, lowers

MAX_POINTS = 8192

_COSINES = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}


@lowers(*_COSINES)
def _window(call: Call) -> Value:
    size = call.constant(0).item()
    limits.check_size([size])
    angles = 2 * np.pi * np.arange(size) / (size if call.attribute("periodic", 1) else size - 1)
    terms = _COSINES[call.type]
    if call.type == "HammingWindow" and call.opset >= 29:
        terms = call.attribute("alpha", 0.54), -call.attribute("beta", 0.46)
    return np.asarray(sum(a * np.cos(k * angles) for k, a in enumerate(terms)))


def transformed_axis(call: Call) -> int:
    """Read the axis of a DFT, whose default depends on the opset."""
    axis = call.constant(2).item() if call.has(2) else -2 if call.opset >= 20 else 1
    return axis_of(call.attribute("axis", axis), call[0].ndim)


@lowers("DFT")
def _dft(call: Call) -> Value:
    axis, half = transformed_axis(call), call.attribute("onesided", 0)
    x = call.tensor().move(np.moveaxis, axis, -2)
    given = call.constant(1).item() if call.has(1) else None
    if not call.attribute("inverse", 0):
        y = _forward(x, given or x.shape[-2], half)
    elif half:
        n = _points(given or 2 * (x.shape[-2] - 1))
        spare = (0,) * (x.ndim - 2) + (n // 2 + 1 - x.shape[-2], 0)
        y = fourier.irfft(call.b, x.move(pad, (0,) * x.ndim, spare), n)[..., None]
    else:  # the inverse is the forward transform, read backwards
        n = given or x.shape[-2]
        y = _forward(x, n, half)[..., -np.arange(n), :] * (1 / n)
    return y.move(np.moveaxis, -2, axis)


@lowers("STFT")
def _stft(call: Call) -> Value:
    x, hop, taper = call.tensor(), call.constant(1).item(), call.optional(2)
    n = call.constant(3).item() if taper is None else taper.size
    channels = x.reshape(*x.shape[:2], -1).transpose(0, 2, 1)
    window = SlidingWindow((n,), (hop,), (1,), (0,), (0,))
    frames = channels.move(window.patches).transpose(0, 2, 3, 1)
    frames = frames if taper is None else frames * taper[:, None]
    return _forward(frames, n, call.attribute("onesided", 1))


def _points(n: int) -> int:
    if not 0 < n <= MAX_POINTS:
        raise ModelError(f"a transform must have from 1 to {MAX_POINTS:,} points, not {n:,}")
    return n


def _forward(x: Tensor, n: int, half: bool) -> Tensor:
    """Transform `(..., samples, 1 or 2)` into `(..., bins, 2)`."""
    b = x.builder
    if x.shape[-1] not in (1, 2):
        raise ModelError(f"the last axis of shape {x.shape} is neither real nor complex")
    parts = fourier.rfft(b, x.move(np.moveaxis, -1, 0)[..., :n], _points(n))
    if not half:  # the upper bins of a real signal mirror the lower
        parts = b.concat([parts, parts[..., (n - 1) // 2 : 0 : -1, :] * np.array([1, -1])], -2)
    return parts[0] if x.shape[-1] == 1 else parts[0] + parts[1][..., ::-1] * np.array([-1, 1])
