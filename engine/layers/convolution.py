"""Convolutions and pooling over any number of axes, on tensors laid out `(N, C, *space)`."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import ZERO, Array, Cells, Shape


@dataclass(frozen=True)
class SlidingWindow:
    """How a kernel slides. Every field has one entry for each axis of space."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape  # padding; a negative amount crops
    after: Shape

    def __post_init__(self) -> None:
        fields = self.kernel, self.strides, self.dilations, self.before, self.after
        if not self.kernel or len({len(field) for field in fields}) != 1:
            raise ModelError("its kernel, strides, dilations and padding differ in rank")
        if min(*self.kernel, *self.strides, *self.dilations) < 1:
            raise ModelError("its kernel, strides and dilations must be positive")

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def padded_same(self, space: Shape, extra_first: bool = False) -> "SlidingWindow":
        """Pad the window so that an axis of n gives ceil(n / stride) results."""
        totals = [
            max((n - 1) // stride * stride + span - n, 0)
            for n, stride, span in zip(space, self.strides, self.spans, strict=True)
        ]
        return self.padded_by(totals, extra_first)

    def padded_by(self, totals: list[int], extra_first: bool) -> "SlidingWindow":
        """Share each axis's total padding between its two ends."""
        less, more = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
        before, after = (more, less) if extra_first else (less, more)
        return replace(self, before=before, after=after)

    def rounded_up(self, space: Shape) -> "SlidingWindow":
        """Add a last, partial window wherever one would start before the input ends."""
        after = []
        for n, stride, span, left, right in zip(
            space, self.strides, self.spans, self.before, self.after, strict=True
        ):
            extra = -(n + left + right - span) % stride
            after.append(right + extra if right + extra < span else right)
        return replace(self, after=tuple(after))

    def patches(self, cells: Cells, fill: int = ZERO) -> Cells:
        """Cut `(N, C, *space)` into `(N, C, *positions, taps)`."""
        if cells.ndim != len(self.kernel) + 2:
            raise ModelError(f"a kernel of {self.kernel} does not fit an input of {cells.shape}")
        padded = pad(cells, (0, 0, *self.before), (0, 0, *self.after), constant_values=fill)
        if any(n < span for n, span in zip(padded.shape[2:], self.spans, strict=True)):
            raise ModelError(
                f"its input of shape {cells.shape} is shorter than its kernel, "
                f"which spans {self.spans}"
            )
        views = sliding_window_view(padded, self.spans, tuple(range(2, cells.ndim)))  # type: ignore[call-overload,unused-ignore]
        taken = views[_every(1, 1, *self.strides, *self.dilations)]
        limits.check_size(taken.shape)
        return np.asarray(taken.reshape(*taken.shape[: cells.ndim], -1))


def _every(*steps: int) -> tuple[slice, ...]:
    return tuple(slice(None, None, step) for step in steps)


def pad(array: Array, before: Shape, after: Shape, **how: object) -> Array:
    """Pad as `numpy.pad` does, except that a negative amount crops."""
    ends = list(zip(array.shape, before, after, strict=True))
    limits.check_size([n + left + right for n, left, right in ends])
    if any(n + min(left, 0) + min(right, 0) < 0 for n, left, right in ends):
        raise ModelError(f"padding by {before} and {after} crops more than shape {array.shape} has")
    kept = array[tuple(slice(max(-left, 0), n + min(right, 0)) for n, left, right in ends)]
    widths = [(max(left, 0), max(right, 0)) for _, left, right in ends]
    return np.pad(kept, widths, **how) if np.any(widths) else kept  # type: ignore[call-overload]


def convolve(
    x: Tensor, weights: Array, bias: Array | None, window: SlidingWindow, groups: int = 1
) -> Tensor:
    """Convolve x with weights `(O, C / groups, *kernel)`, and add a bias `(O,)`."""
    patches = window.patches(x.cells)
    batch, channels, *positions, taps = patches.shape
    if groups < 1 or weights.shape[1:] != (channels / groups, *window.kernel):
        raise ModelError(
            f"weights of shape {weights.shape} in {groups} group(s) "
            f"do not fit an input of {x.shape}"
        )
    outputs = len(weights) // groups
    rows = patches.reshape(batch, groups, channels // groups, -1, taps).transpose(1, 0, 3, 2, 4)
    y = x.builder.affine(
        Tensor(x.builder, rows.reshape(*rows.shape[:3], -1)),
        weights.reshape(groups, outputs, channels // groups * taps),
        None if bias is None else bias.reshape(groups, outputs),
    )
    return y.transpose(1, 0, 3, 2).reshape(batch, -1, *positions)


def convolve_transposed(
    x: Tensor, weights: Array, bias: Array | None, window: SlidingWindow, groups: int = 1
) -> Tensor:
    """The weights are `(C, O / groups, *kernel)`. The window's padding is cut from the result."""
    space = [(n - 1) * s + 1 for n, s in zip(x.shape[2:], window.strides, strict=True)]
    limits.check_size((*x.shape[:2], *space))
    spread = np.full((*x.shape[:2], *space), ZERO)
    spread[_every(1, 1, *window.strides)] = x.cells
    grouped = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    flipped = np.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, weights.ndim)))
    return convolve(Tensor(x.builder, spread), flipped, bias, transposed_window(window), groups)


def transposed_window(window: SlidingWindow) -> SlidingWindow:
    """The window of the plain convolution that a transposed one is, once its input is spread."""
    return replace(
        window,
        strides=(1,) * len(window.kernel),
        before=tuple(span - 1 - n for span, n in zip(window.spans, window.before, strict=True)),
        after=tuple(span - 1 - n for span, n in zip(window.spans, window.after, strict=True)),
    )


def max_pool(x: Tensor, window: SlidingWindow) -> Tensor:
    b = x.builder
    lowest = int(b.tensor(float(np.finfo(np.float32).min)).cells)
    return b.reduce("max", Tensor(b, window.patches(x.cells, lowest)))


def average_pool(x: Tensor, window: SlidingWindow, counted: SlidingWindow | None = None) -> Tensor:
    """Padding is left out of each mean, except for as much of it as `counted` has."""
    total = x.builder.reduce("add", x.move(window.patches))
    present = np.ones((1, 1, *x.shape[2:]), np.int64)
    if counted is not None:
        present = pad(present, (0, 0, *counted.before), (0, 0, *counted.after), constant_values=1)
        before = tuple(np.subtract(window.before, counted.before))
        after = tuple(np.subtract(window.after, counted.after))
        window = replace(window, before=before, after=after)
    return x.builder.map("div", total, np.maximum(window.patches(present).sum(-1), 1))
