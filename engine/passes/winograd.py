"""Convolutions of three taps, with fewer multiplications (Winograd's minimal filtering).

Neighbouring outputs share inputs. If sums of those inputs are multiplied by sums of the taps, a
tile of two outputs takes four products where it took six, and sums of the products give it. The
cells show which affines are such convolutions, whatever the layer, its axes and its format were.
"""

from collections.abc import Callable

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import ZERO, Array, Cells
from voxloom.engine.graph.nodes import Affine, Graph, Node
from voxloom.engine.passes.rewrite import rewrite

_FEWEST = 48  # channels in and out, below which the sums cost what the products save
_OF_TAPS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])


def use_winograd(graph: Graph, chosen: Callable[[int], bool] = lambda _: True) -> Graph:
    numbered = enumerate(graph.nodes)
    found = {n: taps for n, node in numbered if (taps := _taps(node)) is not None and chosen(n)}
    summed: dict[object, Array] = {}  # so that shared weights stay shared

    def visit(b: Builder, number: int, node: Node) -> Cells:
        if number not in found or not isinstance(node, Affine):
            return b.add(node)
        taps, (x,) = found[number], node.inputs[0]
        if (key := (node.weights_id, taps.tobytes())) not in summed:
            weights = np.einsum("pt,otc->poc", _OF_TAPS, node.weights[0][:, taps])
            summed[key] = weights.astype(np.float32)
        d0, d1, d2, d3 = (
            Tensor(b, cells) for cells in (*x[::2, taps].swapaxes(0, 1), x[1::2, taps[2]])
        )
        with b.layer(node.layer):
            bias = np.array([[0], [1], [0], [0]]) * node.bias
            m = b.affine(b.stack([d0 - d2, d1 + d2, d2 - d1, d1 - d3]), summed[key], bias)
            y = b.stack([m[0] + m[1] + m[2], m[1] - m[2] - m[3]], axis=1)
        return y.cells.ravel()

    return rewrite(graph, visit) if found else graph


def _taps(node: Node) -> Array | None:
    """`(3, channels)` taps, if each second row reads what the one before does, a tap further on."""
    if type(node) is not Affine or node.activation:
        return None
    (groups, rows, outputs), x = node.shape, node.inputs[0][0]
    channels, rest = divmod(x.shape[1], 3)
    if groups > 1 or rows % 2 or rest or min(channels, outputs) < _FEWEST:
        return None
    if (x != ZERO).mean() < 0.75:  # then skipping the padding saves as much
        return None
    for inner in (n for n in range(1, channels + 1) if channels % n == 0):
        taps = np.arange(3 * channels).reshape(-1, 3, inner).swapaxes(0, 1).reshape(3, -1)
        if all(np.array_equal(x[1:end:2, taps[:2]], x[:end:2, taps[1:]]) for end in (2, rows)):
            return taps
    return None
