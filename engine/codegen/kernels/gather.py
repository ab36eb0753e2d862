"""This kernel picks rows by computed index: from constants, from scratch, or from a slot's record.

So a delay line with a moving tap costs only the rows that are read.
"""

import math

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import F32, I32, I64, Value
from voxloom.engine.codegen.kernels.transfer import ring_shift, wrapped
from voxloom.engine.codegen.layout import StepLayout
from voxloom.engine.graph.builder import constant_values
from voxloom.engine.graph.nodes import Gather
from voxloom.engine.structs import Struct

_ARGUMENTS = Struct("indices* table* count rows width result held*")
# A row lies `place` bytes into a span of the record. If it is in scratch, the span has no rows.
_HELD = Struct("offset rows row_size place")


def gather(f: KernelFunction, lanes: int, constant: bool, vector: int) -> None:
    """The table holds the values if they are `constant`, and otherwise their offsets.

    Rows in the record are read `vector` elements at a time. If that is 0, there are none.
    """
    indices, table, count, rows, width, start, held = f.arguments.record(_ARGUMENTS)

    def from_table(own: Value, row: Value, known: Value, result: Value) -> None:
        with f.loop(0, width) as j:
            entry = table.at((row * width + j) * 4)
            value = (entry if constant else own.at(entry.load(I32))).load(F32)
            result.put(j * lanes, known.select(value, math.nan))

    with f.loop(0, count) as i, f.loop(0, lanes) as lane:
        own = f.scratch.at(lane * 4)
        index = own.at(indices.item(i, I32)).load(F32)
        inside = (index >= 0) & (index < rows.convert("sitofp", F32))
        row = inside.select(index, 0).convert("fptosi", I64)
        known = row.convert("sitofp", F32).equals(index)
        result = own.at(start + i * width * (4 * lanes))
        span, stream = held.record(_HELD, row), f.batch.stream + lane
        for in_record in f.either(known & (span.rows > 0)) if vector else [False]:
            if not in_record:
                from_table(own, row, known, result)
                continue
            shift = ring_shift(f, stream, span.rows, span.row_size)
            place = span.offset + wrapped(span.place + shift, span.rows * span.row_size)
            source = f.record_of(stream).at(place)
            with f.loop(0, width, vector) as first:
                j = first.min(width - vector)
                result.at(j * (4 * lanes)).spread(source.item(j, F32.times(vector)), 4 * lanes)


def lower(layout: StepLayout, number: int, node: Gather) -> KernelCall:
    indices, rows = node.inputs
    values = constant_values(layout.graph.nodes, rows)
    table = layout.address(rows) if values is None else values.view(np.int32)
    held, vector = np.zeros(0), 0
    if operand := layout.records.operands.get(number):
        spans = [*((at, span.rows, 4 * span.width) for at, span in operand.spans), (0, 0, 0)]
        held = np.column_stack([np.array(spans)[operand.span[0]], 4 * operand.place[0]])
        vector = min(layout.target.width, 2 ** (rows.shape[1].bit_length() - 1))
    arguments = _ARGUMENTS.words(
        indices=layout.table(layout.address(indices)),
        table=layout.table(table),
        count=indices.size,
        rows=rows.shape[0],
        width=rows.shape[1],
        result=layout.start(number),
        held=layout.table(held, np.int64),
    )
    return KernelCall(Kernel(gather, (layout.lanes, values is not None, vector)), tuple(arguments))
