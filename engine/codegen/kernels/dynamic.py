"""This kernel rounds each row of an affine's input to 8 bits, and multiplies it by int8 weights.

A *line* is one row of one stream. Lines are packed one after another, so those of all streams share
each panel of weights. The sums are exact, so the taps may go in the order in which they lie.
Interleaved streams have a kernel of their own, in `dynamic_lanes`.
"""

import itertools
from math import ceil
from typing import NamedTuple

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.arena import LINE
from voxloom.engine.codegen.ir import F32, I8, I16, I32, POINTER, Fields, Value, Variable
from voxloom.engine.codegen.kernels import arithmetic
from voxloom.engine.codegen.layout import StepLayout, tiled
from voxloom.engine.codegen.maths import activated, nearest_integer
from voxloom.engine.graph.cells import ZERO, Array
from voxloom.engine.graph.formula import Formula
from voxloom.engine.graph.nodes import DynamicAffine
from voxloom.engine.structs import Struct

_ARGUMENTS = Struct(
    "rows outputs cells "  # a cell is the four bytes of a line that one multiplication takes
    "sources* row_size "  # the offsets of each row's vectors, or of its elements; and their bytes
    "constants* weights* result stride "
    "workspace line_size block"  # So many lines are packed at a time.
)
_STEP, _LOWEST, _VALUES = 8, 12, 16  # A packed line has these after the address of its result.
_HEIGHTS = 1, 2, 4, 6  # lines in a tile
# So few lines only wait for weights, which come faster straight into the L1 cache.
_WAITING, AHEAD = 2, 1024  # lines; and the bytes of weights to prefetch then
_BLOCK, _FEWEST = 24 << 10, 96  # bytes of lines that stay in the L1 cache; lines worth a fetch
_SIGN = -(1 << 31)


class _Tiling(NamedTuple):
    """A panel is `vectors` vectors of `width` outputs."""

    read: int  # inputs are read so many at a time
    scattered: bool  # each of those has an offset of its own
    per_cell: int
    vectors: int
    width: int


class Rounding(NamedTuple):
    """A row's values are whole steps above its lowest, which makes them unsigned bytes."""

    gain: Value
    lowest: Value
    step: Value

    def steps(self, x: Value) -> Value:
        return nearest_integer(x * self.gain) - self.lowest


class Range:
    """As signed integers the highest float is greatest, and as unsigned the lowest. NaN wins."""

    def __init__(self, f: KernelFunction, lanes: int) -> None:
        starts = {"smax": 0, "umax": _SIGN}
        self._ends = {op: Variable(f.constant(I32.times(lanes), x)) for op, x in starts.items()}

    def include(self, x: Value) -> None:
        for op, end in self._ends.items():
            end.value = end.value.intrinsic(op, x.bits_as(I32))

    def rounding(self, per_cell: int, width: int, per_lane: bool = False) -> Rounding:
        ends = (end.value if per_lane else end.value.reduce(op) for op, end in self._ends.items())
        high, low = (end.bits_as(F32) for end in ends)
        span = high.like(DynamicAffine.LEAST_RANGE).max(high - low)
        gain = DynamicAffine.STEPS / span
        lowest = nearest_integer(low * gain)
        if per_cell == 4 and not arithmetic.has_vpdpbusd(span.function.target, width):
            lowest += 128  # Arm multiplies signed bytes.
        return Rounding(gain, lowest, span / DynamicAffine.STEPS + (span - span))  # NaN if infinite


def dynamic(f: KernelFunction, tiling: _Tiling, activation: Formula | None) -> None:
    a = f.arguments.record(_ARGUMENTS)
    total = a.rows * f.batch.streams
    lines = f.workspace(a.workspace, a.stride)
    with f.loop(0, total, a.block) as first:
        count = a.block.min(total - first)
        with f.loop(0, count) as i:
            _pack(f, a, first + i, lines.at(i * a.line_size), tiling)
        _multiply(f, a, lines, count, tiling, activation)


