"""Fusion: values that are used once stay in registers.

A chain of element-wise nodes becomes one formula, and an activation joins its affine if nothing
else needs the raw sums. Operations keep their order, so no result changes by a bit.
"""

from dataclasses import replace

import numpy as np

from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.cells import Cells, CellTable, cells_of, element_of, sources
from voxloom.engine.graph.formula import FLOAT, Term
from voxloom.engine.graph.nodes import Affine, Graph, Map, Node
from voxloom.engine.passes.rewrite import only_source, readers, rewrite

_LONGEST = 48  # terms in a formula; more would spill registers and slow the compiler


def fuse(graph: Graph) -> Graph:
    uses = CellTable(graph.sizes, np.int32)
    seen = set()
    for reader, cells in graph.reads():
        if (reader, key := cells.tobytes()) not in seen:  # `x * x` is one use of x
            seen.add((reader, key))
            uses.count(cells)
    read_by = readers(graph)
    inner = _inner_values(graph, read_by)
    used_once: dict[int | None, Map] = {}  # by their numbers in the new graph
    read_by_one: dict[int | None, Affine] = {}

    def visit(b: Builder, number: int, node: Node) -> Cells:
        if isinstance(node, Map):
            x = node.inputs[0]
            affine = read_by_one.get(only_source(x))
            node = _with_producers(node, used_once)
            if affine and len(node.inputs) == 1 and _fits(affine, node):
                return add(b, number, _activated(affine, node))[element_of(x)]
        return add(b, number, node)

    def add(b: Builder, number: int, node: Node) -> Cells:
        cells = b.add(node)
        new = len(b.nodes) - 1
        added = b.nodes[new]
        if isinstance(added, Map) and (number in inner or uses.of(number).max() <= 1):
            used_once[new] = added
        elif isinstance(added, Affine) and len(read_by[number]) == 1:
            read_by_one[new] = added
        return cells

    return rewrite(graph, visit)


def _inner_values(graph: Graph, read_by: list[set[int]]) -> set[int]:
    """The formulas whose readers all take them in order, and all end up in one formula."""
    ends: dict[int, int] = {}  # the last formula of each

    def in_order(reader: Node, number: int) -> bool:
        own = cells_of(number, graph.nodes[number].size)
        return all(np.array_equal(x, own) or number not in sources(x) for x in reader.inputs)

    for number, node in reversed(list(enumerate(graph.nodes))):
        if isinstance(node, Map):
            end, *others = {ends.get(reader) for reader in read_by[number]} or {None}
            readers = (graph.nodes[reader] for reader in read_by[number])
            inner = end and not others and all(in_order(reader, number) for reader in readers)
            ends[number] = end if end and inner else number
    return {number for number, end in ends.items() if end != number}


class _Composer:
    """Writes one formula out of several, with no input or term twice."""

    def __init__(self) -> None:
        self.terms: list[Term] = []
        self.inputs: list[Cells] = []
        self._lines: dict[object, int] = {}

    def term(self, term: Term) -> int:
        key = (term, np.signbit(term.value))  # 0.0 == -0.0
        if key not in self._lines:
            self._lines[key] = len(self.terms)
            self.terms.append(term)
        return self._lines[key]

    def input(self, cells: Cells, dtype: str) -> int:
        key = cells.tobytes()
        if key not in self._lines:
            self._lines[key] = self.term(Term("input", dtype, value=len(self.inputs)))
            self.inputs.append(cells)
        return self._lines[key]

    def formula(self, formula: tuple[Term, ...], inputs: list[int]) -> int:
        """Copy a formula whose inputs are these lines. Returns the line of its result."""
        lines: list[int] = []
        for term in formula:
            if term.op == "input":
                lines.append(inputs[int(term.value)])
            else:
                lines.append(self.term(term._replace(args=tuple(lines[i] for i in term.args))))
        return lines[-1]


def _input_types(node: Map) -> list[str]:
    types = {int(term.value): term.dtype for term in node.formula if term.op == "input"}
    return [types.get(position, FLOAT) for position in range(len(node.inputs))]


def _with_producers(node: Map, producers: dict[int | None, Map]) -> Map:
    composer = _Composer()
    operands = []
    for cells, dtype in zip(node.inputs, _input_types(node), strict=True):
        producer = producers.get(only_source(cells))
        if producer and len(composer.terms) + len(producer.formula) + len(node.formula) <= _LONGEST:
            inputs = zip(producer.inputs, _input_types(producer), strict=True)
            lines = [composer.input(x[element_of(cells)], kind) for x, kind in inputs]
            operands.append(composer.formula(producer.formula, lines))
        else:
            operands.append(composer.input(cells, dtype))
    last = composer.formula(node.formula, operands)
    return replace(node, inputs=tuple(composer.inputs), formula=tuple(composer.terms[: last + 1]))


def _fits(affine: Affine, activation: Map) -> bool:
    length = len(affine.activation or ()) + len(activation.formula)
    return activation.dtype == FLOAT and length <= _LONGEST // 4  # a tile has many copies of it


def _activated(affine: Affine, activation: Map) -> Affine:
    composer = _Composer()
    line = composer.term(Term("input", FLOAT))
    if affine.activation:
        line = composer.formula(affine.activation, [line])
    last = composer.formula(activation.formula, [line])
    return replace(affine, activation=tuple(composer.terms[: last + 1]))
