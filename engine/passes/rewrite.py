"""What all passes share: one walk that builds a new graph from an old one."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array, Cells, CellTable, sources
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
        new.of(number)[:] = visit(b, number, node.rewired(new))
    return finish(b, graph, new)


def finish(b: Builder, old: Graph, new: CellTable) -> Graph:
    """The builder's graph, with the results and timing of the one whose cells have become `new`."""
    for name, cells in old.writes.items():
        b.write(name, Tensor(b, new[cells]))
    outputs = {name: Tensor(b, new[cells]) for name, cells in old.outputs.items()}
    return b.finish(outputs, old.lookahead, old.stride, old.surplus)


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


def first_equal(rows: Array) -> Array:
    """For each row of a matrix, the number of the first row that has the same bytes."""
    keys = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel()
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[kinds]


def components(parents: Sequence[set[int]]) -> Iterator[tuple[list[int], bool]]:
    """The strongly connected components, in an order to run them in, and which are cycles."""
    count = len(parents)
    above = [0] * count  # each node's ancestors, as bits
    while True:
        before = list(above)
        for number, own in enumerate(parents):
            for parent in own:
                above[number] |= above[parent] | 1 << parent
        if above == before:
            break
    # Two nodes are on one cycle if they have the same ancestors, themselves included. Sorting by
    # that set puts a component after those it needs, and else keeps the graph's order.
    families = [bits | 1 << number for number, bits in enumerate(above)]
    for _, members in groupby(sorted(range(count), key=families.__getitem__), families.__getitem__):
        numbers = list(members)
        yield numbers, bool(above[numbers[0]] >> numbers[0] & 1)
