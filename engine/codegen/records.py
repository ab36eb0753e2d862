"""This plans which parts of a slot's record a step copies in and out, and which it leaves.

Nothing is copied in unless a node reads it, and nothing is copied out that is already in its place.
A product or a gather reads rows from the record itself. So a cache is only read, and gets one new
row.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voxloom.engine.backend import offsets
from voxloom.engine.graph.cells import (
    Array,
    Cells,
    CellTable,
    cells_of,
    element_of,
    node_of,
    sources,
)
from voxloom.engine.graph.nodes import Gather, Graph, Memory, Product
from voxloom.engine.graph.rings import Rings, RingSpan
from voxloom.engine.passes.chaining import Section, sections

_BLOCK = 16  # elements that are copied or left together


class SpanCopies(NamedTuple):
    """These are the stretches of one span that are copied. None crosses the end of a row."""

    offset: int  # of the span in the record, in bytes
    span: RingSpan
    starts: Array  # in elements, from the start of the span
    lengths: Array
    cells: Cells  # in order: the memory's own for a load, and the new values for a store


class RowOperand(NamedTuple):
    """A product reads its second operand as rows, along the axis on which most are contiguous.

    A gather's rows are given, and make one group.
    """

    along_taps: bool  # a row is one output's taps; otherwise it is one tap's outputs
    rows: Cells  # (groups, rows, length)
    spans: list[tuple[int, RingSpan]]  # each with its offset in the record
    span: Array  # (groups, rows): the one that holds the row, or -1 if the row is in scratch
    place: Array  # (groups, rows): in elements, from the start of that span


class RecordPlan:
    """This is the plan for a graph that takes `steps` steps at once, as a frame group does."""

    def __init__(
        self, graph: Graph, rings: Mapping[str, Rings], steps: int, chained: bool = False
    ) -> None:
        self.steps, self.chained = steps, chained
        self.has_rings = any(span.rows > 1 for own in rings.values() for span in own.spans)
        memories = {n: node for n, node in enumerate(graph.nodes) if isinstance(node, Memory)}
        whole = Section(list(range(len(graph.nodes))), list(memories))
        self.sections = sections(graph) if chained else [whole]
        starts = offsets(graph)[0]
        self._spans: dict[int, list[tuple[int, RingSpan]]] = {}
        self._places: dict[int, Array] = {}  # of each element, where that is not its number
        self.stores: dict[int, list[SpanCopies]] = {}
        for number, node in memories.items():
            own, written = rings.get(node.name), graph.writes[node.name].ravel()
            spans = own.spans if own else [RingSpan(0, 1, node.size)]
            self._spans[number] = [(starts[node.name] + 4 * span.start, span) for span in spans]
            cells = cells_of(number, node.size)
            if own:
                self._places[number] = np.argsort(own.order, kind="stable")
                cells, written = cells[own.order], written[own.after(steps)]
            self.stores[number] = self._copies(number, written != cells, written)
        changed = {node.name: _joined(self.stores[number]) for number, node in memories.items()}
        self.graph = replace(graph, writes=changed)
        self.operands = {
            number: self._operand(node)
            for number, node in enumerate(graph.nodes)
            if isinstance(node, Product)
            or (isinstance(node, Gather) and memories.keys() & set(sources(node.inputs[1])))
        }

        read = CellTable(graph.sizes, np.bool_)
        for reader, cells in self.graph.reads():
            if reader in self.operands and cells is graph.nodes[reader].inputs[1]:
                operand = self.operands[reader]
                cells = np.append(operand.rows[operand.span < 0], graph.nodes[reader].inputs[0])
            read[cells] = True
        self.loads: dict[int, list[SpanCopies]] = {}
        for number, node in memories.items():
            order = rings[node.name].order if node.name in rings else slice(None)
            cells = cells_of(number, node.size)[order]
            self.loads[number] = self._copies(number, read[cells], cells)

    @property
    def loaded(self) -> dict[int, Cells]:
        """Give the cells of each memory that scratch holds, in their order there."""
        return {number: _joined(copies) for number, copies in self.loads.items()}

    def _copies(self, number: int, wanted: Array, cells: Cells) -> list[SpanCopies]:
        """List the copies that cover what is `wanted`. Both arrays are in the record's order."""
        found = []
        for offset, span in self._spans[number]:
            own, firsts = slice(span.start, span.end), np.arange(0, span.width, _BLOCK)
            blocks = np.logical_or.reduceat(wanted[own].reshape(span.rows, -1), firsts, axis=1)
            rows, edges = np.nonzero(np.diff(blocks, axis=1, prepend=False, append=False))
            edges = rows * span.width + np.minimum(edges * _BLOCK, span.width)
            if len(edges):
                taken = blocks.repeat(_BLOCK, axis=1)[:, : span.width].ravel()
                starts, lengths = edges[::2], np.diff(edges)[::2]
                found.append(SpanCopies(offset, span, starts, lengths, cells[own][taken]))
        return found

    def _operand(self, node: Product | Gather) -> RowOperand:
        y = node.inputs[1].reshape(-1, *node.inputs[1].shape[-2:])
        places, spans = y.copy(), list[tuple[int, RingSpan]]()
        numbers = sorted(self._spans.keys() & set(sources(y)))
        for number in self._places.keys() & numbers:
            own = node_of(y) == number
            places[own] = cells_of(number, 1) + self._places[number][element_of(y[own])]
        by_taps, by_outputs = ((np.diff(places, axis=axis) == 1).all(axis) for axis in (2, 1))
        along_taps = isinstance(node, Gather) or bool(by_taps.mean() > by_outputs.mean())
        rows, places = (y, places) if along_taps else (y.swapaxes(1, 2), places.swapaxes(1, 2))
        whole, firsts = by_taps if along_taps else by_outputs, places[..., 0]
        which, place = np.full(firsts.shape, -1), np.zeros(firsts.shape, np.int64)
        for number in numbers:
            for offset, span in self._spans[number]:
                at = firsts - cells_of(number, 1) - span.start
                inside = whole & (at >= 0) & (at < span.end - span.start)
                inside &= at % span.width + rows.shape[2] <= span.width
                if inside.any():
                    which[inside], place[inside] = len(spans), at[inside]
                    spans.append((offset, span))
        return RowOperand(along_taps, rows, spans, which, place)


def _joined(copies: list[SpanCopies]) -> Cells:
    return np.concatenate([np.zeros(0, np.int64), *(each.cells for each in copies)])
