"""Moving rows between the caller's `[stream][element]` arrays and the lanes.

Values are checked on the way. Floats of one sign are ordered as their bits are, with NaN on top,
so one integer maximum finds both NaN and anything too large.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from voxloom.engine.codegen import abi as field
from voxloom.engine.codegen.driver import PORT
from voxloom.engine.codegen.ir import I32, I64, POINTER, Function, Value, Variable
from voxloom.engine.codegen.kernels.transpose import transposed
from voxloom.engine.codegen.layout import Call, Kernel, Layout
from voxloom.engine.codegen.records import Runs
from voxloom.engine.graph.cells import Array, Cells
from voxloom.engine.graph.rings import Span

_MAGNITUDE = (1 << 31) - 1
_AHEAD = 192  # bytes of each row to fetch early: the hardware cannot follow so many at once


def whole(cells: Cells) -> Runs:
    """All of an input's or an output's row."""
    return Runs(0, Span(0, 1, cells.size), np.zeros(1), np.array([cells.size]), cells.ravel())


def lower_load(
    layout: Layout, runs: Runs, port: field.Port, limit: float | None, frames: int = 1
) -> Call:
    lanes, ring = layout.lanes * frames, runs.span.rows > 1
    kernel = (
        Kernel(load_many, (ring, lanes, frames > 1)) if lanes > 1 else Kernel(load_one, (ring,))
    )
    return Call(kernel, (*_arguments(layout, runs, port, limit), layout.address(runs.cells[:1])[0]))


def lower_store(layout: Layout, runs: Runs, port: field.Port | None, limit: float | None) -> Call:
    """With no port, one stream's values are only checked."""
    lanes, ring = layout.lanes, runs.span.rows > 1
    kernel = (
        Kernel(store_many, (ring, lanes)) if lanes > 1 else Kernel(store_one, (ring, bool(port)))
    )
    offsets = layout.table(layout.address(runs.cells), np.int32)
    return Call(kernel, (*_arguments(layout, runs, port or field.RECORDS, limit), offsets))


def _arguments(
    layout: Layout, runs: Runs, port: field.Port, limit: float | None
) -> tuple[int | Array, ...]:
    bits = _MAGNITUDE if limit is None else int(np.float32(limit).view(np.int32))
    before = runs.lengths.cumsum() - runs.lengths
    table = layout.table(np.stack([4 * runs.starts, runs.lengths, before], axis=1), np.int64)
    return *port, runs.offset, runs.span.rows, 4 * runs.span.width, bits, table, table.nbytes


def moved(record: Value, rows: Value, row_size: Value) -> Value:
    """By how many bytes the rows of a ring have moved on from their places."""
    return (record.load(I64) >> 8) % rows * row_size


def wrapped(place: Value, size: Value) -> Value:
    return (place < size).select(place, place - size)


def count_steps(f: Function) -> None:
    """The last call of a step, which turns the rings."""
    _, arguments, batch = f.parameters
    with f.loop(0, batch.at(field.COUNT).load(I64)) as lane:
        head = record_of(batch, lane)
        head.store(head.load(I64) + (arguments.load(I64) << 8))


def record_of(batch: Value, lane: Value) -> Value:
    address, pitch = batch.at(field.PORTS).load(POINTER).record(PORT)
    return address.at(batch.at(field.SLOTS).item(lane) * pitch)


class _Run(NamedTuple):
    rows: list[Value]  # where it starts, in each lane's row
    whole: Value  # the elements that fill vectors
    length: Value
    before: Value  # elements in the runs before it


