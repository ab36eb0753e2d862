"""Dead code, removed element by element.

Exported models often compute a whole convolution and keep one position of it. Here the other
positions go, as do taps that only ever meet padding.
"""

from dataclasses import replace

import numpy as np

from voxloom.engine.graph import nodes
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.cells import ZERO, Array, Cells, CellTable
from voxloom.engine.passes.rewrite import rewrite


def remove_dead_code(graph: nodes.Graph) -> nodes.Graph:
    live = CellTable(graph.sizes, np.bool_)
    for cells in graph.results:
        live[cells] = True
    whole = True  # whether nothing is dead
    for number in range(len(graph.nodes) - 1, 0, -1):
        node, wanted = graph.nodes[number], live.of(number)
        if isinstance(node, nodes.Input | nodes.Memory) or wanted.any():
            part = part_of(node, wanted)
            whole &= part is node
            for cells in part.inputs:
                live[cells] = True
        else:
            wanted[:] = whole = False

    def visit(b: Builder, number: int, node: nodes.Node) -> Cells:
        kept = live.of(number)
        cells = np.full(node.size, ZERO)
        if kept.any():
            cells[kept] = b.add(part_of(node, kept))
        return cells

    return graph if whole else rewrite(graph, visit)


def part_of(node: nodes.Node, wanted: Array) -> nodes.Node:
    """The least of `node` that gives the wanted elements. Marks in `wanted` all that it gives."""
    match node:
        case nodes.Input() | nodes.Memory() | nodes.Host() | nodes.Gather():
            wanted[:] = True
        case nodes.Affine():
            return _affine_part(node, wanted.reshape(node.shape))
        case nodes.Product() if not wanted.all():
            groups, rows, outputs = _box(wanted.reshape(node.shape))
            x, y = node.inputs
            return replace(node, inputs=(x[np.ix_(groups, rows)], y[np.ix_(groups, outputs)]))
        case nodes.Constant() if not wanted.all():
            return replace(node, values=node.values[wanted])
        case nodes.Map() | nodes.Reduce() if not wanted.all():
            return replace(node, inputs=tuple(cells[wanted] for cells in node.inputs))
    return node


def _box(wanted: Array) -> list[Array]:
    """The groups, rows and outputs of which any is wanted. Marks all that they span."""
    used = [np.asarray(wanted.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    wanted[np.ix_(*used)] = True
    return used


def _affine_part(node: nodes.Affine, wanted: Array) -> nodes.Affine:
    groups, rows, outputs = _box(wanted)
    x = node.inputs[0][np.ix_(groups, rows)]
    taps = (x != ZERO).any(axis=(0, 1))
    taps[0] |= not taps.any()
    if groups.all() and outputs.all() and taps.all():  # weights may be shared: leave them so
        return node if rows.all() else replace(node, inputs=(x,))
    per_cell = node.weights.shape[2] // len(taps)
    if isinstance(node, nodes.IntegerAffine | nodes.DynamicAffine):
        node = replace(node, scales=node.scales[np.ix_(groups, outputs)])
    weights = node.weights[np.ix_(groups, outputs, taps.repeat(per_cell))]
    bias = node.bias[np.ix_(groups, outputs)]
    return replace(node, inputs=(x[..., taps],), weights=weights, bias=bias)
