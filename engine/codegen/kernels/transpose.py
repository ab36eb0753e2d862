"""Copies that turn a matrix round, as a frame group's do: by shuffles, where others gather."""

import numpy as np

from voxloom.engine.codegen.ir import I32, I64, POINTER, Function, Value
from voxloom.engine.codegen.layout import Call, Kernel, Layout, starts
from voxloom.engine.graph.builder import constant_values
from voxloom.engine.graph.formula import Term
from voxloom.engine.graph.nodes import Map


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors, by perfect shuffles.

    Each four rows are first turned within blocks of four lanes, where shuffles are cheap on every
    CPU. Then whole blocks change places.
    """
    n = len(rows)
    block = min(n, 4)
    fours = [_shuffled(rows[first : first + block], 1) for first in range(0, n, block)]
    columns = [_shuffled(list(each), block) for each in zip(*fours, strict=True)]
    return [vector for each in zip(*columns, strict=True) for vector in each]


def _shuffled(rows: list[Value], size: int) -> list[Value]:
    """Transpose each square of as many pieces as there are rows, a piece being `size` lanes."""
    n, half = len(rows), len(rows) // 2
    for _ in range(n.bit_length() - 1):
        lanes = np.arange(2 * rows[0].type.lanes).reshape(2, -1, 2, half, size)
        zips = lanes.transpose(2, 1, 3, 0, 4).reshape(2, -1).tolist()
        rows = [rows[i].shuffle(rows[i + half], each) for i in range(half) for each in zips]
    return rows


def turn(f: Function) -> None:
    """A record is a square: the offsets of its rows, and of where its columns go."""
    scratch, arguments, _ = f.parameters
    width = f.target.width
    squares, length = arguments.fields(POINTER, I64)
    with f.records(squares, length, 8 * width) as square:
        places = [scratch.at(offset) for offset in square.fields(*[I32] * 2 * width)]
        rows = [place.load(I32.times(width)) for place in places[:width]]
        for place, column in zip(places[width:], transposed(rows), strict=True):
            place.store(column)


def lower(layout: Layout, number: int, node: Map) -> Call | None:
    """None unless squares cover the copy. They may overlap."""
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
    squares = np.concatenate(
        [run[starts(len(run), width)[:, None] + np.arange(width)] for run in runs]
    )
    records = np.hstack([columns[squares[:, 0]], layout.start(number) + squares * 4 * width])
    table = layout.table(records, np.int32)
    return Call(Kernel(turn, ()), (table, table.nbytes))
