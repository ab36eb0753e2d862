"""This kernel multiplies two tensors, as attention does. Streams share nothing, so each goes alone.

The second operand takes the place of an affine's weights, with its outputs across the lanes. It is
read as rows, where they lie: in the slot's record if they are part of a cache. Rows that run along
the taps, as keys do, are transposed a few at a time. Taps are added in order.
"""

from typing import NamedTuple

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.arena import LINE
from voxloom.engine.codegen.ir import F32, I32, I64, POINTER, Value, Variable
from voxloom.engine.codegen.kernels.affine import best_tile
from voxloom.engine.codegen.kernels.arithmetic import FLOATS
from voxloom.engine.codegen.kernels.transfer import ring_shift, wrapped
from voxloom.engine.codegen.kernels.transpose import transposed
from voxloom.engine.codegen.layout import StepLayout, tiled
from voxloom.engine.graph.nodes import Product
from voxloom.engine.structs import Struct

_ARGUMENTS = Struct(
    "groups rows outputs taps "
    "xs* "  # the offsets of the first operand, as `[group][tile of rows][tap][row]`
    "y_rows* "  # for each row of the second, its span's number or a kind below, and an offset
    "spans* span_count scattered* stride "
    "result shifts addresses copies panel"  # offsets in scratch
)
_IN_ORDER, _SCATTERED = -1, -2  # the kinds of row that lie in scratch
_SPAN = Struct("offset rows row_size")


class _Tiling(NamedTuple):
    """A tile is `height` rows by `across` outputs, in vectors of `width`. The last may overlap."""

    lanes: int
    along_taps: bool  # see `RowOperand`
    in_order: bool  # The first operand's taps follow one another, so `xs` has only the first.
    height: int
    across: int
    width: int


def product(f: KernelFunction, tiling: _Tiling) -> None:
    a, count, lanes = f.arguments.record(_ARGUMENTS), f.batch.streams, tiling.lanes
    shared = f.workspace(count.like(0), a.stride)
    with f.loop(0, count) as lane:
        own, stream = f.scratch.at(lane * a.stride), f.batch.stream + lane
        with f.loop(0, a.span_count) as i:
            span = a.spans.record(_SPAN, i)
            shared.at(a.shifts).put(i, ring_shift(f, stream, span.rows, span.row_size))
        with f.loop(0, a.groups) as group:
            _find_rows(f, own, shared, f.record_of(stream), group, tiling.along_taps)
            _multiply(f, own, shared, group, tiling)
    if lanes > 1:  # The lanes that are not in use repeat the last.
        with f.loop(count, lanes) as lane, f.loop(0, a.groups * a.rows * a.outputs) as i:
            place = f.scratch.at(a.result + (i * lanes + lane) * 4)
            place.store(place.at(-4).load(F32))


def _find_rows(
    f: KernelFunction, own: Value, shared: Value, record: Value, group: Value, along_taps: bool
) -> None:
    """List the address of each of a group's rows. One that is scattered is copied first."""
    a = f.arguments.record(_ARGUMENTS)
    count, length = (a.outputs, a.taps) if along_taps else (a.taps, a.outputs)
    addresses, copy = shared.at(a.addresses), Variable(shared.at(a.copies))
    with f.loop(0, count) as i:
        entry = a.y_rows.at((group * count + i) * 8)
        kind, offset = (x.convert("sext", I64) for x in entry.fields(I32, I32))
        addresses.put(i, own.at(offset))
        with f.when(kind >= 0):
            span = a.spans.record(_SPAN, kind)
            place = wrapped(offset + shared.at(a.shifts).item(kind), span.rows * span.row_size)
            addresses.put(i, row := record.at(span.offset + place))
            with f.loop(0, length * 4, LINE) as ahead:
                row.at(ahead).prefetch(cache=2)
        with f.when(kind.equals(_SCATTERED)):
            addresses.put(i, row := copy.value)
            with f.loop(0, length) as e:
                row.put(e, own.at(a.scattered.item(offset + e, I32)).load(F32))
            copy.value = row.at(length * 4)


