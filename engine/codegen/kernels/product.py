"""Products of two tensors, such as attention's. Streams go one by one, as they share no operand.

The second operand takes the place of an affine's weights, with its outputs across the lanes. It is
read as rows, where they lie: in the slot's record if they are part of a cache. Rows that run along
the taps, as keys do, are turned round a few at a time. Taps are added in order.
"""

import numpy as np

from voxloom.engine.codegen import abi as field
from voxloom.engine.codegen.arena import LINE
from voxloom.engine.codegen.ir import F32, I32, I64, POINTER, Fields, Function, Value, Variable
from voxloom.engine.codegen.kernels.affine import best_tile
from voxloom.engine.codegen.kernels.transfer import moved, record_of, wrapped
from voxloom.engine.codegen.kernels.transpose import transposed
from voxloom.engine.codegen.layout import Call, Kernel, Layout, starts
from voxloom.engine.graph.nodes import Product
from voxloom.engine.structs import Struct

# `xs` is `[group][tile of rows][tap][row]`. `lines` lists the second operand's rows: where each is
# (a span's number, or one of the two below), and its offset there. The last five are in scratch.
_ARGUMENTS = Struct(
    "groups rows outputs taps xs* lines* spans* span_count scattered* stride "
    "result moves addresses copies panel"
)
_IN_ORDER, _SCATTERED = -1, -2
_SPAN = Struct("offset rows row_size")


def product(f: Function, lanes: int, turned: bool, height: int, vectors: int, width: int) -> None:
    scratch, arguments, batch = f.parameters
    a, count = arguments.record(_ARGUMENTS), batch.at(field.COUNT).load(I64)
    with f.loop(0, count) as lane:
        own, record = scratch.at(lane * a.stride), record_of(batch, lane)
        with f.loop(0, a.span_count) as i:
            span = a.spans.record(_SPAN, i)
            scratch.at(a.moves).put(i, moved(record, span.rows, span.row_size))
        with f.loop(0, a.groups) as group:
            _find_rows(f, a, own, record, group, turned)
            _multiply(f, a, own, group, lanes, turned, (height, vectors, width))
    if lanes > 1:  # The lanes that are not in use repeat the last.
        with f.loop(count, lanes) as lane, f.loop(0, a.groups * a.rows * a.outputs) as i:
            place = scratch.at(a.result + (i * lanes + lane) * 4)
            place.store(place.at(-4).load(F32))


def _find_rows(
    f: Function, a: Fields, own: Value, record: Value, group: Value, turned: bool
) -> None:
    """List the address of each of a group's rows. One that is scattered is copied first."""
    scratch = f.parameters[0]
    count, length = (a.outputs, a.taps) if turned else (a.taps, a.outputs)
    addresses, copy = scratch.at(a.addresses), Variable(scratch.at(a.copies))
    with f.loop(0, count) as i:
        kind, offset = (
            x.convert("sext", I64) for x in a.lines.at((group * count + i) * 8).fields(I32, I32)
        )
        addresses.put(i, own.at(offset))
        with f.when(kind >= 0):
            span = a.spans.record(_SPAN, kind)
            place = wrapped(offset + scratch.at(a.moves).item(kind), span.rows * span.row_size)
            addresses.put(i, row := record.at(span.offset + place))
            with f.loop(0, length * 4, LINE) as ahead:
                row.at(ahead).prefetch(cache=2)
        with f.when(kind.equals(_SCATTERED)):
            addresses.put(i, row := copy.value)
            with f.loop(0, length) as e:
                row.put(e, own.at(a.scattered.item(offset + e, I32)).load(F32))
            copy.value = row.at(length * 4)


