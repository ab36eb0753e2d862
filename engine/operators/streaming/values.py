"""What stands for a tensor that depends on the whole sequence."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Shape
from voxloom.engine.graph.timing import Clock
from voxloom.engine.operators.call import Call, Value
from voxloom.engine.operators.streaming.lengths import Length, symbolic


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
        """It is past its last frame once `Timeline.drained` is above this."""
        return (
            self.clock.delay + (self.length.plus - 1) * self.clock.stride + self.length.offset + 1
        )


@dataclass(frozen=True, eq=False)
class Latest(Timed):
    """A tensor from the last frame, such as a final state. Each frame has its value so far."""


@dataclass(frozen=True, eq=False)
class Stream(Timed):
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


@dataclass(frozen=True)
class Ending:
    """A tensor that exists only when the sequence is over. It does no harm unless it is used."""

    reason: str


def is_plain(value: object) -> bool:
    """Whether this is an ordinary value, which knows nothing of the sequence."""
    return not isinstance(value, Timed | Ending) and not symbolic(value)


def framed(call: Call) -> Call:
    """The same call, on one frame."""
    return replace(call, inputs=[x.frame if isinstance(x, Timed) else x for x in call.inputs])


def needs_future(what: str) -> ModelError:
    return ModelError(f"it {what}, so it needs the unbounded future and cannot stream")


def unsupported(what: str) -> ModelError:
    return ModelError(f"it {what}, which time= does not support")
