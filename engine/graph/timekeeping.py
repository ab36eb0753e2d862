"""Telling the nodes that `timing` adds to a graph from the model's own arithmetic."""

from voxloom.engine.graph.cells import sources
from voxloom.engine.graph.nodes import DRAINED, STEPS, Constant, Graph, Map, Memory, Node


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
        and node.formula[-1].op == "where"
        and timed.issuperset(sources(node.inputs[0]))
    }


def _read(node: Node) -> set[int]:
    return {source for cells in node.inputs for source in sources(cells)}
