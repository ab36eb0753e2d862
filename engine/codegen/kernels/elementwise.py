"""Element-wise nodes, and constants that must be written to scratch memory.

One record of the table describes one vector of results, and has a field for each operand.
"""

import math
from enum import Enum, auto
from itertools import accumulate

import numpy as np

from voxloom.engine.codegen.ir import F32, I32, I64, POINTER, Function, Value, Variable
from voxloom.engine.codegen.kernels import transpose
from voxloom.engine.codegen.layout import Call, Kernel, Layout
from voxloom.engine.codegen.maths import compute
from voxloom.engine.graph.builder import constant_values
from voxloom.engine.graph.cells import ZERO, Array, Cells, cells_of
from voxloom.engine.graph.formula import Formula, Term
from voxloom.engine.graph.nodes import Constant, Map

# Each step of these waits for the one before, so several vectors go through them side by side.
_SLOW, _IN_FLIGHT = {"exp", "log", "tanh", "sigmoid", "erf"}, 4


class Access(Enum):
    """What an operand's field holds."""

    VECTOR = auto()  # the offset of a whole vector
    SPLAT = auto()  # the offset of one value for all lanes
    GATHER = auto()  # an offset for each lane
    NUMBER = auto()  # one constant for all lanes
    NUMBERS = auto()  # a constant for each lane

    def size(self, lanes: int) -> int:
        return 4 * lanes if self in (Access.GATHER, Access.NUMBERS) else 4

    def read(self, scratch: Value, field: Value, lanes: int) -> Value:
        match self:
            case Access.VECTOR:
                return scratch.at(field.load(I32)).load(F32.times(lanes))
            case Access.SPLAT:
                return scratch.at(field.load(I32)).load(F32).splat(lanes)
            case Access.GATHER:
                return scratch.pick(field, F32.times(lanes))
            case Access.NUMBER:
                return field.load(F32).splat(lanes)
            case Access.NUMBERS:
                return field.load(F32.times(lanes))


def apply(
    f: Function, lanes: int, together: int, operands: tuple[Access, ...], formula: Formula
) -> None:
    """So many records go `together`, as one long vector."""
    scratch, arguments, _ = f.parameters
    records, length, start = arguments.fields(POINTER, I64, I64)
    *places, size = accumulate((access.size(lanes) for access in operands), initial=0)
    destination = Variable(scratch.at(start))
    with f.records(records, length, size * together) as record:
        values = [
            _chained(
                [access.read(scratch, record.at(i * size + at), lanes) for i in range(together)]
            )
            for access, at in zip(operands, places, strict=True)
        ]
        result = compute(formula, values)
        destination.value.store(result)
        destination.value = destination.value.at(result.type.size)


def _chained(vectors: list[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    low, high = _chained(vectors[: len(vectors) // 2]), _chained(vectors[len(vectors) // 2 :])
    return low.shuffle(high, range(2 * low.type.lanes))


def lower(layout: Layout, number: int, node: Map | Constant) -> Call:
    # Streams that lie apart have their elements across the lanes.
    across = 1 if layout.lanes > 1 else layout.target.width
    if isinstance(node, Constant):  # in whole vectors, so that the constant zero is a vector too
        node = Map(inputs=(cells_of(number, node.size),), formula=(Term("input", node.dtype),))
    elif across > 1 and (call := transpose.lower(layout, number, node)):
        return call
    else:
        across = min(across, 1 << (node.size - 1).bit_length())
    accesses, fields = zip(*(_operand(layout, cells, across) for cells in node.inputs), strict=True)
    records = layout.table(np.concatenate(fields, axis=1), np.int32)
    lanes, width = layout.lanes * across, layout.target.width
    vectors = _IN_FLIGHT if any(term.op in _SLOW for term in node.formula) else 1
    together = math.gcd(len(records), max(vectors * width // max(lanes, width), 1))
    kernel = Kernel(apply, (lanes, together, accesses, node.formula))
    return Call(kernel, (records, records.nbytes, layout.start(number)))


def _operand(layout: Layout, cells: Cells, across: int) -> tuple[Access, Array]:
    """The cheapest way to read these cells, `across` at a time, and the field of each record."""

    def in_rows(values: Array) -> Array:
        last_again = np.minimum(np.arange(len(values) + -len(values) % across), len(values) - 1)
        return values[last_again].reshape(-1, across)

    constants = constant_values(layout.graph.nodes, cells)
    if constants is not None:
        return Access.NUMBER if across == 1 else Access.NUMBERS, in_rows(constants.view(np.int32))
    offsets, zeros = (
        in_rows(layout.address(cells)),
        in_rows(cells == ZERO).all(axis=1, keepdims=True),
    )
    first = offsets[:, :1]
    if ((offsets == first + 4 * np.arange(across)) | zeros).ravel()[: len(cells)].all():
        return Access.VECTOR, first
    return (Access.SPLAT, first) if (offsets == first).all() else (Access.GATHER, offsets)
