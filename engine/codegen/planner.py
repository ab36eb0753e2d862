"""The memory planner decides where in scratch each node's result lives while a step runs.

Views need no plan, since they are only cells. Inputs and memories are copied in when their node
runs. Memories are copied out at the end of their section, and outputs at the end of the last. So a
memory's new value can never overwrite the old one while that is still needed. `records` says which
parts are copied.
"""

import bisect
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxloom.engine.codegen.records import RecordPlan
from voxloom.engine.graph.cells import Cells, cells_of, element_of, node_of, sources
from voxloom.engine.graph.nodes import Constant, Gather, Graph, Map, Node
from voxloom.engine.passes.channels import is_depthwise, side_by_side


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
    places: dict[int, Cells]  # of each element, in the nodes that do not lie in their own order

    def address(self, cells: Cells) -> Cells:
        """Give the byte offset of each cell, for one stream."""
        return np.asarray(
            self._offsets[node_of(cells)] + 4 * element_of(_placed(cells, self.places))
        )


def plan(records: RecordPlan, alignment: int = 1, by_channel: bool = False) -> ScratchPlan:
    """Place the buffers, each on a multiple of `alignment` bytes and padded to one."""
    graph, places = records.graph, {}
    nodes, sizes = graph.nodes, graph.sizes
    for number, cells in records.loaded.items():
        if not np.array_equal(cells, cells_of(number, sizes[number])):
            places[number], sizes[number] = np.zeros(sizes[number], np.int64), len(cells)
            places[number][element_of(cells)] = np.arange(len(cells))
    if by_channel:
        _keep_channels_last(graph, places)

    # A task is a node, or the stores of a section. Those are numbered on from the nodes.
    stores = dict(enumerate(records.sections, len(nodes)))
    tasks = [task for store, section in stores.items() for task in (*section.nodes, store)]
    times = {task: time for time, task in enumerate(tasks)}
    reads = [(reader, cells) for reader, node in enumerate(nodes) for cells in node.inputs]
    reads += [(tasks[-1], cells) for cells in graph.outputs.values()]
    for store, section in stores.items():
        reads += [(store, x.cells) for number in section.memories for x in records.stores[number]]
    read_by: list[set[int]] = [set() for _ in nodes]
    for reader, cells in reads:
        found = sources(cells)
        tabled = reader < len(nodes) and _takes_table(nodes[reader], cells)
        if not (tabled and all(isinstance(nodes[source], Constant) for source in found)):
            for source in found:
                read_by[source].add(reader)

    offsets = np.zeros(len(nodes), np.int64)
    buffers: dict[int, ScratchBuffer] = {}
    dying: dict[int, list[int]] = {}
    heap = _Heap()
    for task in tasks:
        replaces = None
        if task not in stores and (read_by[task] or not isinstance(nodes[task], Constant)):
            size = math.ceil(4 * sizes[task] / alignment) * alignment
            private = [n for n in dying.get(task, []) if read_by[n] == {task}]
            in_order = [n for n in private if n not in places and task not in places]
            replaces = next((n for n in in_order if _can_overwrite(graph, task, n)), None)
            offsets[task] = heap.take(size) if replaces is None else buffers[replaces].offset
            last_use = max(read_by[task], key=times.__getitem__, default=task)
            buffers[task] = ScratchBuffer(int(offsets[task]), size, last_use, replaces)
            dying.setdefault(last_use, []).append(task)
        for dead in dying.pop(task, []):
            if dead != replaces and buffers[dead].size:
                heap.give_back(buffers[dead].offset, buffers[dead].size)
    return ScratchPlan(buffers, heap.size, offsets, places)


def _placed(cells: Cells, places: dict[int, Cells]) -> Cells:
    """Give the cells with each element's place in its buffer instead of its number."""
    for number in places.keys() & sources(cells) if places else ():
        own, cells = node_of(cells) == number, cells.copy()
        cells[own] = cells_of(number, 1) + places[number][element_of(cells[own])]
    return cells


def _keep_channels_last(graph: Graph, places: dict[int, Cells]) -> None:
    """Lay a depthwise convolution's result out as its input is, and so the formulas that follow."""
    turned: set[int] = set()
    for number, node in enumerate(graph.nodes):
        if is_depthwise(node) and side_by_side(_placed(node.inputs[0], places)).all():
            places[number] = np.arange(node.size).reshape(-1, len(node.inputs[0])).T.ravel()
            turned.add(number)
        elif isinstance(node, Map) and turned:
            leads = (cells for cells in node.inputs if turned.issuperset(sources(cells)))
            if (lead := next(leads, None)) is not None:
                places[number] = np.argsort(np.argsort(_placed(lead, places), kind="stable"))
                turned.add(number)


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
