"""The kernels of affine nodes cut the work into tiles that fit the registers.

With many streams, the streams fill the lanes and weights are broadcast. With few, outputs fill the
lanes and inputs are broadcast. Both start from the bias and add the taps in order, so their results
are bit-identical. A *panel* is the weights of one tile's outputs, stored `[tap][output]`.
"""

import itertools
from functools import cache, partial
from math import ceil
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.arena import LINE
from voxloom.engine.codegen.ir import F32, I32, Fields, Value, Variable
from voxloom.engine.codegen.kernels import arithmetic, gemv
from voxloom.engine.codegen.kernels.arithmetic import Arithmetic
from voxloom.engine.codegen.layout import StepLayout, item_offsets, tiled
from voxloom.engine.codegen.maths import activated
from voxloom.engine.graph.cells import ZERO, Array
from voxloom.engine.graph.formula import Formula
from voxloom.engine.graph.nodes import Affine
from voxloom.engine.structs import Struct

_MANY = Struct("tiles* tiles_size taps* weights* bias* panel_size workspace")
_FEW = Struct("tiles* tiles_size taps* weights* bias* row_size stride")
_TILE = Struct("taps weights bias destination taps_size")  # all but the last are offsets
_AHEAD = 4096  # bytes of weights to prefetch: enough for them to come from main memory
_LONG = 16 << 10  # bytes of taps, which would crowd the weights out of the L1 cache
_MAX_LINES = 6  # rows of all streams in a tile, each of which needs a pointer
_IN_FLIGHT = 8  # multiply-adds that keep a core busy: two units, four cycles each


class _Tile(NamedTuple):
    taps: Value
    weights: Value
    biases: Value
    destination: Value
    taps_size: Value


def _read_tile(tile: Value, a: Fields) -> _Tile:
    """Load a `_TILE`, and make addresses of its offsets in the call's tables."""
    taps, weights, bias, destination, taps_size = tile.record(_TILE)
    return _Tile(a.taps.at(taps), a.weights.at(weights), a.bias.at(bias), destination, taps_size)


