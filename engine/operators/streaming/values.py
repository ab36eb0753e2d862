"""What stands for a tensor, or a length, that depends on the whole sequence.

The length of the time axis is kept as a formula, so that it is never folded to a wrong number.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array, Shape
from voxloom.engine.graph.timing import Clock
from voxloom.engine.operators.body import dtype_of
from voxloom.engine.operators.call import LOWERINGS, Call, Value, as_list


class NeedsLength(ModelError):
    def __init__(self) -> None:
        super().__init__("it needs the length of the whole sequence, which a stream does not know")


@dataclass(frozen=True)
class Length:
    """`times * ((T + offset) // stride) + plus` for T input frames, with offset below stride."""

    times: int = 1
    offset: int = 0
    stride: int = 1
    plus: int = 0

    def __add__(self, other: object) -> Any:
        if isinstance(other, int):
            return replace(self, plus=self.plus + other)
        if isinstance(other, Length) and (other.offset, other.stride) == (self.offset, self.stride):
            return self._scaled(self.times + other.times, self.plus + other.plus)
        raise NeedsLength

    def __mul__(self, other: object) -> Any:
        if not isinstance(other, int):
            raise NeedsLength
        return self._scaled(self.times * other, self.plus * other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __neg__(self) -> Any:
        return self * -1

    def __rsub__(self, other: Any) -> Any:
        return self * -1 + other

    def __floordiv__(self, other: object) -> Any:
        if isinstance(other, int) and other > 0:
            if self.times % other == 0:
                return self._scaled(self.times // other, self.plus // other)
            if self.times == 1:
                stride = self.stride * other
                plus, offset = divmod(self.offset + self.plus * self.stride, stride)
                return Length(1, offset, stride, plus)
        raise NeedsLength

    def _scaled(self, times: int, plus: int) -> Length | int:
        return replace(self, times=times, plus=plus) if times else plus

    def __str__(self) -> str:
        if self.stride == 1:
            return f"T {'-+'[self.plus > 0]} {abs(self.plus)}" if self.plus else "T"
        return f"({Length(plus=self.offset + self.plus * self.stride)}) // {self.stride}"


def symbolic(value: object) -> bool:
    """Whether this is an array with a `Length` in it."""
    return isinstance(value, np.ndarray) and value.dtype == object


def array_of(entries: Any) -> Array:
    """Put integers and lengths in an array, which is a plain one if they are all integers."""
    array = np.array(entries, object)
    return array if any(isinstance(n, Length) for n in array.flat) else array.astype(np.int64)


_MOVES = {"Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


def compute_lengths(call: Call) -> list[Array]:
    """Do an op's shape arithmetic on arrays that hold lengths."""
    kind, inputs = call.type, [x for x in call.inputs if x is not None]
    if not all(isinstance(x, np.ndarray) and x.dtype.kind != "f" for x in inputs):
        raise NeedsLength
    if kind == "Cast" and dtype_of(call.attribute("to")) in (np.int32, np.int64):
        return [inputs[0]]
    if kind == "Equal":
        return [np.asarray(np.frompyfunc(_equal, 2, 1)(inputs[0], inputs[1]), np.bool_)]
    if kind == "Div":
        return [array_of(np.frompyfunc(_quotient, 2, 1)(inputs[0], inputs[1]))]
    simple = kind in {*_MOVES, "Expand", "ReduceProd", "Shape", "Size"}
    moved = simple and not any(map(symbolic, inputs[1:]))
    chosen = kind == "Where" and not symbolic(inputs[0])
    if not (moved or chosen or kind in ("Add", "Concat", "Mul", "Neg", "Sub")):
        raise NeedsLength
    return [array_of(x) for x in as_list(LOWERINGS[kind](call))]


def _equal(x: Any, y: Any) -> bool:
    """Exporters test shapes for -1, which a length never is."""
    if isinstance(y, Length):
        x, y = y, x
    never = isinstance(y, int) and y < 0 and isinstance(x, Length) and x.times > 0
    if isinstance(x, Length) and x != y and not never:
        raise NeedsLength
    return bool(x == y)


def _quotient(x: Any, y: Any) -> Any:
    if isinstance(y, Length) or y <= 0 or (x.times if isinstance(x, Length) else x) < 0:
        raise NeedsLength  # ONNX would round it up
    return x // y


class Padding(NamedTuple):
    before: int = 0
    after: int = 0
    fill: float | None = 0.0  # None: the first and the last frame are repeated


NO_PADDING = Padding()


@dataclass(frozen=True, eq=False)
class Timed:
    """A value that has `length` frames, one at each tick of its clock."""

    frame: Value
    length: Length
    clock: Clock

    @property
    def shape(self) -> Shape:
        return self.frame.shape

    @property
    def ndim(self) -> int:
        return self.frame.ndim

    @property
    def end(self) -> int:
        """The value is past its last frame once `Timeline.drained` is above this."""
        return (
            self.clock.delay + (self.length.plus - 1) * self.clock.stride + self.length.offset + 1
        )


@dataclass(frozen=True, eq=False)
class Latest(Timed):
    """A tensor from the last frame, such as a final state. Each frame has its value so far."""


@dataclass(frozen=True, eq=False)
class Series(Timed):
    """A tensor with a time axis: its frames, joined along `axis`.

    A frame is 1 long there, unless a reshape has merged time with the axes after it. Padding waits
    for its reader, since a convolution can take it with no delay.
    """

    axis: int
    padding: Padding = NO_PADDING

    @property
    def rows(self) -> int:
        return self.shape[self.axis]

    @property
    def full_shape(self) -> list[Any]:
        frames = self.length + self.padding.before + self.padding.after
        return [frames * n if axis == self.axis else n for axis, n in enumerate(self.shape)]

    def check_unmerged(self) -> None:
        if self.rows != 1:
            raise unsupported("works along an axis in which time is merged with another")


@dataclass(frozen=True)
class Ending:
    """A tensor that exists only when the sequence is over. It does no harm unless it is used."""

    reason: str


def is_plain(value: object) -> bool:
    """Whether this is an ordinary value, which knows nothing of the sequence."""
    return not isinstance(value, Timed | Ending) and not symbolic(value)


def framed(call: Call) -> Call:
    """Return the same call with one frame in place of each sequence."""
    return replace(call, inputs=[x.frame if isinstance(x, Timed) else x for x in call.inputs])


def only_series(call: Call) -> Series:
    """Return the first input, which must be the only one with a time axis."""
    first, *others = call.inputs
    if not isinstance(first, Series) or any(isinstance(x, Series) for x in others):
        raise unsupported("takes its weights or settings from the sequence")
    return first


def needs_future(what: str) -> ModelError:
    return ModelError(f"it {what}, so it needs the unbounded future and cannot stream")


def unsupported(what: str) -> ModelError:
    return ModelError(f"it {what}, which time= does not support")
