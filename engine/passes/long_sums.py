"""A long sum, such as a layer norm's, becomes a vector of short ones and then their total.

One stream would otherwise wait for each addition in turn. The order is the same on every CPU.
"""

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Cells
from voxloom.engine.graph.nodes import Graph, Node, Reduce
from voxloom.engine.passes.rewrite import rewrite

_PARTS, _LONG = 16, 256  # short sums; and the terms of a sum that is worth splitting


def split_long_sums(graph: Graph) -> Graph:
    def visit(b: Builder, _: int, node: Node) -> Cells:
        if not _is_long(node):
            return b.add(node)
        (terms,) = node.inputs[0]
        whole, rest = np.split(terms, [len(terms) // _PARTS * _PARTS])
        with b.layer(node.layer):
            parts = b.reduce("add", Tensor(b, whole.reshape(-1, _PARTS)), 0)
            return b.reduce("add", Tensor(b, np.append(parts.cells, rest))).cells

    return rewrite(graph, visit) if any(map(_is_long, graph.nodes)) else graph


def _is_long(node: Node) -> bool:
    is_one_sum = isinstance(node, Reduce) and node.op == "add" and node.size == 1
    return is_one_sum and node.operations >= _LONG
