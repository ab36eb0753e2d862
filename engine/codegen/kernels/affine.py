"""Affine nodes.

With many streams, the streams lie across the lanes and weights are broadcast. With few, outputs
lie across the lanes and inputs are broadcast. Both start from the bias and add the taps in order,
so their results are bit-identical.

Work is cut into tiles that fit the registers.
"""

import itertools
from functools import partial

import numpy as np

from voxloom.engine.codegen import abi as field
from voxloom.engine.codegen.arena import LINE
from voxloom.engine.codegen.ir import F32, I32, I64, POINTER, Function, Value, Variable
from voxloom.engine.codegen.kernels import arithmetic
from voxloom.engine.codegen.kernels import gemv as lone
from voxloom.engine.codegen.kernels.arithmetic import Arithmetic
from voxloom.engine.codegen.layout import Call, Kernel, Layout, places, starts
from voxloom.engine.codegen.maths import activated
from voxloom.engine.graph.cells import ZERO, Array
from voxloom.engine.graph.formula import Formula
from voxloom.engine.graph.nodes import Affine

_TILE = 40  # bytes: the offsets of its taps, weights, bias and destination, and the taps' length
_AHEAD = 4096  # bytes of weights to fetch early: enough for them to come from main memory
_MOST_LINES = 6  # rows of all streams in a tile, each of which needs a pointer
_IN_FLIGHT = 8  # multiply-adds that keep a core busy: two units, four cycles each


def _tile(tile: Value, tables: Value) -> list[Value]:
    *offsets, destination, length = tile.fields(*[I64] * 5)
    bases = tables.fields(POINTER, POINTER, POINTER)
    return [*map(Value.at, bases, offsets), destination, length]