def _multiply(f: KernelFunction, own: Value, shared: Value, group: Value, tiling: _Tiling) -> None:
    """Compute one group of one stream. The last tile on each axis overlaps the one before."""
    lanes, along_taps, in_order, height, across, width = tiling
    a, vector = f.arguments.record(_ARGUMENTS), F32.times(width)
    columns = tiled(across, width)[:, 0].tolist()
    rows, outputs, taps, result = a.rows, a.outputs, a.taps, a.result
    addresses, panel = shared.at(a.addresses), shared.at(a.panel)
    tiles, zero = (rows + (height - 1)) // height, f.constant(vector, 0)
    with f.loop(0, outputs, across) as first_output:
        output = first_output.min(outputs - across)
        if along_taps:
            with f.loop(0, across, width) as o:
                lines = [addresses.item(output + o + i, POINTER) for i in range(width)]
                with f.loop(0, taps, width) as first_tap:
                    tap = first_tap.min(taps - width)
                    for i, column in enumerate(transposed([x.item(tap, vector) for x in lines])):
                        panel.put((tap + i) * across + o, column)
        with f.loop(0, tiles) as t:
            xs = a.xs.at((group * tiles + t) * (1 if in_order else taps) * (4 * height))
            firsts = [own.at(source) for source in xs.fields(*[I32] * height)]
            sums = [[Variable(zero) for _ in columns] for _ in range(height)]
            with f.loop(0, taps) as tap:
                if along_taps:
                    line = panel.at(tap * (4 * across))
                else:
                    line = addresses.item(tap, POINTER).at(output * 4)
                ys = [line.item(column, vector) for column in columns]
                if in_order:
                    sources = [first.at(tap * (4 * lanes)) for first in firsts]
                else:
                    sources = [*map(own.at, xs.at(tap * (4 * height)).fields(*[I32] * height))]
                for source, row in zip(sources, sums, strict=True):
                    FLOATS.accumulate(row, source.load(F32).splat(width), ys)
            for r, row in enumerate(sums):
                start = (group * rows + (t * height).min(rows - height) + r) * outputs + output
                place = own.at(result + start * (4 * lanes))
                for column, total in zip(columns, row, strict=True):
                    place.at(4 * lanes * column).spread(total.value, 4 * lanes)


def lower(layout: StepLayout, number: int, node: Product) -> KernelCall:
    (groups, rows, outputs), taps = node.shape, node.inputs[0].shape[2]
    y, target = layout.records.operands[number], layout.target
    width = min(target.width, 2 ** (taps.bit_length() - 1)) if y.along_taps else target.width
    height, across = best_tile(rows, outputs, width, target.registers)
    if across < outputs < 2 * width and not y.along_taps:  # One tile spares a second pass.
        across, height = outputs, min(height, target.registers // 4)
    width = min(width, across)  # LLVM pads a vector of any length that fits a register.
    xs = layout.address(node.inputs[0])[:, tiled(rows, height)].swapaxes(2, 3)
    runs = bool((np.diff(xs, axis=2) == 4 * layout.lanes).all())

    kinds, offsets, outside = y.span.copy(), 4 * y.place, y.span < 0
    addresses = layout.address(y.rows[outside])
    in_order = (np.diff(addresses) == 4).all(axis=1)
    kinds[outside] = np.where(in_order, _IN_ORDER, _SCATTERED)
    count, length = y.rows.shape[1:]
    offsets[outside] = np.where(in_order, addresses[:, 0], ((~in_order).cumsum() - 1) * length)

    copies = 4 * length * int((kinds == _SCATTERED).sum(axis=1).max())
    sizes = np.array([4 * taps * across * y.along_taps, 8 * len(y.spans), 8 * count, copies])
    sizes += -sizes % LINE
    panel, shifts, listed, copied = layout.workspace(int(sizes.sum())) + sizes.cumsum() - sizes
    arguments = _ARGUMENTS.words(
        groups=groups,
        rows=rows,
        outputs=outputs,
        taps=taps,
        xs=layout.table(xs[:, :, :1] if runs else xs),
        y_rows=layout.table(np.stack([kinds, offsets], axis=2)),
        spans=layout.table([(at, span.rows, 4 * span.width) for at, span in y.spans], np.int64),
        span_count=len(y.spans),
        scattered=layout.table(addresses[~in_order]),
        stride=layout.stride if layout.lanes == 1 else 4,
        result=layout.start(number),
        shifts=shifts,
        addresses=listed,
        copies=copied,
        panel=panel,
    )
    tiling = _Tiling(layout.lanes, y.along_taps, runs, height, across, width)
    return KernelCall(Kernel(product, (tiling,)), tuple(arguments))
