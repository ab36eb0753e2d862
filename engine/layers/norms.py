"""Layers that scale a tensor by its own statistics."""

from collections.abc import Sequence

from voxloom.engine.graph.builder import Tensor

Axes = int | Sequence[int]


def mean(x: Tensor, axes: Axes = -1) -> Tensor:
    """The mean, with the reduced axes kept."""
    total = x.builder.reduce("add", x, axes, keepdims=True)
    return total if total.size == x.size else total / (x.size // total.size)


def inverse_rms(x: Tensor, axes: Axes, epsilon: float) -> Tensor:
    return 1 / x.builder.map("sqrt", mean(x * x, axes) + epsilon)


def softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    b = x.builder
    raised = b.map("exp", x - b.reduce("max", x, axes, keepdims=True))
    return raised / b.reduce("add", raised, axes, keepdims=True)


def log_softmax(x: Tensor, axes: Axes = -1) -> Tensor:
    lowered = x - x.builder.reduce("max", x, axes, keepdims=True)
    return lowered - _log_total(lowered, axes)


def log_sum_exp(x: Tensor, axes: Axes = -1) -> Tensor:
    """The logarithm of the sum of exponentials, with the reduced axes kept."""
    peak = x.builder.reduce("max", x, axes, keepdims=True)
    return peak + _log_total(x - peak, axes)


def _log_total(x: Tensor, axes: Axes) -> Tensor:
    b = x.builder
    return b.map("log", b.reduce("add", b.map("exp", x), axes, keepdims=True))