def many_streams(
    f: Function, kind: Arithmetic, lanes: int, outputs: int, activation: Formula | None
) -> None:
    """A tile is `outputs` outputs of one row. A tap is the offsets of an input and its weights."""
    scratch, arguments, _ = f.parameters
    width = f.target.width
    across = [kind.input.times(width)] * (lanes // width)
    tiles, tiles_length = arguments.fields(POINTER, I64)
    panel_size, spare = arguments.at(40).fields(I64, I64)
    widened = Variable(scratch)
    with f.records(tiles, tiles_length, _TILE) as tile:
        taps, weights, biases, destination, length = _tile(tile, arguments.at(16))
        if kind.weight_size < 4:  # Widening each weight as it is broadcast would be slower.
            with f.when(weights.differs(widened.value)):
                with f.loop(0, panel_size, 2 * width) as i:
                    weights.at(i + _AHEAD).prefetch()
                    scratch.at(spare + 2 * i).store(kind.weights(weights.at(i), width))
                widened.value = weights
            weights = scratch.at(spare)

        def constant(o: int, which: int) -> Value:
            return biases.item(which * outputs + o, F32).splat(width)

        constants = [partial(constant, o) for o in range(outputs)]
        sums = [[Variable(kind.start(own)) for _ in across] for own in constants]
        with f.records(taps, length, 8) as tap:
            source, column = tap.fields(I32, I32)
            xs = scratch.at(source).fields(*across)
            if kind.weight_size == 4:
                weights.at(column).at(_AHEAD).prefetch()
            for o, row in enumerate(sums):
                w = weights.at(column).at(4 * o).load(kind.input).splat(width)
                for total, x in zip(row, xs, strict=True):
                    total.value = kind.add(total.value, x, w)
        for o, row in enumerate(sums):
            for v, total in enumerate(row):
                y = kind.finish(total.value, constants[o])
                scratch.at(destination + 4 * (o * lanes + v * width)).store(
                    activated(y, activation)
                )


def few_streams(
    f: Function,
    kind: Arithmetic,
    rows: int,
    outputs: int,
    most: int,
    far: bool,
    activation: Formula | None,
) -> None:
    """A tile is `outputs` outputs of `rows` rows. A tap is the offset of an input in each row.

    Up to `most` streams go through a tile together, so that its weights are fetched once. If they
    are `far` and the streams need several passes, those passes share out fetching the next tile's.
    """
    scratch, arguments, batch = f.parameters
    width = min(outputs, f.target.width)
    firsts = range(0, outputs, width)
    tiles, tiles_length = arguments.fields(POINTER, I64)
    row_size, stride = arguments.at(40).fields(I64, I64)
    count = batch.at(field.COUNT).load(I64)
    pitch, passes = outputs * kind.weight_size, (count + (most - 1)) // most
    coming, pace = Variable(scratch), (passes > 1).select(count.like(pitch) // passes, 0)

    def through(tile: Value, first: Value, streams: int) -> None:
        taps, weights, biases, destination, length = _tile(tile, arguments.at(16))
        own = [scratch.at((first + s).min(count - 1) * stride) for s in range(streams)]
        lines = [(memory, r) for r in range(rows) for memory in own]

        def constant(o: int, which: int) -> Value:
            return biases.at(4 * (which * outputs + o)).load(F32.times(width))

        sums = [[Variable(kind.start(partial(constant, o))) for o in firsts] for _ in lines]
        column = Variable(weights)
        with f.records(taps, length, 4 * rows) as tap:
            ws = [kind.weights(column.value.at(o * kind.weight_size), width) for o in firsts]
            column.value = column.value.at(pitch)
            column.value.at(_AHEAD).prefetch()
            for offset in range(0, pitch // 2 * far, LINE):
                coming.value.at(offset).prefetch(cache=2)
            coming.value = coming.value.at(pace)
            sources = tap.fields(*[I32] * rows)
            for (memory, r), line in zip(lines, sums, strict=True):
                x = memory.at(sources[r]).load(kind.input).splat(width)
                for total, w in zip(line, ws, strict=True):
                    total.value = kind.add(total.value, x, w)
        for (memory, r), line in zip(lines, sums, strict=True):
            for o, total in zip(firsts, line, strict=True):
                y = kind.finish(total.value, partial(constant, o))
                memory.at(destination + row_size * r + 4 * o).store(activated(y, activation))

    sizes = sorted({1, (most + 1) // 2, most})
    with f.records(tiles, tiles_length, _TILE) as tile:
        _, weights, _, _, length = _tile(tile, arguments.at(16))
        coming.value = weights.at(length // (4 * rows) * pitch)
        with f.loop(0, count, most) as first:
            left = (count - first).min(most)
            for too_few, streams in itertools.pairwise([0, *sizes]):
                with f.when((left > too_few) & (left <= streams)):
                    through(tile, first, streams)


def lower(layout: Layout, number: int, node: Affine) -> Call:
    return (_lower_many if layout.lanes * node.across > 1 else _lower_few)(layout, number, node)


def _lower_many(layout: Layout, number: int, node: Affine) -> Call:
    """The lanes hold streams, or the frames of a group."""
    target, lanes, x = layout.target, layout.lanes * node.across, node.inputs[0][:, :: node.across]
    (groups, rows, _), outputs = x.shape, node.shape[2]
    vectors = lanes // target.width
    kind = arithmetic.of(node)
    most = (target.registers - 2) // vectors - 1  # the input and a weight need registers too
    height = -(-outputs // -(-outputs // most))

    real = (x != ZERO) | (not kind.skips_padding)
    columns = np.broadcast_to(np.arange(x.shape[2]) * height * 4, x.shape)
    taps = layout.table(np.stack([layout.address(x[real]), columns[real]], axis=1), np.int32)
    lengths = real.sum(axis=2).reshape(groups, 1, rows) * 8
    firsts = lengths.cumsum().reshape(lengths.shape) - lengths
    tiles, weights, bias = _tiles(
        layout, number, node, kind, height, np.arange(rows), firsts, lengths
    )
    panel = weights[0, 0].nbytes
    spare = layout.spare(2 * panel + LINE) if kind.weight_size < 4 else 0
    kernel = Kernel(many_streams, (kind, lanes, height, node.activation))
    return Call(kernel, (tiles, tiles.nbytes, taps, weights, bias, panel, spare))


def _lower_few(layout: Layout, number: int, node: Affine) -> Call:
    _, rows, outputs = node.shape
    vector, registers = layout.target.width, layout.target.registers
    height, width = best_tile(rows, outputs, vector, registers)
    if registers < 32 and lone.suits(layout, node):  # then only several streams come here,
        width = 3 * vector  # and four of them just fill the registers
    kind, first_rows = arithmetic.of(node), starts(rows, height)
    tiled = layout.address(node.inputs[0])[:, first_rows[:, None] + np.arange(height)]
    taps = layout.table(tiled.swapaxes(2, 3), np.int32)
    tiles, *held = _tiles(
        layout,
        number,
        node,
        kind,
        width,
        first_rows,
        places(taps, 2)[:, None],
        taps[0, 0].nbytes,
    )
    # The weights take as many registers as a line of sums does, and the input takes one.
    lines = min((registers - 1) // -(-width // vector) - 1, _MOST_LINES)
    most = max(min(lines // height, layout.streams), 1)
    far = height == rows and layout.streams > most and layout.overflows_cache
    kernel = Kernel(few_streams, (kind, height, width, most, far, node.activation))
    return Call(kernel, (tiles, tiles.nbytes, taps, *held, outputs * 4, layout.stride), True)


def best_tile(rows: int, outputs: int, width: int, registers: int) -> tuple[int, int]:
    """The rows and outputs of the few-stream tile that takes the fewest issue slots a tap."""

    def cost(tile: tuple[int, int]) -> tuple[int, int]:
        height, across = tile
        vectors = -(-across // width)
        slots = max(height * vectors, 2 * vectors + 2 * height, _IN_FLIGHT)
        return -(-rows // height) * -(-outputs // across) * slots, height * vectors

    widths = [*(n for n in (1, 2, 4, 8) if n < width), *range(width, max(4 * width, 32) + 1, width)]
    fitting = [
        (height, across)
        for height in range(1, min(rows, _IN_FLIGHT) + 1)
        for across in widths
        if across <= outputs and (height + (height > 1)) * -(-across // width) < registers
    ]
    return min(fitting, key=cost)


def _tiles(
    layout: Layout,
    number: int,
    node: Affine,
    kind: Arithmetic,
    width: int,
    first_rows: Array,
    taps: Array,
    lengths: Array | int,
) -> tuple[Array, Array, Array]:
    """The table of tiles `[group][panel][row]`, and the weights and biases that it points to.

    A panel is the weights of `width` outputs, stored `[tap][output]`. It stays in the cache while
    the rows pass by. An integer node's other constants follow its biases.
    """
    groups, rows, outputs = node.shape
    first_outputs = starts(outputs, width)
    panels = first_outputs[:, None] + np.arange(width)

    def in_panels() -> Array:
        by_tap = node.weights.reshape(groups, outputs, node.inputs[0].shape[2], -1)
        return layout.table(by_tap[:, panels].swapaxes(2, 3), kind.stored_as)

    weights = layout.weights.in_order(node, width, in_panels)
    bias = layout.table(np.stack([x[:, panels] for x in kind.constants(node)], axis=2), np.float32)

    group, output, row = np.ix_(np.arange(groups), first_outputs, first_rows)
    firsts = (group * rows // node.across + row) * outputs + output
    destinations = layout.start(number) + firsts * 4 * layout.lanes * node.across
    fields = taps, places(weights, 2)[..., None], places(bias, 2)[..., None], destinations, lengths
    tiles = np.stack(np.broadcast_arrays(*fields), axis=-1).reshape(-1, len(fields))
    return layout.table(layout.to_and_fro((node.weights_id, width), tiles), np.int64), weights, bias
