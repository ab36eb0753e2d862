"""These kernels copy rows between the caller's `[stream][element]` arrays and scratch.

They check the values as they pass. Floats of one sign are ordered as their bits are, with NaN on
top, so one integer maximum finds both NaN and anything too large.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from voxloom.engine.backend import HEADER
from voxloom.engine.codegen import abi
from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import I32, I64, POINTER, Value, Variable
from voxloom.engine.codegen.kernels.transpose import transposed
from voxloom.engine.codegen.layout import StepLayout
from voxloom.engine.codegen.records import SpanCopies
from voxloom.engine.graph.cells import Array, Cells
from voxloom.engine.graph.rings import RingSpan
from voxloom.engine.structs import Struct

# `indices` is `abi.ROWS` or `abi.SLOTS`, whichever numbers the port's rows. One more argument
# follows: for a load the offset of its result, and for a store a table of its values' offsets.
_ARGUMENTS = Struct("port indices offset ring_rows ring_pitch limit copies* copies_size")
_COPY = Struct("start length before")  # `before` counts the elements of the earlier copies
_MAGNITUDE = (1 << 31) - 1
_AHEAD = 192  # bytes of each row to prefetch: the hardware cannot follow so many rows at once


def whole_row(cells: Cells) -> SpanCopies:
    """Describe an input's or an output's row as a single copy."""
    starts, lengths = np.zeros(1), np.array([cells.size])
    return SpanCopies(0, RingSpan(0, 1, cells.size), starts, lengths, cells.ravel())


def lower_load(
    layout: StepLayout, copies: SpanCopies, port: int, limit: float | None, frames: int = 1
) -> KernelCall:
    lanes, ring = layout.lanes * frames, copies.span.rows > 1
    many, one = Kernel(load_many, (ring, lanes, frames > 1)), Kernel(load_one, (ring,))
    arguments = *_arguments(layout, copies, port, limit), layout.address(copies.cells[:1])[0]
    return KernelCall(many if lanes > 1 else one, arguments)


def lower_store(
    layout: StepLayout, copies: SpanCopies, port: int | None, limit: float | None
) -> KernelCall:
    """Without a port, one stream's values are checked but not stored."""
    lanes, ring = layout.lanes, copies.span.rows > 1
    many, one = Kernel(store_many, (ring, lanes)), Kernel(store_one, (ring, port is not None))
    offsets = layout.table(layout.address(copies.cells))
    arguments = *_arguments(layout, copies, port or abi.RECORDS, limit), offsets
    return KernelCall(many if lanes > 1 else one, arguments)


def _arguments(
    layout: StepLayout, copies: SpanCopies, port: int, limit: float | None
) -> tuple[int | Array, ...]:
    offset, span, starts, lengths, _ = copies
    indices = abi.SLOTS if port == abi.RECORDS else abi.ROWS
    bits = _MAGNITUDE if limit is None else int(np.float32(limit).view(np.int32))
    before = lengths.cumsum() - lengths
    table = layout.table(np.stack([4 * starts, lengths, before], axis=1), np.int64)
    return port, indices, offset, span.rows, 4 * span.width, bits, table, table.nbytes


def ring_shift(f: KernelFunction, lane: Value, rows: Value, row_size: Value) -> Value:
    """Give the bytes by which a ring's rows have moved from where they lay after a reset."""
    return f.batch_address.at(abi.STEPS).item(lane) % rows * row_size


def wrapped(place: Value, size: Value) -> Value:
    return (place < size).select(place, place - size)


def count_steps(f: KernelFunction, lanes: int) -> None:
    """Note where each stream's rings stand, and advance them. This is the first call of a step."""
    steps, count = f.batch_address.at(abi.STEPS), f.batch.count
    with f.loop(0, count) as lane:
        header = f.record_of(lane).record(HEADER)
        steps.put(lane, header.steps)
        header.steps += f.arguments.load(I64)
    with f.loop(count, lanes) as lane:
        steps.put(lane, steps.item(count - 1))


class _Copy(NamedTuple):
    rows: list[Value]  # where it starts, in each lane's row
    whole: Value  # the elements that fill whole vectors
    length: Value
    before: Value


