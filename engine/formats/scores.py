"""Changing what a graph's outputs mean: taking off a softmax, and dividing by priors.

Every importer builds a softmax with `layers.norms`, so it is found here by the nodes it left.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array, Cells, element_of, node_of, sources
from voxloom.engine.graph.checks import check
from voxloom.engine.graph.nodes import Graph, Map, Reduce
from voxloom.engine.passes.dead_code import remove_dead_code


class _Softmax(NamedTuple):
    logits: Cells
    lowered: Cells  # less their maximum
    total: Cells | None  # of the exponentials; None if the result is a logarithm already


def rescore(graph: Graph, softmax: bool, log_priors: Array | None) -> Graph:
    """Without `softmax`, give what enters it. With priors, give log-likelihoods."""
    b = Builder()
    b.nodes = list(graph.nodes)
    outputs, dropped, divided = {}, False, False
    for name, cells in graph.outputs.items():
        gates = []  # which make the output zero on the steps that have none
        while _is_gate(graph, cells) and (operands := _operands(graph, cells, "where")):
            gates.append(Tensor(b, operands[0]))
            cells = operands[1]
        x, found = Tensor(b, cells), _softmax(graph, cells)
        if found and not softmax:
            x, dropped = Tensor(b, found.logits), True
        with b.layer("priors"):
            if log_priors is not None and log_priors.size == x.size:
                if found and softmax and found.total is not None:
                    x = Tensor(b, found.lowered) - b.map("log", Tensor(b, found.total))
                x, divided = x - log_priors.reshape(x.shape), True
        with b.layer("timing"):
            for gate in reversed(gates):
                x = b.where(gate, x, 0)
        outputs[name] = x.cells
    if not softmax and not dropped:
        raise ModelError("there is no softmax to drop: no output ends in one")
    if log_priors is not None and not divided:
        sizes = ", ".join(f"{name!r} has {cells.size}" for name, cells in outputs.items())
        raise ModelError(f"there are counts for {log_priors.size} classes, but output {sizes}")
    graph = remove_dead_code(replace(graph, nodes=tuple(b.nodes), outputs=outputs))
    check(graph)
    return graph


def _is_gate(graph: Graph, cells: Cells) -> bool:
    return all(graph.nodes[number].layer == "timing" for number in sources(cells))


def _softmax(graph: Graph, cells: Cells) -> _Softmax | None:
    if (ratio := _operands(graph, cells, "div")) and _reduces(graph, ratio[1], "add", ratio[0]):
        lowered, total = _operands(graph, ratio[0], "exp"), ratio[1]
    elif (difference := _operands(graph, cells, "sub")) and _operands(graph, difference[1], "log"):
        lowered, total = difference, None
    else:
        return None
    shift = _operands(graph, lowered[0], "sub") if lowered else []
    if shift and _reduces(graph, shift[1], "max", shift[0]):
        return _Softmax(shift[0], lowered[0], total)
    return None


def _operands(graph: Graph, cells: Cells, op: str) -> list[Cells]:
    """If every cell is a result of `op`, the operands that are not plain numbers."""
    operands: list[Cells] = []
    for number in sources(cells):
        node = graph.nodes[number]
        if not isinstance(node, Map) or node.operators != [op]:
            return []
        if len(node.inputs) < min(len(node.formula[-1].args), 2):
            return []
        operands = operands or [np.zeros_like(cells) for _ in node.inputs]
        own = node_of(cells) == number
        for operand, read in zip(operands, node.inputs, strict=False):
            operand[own] = read[element_of(cells[own])]
    return operands


def _reduces(graph: Graph, cells: Cells, op: str, over: Cells) -> bool:
    nodes = [graph.nodes[number] for number in sources(cells)]
    if not all(isinstance(node, Reduce) and node.op == op for node in nodes):
        return False
    return bool(np.isin(over, np.concatenate([node.inputs[0].ravel() for node in nodes])).all())
