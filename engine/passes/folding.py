"""Constant folding.

The builder computes any node whose inputs are all constants. This pass also drops `x + 0` and
`x * 1`, and moves a constant shift or scale, such as a batch normalisation, into the affine
before it.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.cells import Array, Cells, element_of, sources
from voxloom.engine.graph.formula import FLOAT, Term
from voxloom.engine.graph.nodes import Affine, DynamicAffine, Graph, IntegerAffine, Map, Node
from voxloom.engine.passes.rewrite import only_source, readers, rewrite


def fold_constants(graph: Graph) -> Graph:
    read_by = readers(graph)
    users = Counter(n.weights_id for n in graph.nodes if isinstance(n, Affine))
    private: set[int | None] = set()  # new nodes that have one reader

    def fold(b: Builder, node: Node) -> Cells:
        linear = _as_linear(b, node)
        if linear is None:
            return b.add(node)
        x, scale, shift = linear
        scales = bool((scale != 1).any())
        if not scales and not shift.any():
            return x
        source = only_source(x)
        before = b.nodes[source or 0]
        fixed = isinstance(before, IntegerAffine)  # whose results are promised to the bit
        if source in private and isinstance(before, Affine) and not (fixed or before.activation):
            # A scaled copy for each user would be huge.
            shared = type(before) is Affine and users[before.weights_id] > 1
            merged = None if scales and shared else _merged(before, x, scale, shift)
            if merged:
                return b.add(merged)[element_of(x)]
        return b.add(node)

    def visit(b: Builder, number: int, node: Node) -> Cells:
        first_new = len(b.nodes)
        cells = fold(b, node)
        source = only_source(cells)
        if len(read_by[number]) > 1:
            private.difference_update(sources(cells))
        elif source == first_new:
            private.add(source)
        return cells

    return rewrite(graph, visit)


def _as_linear(b: Builder, node: Node) -> tuple[Cells, Array, Array] | None:
    """x, scale and shift, if the node is one operation that amounts to `x * scale + shift`."""
    if not isinstance(node, Map) or node.dtype != FLOAT or len(node.formula) != 3:
        return None
    last, operands = node.formula[-1], node.operands
    if last.args != (0, 1) or len(node.operators) > 1:
        return None
    left, right = (np.asarray(x.value) if isinstance(x, Term) else b.known(x) for x in operands)
    constant = left if right is None else right
    if constant is None or not (left is None or right is None) or not np.isfinite(constant).all():
        return None
    x = np.asarray(operands[0 if left is None else 1])
    one, zero = np.ones(1), np.zeros(1)
    match last.op:
        case "add":
            return x, one, constant
        case "sub":
            return (x, one, -constant) if left is None else (x, -one, constant)
        case "mul":
            return x, constant, zero
        case "div" if left is None and constant.all():
            return x, 1 / constant.astype(np.float64), zero
    return None


def _merged(affine: Affine, x: Cells, scale: Array, shift: Array) -> Affine | None:
    """The affine with the scale and shift built in, if all its rows agree on them."""
    group, _, output = np.unravel_index(element_of(x), affine.shape)
    scales, shifts = np.ones(affine.bias.shape), np.zeros(affine.bias.shape)
    scales[group, output], shifts[group, output] = scale, shift
    if (scales[group, output] != scale).any() or (shifts[group, output] != shift).any():
        return None
    weights = affine.weights
    with np.errstate(over="ignore"):
        bias = (affine.bias * scales + shifts).astype(FLOAT)
        if isinstance(affine, DynamicAffine):
            own = (affine.scales * scales).astype(FLOAT)
            return replace(affine, scales=own, bias=bias) if np.isfinite(own).all() else None
        if (scales != 1).any():
            weights = (weights * scales[..., None]).astype(FLOAT)
    return replace(affine, weights=weights, bias=bias) if np.isfinite(weights).all() else None