class _Transfer:
    """This reads the arguments that all four kernels take, and checks the values that pass."""

    def __init__(self, f: KernelFunction, ring: bool, frames: bool = False) -> None:
        """If `frames` is set, the lanes hold one stream's frame group in place of streams."""
        self.f, self.width, self._ring, self._frames = f, f.target.width, ring, frames
        self.vector, self.last_argument = I32.times(self.width), f.arguments.at(_ARGUMENTS.size)
        port, self._indices, self._offset, *rest = f.arguments.record(_ARGUMENTS)
        self._ring_rows, self._ring_pitch, self._limit, self._copies, self._copies_size = rest
        self._address, self._pitch = f.batch.ports.record(abi.PORT, port)
        self.stream = f.batch.stream
        self._largest = Variable(f.constant(self.vector, 0))

    def _row(self, lane: Value) -> Value:
        indices = self.f.batch_address.at(self._indices)
        index = indices.load(I64) + lane if self._frames else indices.item(lane)
        return self._address.at(index * self._pitch)

    @contextmanager
    def each_copy(self, lane: Value, count: int) -> Iterator[_Copy]:
        """Loop over the copies, for `count` lanes from `lane` on."""
        rows = [self._row(lane + i) for i in range(count)]
        height, pitch = self._ring_rows, self._ring_pitch
        shifts = [ring_shift(self.f, lane + i, height, pitch) for i in range(count * self._ring)]
        with self.f.records(self._copies, self._copies_size, _COPY.size) as copy:
            start, length, before = copy.record(_COPY)
            starts = [wrapped(start + by, height * pitch) for by in shifts] or [start] * count
            firsts = [row.at(self._offset + at) for row, at in zip(rows, starts, strict=True)]
            yield _Copy(firsts, length - length % self.width, length, before)

    def checked(self, value: Value) -> Value:
        bits = value if value.type.lanes else value.splat(self.width)
        self._largest.value = self._largest.value.max(bits & _MAGNITUDE)
        return value

    def report(self, lane: Value | None = None) -> None:
        """Mark the streams that met a bad value: a vector of them from `lane`, or the call's."""
        largest, limit = self._largest.value, self._limit.convert("trunc", I32)
        if lane is None:
            lane, bad = self.stream, largest.reduce("smax") > limit
        else:
            bad = largest > limit.splat(self.width)
        flags, marks = self.f.batch_address.at(lane * 4 + abi.BAD), bad.convert("zext", I32)
        flags.store(flags.load(marks.type) | marks)
        self._largest.value = self.f.constant(self.vector, 0)

    @contextmanager
    def each_vector_of_lanes(self, lanes: int) -> Iterator[tuple[Value, _Copy]]:
        with self.f.loop(0, lanes, self.width) as lane:
            with self.each_copy(lane, self.width) as copy:
                yield lane, copy
            self.report(None if self._frames else lane)


def load_many(f: KernelFunction, ring: bool, lanes: int, frames: bool) -> None:
    t = _Transfer(f, ring, frames)
    first = f.scratch.at(t.last_argument.load(I64))
    with t.each_vector_of_lanes(lanes) as (lane, copy):
        start = first.at((copy.before * lanes + lane) * 4)
        with f.loop(0, copy.whole, t.width) as e:
            for row in copy.rows:
                row.at(e * 4 + _AHEAD).prefetch()
            for i, vector in enumerate(transposed([row.item(e, t.vector) for row in copy.rows])):
                start.at((e + i) * (4 * lanes)).store(t.checked(vector))
        with f.loop(copy.whole, copy.length) as e:
            vector = f.joined([row.item(e, I32) for row in copy.rows])
            start.at(e * (4 * lanes)).store(t.checked(vector))


def store_many(f: KernelFunction, ring: bool, lanes: int) -> None:
    t = _Transfer(f, ring)
    table = t.last_argument.load(POINTER)
    with t.each_vector_of_lanes(lanes) as (lane, copy):
        offsets = table.at(copy.before * 4)

        def element(e: Value) -> Value:
            return t.checked(f.scratch.at(lane * 4).at(offsets.item(e, I32)).load(t.vector))

        with f.loop(0, copy.whole, t.width) as e:
            block = transposed([element(e + i) for i in range(t.width)])
            for row, vector in zip(copy.rows, block, strict=True):
                row.at(e * 4 + _AHEAD).prefetch()
                row.put(e, vector)
        with f.loop(copy.whole, copy.length) as e:
            for row, value in zip(copy.rows, element(e).items(), strict=True):
                row.put(e, value)


def load_one(f: KernelFunction, ring: bool) -> None:
    t = _Transfer(f, ring)
    with t.each_copy(t.stream, 1) as copy:
        start = f.scratch.at(t.last_argument.load(I64) + copy.before * 4)
        for first, last, kind in (0, copy.whole, t.vector), (copy.whole, copy.length, I32):
            with f.loop(first, last, max(kind.lanes, 1)) as e:
                start.put(e, t.checked(copy.rows[0].item(e, kind)))
    t.report()


def store_one(f: KernelFunction, ring: bool, wanted: bool) -> None:
    t = _Transfer(f, ring)
    with t.each_copy(t.stream, 1) as copy:
        offsets = t.last_argument.load(POINTER).at(copy.before * 4)

        def store(e: Value, value: Value) -> None:
            t.checked(value)
            if wanted:
                copy.rows[0].put(e, value)

        with f.loop(0, copy.whole, t.width) as e:
            each, first = offsets.item(e, t.vector), offsets.item(e, I32)
            consecutive = first.splat(t.width) + f.vector(I32, range(0, 4 * t.width, 4))
            for in_order in f.either(each.equals(consecutive).reduce("and")):
                if in_order:
                    store(e, f.scratch.at(first).load(t.vector))
                else:
                    store(e, f.scratch.pick(offsets.at(e * 4), t.vector))
        with f.loop(copy.whole, copy.length) as e:
            store(e, f.scratch.at(offsets.item(e, I32)).load(I32))
    t.report()
