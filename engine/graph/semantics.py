"""The meaning of every node, in NumPy.

Values are held as float64 and rounded to the node's own type after each operation.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from voxloom.engine.graph import formula
from voxloom.engine.graph.cells import Array, Cells, element_of, node_of
from voxloom.engine.graph.nodes import (
    Affine,
    Constant,
    Gather,
    Graph,
    Host,
    Input,
    IntegerAffine,
    Map,
    Memory,
    Node,
    Product,
    Reduce,
)


def evaluate(node: Node, inputs: Sequence[Array]) -> Array:
    """A node's `(rows, size)` result, from the `(rows, *cells.shape)` values of its inputs."""
    with np.errstate(all="ignore"):
        match node:
            case Constant():
                result = node.values[None]
            case Affine():
                result = formula.rounded(_sums(node, inputs[0]) + node.bias[:, None], node.dtype)
                if node.activation:
                    result = formula.evaluate(node.activation, [result])
                if node.across > 1:
                    result = result.reshape(len(result), -1, node.across, node.shape[2])
                    result = result.swapaxes(2, 3)
            case Product():
                result = inputs[0] @ inputs[1].swapaxes(2, 3)
            case Gather():
                indices, rows = inputs
                known = np.isin(indices, np.arange(rows.shape[1]))[..., None]
                places = np.where(known, indices[..., None], 0).astype(np.int64)
                result = np.where(known, np.take_along_axis(rows, places, 1), np.nan)
            case Map():
                result = np.broadcast_to(formula.evaluate(node.formula, inputs), inputs[0].shape)
            case Reduce():
                result = formula.REDUCERS[node.op].reduce(inputs[0], axis=-1)
            case Host():
                result = node.function([x.astype(np.float32) for x in inputs])
            case _:
                raise TypeError(f"{type(node).__name__} nodes are fed, not evaluated")
        return formula.rounded(result, node.dtype).reshape(-1, node.size)


def _sums(node: Affine, x: Array) -> Array:
    weights = node.weights.astype(np.float64).swapaxes(1, 2)
    if not isinstance(node, IntegerAffine):
        return np.asarray(x @ weights)
    exact = x.astype("<i4", order="C").view(f"<i{4 // node.per_cell}") @ weights
    return formula.rounded(formula.rounded(exact, node.dtype) * node.scales[:, None], node.dtype)


class Trace:
    """Every value of one step, for a few streams."""

    def __init__(
        self, graph: Graph, inputs: Mapping[str, Array], memories: Mapping[str, Array]
    ) -> None:
        rows = len(next(iter(inputs.values())))
        self._starts = np.cumsum([0, *graph.sizes])
        self._values = np.empty((rows, self._starts[-1]))
        for start, node in zip(self._starts, graph.nodes, strict=False):
            if isinstance(node, Input):
                frames = inputs[node.name].reshape(rows, node.across, -1)
                result = frames.swapaxes(1, 2).reshape(rows, -1)
            elif isinstance(node, Memory):
                result = memories[node.name].reshape(rows, -1)
            else:
                result = evaluate(node, [self[cells] for cells in node.inputs])
            self._values[:, start : start + node.size] = result

    def __getitem__(self, cells: Cells) -> Array:
        positions = self._starts[node_of(cells)] + element_of(cells)
        return np.asarray(self._values.take(positions, axis=1))
