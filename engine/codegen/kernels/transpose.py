"""A copy that transposes a matrix, as a frame group's do, uses shuffles in place of gathers."""

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import I32, I64, POINTER, Value
from voxloom.engine.codegen.layout import StepLayout, tiled
from voxloom.engine.graph.builder import constant_values
from voxloom.engine.graph.formula import Term
from voxloom.engine.graph.nodes import Map


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors, by perfect shuffles.

    Each four rows are first transposed within blocks of four lanes, where shuffles are cheap on
    every CPU. Then whole blocks change places.
    """
    n = len(rows)
    block = min(n, 4)
    fours = [_shuffled(rows[first : first + block], 1) for first in range(0, n, block)]
    columns = [_shuffled(list(each), block) for each in zip(*fours, strict=True)]
    return [vector for each in zip(*columns, strict=True) for vector in each]


def _shuffled(rows: list[Value], size: int) -> list[Value]:
    """Transpose each square of as many blocks as there are rows, a block being `size` lanes."""
    n, half = len(rows), len(rows) // 2
    for _ in range(n.bit_length() - 1):
        lanes = np.arange(2 * rows[0].type.lanes).reshape(2, -1, 2, half, size)
        zips = lanes.transpose(2, 1, 3, 0, 4).reshape(2, -1).tolist()
        rows = [rows[i].shuffle(rows[i + half], each) for i in range(half) for each in zips]
    return rows


def transpose(f: KernelFunction) -> None:
    """The table lists squares, each as the offsets of its rows and of where its columns go."""
    width = f.target.width
    squares, length = f.arguments.fields(POINTER, I64)
    with f.records(squares, length, 8 * width) as square:
        places = [f.scratch.at(offset) for offset in square.fields(*[I32] * 2 * width)]
        rows = [place.load(I32.times(width)) for place in places[:width]]
        for place, column in zip(places[width:], transposed(rows), strict=True):
            place.store(column)


def lower(layout: StepLayout, number: int, node: Map) -> KernelCall | None:
    """Lower a copy that can be covered with squares, which may overlap. Otherwise give None."""
    width, cells = layout.target.width, node.inputs[0]
    copies = node.formula == (Term("input", node.dtype),)
    if not copies or node.size % width or constant_values(layout.graph.nodes, cells) is not None:
        return None
    columns = layout.address(cells).reshape(-1, width)
    order = np.argsort(columns[:, 0], kind="stable")
    breaks = np.flatnonzero((np.diff(columns[order], axis=0) != 4).any(axis=1)) + 1
    runs = np.split(order, breaks)
    if min(map(len, runs)) < width:
        return None
    squares = np.concatenate([run[tiled(len(run), width)] for run in runs])
    destinations = layout.start(number) + squares * 4 * width
    table = layout.table(np.hstack([columns[squares[:, 0]], destinations]))
    return KernelCall(Kernel(transpose), (table, table.nbytes))
