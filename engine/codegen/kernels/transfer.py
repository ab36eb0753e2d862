"""Moving rows between the caller's `[stream][element]` arrays and the lanes.

Values are checked on the way. Floats of one sign are ordered as their bits are, with NaN on top,
so one integer maximum finds both NaN and anything too large.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from voxloom.engine.codegen import batch as field
from voxloom.engine.codegen.driver import PORT
from voxloom.engine.codegen.ir import I32, I64, POINTER, Function, Value, Variable
from voxloom.engine.codegen.kernels.transpose import transposed
from voxloom.engine.codegen.layout import Call, Kernel, Layout
from voxloom.engine.graph.cells import Cells
from voxloom.engine.graph.nodes import Input

_MAGNITUDE = (1 << 31) - 1
_AHEAD = 192  # bytes of each row to fetch early: the hardware cannot follow so many at once


def lower_load(layout: Layout, number: int, port: field.Port, limit: float | None) -> Call:
    node = layout.graph.nodes[number]
    frames = node.across if isinstance(node, Input) else 1
    lanes = layout.lanes * frames
    kernel = Kernel(load_one, ()) if lanes == 1 else Kernel(load_many, (lanes, frames > 1))
    return Call(kernel, (*port, node.size // frames, _bits(limit), layout.start(number)))


def lower_store(layout: Layout, cells: Cells, port: field.Port | None, limit: float | None) -> Call:
    """With no port, one stream's values are only checked."""
    offsets, lanes = layout.table(layout.address(cells.ravel()), np.int32), layout.lanes
    kernel = Kernel(store_one, (bool(port),)) if lanes == 1 else Kernel(store_many, (lanes,))
    return Call(kernel, (*(port or field.Port(0, field.SLOTS)), cells.size, _bits(limit), offsets))


def _bits(limit: float | None) -> int:
    return _MAGNITUDE if limit is None else int(np.float32(limit).view(np.int32))


class _Transfer:
    """The arguments that all four kernels take, and their check."""

    def __init__(self, f: Function, frames: bool = False) -> None:
        """The lanes hold streams, or else the `frames` of one stream's group."""
        self.f, self.width, self._frames = f, f.target.width, frames
        self.vector = I32.times(self.width)
        self.scratch, arguments, self._batch = f.parameters
        port, self._indices, offset, self.size, self._limit = arguments.fields(*[I64] * 5)
        self.last_argument = arguments.at(40)
        address, self._pitch = self._batch.at(field.PORTS).load(POINTER).record(PORT, port)
        self._first = address.at(offset)
        self.lane = self._batch.at(field.LANE).load(I64)
        if frames:
            self._first = self._first.at(self._batch.at(self._indices).load(I64) * self._pitch)
        self.whole = self.size - self.size % self.width  # the elements that fill vectors
        self._largest = Variable(f.constant(self.vector, 0))

    def rows(self, lane: Value, count: int = 0) -> Value:
        """The address of a lane's row, or a vector of those of `count` lanes."""
        if self._frames:
            index = lane.splat(count) + self.f.vector(I64, range(count)) if count else lane
        else:
            index = self._batch.at(self._indices + lane * 8).load(I64.times(count))
        return self._first.at(index * (self._pitch.splat(count) if count else self._pitch))

    def seen(self, value: Value) -> Value:
        bits = value if value.type.lanes else value.splat(self.width)
        self._largest.value = self._largest.value.max(bits & _MAGNITUDE)
        return value

    def report(self, lane: Value | None = None) -> None:
        """Mark bad lanes: a vector of them from `lane`, or the one that this call is for."""
        largest, limit = self._largest.value, self._limit.convert("trunc", I32)
        if lane is None:
            flags, bad = self._batch.at(self.lane * 4 + field.BAD), largest.reduce("smax") > limit
        else:
            flags, bad = self._batch.at(lane * 4 + field.BAD), largest > limit.splat(self.width)
        marks = bad.convert("zext", I32)
        flags.store(flags.load(marks.type) | marks)
        self._largest.value = self.f.constant(self.vector, 0)

    @contextmanager
    def each_vector_of_lanes(self, lanes: int) -> Iterator[tuple[Value, list[Value]]]:
        with self.f.loop(0, lanes, self.width) as lane:
            yield lane, [self.rows(lane + i) for i in range(self.width)]
            self.report(None if self._frames else lane)


def load_many(f: Function, lanes: int, frames: bool) -> None:
    t = _Transfer(f, frames)
    start = t.scratch.at(t.last_argument.load(I64))
    with t.each_vector_of_lanes(lanes) as (lane, rows):
        with f.loop(0, t.whole, t.width) as e:
            for row in rows:
                row.at(e * 4 + _AHEAD).prefetch()
            block = transposed([row.at(e * 4).load(t.vector) for row in rows])
            for i, vector in enumerate(block):
                start.at(((e + i) * lanes + lane) * 4).store(t.seen(vector))
        with f.loop(t.whole, t.size) as e:
            vector = t.rows(lane, t.width).at(e * 4).load(t.vector)
            start.at((e * lanes + lane) * 4).store(t.seen(vector))


def store_many(f: Function, lanes: int) -> None:
    t = _Transfer(f)
    offsets = t.last_argument.load(POINTER)
    with t.each_vector_of_lanes(lanes) as (lane, rows):

        def element(e: Value) -> Value:
            return t.seen(t.scratch.at(lane * 4).at(offsets.at(e * 4).load(I32)).load(t.vector))

        with f.loop(0, t.whole, t.width) as e:
            block = transposed([element(e + i) for i in range(t.width)])
            for row, vector in zip(rows, block, strict=True):
                row.at(e * 4 + _AHEAD).prefetch()
                row.at(e * 4).store(vector)
        with f.loop(t.whole, t.size) as e:
            t.rows(lane, t.width).at(e * 4).store(element(e))


def load_one(f: Function) -> None:
    t = _Transfer(f)
    row, start = t.rows(t.lane), t.scratch.at(t.last_argument.load(I64))
    for first, last, kind in (0, t.whole, t.vector), (t.whole, t.size, I32):
        with f.loop(first, last, max(kind.lanes, 1)) as e:
            start.at(e * 4).store(t.seen(row.at(e * 4).load(kind)))
    t.report()


def store_one(f: Function, wanted: bool) -> None:
    t = _Transfer(f)
    row, offsets = t.rows(t.lane), t.last_argument.load(POINTER)

    def store(e: Value, value: Value) -> None:
        t.seen(value)
        if wanted:
            row.put(e, value)

    with f.loop(0, t.whole, t.width) as e:
        each, first = offsets.at(e * 4).load(t.vector), offsets.at(e * 4).load(I32)
        in_order = each.equals(first.splat(t.width) + f.vector(I32, range(0, 4 * t.width, 4)))
        for case in f.either(in_order.reduce("and")):
            vector = (
                t.scratch.at(first).load(t.vector)
                if case
                else t.scratch.pick(offsets.at(e * 4), t.vector)
            )
            store(e, vector)
    with f.loop(t.whole, t.size) as e:
        store(e, t.scratch.at(offsets.item(e, I32)).load(I32))
    t.report()
