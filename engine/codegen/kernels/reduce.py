"""Reductions. Each runs from left to right, so that one stream gets the same bits as many."""

import numpy as np

from voxloom.engine.codegen.ir import F32, I32, I64, POINTER, Function, Variable
from voxloom.engine.codegen.layout import Call, Kernel, Layout
from voxloom.engine.codegen.maths import OPERATORS
from voxloom.engine.graph.nodes import Reduce


def reduce(f: Function, lanes: int, op: str) -> None:
    scratch, arguments, _ = f.parameters
    vector = F32.times(lanes)
    offsets, rows, row_size, start = arguments.fields(POINTER, I64, I64, I64)
    with f.loop(0, rows) as r:
        row = offsets.at(r * row_size)
        total = Variable(scratch.at(row.load(I32)).load(vector))
        with f.records(row.at(4), row_size - 4, 4) as offset:
            total.value = OPERATORS[op](total.value, scratch.at(offset.load(I32)).load(vector))
        scratch.at(start + r * vector.size).store(total.value)


def lower(layout: Layout, number: int, node: Reduce) -> Call:
    addresses, lanes = layout.address(node.inputs[0]), layout.lanes
    across = layout.target.lanes
    if lanes == 1 and not node.size % across:
        vectors = addresses.reshape(-1, across, addresses.shape[1])
        if (np.diff(vectors, axis=1) == 4).all():  # rows lie side by side, as a group's frames do
            addresses, lanes = vectors[:, 0], across
    offsets = layout.table(addresses, np.int32)
    arguments = offsets, len(offsets), offsets[0].nbytes, layout.start(number)
    return Call(Kernel(reduce, (lanes, node.op)), arguments)
