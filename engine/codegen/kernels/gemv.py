"""A matrix times one vector of one stream, where all the time goes to fetching weights.

So this kernel fetches fewer: it passes over those of inputs that are zero, as most are after a
ReLU, and it reads them packed if they will not stay in the cache. Neither changes a bit of a sum.
"""

from collections.abc import Iterable

import numpy as np

from voxloom.engine.codegen.ir import F32, I32, I64, POINTER, Function, Value, Variable
from voxloom.engine.codegen.kernels import packing
from voxloom.engine.codegen.layout import Call, Kernel, Layout, places, starts
from voxloom.engine.codegen.maths import activated
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.formula import Formula
from voxloom.engine.graph.nodes import Affine, Node

_TILE = 32  # bytes: the offsets of its weights, their list of patches, its bias and destination
_AHEAD = 8  # rows to fetch early


def one_stream(
    f: Function, vectors: int, far: bool, packed: bool, activation: Formula | None
) -> None:
    """A tile is `vectors` vectors of outputs. Its weights are a row for each tap.

    They are `far` if they will not be in the cache.
    """
    scratch, arguments, _ = f.parameters
    tiles, tiles_length, taps, tap_count, spare, patches = arguments.fields(
        POINTER, I64, POINTER, I64, I64, POINTER
    )
    vector = F32.times(f.target.width)
    pitch = vector.size * (vectors - packed)

    def tap_of(entry: Value) -> Value:
        return entry.at(4).load(I32).convert("zext", I64)

    # List the inputs that are not zero, each with its number. A branch would be mispredicted.
    listed, length = scratch.at(spare), Variable(f.constant(I64, 0))
    with f.loop(0, tap_count) as tap:
        x = scratch.at(taps.at(tap * 4).load(I32)).load(F32)
        listed.at(length.value).store(x)
        listed.at(length.value + 4).store(tap.convert("trunc", I32))
        length.value += x.differs(0).convert("zext", I64) * 8
    for i in range(_AHEAD * far):  # rows past the last are the next tile's
        listed.at(length.value + (8 * i + 4)).store((tap_count + i).convert("trunc", I32))

    with f.records(tiles, tiles_length, _TILE) as tile:
        *offsets, destination = tile.fields(*[I64] * 4)
        weights, patched_at, biases = map(
            Value.at, arguments.at(48).fields(*[POINTER] * 3), offsets
        )
        sums = [Variable(bias) for bias in biases.fields(*[vector] * vectors)]
        with f.records(listed, length.value, 8) as entry:
            x, tap = entry.load(F32).splat(vector.lanes), tap_of(entry)
            row = weights.at(tap * pitch)
            if far:
                weights.at(tap_of(entry.at(8 * _AHEAD)) * pitch).prefetch()
            if packed:
                place = patched_at.at(tap * 4).load(I32)
                for patched in f.either(place.differs(0)):
                    patch = patches.at(place).load(I32.times(vector.lanes)) if patched else None
                    _add(sums, x, packing.unpack(row, vectors, vector.lanes, patch))
            else:
                _add(sums, x, (row.at(i * vector.size).load(vector) for i in range(vectors)))
        for i, total in enumerate(sums):
            y = activated(total.value + 0.0, activation)  # a skipped zero may have had a sign
            scratch.at(destination + i * vector.size).store(y)


def _add(sums: list[Variable], x: Value, weights: Iterable[Value]) -> None:
    for total, w in zip(sums, weights, strict=True):
        total.value = x.multiply_add(w, total.value)


def suits(layout: Layout, node: Node) -> bool:
    """Narrower nodes wait for their additions, not for their weights."""
    least = packing.VECTORS * layout.target.width
    return type(node) is Affine and node.shape[:2] == (1, 1) and node.size >= least


def lower(layout: Layout, number: int, node: Affine) -> Call:
    width, count = layout.target.width, node.weights.shape[2]
    # The last vector may overhang: a buffer ends on a cache line.
    needed = -(-node.size // width)
    most = min(needed, layout.target.registers - 6, 2 * packing.VECTORS - 1)
    vectors = min(range(packing.VECTORS, most + 1), key=lambda n: -(-needed // n) * n)
    firsts = starts(needed, vectors) * width
    outputs = np.minimum(firsts[:, None] + np.arange(vectors * width), node.size - 1)

    def in_rows() -> tuple[Array, Array, Array]:
        rows = node.weights[0, outputs].swapaxes(1, 2).reshape(len(firsts), count, vectors, width)
        return _stored(layout, np.ascontiguousarray(rows, np.float32))

    weights, odd, patches = layout.weights.in_order(node, "lone", in_rows)
    bias = layout.table(node.bias[0, outputs], np.float32)
    fields = *(places(x, 1) for x in (weights, odd, bias)), layout.start(number) + 4 * firsts
    tiles = layout.table(layout.to_and_fro(node.weights_id, np.stack(fields, axis=1)), np.int64)
    taps = layout.table(layout.address(node.inputs[0].ravel()), np.int32)
    packed = weights.shape[2] < vectors
    kernel = Kernel(one_stream, (vectors, layout.overflows_cache, packed, node.activation))
    arguments = tiles, tiles.nbytes, taps, count, layout.spare(8 * (count + _AHEAD)), patches
    return Call(kernel, (*arguments, weights, odd, bias))


def _stored(layout: Layout, rows: Array) -> tuple[Array, Array, Array]:
    """The rows, packed if that pays; the offset of each one's patch, or 0; and the patches."""
    if layout.overflows_cache and layout.target.width >= 16:  # narrower vectors unpack too slowly
        fewer, patches = packing.pack(rows)
        odd = patches.any(axis=2)
        if odd.mean() < 0.5:
            offsets = odd * odd.cumsum().reshape(odd.shape) * patches[0, 0].nbytes
            listed = layout.table(np.concatenate([patches[0, :1], patches[odd]]), np.uint32)
            return layout.table(fewer, np.float32), layout.table(offsets, np.int32), listed
    none = np.zeros(len(rows), np.int32)
    return layout.table(rows, np.float32), none, none
