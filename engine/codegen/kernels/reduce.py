"""A reduction runs from left to right, so that one stream gets the same bits as many."""

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import F32, I32, I64, POINTER, Variable
from voxloom.engine.codegen.layout import StepLayout, tiled
from voxloom.engine.codegen.maths import OPERATORS
from voxloom.engine.graph.nodes import Reduce

_TOGETHER = 4  # rows in a tile, since each operation on one row has to wait for the last


def reduce(f: KernelFunction, lanes: int, height: int, op: str) -> None:
    """A tile is its destination, and then for each term the offsets in `height` rows."""
    vector, term_size = F32.times(lanes), 4 * height
    tiles, length, tile_size = f.arguments.fields(POINTER, I64, I64)
    with f.records(tiles, length, tile_size) as tile:
        destination, *firsts = tile.fields(*[I32] * (1 + height))
        totals = [Variable(f.scratch.at(offset).load(vector)) for offset in firsts]
        with f.records(tile.at(4 + term_size), tile_size - (4 + term_size), term_size) as term:
            for total, offset in zip(totals, term.fields(*[I32] * height), strict=True):
                total.value = OPERATORS[op](total.value, f.scratch.at(offset).load(vector))
        for row, total in enumerate(totals):
            f.scratch.at(destination).put(row * lanes, total.value)


def lower(layout: StepLayout, number: int, node: Reduce) -> KernelCall:
    addresses, lanes = layout.address(node.inputs[0]), layout.lanes
    across = layout.target.width if node.size % layout.target.lanes else layout.target.lanes
    if lanes == 1 and not node.size % across:
        vectors = addresses.reshape(-1, across, addresses.shape[1])
        if (np.diff(vectors, axis=1) == 4).all():  # rows lie side by side, as a group's frames do
            addresses, lanes = vectors[:, 0], across
    height = _TOGETHER if len(addresses) >= _TOGETHER else 1
    rows = tiled(len(addresses), height)
    terms = addresses[rows].swapaxes(1, 2).reshape(len(rows), -1)
    tiles = layout.table(np.hstack([layout.start(number) + rows[:, :1] * 4 * lanes, terms]))
    kernel = Kernel(reduce, (lanes, height, node.op))
    return KernelCall(kernel, (tiles, tiles.nbytes, tiles[0].nbytes))
