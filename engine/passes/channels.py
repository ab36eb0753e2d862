"""A depthwise convolution is fastest with its channels side by side, so its cache is kept so."""

import numpy as np

from voxloom.engine.graph.cells import ZERO, Array, Cells, element_of, node_of
from voxloom.engine.graph.nodes import Affine, Graph, Memory, Node
from voxloom.engine.graph.rings import Rings, RingSpan

_FEWEST = 16  # channels, which fill a vector on any CPU


def is_depthwise(node: Node) -> bool:
    return type(node) is Affine and node.shape[2] == 1 and node.shape[0] >= _FEWEST


def side_by_side(x: Cells) -> Array:
    """Say for each row and tap whether its channels follow one another, or are all padding."""
    return np.asarray((np.diff(x, axis=0) == 1).all(axis=0) | (x == ZERO).all(axis=0))


def channels_last(graph: Graph, rings: dict[str, Rings]) -> dict[str, Rings]:
    """Reorder the rows of the memories that alone keep a convolution's channels apart."""
    rings, held = dict(rings), np.array([isinstance(node, Memory) for node in graph.nodes])
    for node in filter(is_depthwise, graph.nodes):
        x = node.inputs[0]
        apart = x[:, ~side_by_side(x)]
        numbers = np.unique(node_of(apart[0]))
        for number in numbers if held[numbers].all() else ():
            if isinstance(memory := graph.nodes[number], Memory):
                plain = Rings(np.arange(memory.size), (RingSpan(0, 1, memory.size),))
                own = element_of(apart[:, (node_of(apart) == number).all(axis=0)])
                rings[memory.name] = _reordered(rings.get(memory.name, plain), own)
    return rings


def _reordered(rings: Rings, columns: Array) -> Rings:
    """Bring together the elements of each column. Every row of a ring takes its first's order."""
    leaders = np.arange(len(rings.order))
    leaders[columns] = columns[0]
    rows = [rings.order[x.start : x.end].reshape(x.rows, -1) for x in rings.spans]
    order = [each[:, np.argsort(leaders[each[0]], kind="stable")].ravel() for each in rows]
    return rings._replace(order=np.concatenate(order))