class _Transfer:
    """The arguments that all four kernels take, and their check."""

    def __init__(self, f: Function, ring: bool, frames: bool = False) -> None:
        """The lanes hold streams, or else the `frames` of one stream's group."""
        self.f, self.width, self._ring, self._frames = f, f.target.width, ring, frames
        self.vector = I32.times(self.width)
        self.scratch, arguments, self._batch = f.parameters
        port, self._indices, self._offset, *self._shape, self._limit = arguments.fields(*[I64] * 6)
        self._table, self._length = arguments.at(48).fields(POINTER, I64)
        self.last_argument = arguments.at(64)
        self._address, self._pitch = self._batch.at(field.PORTS).load(POINTER).record(PORT, port)
        self.lane = self._batch.at(field.LANE).load(I64)
        self._largest = Variable(f.constant(self.vector, 0))

    def _row(self, lane: Value) -> Value:
        indices = self._batch.at(self._indices)
        index = indices.load(I64) + lane if self._frames else indices.item(lane)
        return self._address.at(index * self._pitch)

    @contextmanager
    def runs(self, lane: Value, count: int) -> Iterator[_Run]:
        """Each run of so many lanes."""
        rows, (height, row_size) = [self._row(lane + i) for i in range(count)], self._shape
        moves = [moved(row, height, row_size) for row in rows] if self._ring else []
        with self.f.records(self._table, self._length, 24) as run:
            start, length, before = run.fields(I64, I64, I64)
            starts = [wrapped(start + by, height * row_size) for by in moves] or [start] * count
            firsts = [row.at(self._offset + at) for row, at in zip(rows, starts, strict=True)]
            yield _Run(firsts, length - length % self.width, length, before)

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
    def each_vector_of_lanes(self, lanes: int) -> Iterator[tuple[Value, _Run]]:
        with self.f.loop(0, lanes, self.width) as lane:
            with self.runs(lane, self.width) as run:
                yield lane, run
            self.report(None if self._frames else lane)


def load_many(f: Function, ring: bool, lanes: int, frames: bool) -> None:
    t = _Transfer(f, ring, frames)
    first = t.scratch.at(t.last_argument.load(I64))
    with t.each_vector_of_lanes(lanes) as (lane, run):
        start = first.at((run.before * lanes + lane) * 4)
        with f.loop(0, run.whole, t.width) as e:
            for row in run.rows:
                row.at(e * 4 + _AHEAD).prefetch()
            block = transposed([row.at(e * 4).load(t.vector) for row in run.rows])
            for i, vector in enumerate(block):
                start.at((e + i) * (4 * lanes)).store(t.seen(vector))
        with f.loop(run.whole, run.length) as e:
            vector = f.joined([row.item(e, I32) for row in run.rows])
            start.at(e * (4 * lanes)).store(t.seen(vector))


def store_many(f: Function, ring: bool, lanes: int) -> None:
    t = _Transfer(f, ring)
    table = t.last_argument.load(POINTER)
    with t.each_vector_of_lanes(lanes) as (lane, run):
        offsets = table.at(run.before * 4)

        def element(e: Value) -> Value:
            return t.seen(t.scratch.at(lane * 4).at(offsets.item(e, I32)).load(t.vector))

        with f.loop(0, run.whole, t.width) as e:
            block = transposed([element(e + i) for i in range(t.width)])
            for row, vector in zip(run.rows, block, strict=True):
                row.at(e * 4 + _AHEAD).prefetch()
                row.at(e * 4).store(vector)
        with f.loop(run.whole, run.length) as e:
            for row, value in zip(run.rows, element(e).items(), strict=True):
                row.put(e, value)


def load_one(f: Function, ring: bool) -> None:
    t = _Transfer(f, ring)
    with t.runs(t.lane, 1) as run:
        start = t.scratch.at(t.last_argument.load(I64) + run.before * 4)
        for first, last, kind in (0, run.whole, t.vector), (run.whole, run.length, I32):
            with f.loop(first, last, max(kind.lanes, 1)) as e:
                start.put(e, t.seen(run.rows[0].item(e, kind)))
    t.report()


def store_one(f: Function, ring: bool, wanted: bool) -> None:
    t = _Transfer(f, ring)
    with t.runs(t.lane, 1) as run:
        offsets = t.last_argument.load(POINTER).at(run.before * 4)

        def store(e: Value, value: Value) -> None:
            t.seen(value)
            if wanted:
                run.rows[0].put(e, value)

        with f.loop(0, run.whole, t.width) as e:
            each, first = offsets.item(e, t.vector), offsets.item(e, I32)
            in_order = each.equals(first.splat(t.width) + f.vector(I32, range(0, 4 * t.width, 4)))
            for case in f.either(in_order.reduce("and")):
                vector = (
                    t.scratch.at(first).load(t.vector)
                    if case
                    else t.scratch.pick(offsets.at(e * 4), t.vector)
                )
                store(e, vector)
        with f.loop(run.whole, run.length) as e:
            store(e, t.scratch.at(offsets.item(e, I32)).load(I32))
    t.report()
