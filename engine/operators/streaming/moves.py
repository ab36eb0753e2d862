"""Operators that cut, pad or reshape a sequence, or make one from a length."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.timing import Clock
from voxloom.engine.operators import movement
from voxloom.engine.operators.call import Call, Value, move
from voxloom.engine.operators.streaming.values import (
    Ending,
    Latest,
    Length,
    NeedsLength,
    Padding,
    Series,
    framed,
    needs_future,
    only_series,
    symbolic,
    unsupported,
)

_NO_END = 10**9  # exporters write "to the end" as this or more


def reshape(call: Call) -> Series:
    x = only_series(call)
    shape: list[Any]
    if call.type == "Flatten":
        split, full = call.attribute("axis", 1), x.full_shape
        shape = [math.prod(full[:split]), math.prod(full[split:])]
    else:
        shape = movement.new_shape(call, x.full_shape)
    places = [axis for axis, n in enumerate(shape) if isinstance(n, Length)]
    places = places or [axis for axis, n in enumerate(shape) if n == -1]
    if len(places) != 1:
        raise unsupported("reshapes the sequence to a fixed length")
    axis = places[0]
    if shape[axis] != -1:
        shape[axis] = _rows(shape[axis], x.length)
    # Frames stay whole only if the axes before time hold as many elements as they did.
    outer = math.prod(x.shape[: x.axis])
    frames = x.frame.size % math.prod(n for n in shape if n > 0) == 0
    if not frames or math.prod((frame := x.frame.reshape(*shape)).shape[:axis]) != outer:
        raise unsupported("reshapes several frames into one row")
    return replace(x, frame=frame, axis=axis)


def _rows(total: Length, length: Length) -> int:
    """Count the entries that each of `length` frames has on an axis of `total`."""
    if total.times < 1 or length * total.times != total:
        raise NeedsLength
    return total.times


def expand(call: Call) -> Series:
    """Lower an Expand or a ConstantOfShape, which may bring a time axis into being."""
    source: Any
    if call.type == "ConstantOfShape":
        source, dims = call.attribute("value", np.zeros(1, np.float32)).reshape(()), call[0]
    else:
        source, dims = call[0], call[1]
    if not isinstance(dims, np.ndarray) or symbolic(source):
        raise NeedsLength
    shape = dims.tolist()
    places = {axis - len(shape) for axis, n in enumerate(shape) if isinstance(n, Length)}
    places |= {source.axis - source.ndim} if isinstance(source, Series) else set()
    if len(places) != 1:
        raise NeedsLength
    axis = places.pop()
    total: Any = shape[axis] if len(shape) >= -axis else 1
    if isinstance(source, Series):
        if total not in (1, source.length * source.rows):
            raise NeedsLength
        x = source
    else:
        if source.ndim >= -axis and source.shape[axis] != 1:
            raise NeedsLength
        x = Series(source, total // total.times, Clock(0, total.stride), 0)
    shape = [_rows(n, x.length) if isinstance(n, Length) else n for n in shape]
    full = np.broadcast_shapes(x.shape, tuple(shape))
    limits.check_size(full)
    return replace(x, frame=move(x.frame, np.broadcast_to, full), axis=axis % len(full))


def cut(call: Call) -> Series | Latest | Ending:
    x, bounds = only_series(call), movement.slices(call)
    start, end, step = bounds.pop(x.axis, (0, _NO_END, 1))
    if any(isinstance(n, Length) for bound in bounds.values() for n in bound):
        raise NeedsLength
    x = replace(x, frame=movement.sliced(x.frame, bounds))
    if isinstance(step, Length) or step < 1:
        raise needs_future("reverses time")
    start, end = (_place(n, x) if isinstance(n, Length) else n for n in (start, end))
    if (start, step) == (0, 1) and end >= _NO_END:
        return x
    x.check_unmerged()
    if start == -1 and end >= _NO_END:
        return Latest(x.frame, x.length, x.clock)
    if start < 0:
        return Ending(f"{call.op} takes the last frames of the sequence")
    if 0 <= end < _NO_END:
        raise unsupported(f"keeps only the first {end} frames")
    return _trimmed(x, start, max(-end, 0), step)


def _place(place: Length, x: Series) -> int:
    """Turn a bound that involves the length into a number that counts from the other end."""
    total = x.length * x.rows
    if isinstance(beyond := place - total, int):
        return beyond if beyond < 0 else _NO_END
    if isinstance(within := place + total, int):  # as in `x[-len(shorter):]`
        return max(within, 0)
    raise NeedsLength


def _trimmed(x: Series, first: int, last: int, step: int = 1) -> Series:
    clock = Clock(x.clock.delay + first * x.clock.stride, x.clock.stride * step)
    return replace(x, length=(x.length - first - last + step - 1) // step, clock=clock)


def last_frame(x: Series, call: Call) -> Latest:
    """Lower a Gather along time, which streams only if it picks the last frame."""
    x.check_unmerged()
    indices = call.inputs[1]
    if not isinstance(indices, np.ndarray) or any(
        n not in (-1, x.length - 1) for n in indices.flat
    ):
        raise unsupported("picks frames by their number")
    return Latest(move(x.frame, np.take, np.zeros(indices.shape, int), x.axis), x.length, x.clock)


def pad(call: Call) -> Series:
    x, mode = only_series(call), call.attribute("mode", "constant")
    ends = [list(amounts) for amounts in movement.padding(call)]
    before, after = ends[0][x.axis], ends[1][x.axis]
    ends[0][x.axis] = ends[1][x.axis] = 0
    x = replace(x, frame=movement.padded(framed(call), *map(tuple, ends)))
    if not before and not after:
        return x
    x.check_unmerged()
    if mode not in ("constant", "edge"):
        raise unsupported(f"pads time in the mode {mode!r}")
    fill = call.constant(2).item() if call.has(2) and call[2].size else 0
    padding = Padding(max(before, 0), max(after, 0), None if mode == "edge" else fill)
    x = _trimmed(x, max(-before, 0), max(-after, 0))
    return replace(x, padding=padding) if any(padding[:2]) else x


def join(call: Call) -> Series:
    """Lower a Concat along time, which streams if all that it adds is padding."""
    places = [n for n, x in enumerate(call.inputs) if isinstance(x, Series)]
    if len(places) > 1:
        raise needs_future("puts one sequence after another")
    x: Series = call.inputs[places[0]]
    sides: list[list[Value]] = [call.values[: places[0]], call.values[places[0] + 1 :]]
    x.check_unmerged()
    fills: set[float] = set()
    for part in sides[0] + sides[1]:
        if not isinstance(part, np.ndarray):
            raise ModelError(
                "it joins a cache to the frames, so the model streams as it is: "
                "pass one step's shape in shapes=, and no time="
            )
        fills.update(np.unique(part)[:2].tolist())
    if len(fills) > 1:
        raise unsupported("joins unequal constants to the sequence")
    before, after = (sum(part.shape[x.axis] for part in side) for side in sides)
    return replace(x, padding=Padding(before, after, fills.pop())) if fills else x
