"""The memory planner decides where in scratch each node's result lives while a step runs.

Views need no plan, since they are only cells. Inputs and memories are copied in when their node
runs, and outputs and memories are copied out after the last node. So a memory's new value can
never overwrite the old one while that is still needed. `records` says which parts are copied.
"""

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxloom.engine.codegen.records import RecordPlan
from voxloom.engine.graph.cells import Cells, cells_of, element_of, node_of, sources
from voxloom.engine.graph.nodes import Constant, Gather, Graph, Map, Node


class ScratchBuffer(NamedTuple):
    offset: int  # bytes, for one stream
    size: int
    last_use: int  # it is live from its own node to this one
    replaces: int | None  # the node whose buffer it overwrites in place


@dataclass(frozen=True)
class ScratchPlan:
    buffers: dict[int, ScratchBuffer]  # by node; a constant that kernels read from a table has none
    size: int
    _offsets: Cells
    _places: dict[int, Cells]  # of each element, in the memories that are not loaded as they are

    def address(self, cells: Cells) -> Cells:
        """Give the byte offset of each cell, for one stream."""
        nodes, places = node_of(cells), np.asarray(element_of(cells))
        for number in self._places.keys() & sources(cells) if self._places else ():
            own = nodes == number
            places[own] = self._places[number][places[own]]
        return np.asarray(self._offsets[nodes] + 4 * places)


def plan(records: RecordPlan, alignment: int = 1) -> ScratchPlan:
    """Place the buffers, each on a multiple of `alignment` bytes and padded to one."""
    graph, places = records.graph, {}
    nodes, sizes = graph.nodes, graph.sizes
    for number, cells in records.loaded.items():
        if not np.array_equal(cells, cells_of(number, sizes[number])):
            places[number], sizes[number] = np.zeros(sizes[number], np.int64), len(cells)
            places[number][element_of(cells)] = np.arange(len(cells))
    read_by: list[set[int]] = [set() for _ in nodes]
    for reader, cells in graph.reads():
        found = sources(cells)
        tabled = reader < len(nodes) and _takes_table(nodes[reader], cells)
        if not (tabled and all(isinstance(nodes[source], Constant) for source in found)):
            for source in found:
                read_by[source].add(reader)

    offsets = np.zeros(len(nodes), np.int64)
    buffers: dict[int, ScratchBuffer] = {}
    dying: dict[int, list[int]] = {}
    heap = _Heap()
    for number, node in enumerate(nodes):
        if isinstance(node, Constant) and not read_by[number]:
            continue
        size = math.ceil(4 * sizes[number] / alignment) * alignment
        private = [n for n in dying.get(number, []) if read_by[n] == {number} and n not in places]
        replaces = next((n for n in private if _can_overwrite(graph, number, n)), None)
        offsets[number] = heap.take(size) if replaces is None else buffers[replaces].offset
        last_use = max(read_by[number], default=number)
        buffers[number] = ScratchBuffer(int(offsets[number]), size, last_use, replaces)
        dying.setdefault(last_use, []).append(number)
        for dead in dying.pop(number, []):
            if dead != replaces and buffers[dead].size:
                heap.give_back(buffers[dead].offset, buffers[dead].size)
    return ScratchPlan(buffers, heap.size, offsets, places)


def _takes_table(node: Node, cells: Cells) -> bool:
    """Say whether the node's kernel keeps these cells in a table, if they are constants."""
    return isinstance(node, Map) or (isinstance(node, Gather) and cells is node.inputs[1])


def _can_overwrite(graph: Graph, number: int, source: int) -> bool:
    """Say whether a node reads element i of `source` only to make its own element i."""
    node, old = graph.nodes[number], graph.nodes[source]
    if not isinstance(node, Map) or (node.size, node.dtype) != (old.size, old.dtype):
        return False
    in_order = cells_of(source, old.size)
    return all(((x == in_order) | (node_of(x) != source)).all() for x in node.inputs)


class _Heap:
    """This allocator takes the hole that fits best, and joins holes that touch."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # start and end, in order

    def take(self, size: int) -> int:
        if not size:
            return 0
        fitting = [(end - start, start, end) for start, end in self._holes if end - start >= size]
        if fitting:
            _, start, end = min(fitting)
            self._holes.remove((start, end))
            if start + size < end:
                bisect.insort(self._holes, (start + size, end))
            return start
        at_top = self._holes and self._holes[-1][1] == self.size
        start = self._holes.pop()[0] if at_top else self.size
        self.size = start + size
        return start

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        place = bisect.bisect(self._holes, (start, end))
        if place < len(self._holes) and self._holes[place][0] == end:
            end = self._holes.pop(place)[1]
        if place and self._holes[place - 1][1] == start:
            place -= 1
            start = self._holes.pop(place)[0]
        self._holes.insert(place, (start, end))
