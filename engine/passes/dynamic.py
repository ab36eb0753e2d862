"""A dynamic affine is spelt out in the nodes that have kernels. No bit changes."""

import math

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array, Cells
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.graph.nodes import DynamicAffine, Graph, IntegerAffine, Node
from voxloom.engine.passes.rewrite import rewrite

_SIDE_BY_SIDE = 16


def expand_dynamic(graph: Graph) -> Graph:
    packed: dict[object, Array] = {}  # so that shared weights stay shared

    def visit(b: Builder, _: int, node: Node) -> Cells:
        if not isinstance(node, DynamicAffine):
            return b.add(node)
        if node.weights_id not in packed:
            weights = np.stack(_quarters(node.weights), axis=-1)
            packed[node.weights_id] = weights.reshape(*node.scales.shape, -1)
        with b.layer(node.layer):
            return _expanded(b, node, packed[node.weights_id]).cells.ravel()

    found = any(isinstance(node, DynamicAffine) for node in graph.nodes)
    return rewrite(graph, visit) if found else graph


def _expanded(b: Builder, node: DynamicAffine, weights: Array) -> Tensor:
    x = Tensor(b, node.inputs[0])
    # Rounding would hide a NaN, so it becomes infinity, whose range spoils the whole row.
    low, high = _end("min", x), _end("max", b.map("min", x, math.inf))
    span = b.map("max", high - low, node.LEAST_RANGE)
    gain = node.STEPS / span
    zero = b.map("round", low * gain) + 128
    p, q, r, s = (b.map("to_int16", Tensor(b, part) * gain - zero) for part in _quarters(x.cells))
    quads = b.map("pair", b.map("bytes", p, q), b.map("bytes", r, s))
    bias = np.zeros(node.bias.shape, FLOAT)
    sums = IntegerAffine(
        layer=node.layer, inputs=(quads.cells,), weights=weights, scales=node.scales, bias=bias
    )
    steps = Tensor(b, b.add(sums).reshape(node.shape)) + zero * node.row_sums[:, None]
    return steps * (span / node.STEPS) + node.bias[:, None]


def _end(op: str, x: Tensor) -> Tensor:
    """Each row's least or greatest value, or 0. Two stages let one stream use vectors too."""
    b, taps = x.builder, x.shape[-1]
    columns = np.resize(np.arange(taps), (math.ceil(taps / _SIDE_BY_SIDE), _SIDE_BY_SIDE)).T
    return b.map(op, 0, b.reduce(op, b.reduce(op, x[..., columns]), keepdims=True))


def _quarters(values: Array) -> list[Array]:
    """A cell takes one tap from each of four equal runs, which keeps reads contiguous."""
    return np.split(np.pad(values, [(0, 0), (0, 0), (0, -values.shape[-1] % 4)]), 4, axis=-1)
