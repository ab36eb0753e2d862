"""The GEMV kernel multiplies a matrix by one stream's vector, and so mostly waits for weights.

It therefore fetches fewer. It skips the weights of inputs that are zero, as most are after a ReLU,
and it reads them packed if they will not stay in the cache. Neither changes a bit of a sum.
"""

from math import ceil

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import F32, I32, I64, Value, Variable
from voxloom.engine.codegen.kernels import packing
from voxloom.engine.codegen.kernels.arithmetic import FLOATS
from voxloom.engine.codegen.layout import StepLayout, item_offsets, tiled
from voxloom.engine.codegen.maths import activated
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.formula import Formula
from voxloom.engine.graph.nodes import Affine
from voxloom.engine.structs import Struct

_ARGUMENTS = Struct("tiles* tiles_size taps* tap_count workspace patches* weights* index* bias*")
_TILE = Struct("weights index bias destination")  # offsets; `index` locates each row's patch
_AHEAD = 8  # rows to prefetch


def gemv(
    f: KernelFunction, vectors: int, uncached: bool, packed: bool, activation: Formula | None
) -> None:
    """A tile is `vectors` vectors of outputs. Its weights are a row for each tap."""
    scratch, a, vector = f.scratch, f.arguments.record(_ARGUMENTS), F32.times(f.target.width)
    tiles, tiles_size, taps, tap_count = a.tiles, a.tiles_size, a.taps, a.tap_count
    nonzero, patches = scratch.at(a.workspace), a.patches
    pitch = vector.size * (vectors - 1 if packed else vectors)

    def tap_of(entry: Value) -> Value:
        return entry.at(4).load(I32).convert("zext", I64)

    # List the inputs that are not zero, each with its number. A branch would be mispredicted.
    length = f.variable(0)
    with f.loop(0, tap_count) as tap:
        x = scratch.at(taps.item(tap, I32)).load(F32)
        nonzero.at(length.value).store(x)
        nonzero.at(length.value + 4).store(tap.convert("trunc", I32))
        length.value += x.differs(0).convert("zext", I64) * 8
    for i in range(_AHEAD if uncached else 0):  # rows past the last are the next tile's
        nonzero.at(length.value + (8 * i + 4)).store((tap_count + i).convert("trunc", I32))

    with f.records(tiles, tiles_size, _TILE.size) as tile:
        *offsets, destination = tile.record(_TILE)
        weights, index, biases = map(Value.at, (a.weights, a.index, a.bias), offsets)
        sums = [Variable(bias) for bias in biases.fields(*[vector] * vectors)]
        with f.records(nonzero, length.value, 8) as entry:
            x, tap = entry.load(F32).splat(vector.lanes), tap_of(entry)
            row = weights.at(tap * pitch)
            if uncached:
                weights.at(tap_of(entry.at(8 * _AHEAD)) * pitch).prefetch()
            if packed:
                place = index.item(tap, I32)
                for patched in f.either(place.differs(0)):
                    patch = patches.at(place).load(I32.times(vector.lanes)) if patched else None
                    FLOATS.accumulate(sums, x, packing.unpack(row, vectors, vector.lanes, patch))
            else:
                ws = (row.at(i * vector.size).load(vector) for i in range(vectors))
                FLOATS.accumulate(sums, x, ws)
        for i, total in enumerate(sums):
            y = activated(total.value + 0.0, activation)  # a skipped zero may have had a sign
            scratch.at(destination + i * vector.size).store(y)


def suits(layout: StepLayout, node: Affine) -> bool:
    """Say whether a node is one wide row of floats. A narrow one waits for its additions."""
    least = packing.VECTORS * layout.target.width
    return type(node) is Affine and node.shape[:2] == (1, 1) and node.size >= least


def lower(layout: StepLayout, number: int, node: Affine) -> KernelCall:
    width, count = layout.target.width, node.weights.shape[2]
    needed = ceil(node.size / width)  # The last vector may overhang: a buffer ends on a cache line.
    most = min(needed, layout.target.registers - 6, 2 * packing.VECTORS - 1)
    vectors = min(range(packing.VECTORS, most + 1), key=lambda n: ceil(needed / n) * n)
    outputs = np.minimum(tiled(needed * width, vectors * width), node.size - 1)

    def in_rows() -> tuple[Array, Array, Array]:
        rows = node.weights[0, outputs].swapaxes(1, 2).reshape(len(outputs), count, vectors, width)
        return _stored(layout, np.ascontiguousarray(rows, np.float32))

    weights, index, patches = layout.weights.in_order(node, "gemv", in_rows)
    tables = weights, index, layout.table(node.bias[0, outputs], np.float32)
    fields = *(item_offsets(x, 1) for x in tables), layout.start(number) + 4 * outputs[:, 0]
    tiles = layout.tile_table(node.weights_id, np.stack(fields, axis=1))
    taps = layout.table(layout.address(node.inputs[0].ravel()))
    packed, workspace = weights.shape[2] < vectors, layout.workspace(8 * (count + _AHEAD))
    kernel = Kernel(gemv, (vectors, layout.overflows_cache, packed, node.activation))
    return KernelCall(kernel, (tiles, tiles.nbytes, taps, count, workspace, patches, *tables))


def _stored(layout: StepLayout, rows: Array) -> tuple[Array, Array, Array]:
    """Give the rows, packed if that pays; the offset of each one's patch, or 0; and the patches."""
    if layout.overflows_cache and layout.target.width >= 16:  # narrower vectors unpack too slowly
        packed, patches = packing.pack(rows)
        patched = patches.any(axis=2)
        if patched.mean() < 0.5:
            index = patched * patched.cumsum().reshape(patched.shape) * patches[0, 0].nbytes
            listed = layout.table(np.concatenate([patches[0, :1], patches[patched]]), np.uint32)
            return layout.table(packed, np.float32), layout.table(index), listed
    none = np.zeros(len(rows), np.int32)
    return layout.table(rows, np.float32), none, none
