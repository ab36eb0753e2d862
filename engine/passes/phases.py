"""A graph that keeps time, as one graph for each phase of its stride.

`timing` gates values by the step's number. After the first few steps each gate is the same on
every step of a phase, so it can go. What is left is then followed back from the outputs, through
the memories, from phase to phase. A layer whose result is read on one step in three is so computed
on one step in three, and the parts of a memory that nothing will read are left as they are.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from voxloom.engine.graph import timekeeping
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.cells import ZERO, Cells, CellTable, cells_of, sources
from voxloom.engine.graph.formula import Term
from voxloom.engine.graph.nodes import (
    DRAINED,
    SATURATIONS,
    STEPS,
    Constant,
    Graph,
    Map,
    Memory,
    Node,
)
from voxloom.engine.graph.rings import Rings
from voxloom.engine.passes.dead_code import part_of
from voxloom.engine.passes.rewrite import rewrite


def settle(graph: Graph) -> tuple[int, list[Graph]]:
    """The step from which the gates only repeat, and each phase's graph without them."""
    tests = timekeeping.early_tests(graph)
    stride, early, steady = graph.stride, 0, {}
    for number, truths in tests.items():
        changes = np.flatnonzero(truths[stride:] != truths[:-stride])
        if (settled := int(changes.max(initial=-1)) + 1) < len(truths) // 2:
            early, steady[number] = max(early, settled), truths[-stride:]

    def without_gates(phase: int) -> Graph:
        def visit(b: Builder, number: int, node: Node) -> Cells:
            if number not in steady or not isinstance(node, Map):
                return b.add(node)
            _, yes, no = node.operands
            arm = yes if steady[number][phase] else no
            return b.tensor(arm.value, arm.dtype).cells if isinstance(arm, Term) else arm

        return rewrite(graph, visit)

    return early, [*map(without_gates, range(stride))] if steady else []


def keep_needed(phases: Sequence[Graph], rings: Mapping[str, Rings]) -> list[Graph]:
    """The graphs, with no memory written that a later step does not read. Dead code is left."""
    live, needed = _live(phases), []
    for phase, graph in enumerate(phases):
        writes, later = dict(graph.writes), (phase + 1) % len(phases)
        read = {name: live[later].of(n) for name, n in _numbers(phases[later]).items()}
        for name, number in _numbers(graph).items():
            if SATURATIONS not in name:
                own = cells_of(number, len(read[name]))
                if name in rings:  # each element gets what lies in its next place
                    own[rings[name].after(1)] = own[rings[name].order]
                cells = np.where(read[name], writes[name].ravel(), own)
                writes[name] = cells.reshape(writes[name].shape)
        needed.append(replace(graph, nodes=_counting_live(graph, live[phase]), writes=writes))
    return needed


def _numbers(graph: Graph) -> dict[str, int]:
    return {node.name: n for n, node in enumerate(graph.nodes) if isinstance(node, Memory)}


def _live(phases: Sequence[Graph]) -> list[CellTable]:
    """For each phase, the cells on which an output or a step count will depend."""
    live = [CellTable(graph.sizes, np.bool_) for graph in phases]
    waiting: list[tuple[int, int]] = []  # a heap, with the last nodes first

    def need(phase: int, cells: Cells) -> None:
        fresh = cells[~live[phase][cells]]
        live[phase][fresh] = True
        for number in sources(fresh):
            if (-number, phase) not in waiting:
                heapq.heappush(waiting, (-number, phase))

    for phase, graph in enumerate(phases):
        for cells in graph.outputs.values():
            need(phase, cells)
        for name, number in _numbers(graph).items():
            if name.endswith((STEPS, DRAINED)):
                need(phase, cells_of(number, 1))
    while waiting:
        rank, phase = heapq.heappop(waiting)
        node, wanted = phases[phase].nodes[-rank], live[phase].of(-rank)
        if isinstance(node, Memory):
            before = (phase - 1) % len(phases)
            need(before, phases[before].writes[node.name].ravel()[wanted])
        else:
            for cells in part_of(node, wanted).inputs:
                need(phase, cells)
    return live


def _counting_live(graph: Graph, live: CellTable) -> tuple[Node, ...]:
    """The nodes, with saturations counted only in values that are needed anyway."""
    nodes, counts = list(graph.nodes), set[int]()
    if not any(SATURATIONS in name for name in graph.memories):
        return graph.nodes
    seen = CellTable(graph.sizes, np.bool_)
    timed = timekeeping.counters(graph)
    for number, node in enumerate(graph.nodes):
        if SATURATIONS in node.layer or counts & node.parents:
            counts.add(number)
            inputs = tuple(np.where(seen[cells], cells, ZERO) for cells in node.inputs)
            nodes[number] = replace(node, inputs=inputs)
        always = number in counts or number in timed or isinstance(node, Constant)
        seen.of(number)[:] = always or live.of(number)
    return tuple(nodes)
