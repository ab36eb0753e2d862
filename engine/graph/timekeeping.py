"""Telling the nodes that `timing` adds to a graph from the model's own arithmetic."""

import numpy as np

from voxloom.engine.graph import semantics
from voxloom.engine.graph.cells import Array, sources
from voxloom.engine.graph.formula import FLOAT, Term
from voxloom.engine.graph.nodes import DRAINED, STEPS, Constant, Graph, Map, Memory, Node
from voxloom.engine.graph.timing import WRAP

_MOST_STEPS = 1 << 18


def counters(graph: Graph) -> set[int]:
    """The nodes that depend on the step's number alone."""
    found, constants = set[int](), set[int]()
    for number, node in enumerate(graph.nodes):
        counts = isinstance(node, Memory) and node.name.endswith((STEPS, DRAINED))
        if isinstance(node, Constant):
            constants.add(number)
        elif counts or (node.inputs and _read(node) - constants <= found):
            found.add(number)
    return found


def gates(graph: Graph) -> set[int]:
    """The nodes that choose between values by the step's number, in a graph that is not fused."""
    timed = counters(graph)
    return {
        number
        for number, node in enumerate(graph.nodes)
        if isinstance(node, Map)
        and [term.op for term in node.formula if term.args] == ["where"]
        and node.formula[node.formula[-1].args[0]] == Term("input", FLOAT)
        and timed.issuperset(sources(node.inputs[0]))
    }


def tests(graph: Graph) -> dict[int, Array]:
    """What each gate on the model's values finds on the first steps, if only counts decide it.

    There are a whole number of strides of steps, and twice as many as any test counts up to.
    """
    clock: dict[int, Node] = {}
    for number, node in enumerate(graph.nodes):
        counts = isinstance(node, Memory) and node.name.endswith(STEPS)
        if node.size == 1 and (counts or (isinstance(node, Map) and _read(node) <= clock.keys())):
            clock[number] = node
    memories = {n: node for n, node in clock.items() if isinstance(node, Memory)}
    written = {n: sources(graph.writes[node.name])[0] for n, node in memories.items()}
    terms = [term for node in clock.values() if isinstance(node, Map) for term in node.formula]
    reach = sum(abs(x.value) for x in terms if x.op == "number" and abs(x.value) != WRAP)
    steps = 2 * graph.stride * (min(reach, _MOST_STEPS) + 2)
    if steps > _MOST_STEPS or not clock.keys() >= set(written.values()):
        return {}

    # All steps are worked out at once. Each round gets the counts of one more inlined graph right.
    values = {n: np.full(int(steps), float(node.initial.item())) for n, node in memories.items()}
    for _ in range(len(memories) + 1):
        for number, node in clock.items():
            if node.inputs:
                operands = [values[sources(cells)[0]][:, None] for cells in node.inputs]
                values[number] = semantics.evaluate(node, operands)[:, 0]
        rises = {n: values[written[n]] - values[n] for n in memories}
        counted = {n: values[n][0] + rise.cumsum() - rise for n, rise in rises.items()}
        if all((counted[n] == values[n]).all() for n in memories):
            tested = {n: sources(graph.nodes[n].inputs[0]) for n in gates(graph) - clock.keys()}
            return {
                n: values[x[0]] != 0 for n, x in tested.items() if x[1:] == [] and x[0] in clock
            }
        values |= counted
    return {}


def _read(node: Node) -> set[int]:
    return {source for cells in node.inputs for source in sources(cells)}
