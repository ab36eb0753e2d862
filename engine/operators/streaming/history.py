"""The memories through which a frame sees the frames around it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeVar

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.timing import Clock, Timeline
from voxloom.engine.operators.call import Value, as_whole, is_whole
from voxloom.engine.operators.streaming.values import NO_PADDING, Stream, Timed, unsupported

T = TypeVar("T", bound=Timed)


class History:
    def __init__(self, builder: Builder, flushed: bool) -> None:
        """Without `flushed`, no step comes after the input's end, and nothing tests for one."""
        self.b = builder
        self.timeline = Timeline(builder)
        self._flushed = flushed

    def until_end(self, x: Timed, then: Tensor | float = 0) -> Tensor:
        """x's frame, or `then` once its frames are over: rubbish must not reach a memory."""
        frame = self.b.tensor(x.frame)
        if not self._flushed:
            return frame
        return self.b.where(self.timeline.drained > max(x.end, 0), then, frame)

    def delayed(self, name: str, x: T, clock: Clock) -> T:
        if x.clock == clock or isinstance(x.frame, np.ndarray):
            return replace(x, clock=clock)
        frame = self.timeline.delay(f"{name}/delay", self.until_end(x), x.clock, clock)
        return replace(x, frame=_like(x, frame), clock=clock)

    def aligned(self, name: str, values: Sequence[T]) -> list[T]:
        """The values, each held back to keep time with the latest."""
        lengths = dict.fromkeys(x.length for x in values)
        if len(lengths) > 1:
            raise unsupported(f"joins sequences of {' and '.join(map(str, lengths))} frames")
        return [self.delayed(name, x, max(x.clock for x in values)) for x in values]

    def ending_in_time(self, name: str, x: T) -> T:
        """x, held back if it would end before the input does, which is known only later."""
        late = x.clock.delay - min(x.end, 0) // x.clock.stride * x.clock.stride
        return self.delayed(name, x, x.clock._replace(delay=late))

    def settled(self, name: str, x: Stream) -> Stream:
        """x, with its padding made into frames."""
        if x.padding == NO_PADDING:
            return x
        result = self.windows(name, x, 1)
        return replace(result, frame=_like(x, result.frame))

    def windows(self, name: str, x: Stream, span: int, stride: int = 1) -> Stream:
        """Each frame of the result has `span` frames of the padded x along its time axis."""
        b, timeline, (before, after, fill) = self.b, self.timeline, x.padding
        if after:
            x = self.ending_in_time(name, x)
        ahead = max(span - 1 - before, 0)

        def recent(key: str, frame: Tensor) -> Tensor:
            edge: Literal["repeat", "zero"] = "repeat" if fill is None else "zero"
            frames, _ = timeline.window(f"{name}/{key}", frame, x.clock, before + ahead, 0, edge)
            return frames[:span]

        if fill is None and after and self._flushed:
            key = timeline.unique(f"{name}/last")
            last = b.memory(key, np.zeros(x.shape))
            frame = self.until_end(x, last)
            b.write(key, timeline.when(x.clock, frame, last))
        else:
            frame = self.until_end(x)
        frames = recent("past", frame)
        if fill:
            ones = replace(x, frame=np.ones((1,) * x.ndim))
            frames = b.where(recent("present", self.until_end(ones)), frames, fill)
        length = (x.length + before + after - span) // stride + 1
        clock = Clock(x.clock.delay + ahead * x.clock.stride, x.clock.stride * stride)
        return Stream(frames.move(np.swapaxes, 0, x.axis + 1)[0], length, clock, x.axis)


def _like(x: Timed, frame: Value) -> Value:
    return as_whole(frame) if is_whole(x.frame) else frame
