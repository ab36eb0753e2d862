"""This kernel computes element-wise nodes, and writes those constants that scratch must hold.

One record of the table describes one vector of results, and has a field for each operand.
"""

import math
from dataclasses import replace
from enum import Enum, auto
from itertools import accumulate

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import F32, I32, I64, POINTER, Value, Variable
from voxloom.engine.codegen.kernels import transpose
from voxloom.engine.codegen.layout import StepLayout
from voxloom.engine.codegen.maths import compute
from voxloom.engine.graph.builder import constant_values
from voxloom.engine.graph.cells import ZERO, Array, Cells, cells_of
from voxloom.engine.graph.formula import Formula, Term
from voxloom.engine.graph.nodes import Constant, Map

# These functions are long chains of dependent instructions, so several vectors go side by side.
_SLOW, _IN_FLIGHT = {"exp", "log", "tanh", "sigmoid", "softplus", "erf", "piecewise"}, 4
_MANY = 16  # turns of a loop, which are worth a second one for the rest


class Addressing(Enum):
    """An operand's addressing mode says what its field holds."""

    VECTOR = auto()  # the offset of a whole vector
    SPLAT = auto()  # the offset of one value for all lanes
    GATHER = auto()  # an offset for each lane
    NUMBER = auto()  # one constant for all lanes
    NUMBERS = auto()  # a constant for each lane

    def size(self, lanes: int) -> int:
        return 4 * lanes if self in (Addressing.GATHER, Addressing.NUMBERS) else 4

    def read(self, f: KernelFunction, field: Value, lanes: int) -> Value:
        match self:
            case Addressing.VECTOR:
                return f.scratch.at(field.load(I32)).load(F32.times(lanes))
            case Addressing.SPLAT:
                return f.scratch.at(field.load(I32)).load(F32).splat(lanes)
            case Addressing.GATHER:
                return f.scratch.pick(field, F32.times(lanes))
            case Addressing.NUMBER:
                return field.load(F32).splat(lanes)
            case Addressing.NUMBERS:
                return field.load(F32.times(lanes))


def apply(
    f: KernelFunction,
    lanes: int,
    counts: tuple[int, ...],
    modes: tuple[Addressing, ...],
    formula: Formula,
) -> None:
    """Apply the formula to each count of records at a time, as one long vector, while it can."""
    records, length, start = f.arguments.fields(POINTER, I64, I64)
    *places, size = accumulate((mode.size(lanes) for mode in modes), initial=0)
    destination, done = Variable(f.scratch.at(start)), f.variable(0)
    for count in counts:
        with f.loop(done.value, length - size * (count - 1), size * count) as offset:
            record, done.value = records.at(offset), offset + size * count
            values = [
                _chained([mode.read(f, record.at(i * size + at), lanes) for i in range(count)])
                for mode, at in zip(modes, places, strict=True)
            ]
            result = compute(formula, values)
            destination.value.store(result)
            destination.value = destination.value.at(result.type.size)


def _chained(vectors: list[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    low, high = _chained(vectors[: len(vectors) // 2]), _chained(vectors[len(vectors) // 2 :])
    return low.shuffle(high, range(2 * low.type.lanes))


def lower(layout: StepLayout, number: int, node: Map | Constant) -> KernelCall:
    if number in layout.plan.places:
        order = np.argsort(layout.plan.places[number])
        node = replace(node, inputs=tuple(cells[order] for cells in node.inputs))
    # Separate streams have their elements across the lanes.
    across = 1 if layout.lanes > 1 else layout.target.width
    if isinstance(node, Constant):  # in whole vectors, so that the constant zero is a vector too
        node = Map(inputs=(cells_of(number, node.size),), formula=(Term("input", node.dtype),))
    elif across > 1 and (call := transpose.lower(layout, number, node)):
        return call
    else:
        across = min(across, 2 ** (node.size - 1).bit_length())
    modes, fields = zip(*(_operand(layout, cells, across) for cells in node.inputs), strict=True)
    records = layout.table(np.concatenate(fields, axis=1))
    lanes, width = layout.lanes * across, layout.target.width
    vectors = _IN_FLIGHT if any(term.op in _SLOW for term in node.formula) else 1
    together = max(vectors * width // max(lanes, width), 1)
    if len(records) < _MANY * together:
        together = math.gcd(len(records), together)
    counts = (together, 1) if len(records) % together else (together,)
    kernel = Kernel(apply, (lanes, counts, modes, node.formula))
    return KernelCall(kernel, (records, records.nbytes, layout.start(number)))


def _operand(layout: StepLayout, cells: Cells, across: int) -> tuple[Addressing, Array]:
    """Give the fastest mode that reads these cells `across` at a time, and each record's field."""

    def in_rows(values: Array) -> Array:
        return np.append(values, values[-1:].repeat(-len(values) % across)).reshape(-1, across)

    if (constants := constant_values(layout.graph.nodes, cells)) is not None:
        mode = Addressing.NUMBER if across == 1 else Addressing.NUMBERS
        return mode, in_rows(constants.view(np.int32))
    offsets = in_rows(layout.address(cells))
    first, zeros = offsets[:, :1], in_rows(cells == ZERO).all(axis=1, keepdims=True)
    if ((offsets == first + 4 * np.arange(across)) | zeros).ravel()[: len(cells)].all():
        return Addressing.VECTOR, first
    return (Addressing.SPLAT, first) if (offsets == first).all() else (Addressing.GATHER, offsets)
