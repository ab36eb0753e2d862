"""The rules of a well-formed graph. Compiled code has no bounds checks: it relies on these."""

import functools
from collections import Counter

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits, piecewise
from voxloom.engine.graph.cells import ZERO, Cells, element_of, node_of
from voxloom.engine.graph.formula import FLOAT, INT, REDUCERS, Formula, result_type
from voxloom.engine.graph.nodes import (
    DRAINED,
    STEPS,
    Affine,
    Constant,
    DynamicAffine,
    Gather,
    Graph,
    Host,
    Input,
    IntegerAffine,
    Map,
    Memory,
    Node,
    Product,
    Reduce,
)

_FLOAT_MAX = float(np.finfo(np.float32).max)
_LONGEST_FORMULA = 256


def check(graph: Graph) -> None:
    """Raise ModelError, naming the node, unless the graph is safe to compile."""
    _check_whole(graph)
    sizes = np.zeros(len(graph.nodes), np.int64)
    integer = np.array([node.dtype == INT for node in graph.nodes])

    def type_of(cells: Cells, reader: int) -> str:
        if not cells.size:
            return FLOAT
        first, last = node_of(int(cells.min())), node_of(largest := int(cells.max()))
        _require(0 <= first <= last < reader, "reads a value that comes later")
        if first == last and element_of(largest) < sizes[last]:  # most operands, and far quicker
            return graph.nodes[last].dtype
        read = node_of(cells)
        _require((element_of(cells) < sizes[read]).all(), "reads past the end of a value")
        kinds = integer[read[cells != ZERO]]  # zero has the same bits in both types
        _require(kinds.all() or not kinds.any(), "mixes types in one operand")
        return INT if kinds.any() else FLOAT

    end, where = len(graph.nodes), ""
    try:
        for number, node in enumerate(graph.nodes):
            where = f"node {node.layer or number!r}"
            _check_node(node, [type_of(cells, number) for cells in node.inputs])
            sizes[number] = min(node.size, limits.MAX_CELLS + 1)
        _require(sizes.sum() <= limits.MAX_CELLS, "makes the graph too large")
        for name, cells in graph.outputs.items():
            where = f"output {name!r}"
            _require(type_of(cells, end) == FLOAT, "is not float32")
        for name, memory in graph.memories.items():
            where = f"memory {name!r}"
            _require(name in graph.writes, "is never written")
            cells = graph.writes[name]
            _require(cells.shape == memory.initial.shape, "is written with another shape")
            _require(type_of(cells, end) == memory.dtype, "is written with another type")
    except (ModelError, TypeError) as error:
        raise ModelError(f"{where}: {error}") from None


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ModelError(fault)


def _check_whole(graph: Graph) -> None:
    first = graph.nodes[0] if graph.nodes else None
    zero = isinstance(first, Constant) and first.dtype == FLOAT and first.values.tolist() == [0]
    _require(zero, "the graph does not start with the constant zero")
    _require(len(graph.nodes) <= limits.MAX_NODES, "the graph has too many nodes")
    _require(graph.inputs, "the model has no input that changes from frame to frame")
    _require(graph.outputs, "the model has no output")
    names = Counter((type(n), n.name) for n in graph.nodes if isinstance(n, Input | Memory))
    for (_, name), count in names.items():
        _require(count == 1, f"the name {name!r} is used twice")
    memories = graph.memories
    _require(graph.writes.keys() <= memories.keys(), "a memory is written that does not exist")
    most = limits.MAX_LOOKAHEAD
    _require(
        0 <= graph.lookahead <= most and 1 <= graph.stride <= most,
        f"look-ahead {graph.lookahead} or stride {graph.stride} is past the limit of {most:,}",
    )
    _require(0 <= graph.tail <= most, f"a flush of {graph.tail} steps is not within 0 to {most:,}")
    timed, flushed = graph.lookahead or graph.stride > 1, graph.lookahead or graph.tail
    for name, dtype, needed in (STEPS, INT, timed), (DRAINED, FLOAT, flushed):
        found = memories.get(name)
        counts = (found.initial.shape, found.dtype) == ((), dtype) if found else not needed
        _require(counts, f"the graph's timing needs the memory {name!r} to be one {dtype}")


