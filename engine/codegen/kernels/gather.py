"""This kernel picks rows by computed index, from constants or from values in scratch."""

import math

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import F32, I32, I64, POINTER
from voxloom.engine.codegen.layout import StepLayout
from voxloom.engine.graph.builder import constant_values
from voxloom.engine.graph.nodes import Gather


def gather(f: KernelFunction, lanes: int, constant: bool) -> None:
    """The table holds the values if they are `constant`, and otherwise their offsets."""
    indices, table, count, rows, width, start = f.arguments.fields(POINTER, POINTER, *[I64] * 4)
    with f.loop(0, count) as i, f.loop(0, 4 * lanes, 4) as lane:
        own = f.scratch.at(lane)
        index = own.at(indices.item(i, I32)).load(F32)
        inside = (index >= 0) & (index < rows.convert("sitofp", F32))
        row = inside.select(index, 0).convert("fptosi", I64)
        known = row.convert("sitofp", F32).equals(index)
        with f.loop(0, width) as j:
            entry = table.at((row * width + j) * 4)
            value = (entry if constant else own.at(entry.load(I32))).load(F32)
            own.at(start + (i * width + j) * (4 * lanes)).store(known.select(value, math.nan))


def lower(layout: StepLayout, number: int, node: Gather) -> KernelCall:
    indices, rows = node.inputs
    values = constant_values(layout.graph.nodes, rows)
    table = layout.address(rows) if values is None else values.view(np.int32)
    tables = layout.table(layout.address(indices)), layout.table(table)
    kernel = Kernel(gather, (layout.lanes, values is not None))
    return KernelCall(kernel, (*tables, indices.size, *rows.shape, layout.start(number)))
