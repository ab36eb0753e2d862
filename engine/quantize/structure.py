"""What a node's place in the graph says about its precision, whatever the data."""

import numpy as np

from voxloom.engine.graph.cells import sources
from voxloom.engine.graph.nodes import Affine, Graph, Input, Map, Node, Reduce
from voxloom.engine.passes.rewrite import readers

_FEWEST_TAPS, _FEWEST_OUTPUTS = 32, 8  # below which converting costs more than it saves


class Structure:
    def __init__(self, graph: Graph, before_logarithm: bool = False) -> None:
        """`before_logarithm` says that a later network takes the logarithm of the outputs."""
        self._nodes, self._readers = graph.nodes, readers(graph)
        # A logarithm makes the quietest bins count as much as the loudest, so rounding ruins them.
        self._logged = {len(graph.nodes)} if before_logarithm else set()
        passing = set(self._logged)
        self._inner = {number for cells in graph.writes.values() for number in sources(cells)}
        for number, node in reversed(list(enumerate(graph.nodes))):
            if self._readers[number] & passing:
                self._logged.add(number)
            if operator(node) == "log" or (number in self._logged and _keeps_range(node)):
                passing.add(number)
            if isinstance(node, Affine) or number in self._inner:
                self._inner |= node.parents

    @property
    def takes_logarithm(self) -> bool:
        """Whether an input is a spectrum, or becomes one, whose logarithm is taken."""
        return any(
            isinstance(node, Input) and n in self._logged for n, node in enumerate(self._nodes)
        )

    def is_inner(self, number: int) -> bool:
        """Whether its result goes on to an affine or a memory, and not only to the outputs."""
        return number in self._inner

    def takes_magnitudes(self, number: int) -> bool:
        """Whether an affine reads a magnitude spectrum, or sums and differences of one."""
        read = self._nodes[number].parents
        sums = (self._nodes[n] for n in read if operator(self._nodes[n]) in ("add", "sub"))
        return any(
            operator(self._nodes[n]) == "sqrt" for n in read.union(*(x.parents for x in sums))
        )

    def float_reason(self, number: int, only_bytes: bool = False) -> str:
        """Why an affine stays in float, if it does. Magnitudes need more than `only_bytes`."""
        nodes, node = self._nodes, self._nodes[number]
        assert isinstance(node, Affine)
        too_wide = ("sqrt", "square") if only_bytes else ("square",)
        if any(operator(nodes[n]) in too_wide for n in sources(node.inputs[0])):
            return "takes a spectrum"
        after = {operator(nodes[n]) for n in self._readers[number] if n < len(nodes)}
        if "square" in after or number in self._logged:
            return "feeds a spectrum or a logarithm"
        _, outputs, taps = node.weights.shape
        return "too small to gain" if taps < _FEWEST_TAPS or outputs < _FEWEST_OUTPUTS else ""


def operator(node: Node) -> str:
    """What a node of one operation does."""
    if not isinstance(node, Map):
        return ""
    op, same = node.formula[-1].op, len(node.inputs) == 2 and np.array_equal(*node.inputs)
    return "square" if op == "mul" and same else op


def is_activation(node: Node) -> bool:
    return (
        isinstance(node, Map) and len(node.formula) == 2 and operator(node) in ("tanh", "sigmoid")
    )


def _keeps_range(node: Node) -> bool:
    """Whether small inputs give small results, as on the way from samples to a mel spectrum."""
    if isinstance(node, Affine):
        return bool((node.weights >= 0).all())  # a filter bank
    return isinstance(node, Map | Reduce) and operator(node) not in ("exp", "tanh", "sigmoid")