def _check_node(node: Node, types: list[str]) -> None:
    _require(node.dtype in (FLOAT, INT), f"has the unknown type {node.dtype!r}")
    if isinstance(node, Map):
        _require(0 < len(types) <= _LONGEST_FORMULA, "has no operand, or too many")
        _require(all(x.shape == (node.size,) for x in node.inputs), "has unequal operands")
        _check_formula(node.formula, tuple(types), node.dtype)
    elif isinstance(node, Constant | Memory):
        values = node.values if isinstance(node, Constant) else node.initial
        _require(values.dtype == node.dtype, "holds values of another type")
        _require(values.ndim == 1 or isinstance(node, Memory), "is not flat")
    elif isinstance(node, IntegerAffine):
        _require((node.dtype, types) == (FLOAT, [INT]), "takes packed integers and gives float32")
    else:
        _require({node.dtype, *types} == {FLOAT}, "takes and gives float32 only")

    if isinstance(node, Input | Constant | Memory):
        _require(not node.inputs, "takes no operand")
    if isinstance(node, Input):
        limits.check_size(node.shape)
    elif isinstance(node, Host):
        _require(node.inputs, "has no operand")
    elif isinstance(node, Reduce):
        _require(node.op in REDUCERS, f"cannot reduce by {node.op!r}")
        _require(len(types) == 1 and node.inputs[0].ndim == 2, "needs one matrix")
        _require(node.inputs[0].size, "reduces nothing")
    elif isinstance(node, Affine):
        _check_affine(node)
    elif isinstance(node, Product):
        _require([x.ndim for x in node.inputs] == [3, 3], "needs two operands of 3 axes")
        x, y = node.inputs
        _require(x.size and x.shape[::2] == y.shape[::2], "has operands that do not fit")
    elif isinstance(node, Gather):
        _require([x.ndim for x in node.inputs] == [1, 2], "needs indices and a matrix")
        _require(node.inputs[1].size, "has no row to pick")
    _require(node.size > 0, "is empty")


def _check_affine(node: Affine) -> None:
    weights = node.weights
    _require(len(node.inputs) == 1 and node.inputs[0].ndim == weights.ndim == 3, "needs 3 axes")
    groups, _, taps = node.inputs[0].shape
    if isinstance(node, IntegerAffine | DynamicAffine):
        quads = weights.dtype == np.int8 and weights.shape[2] == 4 * taps
        per_cell = 1 if isinstance(node, DynamicAffine) else 4 if quads else 2
        taps *= per_cell
        _require(node.scales.shape == weights.shape[:2], "has misshapen scales")
        if per_cell == 2:
            _require(weights.dtype in (np.int8, np.int16), "needs int8 or int16 weights")
            fits = np.abs(weights.astype(np.int32)).sum(axis=2).max(initial=0) <= limits.MAX_ROW_SUM
        else:
            _require(weights.dtype == np.int8, "needs int8 weights")
            fits = taps <= limits.MAX_BYTE_TAPS
        _require(fits, "has weights whose sums could overflow int32")
    else:
        _require(weights.dtype == FLOAT, "needs float32 weights")
    _require(taps and weights.shape[::2] == (groups, taps), "has misshapen weights")
    if node.across > 1:
        x = node.inputs[0].reshape(groups, -1, node.across, node.inputs[0].shape[2])
        runs = (np.diff(x, axis=2) == 1).all(axis=2) | (x == ZERO).all(axis=2)
        _require(runs.all(), "has rows that do not lie side by side")
    _require(node.bias.shape == weights.shape[:2], "has a misshapen bias")
    if node.activation is not None:
        _check_formula(node.activation, (FLOAT,), FLOAT)


@functools.lru_cache(1024)  # the same few formulas come again and again
def _check_formula(formula: Formula, inputs: tuple[str, ...], result: str) -> None:
    _require(len(formula) <= _LONGEST_FORMULA, "has a formula that is too long")
    for line, term in enumerate(formula):
        _require(all(0 <= arg < line for arg in term.args), "has a formula out of order")
        tabled = term.op == "piecewise"
        _require(piecewise.is_table(term.table) if tabled else not term.table, "has a bad table")
        if term.op == "input":
            _require(term.value in range(len(inputs)), "has a formula with an unknown input")
            dtype = inputs[int(term.value)]
        elif term.op == "number":
            whole = term.dtype == INT and abs(term.value) < 2**31
            dtype = INT if whole else FLOAT
            _require(not _FLOAT_MAX < abs(term.value) < np.inf, "has a number past float32")
        else:
            dtype = result_type(term.op, [formula[arg].dtype for arg in term.args])
        _require(term.dtype == dtype, "has a formula whose types do not match")
    _require(formula and formula[-1].dtype == result, "has a formula of another type")