def many_streams(
    f: KernelFunction, kind: Arithmetic, lanes: int, outputs: int, activation: Formula | None
) -> None:
    """A tile is `outputs` outputs of one row. A tap is the offsets of an input and its weights."""
    scratch, a, width = f.scratch, f.arguments.record(_MANY), f.target.width
    vectors = [kind.input.times(width)] * (lanes // width)
    tiles, tiles_size, panel_size, workspace = a.tiles, a.tiles_size, a.panel_size, a.workspace
    widened = Variable(scratch)
    with f.records(tiles, tiles_size, _TILE.size) as tile:
        taps, weights, biases, destination, taps_size = _read_tile(tile, a)
        if kind.weight_size < 4:  # Widening each weight as it is broadcast would be slower.
            with f.when(weights.differs(widened.value)):
                with f.loop(0, panel_size, 2 * width) as i:
                    weights.at(i + _AHEAD).prefetch()
                    scratch.at(workspace + 2 * i).store(kind.weights(weights.at(i), width))
                widened.value = weights
            weights = scratch.at(workspace)

        def constant(o: int, which: int) -> Value:
            return biases.item(which * outputs + o, F32).splat(width)

        constants = [partial(constant, o) for o in range(outputs)]
        sums = [[Variable(kind.start(own)) for _ in vectors] for own in constants]
        with f.records(taps, taps_size, 8 * kind.together) as tap:
            fields, cells = tap.fields(*[I32] * 2 * kind.together), range(kind.together)
            xs = [scratch.at(source).fields(*vectors) for source in fields[::2]]
            column = weights.at(fields[1])  # Cells that go together have no padding between them.
            if kind.weight_size == 4:
                column.at(_AHEAD).prefetch()
            for o, row in enumerate(sums):
                ws = [column.item(c * outputs + o, kind.input).splat(width) for c in cells]
                for total, *own in zip(row, *xs, strict=True):
                    total.value = kind.add_cells(total.value, own, ws)
        for o, row in enumerate(sums):
            for v, total in enumerate(row):
                y = activated(kind.finish(total.value, constants[o]), activation)
                scratch.at(destination + 4 * (o * lanes + v * width)).store(y)


def few_streams(
    f: KernelFunction,
    kind: Arithmetic,
    rows: int,
    outputs: int,
    sizes: tuple[int, ...],
    paired: int,
    uncached: bool,
    shifted: bool,
    activation: Formula | None,
) -> None:
    """A tile is `outputs` outputs of `rows` rows. A tap is the offset of an input in each row.

    If all rows read the same pattern `shifted`, they share one list of taps, at the table's start.
    A tile then has only the offset of each of its rows.

    Streams go over a tile's weights in passes of these `sizes`: equal ones, if no size is missing.
    A pass of `paired` streams or fewer would wait for its few sums, so it takes two tiles of a row.
    If the weights are `uncached`, each of several passes prefetches a share of the next.
    """
    a, width = f.arguments.record(_FEW), min(outputs, f.target.width)
    tiles, tiles_size, row_size, stride = a.tiles, a.tiles_size, a.row_size, a.stride
    count, firsts, listed = f.batch.streams, range(0, outputs, width), 1 if shifted else rows
    pitch, passes = outputs * kind.weight_size, (count + (sizes[-1] - 1)) // sizes[-1]
    coming, pace = Variable(f.scratch), (passes > 1).select(count.like(pitch) // passes, 0)
    share = (count + passes - 1) // passes if len(sizes) == sizes[-1] > 2 else sizes[-1]

    def one_pass(chosen: list[Value], first: Value, streams: int) -> None:
        read = [_read_tile(tiles.at(offset), a) for offset in chosen]
        taps, taps_size = read[0].taps, read[0].taps_size
        own = [f.scratch.at((first + s).min(count - 1) * stride) for s in range(streams)]
        lines = places = [(memory, r) for r in range(rows) for memory in own]
        vectors = list(itertools.product(range(len(chosen)), firsts))

        def constant(tile: int, o: int, which: int) -> Value:
            return read[tile].biases.item(which * outputs + o, F32.times(width))

        sums = [[Variable(kind.start(partial(constant, *v))) for v in vectors] for _ in lines]
        columns = [Variable(tile.weights) for tile in read]
        if shifted:
            lines = [(memory.at(taps.item(r, I32)), 0) for memory, r in places]
        with f.records(a.taps if shifted else taps, taps_size, 4 * listed) as tap:
            current = [column.value for column in columns]
            for column in columns:
                column.value = column.value.at(pitch)
                column.value.at(_AHEAD).prefetch()
            for offset in range(0, pitch * len(chosen) // 2 if uncached else 0, LINE):
                coming.value.at(offset).prefetch(cache=2)
            coming.value = coming.value.at(pace * len(chosen))
            sources = tap.fields(*[I32] * listed)

            @cache
            def x(line: int) -> Value:
                memory, r = lines[line]
                return memory.at(sources[r]).load(kind.input).splat(width)

            @cache
            def w(vector: int) -> Value:
                tile, o = vectors[vector]
                return kind.weights(current[tile].at(o * kind.weight_size), width)

            # Two tiles have too many weights to hold, so there the inputs stay in the registers.
            products = itertools.product(range(len(lines)), range(len(vectors)))
            for line, v in sorted(products, key=itemgetter(len(chosen) - 1)):
                sums[line][v].value = kind.add(sums[line][v].value, x(line), w(v))
        for (memory, r), totals in zip(places, sums, strict=True):
            for (tile, o), total in zip(vectors, totals, strict=True):
                y = activated(kind.finish(total.value, partial(constant, tile, o)), activation)
                memory.at(read[tile].destination + row_size * r + 4 * o).store(y)

    with f.loop(0, tiles_size, _TILE.size * (2 if paired else 1)) as at:
        last = (at + _TILE.size).min(tiles_size - _TILE.size) if paired else at
        _, weights, _, _, taps_size = _read_tile(tiles.at(last), a)
        coming.value = weights.at(taps_size // (4 * listed) * pitch)
        with f.loop(0, count, share) as first:
            left = (count - first).min(share)
            for too_few, streams in itertools.pairwise([0, *sizes]):
                with f.when((left > too_few) & (left <= streams)):
                    if streams > paired > 0:
                        with f.loop(at, last + 1, _TILE.size) as offset:
                            one_pass([offset], first, streams)
                    else:
                        one_pass([at, last] if paired else [at], first, streams)


def lower(layout: StepLayout, number: int, node: Affine) -> KernelCall:
    return (_lower_many if layout.lanes * node.across > 1 else _lower_few)(layout, number, node)


def _lower_many(layout: StepLayout, number: int, node: Affine) -> KernelCall:
    """Lower a node whose lanes hold streams, or the frames of a group."""
    target, lanes, x = layout.target, layout.lanes * node.across, node.inputs[0][:, :: node.across]
    (groups, rows, _), outputs, kind = x.shape, node.shape[2], arithmetic.of(node, target)
    vectors = lanes // target.width
    most = (target.registers - 2) // vectors - kind.held  # a weight needs a register too
    width = ceil(outputs / ceil(outputs / most))

    real = (x != ZERO) | (not kind.skips_padding)
    columns = np.broadcast_to(np.arange(x.shape[2]) * width * 4, x.shape)
    taps = layout.table(np.stack([layout.address(x[real]), columns[real]], axis=1))
    sizes = real.sum(axis=2).reshape(groups, 1, rows) * 8
    firsts = sizes.cumsum().reshape(sizes.shape) - sizes
    tiles, weights, bias = _tiles(layout, number, node, width, np.arange(rows), firsts, sizes)
    panel_size = weights[0, 0].nbytes
    workspace = layout.workspace(2 * panel_size + LINE) if kind.weight_size < 4 else 0
    kernel = Kernel(many_streams, (kind, lanes, width, node.activation))
    return KernelCall(kernel, (tiles, tiles.nbytes, taps, weights, bias, panel_size, workspace))


def _lower_few(layout: StepLayout, number: int, node: Affine) -> KernelCall:
    _, rows, outputs = node.shape
    vector, registers = layout.target.width, layout.target.registers
    height, width = best_tile(rows, outputs, vector, registers)
    if narrow := registers < 32 and gemv.suits(layout, node):
        width = 2 * vector  # One stream would use GEMV, and six just fill the registers.
    tile_rows = tiled(rows, height)
    x = layout.address(node.inputs[0])
    pattern = x[0, 0] - x[0, 0, 0]
    if shifted := bool(x.nbytes > _LONG and height > 1 and (x - x[..., :1] == pattern).all()):
        starts = x[:, tile_rows, 0]
        taps, size = layout.table(np.append(pattern, starts)), pattern.nbytes
        firsts = size + item_offsets(starts, 2)[:, None]
    else:
        taps = layout.table(x[:, tile_rows].swapaxes(2, 3))
        firsts, size = item_offsets(taps, 2)[:, None], taps[0, 0].nbytes
    tiles, weights, bias = _tiles(layout, number, node, width, tile_rows[:, 0], firsts, size)
    # The weights take as many registers as a line of sums does, and the input takes one.
    lines = min((registers - 1) // ceil(width / vector) - 1, _MAX_LINES)
    most = max(min(lines // height, layout.streams), 1)
    uncached = height == rows and layout.streams > most and layout.overflows_cache
    # Each size adds to the time to compile, so only large weights get them all.
    sizes = tuple(range(1, most + 1) if uncached or narrow else sorted({1, (most + 1) // 2, most}))
    paired = most // 2 if narrow else 0
    kind = arithmetic.of(node, layout.target)
    options = kind, height, width, sizes, paired, uncached, shifted, node.activation
    arguments = tiles, tiles.nbytes, taps, weights, bias, outputs * 4, layout.stride
    return KernelCall(Kernel(few_streams, options), arguments, batched=True)


def best_tile(rows: int, outputs: int, width: int, registers: int) -> tuple[int, int]:
    """Give the rows and outputs of the few-stream tile that takes the fewest issue slots a tap."""

    def cost(tile: tuple[int, int]) -> tuple[int, int]:
        height, across = tile
        vectors = ceil(across / width)
        slots = max(height * vectors, 2 * vectors + 2 * height, _IN_FLIGHT)
        return ceil(rows / height) * ceil(outputs / across) * slots, height * vectors

    widths = [*(n for n in (1, 2, 4, 8) if n < width), *range(width, max(4 * width, 32) + 1, width)]
    fitting = [
        (height, across)
        for height in range(1, min(rows, _IN_FLIGHT) + 1)
        for across in widths
        if across <= outputs and (height + (height > 1)) * ceil(across / width) < registers
    ]
    return min(fitting, key=cost)


def _tiles(
    layout: StepLayout,
    number: int,
    node: Affine,
    width: int,
    first_rows: Array,
    taps: Array,
    taps_sizes: Array | int,
) -> tuple[Array, Array, Array]:
    """Make the table of tiles `[group][panel][row]`, and the weights and biases that it points to.

    A panel has `width` outputs, and stays in the cache while the rows pass by. An integer node's
    other constants follow its biases.
    """
    groups, rows, outputs = node.shape
    kind, panels = arithmetic.of(node, layout.target), tiled(outputs, width)

    def in_panels() -> Array:
        by_tap = node.weights.reshape(groups, outputs, node.inputs[0].shape[2], -1)
        return layout.table(by_tap[:, panels].swapaxes(2, 3), kind.stored_as)

    weights = layout.weights.in_order(node, width, in_panels)
    bias = layout.table(np.stack([x[:, panels] for x in kind.constants(node)], axis=2), np.float32)

    group, output, row = np.ix_(np.arange(groups), panels[:, 0], first_rows)
    firsts = (group * rows // node.across + row) * outputs + output
    destinations = layout.start(number) + firsts * 4 * layout.lanes * node.across
    offsets = (item_offsets(table, 2)[..., None] for table in (weights, bias))
    fields = np.broadcast_arrays(taps, *offsets, destinations, taps_sizes)
    tiles = np.stack(fields, axis=-1).reshape(-1, len(fields))
    return layout.tile_table((node.weights_id, width), tiles), weights, bias
