"""Copies that turn a matrix round, as a frame group's do: by shuffles, where others gather."""

import numpy as np

from voxloom.engine.codegen.ir import I32, I64, POINTER, Function, Value
from voxloom.engine.codegen.layout import Call, Kernel, Layout, starts
from voxloom.engine.graph.builder import constant_values
from voxloom.engine.graph.formula import Term
from voxloom.engine.graph.nodes import Map


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors: log2(n) perfect shuffles."""
    n, half = len(rows), len(rows) // 2
    zips = [[i // 2 + i % 2 * n + start for i in range(n)] for start in (0, half)]
    for _ in range(n.bit_length() - 1):
        rows = [rows[i].shuffle(rows[i + half], lanes) for i in range(half) for lanes in zips]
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
