"""Convolutions and pools whose kernel slides along time."""

from dataclasses import replace

import numpy as np

from voxloom.engine.graph.cells import Shape
from voxloom.engine.layers.convolution import transposed_window
from voxloom.engine.layers.norms import mean
from voxloom.engine.operators.call import Call
from voxloom.engine.operators.networks import slide, window_of
from voxloom.engine.operators.streaming.axes import only_stream
from voxloom.engine.operators.streaming.history import History
from voxloom.engine.operators.streaming.moves import check_unmerged
from voxloom.engine.operators.streaming.values import NO_PADDING, Padding, Stream, unsupported

TYPES = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")


def own_padding(call: Call) -> Padding:
    """What the operator itself adds to the time axis of its input."""
    axis, window = only_stream(call).axis - 2, window_of(call)
    if call.op.type == "ConvTranspose":
        window = transposed_window(window)
    if axis < 0 or not (window.before[axis] or window.after[axis]):
        return NO_PADDING
    fill = float(np.finfo(np.float32).min) if call.op.type == "MaxPool" else 0
    return Padding(window.before[axis], window.after[axis], fill)


def lower(history: History, call: Call) -> Stream:
    x, name, kind = only_stream(call), call.op.name, call.op.type
    if x.axis == 1:
        raise unsupported("has time on its channel axis")
    if x.axis == 0:
        x = history.settled(name, x)
        return replace(x, frame=slide(call, call.b.tensor(x.frame), window_of(call)))
    check_unmerged(x)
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
            x = history.settled(name, x)
        before, after, _ = x.padding
        x = replace(x, padding=Padding(before + own.before, after + own.after, own.fill))
    taps = history.windows(name, x, span, stride)

    def on_time(values: Shape, value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    ends = span - 1 if kind == "ConvTranspose" else 0  # so that the taps give one frame
    window = replace(window, before=on_time(window.before, ends), after=on_time(window.after, ends))
    frame = slide(call, call.b.tensor(taps.frame), window)
    if skips_padding and own != NO_PADDING:
        ones = replace(x, frame=np.ones((1,) * x.ndim))
        present = call.b.tensor(history.windows(name, ones, span, stride).frame)
        frame = frame / mean(present.reshape(-1)[:: window.dilations[axis]])
    return replace(taps, frame=frame)
