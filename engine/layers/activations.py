"""Element-wise functions made of the graph's operators. Each lets a NaN through."""

from __future__ import annotations

import math

import numpy as np

from voxloom.engine.graph.builder import Builder, Operand, Tensor

_MAX_PRODUCT = 64  # the largest whole exponent that is multiplied out


def sigmoid(x: Tensor) -> Tensor:
    return x.builder.map("sigmoid", x)


def tanh(x: Tensor) -> Tensor:
    return x.builder.map("tanh", x)


def relu(x: Tensor) -> Tensor:
    return x.builder.map("max", 0, x)


def clip(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else x.builder.map("max", low, x)
    return x if high is None else x.builder.map("min", high, x)


def leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return x.builder.where(x < 0, x * slope, x)


def thresholded_relu(x: Tensor, threshold: float) -> Tensor:
    return x.builder.where(x <= threshold, 0, x)


def elu(x: Tensor, alpha: float) -> Tensor:
    return x.builder.where(x < 0, (x.builder.map("exp", x) - 1) * alpha, x)


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return clip(x * alpha + beta, 0, 1)


def softplus(x: Tensor) -> Tensor:
    b = x.builder
    return relu(x) + b.map("log", b.map("exp", -b.map("abs", x)) + 1)


def softsign(x: Tensor) -> Tensor:
    return x / (x.builder.map("abs", x) + 1)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    if approximate:
        return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (x.builder.map("erf", x * math.sqrt(0.5)) + 1)


def sign(x: Tensor) -> Tensor:
    return x.builder.where(x > 0, 1, x.builder.where(x < 0, -1, x))


def ceil(x: Tensor) -> Tensor:
    return -x.builder.map("floor", -x)


def truncate(x: Tensor) -> Tensor:
    return x.builder.where(x < 0, ceil(x), x.builder.map("floor", x))


def power(b: Builder, base: Operand, exponent: Operand) -> Tensor:
    """`base ** exponent`, as C's `pow` has it for zero and negative bases."""
    x, y = b.tensor(base), b.tensor(exponent)
    known = b.known(y.cells)
    if known is not None and known.size and known.min() == known.max():
        fixed = float(known.flat[0])
        if (2 * fixed).is_integer() and abs(fixed) <= _MAX_PRODUCT:
            return _product(x, fixed).move(np.broadcast_to, np.broadcast_shapes(x.shape, y.shape))
        if not fixed.is_integer():
            return b.map("exp", b.map("log", x) * y)
    whole = b.map("equal", b.map("floor", y), y)
    size = b.map("exp", b.map("log", b.where(whole, b.map("abs", x), x)) * y)
    odd = b.map("floor", y * 0.5) < y * 0.5
    return b.where(b.map("equal", y, 0), 1, b.where(odd * (x < 0), -size, size))


def _product(x: Tensor, exponent: float) -> Tensor:
    """A power that is a multiple of a half, by squaring and at most one root."""
    if exponent < 0:
        return 1 / _product(x, -exponent)
    if exponent == 0:
        return x.builder.tensor(np.ones(x.shape))
    if exponent == 1:
        return x
    if not exponent.is_integer():
        root = x.builder.map("sqrt", x)
        return root if exponent < 1 else root * _product(x, exponent - 0.5)
    if exponent % 2:
        return x * _product(x, exponent - 1)
    half = _product(x, exponent / 2)
    return half * half