def _multiply(
    f: Function,
    a: Fields,
    own: Value,
    group: Value,
    lanes: int,
    turned: bool,
    tile: tuple[int, int, int],
) -> None:
    """A tile is `height` rows by `vectors` vectors of outputs. The last overlap the ones before."""
    scratch, (height, vectors, width) = f.parameters[0], tile
    vector, across = F32.times(width), vectors * width
    rows, outputs, taps, result = a.rows, a.outputs, a.taps, a.result
    addresses, panel = scratch.at(a.addresses), scratch.at(a.panel)
    tiles = (rows + (height - 1)) // height
    with f.loop(0, outputs, across) as first_output:
        output = first_output.min(outputs - across)
        if turned:
            with f.loop(0, across, width) as o:
                lines = [addresses.item(output + o + i, POINTER) for i in range(width)]
                with f.loop(0, taps, width) as first_tap:
                    tap = first_tap.min(taps - width)
                    for i, column in enumerate(transposed([x.item(tap, vector) for x in lines])):
                        panel.put((tap + i) * across + o, column)
        with f.loop(0, tiles) as t:
            xs = a.xs.at((group * tiles + t) * taps * (4 * height))
            sums = [
                [Variable(f.constant(vector, 0)) for _ in range(vectors)] for _ in range(height)
            ]
            with f.loop(0, taps) as tap:
                line = (
                    panel.at(tap * (4 * across))
                    if turned
                    else addresses.item(tap, POINTER).at(output * 4)
                )
                ys = line.fields(*[vector] * vectors)
                for source, row in zip(
                    xs.at(tap * (4 * height)).fields(*[I32] * height), sums, strict=True
                ):
                    x = own.at(source).load(F32).splat(width)
                    for total, y in zip(row, ys, strict=True):
                        total.value = x.multiply_add(y, total.value)
            for r, row in enumerate(sums):
                start = (group * rows + (t * height).min(rows - height) + r) * outputs + output
                place = own.at(result + start * (4 * lanes))
                for v, total in enumerate(row):
                    values = [total.value] if lanes == 1 else total.value.items()
                    for i, value in enumerate(values, v * width):
                        place.at(4 * lanes * i).store(value)


def lower(layout: Layout, number: int, node: Product) -> Call:
    (groups, rows, outputs), taps = node.shape, node.inputs[0].shape[2]
    y, target = layout.records.operands[number], layout.target
    width = min(target.width, 1 << taps.bit_length() - 1) if y.turned else target.width
    height, across = best_tile(rows, outputs, width, target.registers)
    width = min(width, across)
    tiled = layout.address(node.inputs[0])[:, starts(rows, height)[:, None] + np.arange(height)]

    kinds, offsets, outside = y.span.copy(), 4 * y.place, y.span < 0
    addresses = layout.address(y.rows[outside])
    in_order = (np.diff(addresses) == 4).all(axis=1)
    kinds[outside] = np.where(in_order, _IN_ORDER, _SCATTERED)
    count, length = y.rows.shape[1:]
    offsets[outside] = np.where(in_order, addresses[:, 0], ((~in_order).cumsum() - 1) * length)

    copies = 4 * length * int((kinds == _SCATTERED).sum(axis=1).max())
    sizes = np.array([4 * taps * across * y.turned, 8 * len(y.spans), 8 * count, copies])
    sizes += -sizes % LINE
    panel, moves, listed, copied = layout.spare(int(sizes.sum())) + sizes.cumsum() - sizes
    arguments = _ARGUMENTS.words(
        groups=groups,
        rows=rows,
        outputs=outputs,
        taps=taps,
        xs=layout.table(tiled.swapaxes(2, 3), np.int32),
        lines=layout.table(np.stack([kinds, offsets], axis=2), np.int32),
        spans=layout.table([(at, span.rows, 4 * span.width) for at, span in y.spans], np.int64),
        span_count=len(y.spans),
        scattered=layout.table(addresses[~in_order], np.int32),
        stride=layout.stride if layout.lanes == 1 else 4,
        result=layout.start(number),
        moves=moves,
        addresses=listed,
        copies=copied,
        panel=panel,
    )
    options = layout.lanes, y.turned, height, across // width, width
    return Call(Kernel(product, options), tuple(arguments), takes_all=True)