def _pack(f: KernelFunction, a: Fields, number: Value, line: Value, tiling: _Tiling) -> None:
    own, row, vector = f.scratch.at(number // a.rows * a.stride), number % a.rows, tiling.read
    size, field_size = a.row_size, 4 * vector if tiling.scattered else 4
    sources = a.sources.at(row * size)

    def read(field: Value) -> Value:
        if tiling.scattered:
            return own.pick(field, F32.times(vector))
        return own.at(field.load(I32)).load(F32.times(vector))

    found = Range(f, vector)
    with f.records(sources, size, field_size) as field:
        found.include(read(field))
    rounding = found.rounding(tiling.per_cell, tiling.width)
    line.store(own.at(a.result + row * a.outputs * 4))
    line.at(_STEP).store(rounding.step)
    line.at(_LOWEST).store(rounding.lowest)
    place, alike = Variable(line.at(_VALUES)), Rounding(*(x.splat(vector) for x in rounding))
    with f.records(sources, size, field_size) as field:
        packed = alike.steps(read(field)).convert("trunc", I8 if tiling.per_cell == 4 else I16)
        place.value.store(packed)
        place.value = place.value.at(packed.type.size)


def _multiply(
    f: KernelFunction,
    a: Fields,
    lines: Value,
    count: Value,
    tiling: _Tiling,
    activation: Formula | None,
) -> None:
    """Take the lines through each panel in turn, and meanwhile fetch the next panel."""
    _, _, per_cell, vectors, width = tiling
    across, most = vectors * width, _HEIGHTS[-1]
    pitch, cells, outputs, line_size = across * per_cell, a.cells, a.outputs, a.line_size
    fetches, passes = ceil(pitch / LINE), ((count + (most - 1 - _WAITING)) // most).max(1)
    pace = (passes + (pitch // fetches - 1)) // passes
    add = arithmetic.add_bytes if per_cell == 4 else arithmetic.BYTE_PAIRS.add
    load = (arithmetic.QUADS if per_cell == 4 else arithmetic.BYTE_PAIRS).weights

    def one_pass(own: list[Value], weights: Value, constants: Value, output: Value) -> None:
        def constant(which: int) -> list[Value]:
            return constants.at(4 * across * which).fields(*[F32.times(width)] * vectors)

        lowests = [line.at(_LOWEST).load(I32).splat(width) for line in own]
        sums = [[Variable(x * total.bits_as(I32)) for total in constant(0)] for x in lowests]
        with f.loop(0, cells) as cell:
            ws = [
                load(weights.at(cell * pitch + v * width * per_cell), width) for v in range(vectors)
            ]
            for line_number in range(fetches):
                if len(own) <= _WAITING:
                    weights.at(cell * pitch + (AHEAD + line_number * LINE)).prefetch()
                else:
                    coming.value.prefetch(cache=2)
                    coming.value = coming.value.at(pace)
            for line, row in zip(own, sums, strict=True):
                x = line.at(_VALUES).item(cell, I32).splat(width)
                for total, w in zip(row, ws, strict=True):
                    total.value = add(total.value, x, w)
        for line, row in zip(own, sums, strict=True):
            place, step = line.load(POINTER).at(output * 4), line.at(_STEP).load(F32)
            for v, (total, scale, bias) in enumerate(
                zip(row, constant(1), constant(2), strict=True)
            ):
                y = total.value.convert("sitofp", F32) * scale * step.splat(width) + bias
                place.put(width * v, activated(y, activation))

    coming = Variable(a.weights)
    with f.loop(0, outputs, across) as output:
        weights, constants = a.weights.at(output * cells * per_cell), a.constants.at(output * 12)
        coming.value = weights.at(cells * pitch)
        with f.loop(0, count, most) as first:
            left = (count - first).min(most)
            for too_few, height in itertools.pairwise([0, *_HEIGHTS]):
                with f.when((left > too_few) & (left <= height)):
                    own = [lines.at((first + i).min(count - 1) * line_size) for i in range(height)]
                    one_pass(own, weights, constants, output.min(outputs - across))


def lower(layout: StepLayout, number: int, node: DynamicAffine) -> list[KernelCall]:
    return [_lower_group(layout, number, node, group) for group in range(node.shape[0])]


def _lower_group(layout: StepLayout, number: int, node: DynamicAffine, group: int) -> KernelCall:
    (_, rows, outputs), x, target = node.shape, node.inputs[0][group], layout.target
    order = np.argsort(x[(x != ZERO).sum(axis=1).argmax()], kind="stable")
    read = max(min(target.width, 2 ** (len(order).bit_length() - 1)), 4)
    taps = order.take(tiled(max(len(order), read), read).ravel(), mode="clip")
    cells = x[:, taps].reshape(rows, -1, read)
    sources = layout.address(cells)
    runs = (np.diff(sources) == 4).all(axis=2) | (cells == ZERO).all(axis=2)
    scattered = not runs.all()

    width = min(target.width, 2 ** (outputs.bit_length() - 1))
    most = min(4 if target.registers == 32 else 2, outputs // width)
    vectors = min(range(most, most // 2, -1), key=lambda n: ceil(outputs / width / n) * n)
    per_cell = 4 if arithmetic.multiplies_bytes(target, width) else 2
    panels = tiled(outputs, vectors * width)

    def in_panels() -> tuple[Array, Array]:
        weights = node.weights[group]
        totals = weights.sum(axis=1, dtype=np.int32)
        if not np.array_equal(taps, np.arange(len(order))):
            first = np.isin(np.arange(len(taps)), np.unique(taps, return_index=True)[1])
            weights = weights.take(taps, axis=1) * first  # A tap that is read again counts once.
        by_cell = np.ascontiguousarray(weights).view(f"i{per_cell}")
        return layout.table(by_cell[panels].swapaxes(1, 2), by_cell.dtype), totals

    weights, totals = layout.weights.in_order(node, (group, taps.tobytes()), in_panels)
    constants = np.stack([totals.view(np.float32), node.scales[group], node.bias[group]])
    line_size = _VALUES + len(taps) * 4 // per_cell
    block = max(_BLOCK // line_size, _FEWEST) // _HEIGHTS[-1] * _HEIGHTS[-1]
    table = layout.table(sources if scattered else sources[..., 0])
    arguments = _ARGUMENTS.words(
        rows=rows,
        outputs=outputs,
        cells=len(taps) // per_cell,
        sources=table,
        row_size=table[0].nbytes,
        constants=layout.table(constants.view(np.int32)[:, panels].swapaxes(0, 1)),
        weights=weights,
        result=layout.start(number) + group * rows * outputs * 4,
        stride=layout.stride,
        workspace=layout.workspace(block * line_size),
        line_size=line_size,
        block=block,
    )
    tiling = _Tiling(read, scattered, per_cell, vectors, width)
    return KernelCall(Kernel(dynamic, (tiling, node.activation)), tuple(arguments), batched=True)
