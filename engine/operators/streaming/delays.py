"""The memories through which a frame sees those around it, and the kernels that slide on them."""

from dataclasses import replace
from typing import Any, Literal, TypeVar

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Shape
from voxloom.engine.graph.timing import Clock, Timeline
from voxloom.engine.layers.convolution import transposed_window
from voxloom.engine.layers.norms import mean
from voxloom.engine.operators.call import Call, typed_like
from voxloom.engine.operators.networks import slide, window_of
from voxloom.engine.operators.streaming.values import (
    NO_PADDING,
    Padding,
    Series,
    Timed,
    only_series,
    unsupported,
)

T = TypeVar("T", bound=Timed)


class DelayLines:
    def __init__(self, builder: Builder, flushed: bool) -> None:
        """Without `flushed`, no step comes after the input's end, and nothing tests for one."""
        self.b = builder
        self.timeline = Timeline(builder)
        self._flushed = flushed

    def until_end(self, x: Timed, then: Tensor | float = 0) -> Tensor:
        """Give x's frame, or `then` once its frames are over: rubbish must not reach a memory."""
        frame = self.b.tensor(x.frame)
        if not self._flushed:
            return frame
        return self.b.where(self.timeline.drained > max(x.end, 0), then, frame)

    def delayed(self, name: str, x: T, clock: Clock) -> T:
        if x.clock == clock or isinstance(x.frame, np.ndarray):
            return replace(x, clock=clock)
        frame = self.timeline.delay(f"{name}/delay", self.until_end(x), x.clock, clock)
        return replace(x, frame=typed_like(x.frame, frame), clock=clock)

    def aligned(self, call: Call) -> tuple[Call, Any]:
        """Hold each input back to keep time with the latest. Return the call, and one of them."""
        timed = [x for x in call.inputs if isinstance(x, Timed)]
        if len(lengths := dict.fromkeys(x.length for x in timed)) > 1:
            raise unsupported(f"joins sequences of {' and '.join(map(str, lengths))} frames")
        name, clock = call.op.name, max(x.clock for x in timed)
        inputs = [self.delayed(name, x, clock) if isinstance(x, Timed) else x for x in call.inputs]
        return replace(call, inputs=inputs), next(x for x in inputs if isinstance(x, Timed))

    def ending_in_time(self, name: str, x: T) -> T:
        """Hold x back if it would end before the input does, which is known only later."""
        late = x.clock.delay - min(x.end, 0) // x.clock.stride * x.clock.stride
        return self.delayed(name, x, x.clock._replace(delay=late))

    def settled(self, name: str, x: Any) -> Any:
        """Turn the padding of a series into frames. Any other value stays as it is."""
        if not isinstance(x, Series) or x.padding == NO_PADDING:
            return x
        result = self.windows(name, x, 1)
        return replace(result, frame=typed_like(x.frame, result.frame))

    def windows(self, name: str, x: Series, span: int, stride: int = 1) -> Series:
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
        return Series(frames.move(np.swapaxes, 0, x.axis + 1)[0], length, clock, x.axis)


def own_padding(call: Call) -> Padding:
    """Return what the operator itself adds to the time axis of its input."""
    axis, window = only_series(call).axis - 2, window_of(call)
    if call.type == "ConvTranspose":
        window = transposed_window(window)
    if axis < 0 or not (window.before[axis] or window.after[axis]):
        return NO_PADDING
    fill = float(np.finfo(np.float32).min) if call.type == "MaxPool" else 0
    return Padding(window.before[axis], window.after[axis], fill)


def slide_along_time(delays: DelayLines, call: Call) -> Series:
    """Lower a convolution or a pool whose input is a series."""
    x, name, kind = only_series(call), call.op.name, call.type
    if x.axis == 1:
        raise unsupported("has time on its channel axis")
    if x.axis == 0:
        whole: Series = delays.settled(name, x)
        return replace(whole, frame=slide(call, call.b.tensor(whole.frame), window_of(call)))
    x.check_unmerged()
    axis, window, own = x.axis - 2, window_of(call), own_padding(call)
    span, stride = window.spans[axis], window.strides[axis]
    if kind == "ConvTranspose" and (stride > 1 or min(own.before, own.after) < 0):
        raise unsupported("makes more frames than it takes")
    uneven = "SAME" in call.attribute("auto_pad", "") or call.attribute("ceil_mode", 0)
    if (stride > 1 and uneven) or call.attribute("output_shape", None):
        raise unsupported("pads by an amount that depends on the length of the sequence")

    skips_padding = kind == "AveragePool" and not call.attribute("count_include_pad", 0)
    if own != NO_PADDING:
        if x.padding.fill != own.fill or skips_padding:
            x = delays.settled(name, x)
        before, after, _ = x.padding
        x = replace(x, padding=Padding(before + own.before, after + own.after, own.fill))
    taps = delays.windows(name, x, span, stride)

    def on_time(values: Shape, value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    ends = span - 1 if kind == "ConvTranspose" else 0  # so that the taps give one frame
    window = replace(window, before=on_time(window.before, ends), after=on_time(window.after, ends))
    frame = slide(call, call.b.tensor(taps.frame), window)
    if skips_padding and own != NO_PADDING:
        ones = replace(x, frame=np.ones((1,) * x.ndim))
        present = call.b.tensor(delays.windows(name, ones, span, stride).frame)
        frame = frame / mean(present.reshape(-1)[:: window.dilations[axis]])
    return replace(taps, frame=frame)
