"""The rules of a well-formed graph. Compiled code has no bounds checks: it relies on these."""

from collections import Counter

import numpy as np

from voxloom.engine import limits
from voxloom.engine.cells import Cells, element_of, node_of
from voxloom.engine.errors import ModelError
from voxloom.engine.formula import FLOAT, INT, REDUCERS, Formula, result_type
from voxloom.engine.graph import (
    DRAINED,
    STEPS,
    Affine,
    Constant,
    Graph,
    Input,
    Map,
    Memory,
    Node,
    Reduce,
)


def check(graph: Graph) -> None:
    """Raise ModelError, naming the node, unless the graph is safe to compile."""
    _check_whole(graph)
    sizes = np.array(graph.sizes)
    integer = np.array([node.dtype == INT for node in graph.nodes])

    def type_of(cells: Cells, reader: int) -> str:
        if not cells.size:
            return FLOAT
        nodes = node_of(cells)
        _require(0 <= nodes.min() <= nodes.max() < reader, "reads a value that comes later")
        _require((element_of(cells) < sizes[nodes]).all(), "reads past the end of a value")
        kinds = integer[nodes]
        _require(kinds.all() or not kinds.any(), "mixes types in one operand")
        return INT if kinds.any() else FLOAT

    end, where = len(graph.nodes), ""
    try:
        for number, node in enumerate(graph.nodes):
            where = f"node {node.layer or number!r}"
            _check_node(node, [type_of(cells, number) for cells in node.inputs])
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
    _require(sum(graph.sizes) <= limits.MAX_CELLS, "the graph is too large")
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
    for name, needed in (STEPS, graph.lookahead or graph.stride > 1), (DRAINED, graph.lookahead):
        counted = name in memories and memories[name].initial.shape == ()
        _require(counted or not needed, f"the graph's timing needs the memory {name!r}")


def _check_node(node: Node, types: list[str]) -> None:
    _require(node.dtype in (FLOAT, INT), f"has the unknown type {node.dtype!r}")
    if isinstance(node, Map):
        _require(node.inputs, "has no operand")
        _require(all(x.shape == (node.size,) for x in node.inputs), "has unequal operands")
        _check_formula(node.formula, types, node.dtype)
    elif isinstance(node, Constant | Memory):
        values = node.values if isinstance(node, Constant) else node.initial
        _require(values.dtype == node.dtype, "holds values of another type")
    else:
        _require({node.dtype, *types} == {FLOAT}, "takes and gives float32 only")

    if isinstance(node, Input):
        limits.check_size(node.shape)
    elif isinstance(node, Reduce):
        _require(node.op in REDUCERS, f"cannot reduce by {node.op!r}")
        _require(len(types) == 1 and node.inputs[0].ndim == 2, "needs one matrix")
        _require(node.inputs[0].size, "reduces nothing")
    elif isinstance(node, Affine):
        _require(len(types) == 1 and node.inputs[0].ndim == node.weights.ndim == 3, "needs 3 axes")
        groups, _, taps = node.inputs[0].shape
        _require(taps and node.weights.shape[::2] == (groups, taps), "has misshapen weights")
        _require(node.bias.shape == node.weights.shape[:2], "has a misshapen bias")
        _require(node.weights.dtype == node.bias.dtype == FLOAT, "needs float32 weights")
        if node.activation is not None:
            _check_formula(node.activation, [FLOAT], FLOAT)
    _require(node.size > 0, "is empty")


def _check_formula(formula: Formula, inputs: list[str], result: str) -> None:
    for line, term in enumerate(formula):
        _require(all(0 <= arg < line for arg in term.args), "has a formula out of order")
        if term.op == "input":
            _require(term.value in range(len(inputs)), "has a formula with an unknown input")
            dtype = inputs[int(term.value)]
        elif term.op == "number":
            whole = term.dtype == INT and abs(term.value) < 2**31
            dtype = INT if whole else FLOAT
        else:
            dtype = result_type(term.op, [formula[arg].dtype for arg in term.args])
        _require(term.dtype == dtype, "has a formula whose types do not match")
    _require(formula and formula[-1].dtype == result, "has a formula of another type")
