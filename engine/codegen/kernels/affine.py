"""Affine nodes.

With many streams, the streams lie across the lanes and weights are broadcast. With one, outputs
lie across the lanes and inputs are broadcast. Both start from the bias and add the taps in order,
so their results are bit-identical.

Work is cut into tiles that fit the registers. Where the size is no multiple of the tile, the last
tile overlaps the one before, so no kernel needs a remainder loop.
"""

import numpy as np

from voxloom.engine.cells import ZERO, Array
from voxloom.engine.codegen.ir import F32, I32, I64, POINTER, Function, Value, Variable
from voxloom.engine.codegen.layout import Call, Kernel, Layout, table
from voxloom.engine.codegen.maths import compute
from voxloom.engine.formula import Formula
from voxloom.engine.graph import Affine

_TILE = (POINTER, I64, POINTER, POINTER, I64)  # taps, their length, weights, bias, destination
_IN_FLIGHT = 8  # multiply-adds that keep a core busy: two units, four cycles each


def many_streams(f: Function, lanes: int, outputs: int, activation: Formula | None) -> None:
    """A tile is `outputs` outputs of one row. A tap is the offsets of an input and its weights."""
    scratch, arguments, _ = f.parameters
    vector = F32.times(lanes)
    tiles, tiles_length = arguments.fields(POINTER, I64)
    with f.records(tiles, tiles_length, 8 * len(_TILE)) as tile:
        taps, length, weights, bias, destination = tile.fields(*_TILE)
        sums = [Variable(b.splat(lanes)) for b in bias.fields(*[F32] * outputs)]
        with f.records(taps, length, 8) as tap:
            source, column = tap.fields(I32, I32)
            x = scratch.at(source).load(vector)
            for o, total in enumerate(sums):
                w = weights.at(column).at(4 * o).load(F32)
                total.value = x.multiply_add(w.splat(lanes), total.value)
        for o, total in enumerate(sums):
            scratch.at(destination + o * vector.size).store(_finish(total.value, activation))


def one_stream(f: Function, rows: int, outputs: int, activation: Formula | None) -> None:
    """A tile is `outputs` outputs of `rows` rows. A tap is the offset of an input in each row."""
    scratch, arguments, _ = f.parameters
    vector = F32.times(outputs)
    tiles, tiles_length, row_size = arguments.fields(POINTER, I64, I64)
    with f.records(tiles, tiles_length, 8 * len(_TILE)) as tile:
        taps, length, weights, bias, destination = tile.fields(*_TILE)
        sums = [Variable(bias.load(vector)) for _ in range(rows)]
        column = Variable(weights)
        with f.records(taps, length, 4 * rows) as tap:
            w = column.value.load(vector)
            column.value = column.value.at(vector.size)
            for total, source in zip(sums, tap.fields(*[I32] * rows), strict=True):
                x = scratch.at(source).load(F32)
                total.value = w.multiply_add(x.splat(outputs), total.value)
        for r, total in enumerate(sums):
            scratch.at(destination + row_size * r).store(_finish(total.value, activation))


def _finish(total: Value, activation: Formula | None) -> Value:
    total = total + 0.0  # Only one kernel skips padding, which can change the sign of a zero.
    return compute(activation, [total]) if activation else total


def lower(layout: Layout, number: int, node: Affine) -> Call:
    return (_lower_one if layout.lanes == 1 else _lower_many)(layout, number, node)


def _lower_many(layout: Layout, number: int, node: Affine) -> Call:
    target, x = layout.target, node.inputs[0]
    groups, rows, outputs = node.shape
    vectors = layout.lanes // target.width
    most = (target.registers - 2) // vectors - 1  # the input and a weight need registers too
    height = -(-outputs // -(-outputs // most))

    real = x != ZERO
    columns = np.broadcast_to(np.arange(x.shape[2]) * height * 4, x.shape)
    taps = table(np.stack([layout.address(x[real]), columns[real]], axis=1), np.int32)
    lengths = real.sum(axis=2).reshape(groups, 1, rows) * 8
    firsts = taps.ctypes.data + lengths.cumsum().reshape(lengths.shape) - lengths
    tiles, *held = _tiles(layout, number, node, height, np.arange(rows), firsts, lengths)
    kernel = Kernel(many_streams, (layout.lanes, height, node.activation))
    return Call(kernel, (tiles, tiles.nbytes, taps, *held))


def _lower_one(layout: Layout, number: int, node: Affine) -> Call:
    _, rows, outputs = node.shape
    height, width = _best_tile(rows, outputs, layout.target.width, layout.target.registers)
    first_rows = _starts(rows, height)
    tiled = layout.address(node.inputs[0])[:, first_rows[:, None] + np.arange(height)]
    taps = table(tiled.swapaxes(2, 3), np.int32)
    tiles, *held = _tiles(
        layout, number, node, width, first_rows, _addresses(taps)[:, None], taps[0, 0].nbytes
    )
    kernel = Kernel(one_stream, (height, width, node.activation))
    return Call(kernel, (tiles, tiles.nbytes, outputs * 4, taps, *held))


def _best_tile(rows: int, outputs: int, width: int, registers: int) -> tuple[int, int]:
    """The rows and outputs of the one-stream tile that takes the fewest issue slots a tap."""

    def cost(tile: tuple[int, int]) -> tuple[int, int]:
        height, across = tile
        vectors = -(-across // width)
        slots = max(height * vectors, 2 * vectors + 2 * height, _IN_FLIGHT)
        return -(-rows // height) * -(-outputs // across) * slots, height * vectors

    widths = [1, 2, 4, 8, *range(width, 8 * width + 1, width)]
    fitting = [
        (height, across)
        for height in range(1, min(rows, _IN_FLIGHT) + 1)
        for across in widths
        if across <= outputs and (height + 1) * -(-across // width) < registers
    ]
    return min(fitting, key=cost)


def _tiles(
    layout: Layout,
    number: int,
    node: Affine,
    width: int,
    first_rows: Array,
    taps: Array,
    lengths: Array | int,
) -> tuple[Array, Array, Array]:
    """The table of tiles `[group][panel][row]`, and the weights and biases that it points to.

    A panel is the weights of `width` outputs, stored `[tap][output]`. It stays in the cache while
    the rows pass by.
    """
    groups, rows, outputs = node.shape
    first_outputs = _starts(outputs, width)
    panels = first_outputs[:, None] + np.arange(width)
    key = (node.weights.ctypes.data, node.weights.shape, node.weights.strides, width)
    if key not in layout.packed:
        layout.packed[key] = table(node.weights[:, panels].swapaxes(2, 3), np.float32)
    weights, bias = layout.packed[key], table(node.bias[:, panels], np.float32)

    group, output, row = np.ix_(np.arange(groups), first_outputs, first_rows)
    destinations = (
        layout.start(number) + ((group * rows + row) * outputs + output) * 4 * layout.lanes
    )
    fields = (
        taps,
        lengths,
        _addresses(weights)[..., None],
        _addresses(bias)[..., None],
        destinations,
    )
    return table(np.stack(np.broadcast_arrays(*fields), axis=-1), np.int64), weights, bias


def _starts(size: int, tile: int) -> Array:
    return np.minimum(np.arange(0, size, tile), size - tile)


def _addresses(array: Array) -> Array:
    """The address of each `array[i, j]`."""
    first, second = array.shape[:2]
    steps = np.arange(first * second).reshape(first, second)
    return np.asarray(array.ctypes.data + steps * array[0, 0].nbytes)
