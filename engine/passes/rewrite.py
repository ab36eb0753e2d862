"""What all passes share: one walk that builds a new graph from an old one."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Cells, CellTable, sources
from voxloom.engine.graph.nodes import Graph, Node

Visit = Callable[[Builder, int, Node], Cells]


def rewrite(graph: Graph, visit: Visit) -> Graph:
    """Build a checked graph by visiting each node once.

    `visit` gets the node's old number, and the node with its inputs in the new graph. It adds
    what it likes, and returns the cells that stand for the node from now on.
    """
    b = Builder()
    new = CellTable(graph.sizes, np.int64)
    for number, node in enumerate(graph.nodes[1:], 1):  # every builder starts with node 0
        if node.inputs:
            node = replace(node, inputs=tuple(new[cells] for cells in node.inputs))
        new.of(number)[:] = visit(b, number, node)
    for name, cells in graph.writes.items():
        b.write(name, Tensor(b, new[cells]))
    outputs = {name: Tensor(b, new[cells]) for name, cells in graph.outputs.items()}
    return b.finish(outputs, graph.lookahead, graph.stride, graph.surplus)


def readers(graph: Graph) -> list[set[int]]:
    """For each node, the nodes that read it. An output or a memory is node `len(graph.nodes)`."""
    found: list[set[int]] = [set() for _ in graph.nodes]
    for reader, cells in graph.reads():
        for source in sources(cells):
            found[source].add(reader)
    return found


def only_source(cells: Cells) -> int | None:
    """The node that all these cells belong to, if there is one."""
    found = sources(cells)
    return found[0] if len(found) == 1 else None
