"""`log(1 + exp(x))` becomes one operator, which takes a third of the time and cannot overflow."""

from collections.abc import Sequence

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Cells, element_of
from voxloom.engine.graph.formula import Term
from voxloom.engine.graph.nodes import Graph, Map, Node
from voxloom.engine.passes.rewrite import only_source, rewrite


def use_softplus(graph: Graph) -> Graph:
    def visit(b: Builder, _: int, node: Node) -> Cells:
        if (x := _argument(b.nodes, node)) is None:
            return b.add(node)
        with b.layer(node.layer):
            return b.map("softplus", Tensor(b, x)).cells

    found = any(_argument(graph.nodes, node) is not None for node in graph.nodes)
    return rewrite(graph, visit) if found else graph


def _argument(nodes: Sequence[Node], node: Node) -> Cells | None:
    """The cells of x, if the node is `log(1 + exp(x))`."""
    picked: Cells | slice = slice(None)
    for op, numbers in ("log", []), ("add", [1]), ("exp", []):
        if not isinstance(node, Map) or node.operators != [op] or len(node.inputs) > 1:
            return None
        if [term.value for term in node.operands if isinstance(term, Term)] != numbers:
            return None
        x = node.inputs[0][picked]
        node, picked = nodes[only_source(x) or 0], element_of(x)
    return x
