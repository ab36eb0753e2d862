"""The meaning of every node, in NumPy.

Values are held as float64 and rounded to the node's own type after each operation.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from voxloom.engine.graph import formula, nodes
from voxloom.engine.graph.cells import Array, CellTable


def evaluate(node: nodes.Node, inputs: Sequence[Array]) -> Array:
    """A node's `(rows, size)` result, from the `(rows, *cells.shape)` values of its inputs."""
    with np.errstate(all="ignore"):
        match node:
            case nodes.Constant():
                result = node.values[None]
            case nodes.Affine():
                result = formula.rounded(_sums(node, inputs[0]) + node.bias[:, None], node.dtype)
                if node.activation:
                    result = formula.evaluate(node.activation, [result])
                if node.across > 1:
                    result = result.reshape(len(result), -1, node.across, node.shape[2])
                    result = result.swapaxes(2, 3)
            case nodes.Product():
                result = inputs[0] @ inputs[1].swapaxes(2, 3)
            case nodes.Gather():
                indices, rows = inputs
                known = np.isin(indices, np.arange(rows.shape[1]))[..., None]
                places = np.where(known, indices[..., None], 0).astype(np.int64)
                result = np.where(known, np.take_along_axis(rows, places, 1), np.nan)
            case nodes.Map():
                result = np.broadcast_to(formula.evaluate(node.formula, inputs), inputs[0].shape)
            case nodes.Reduce():
                result = formula.REDUCERS[node.op].reduce(inputs[0], axis=-1)
            case nodes.Host():
                result = node.function([x.astype(np.float32) for x in inputs])
            case _:
                raise TypeError(f"{type(node).__name__} nodes are fed, not evaluated")
        return formula.rounded(result, node.dtype).reshape(-1, node.size)


def _sums(node: nodes.Affine, x: Array) -> Array:
    weights = node.weights.astype(np.float64).swapaxes(1, 2)
    if isinstance(node, nodes.DynamicAffine):
        return _dynamic_sums(node, x.astype(np.float32), weights).astype(np.float64)
    if not isinstance(node, nodes.IntegerAffine):
        return np.asarray(x @ weights)
    exact = x.astype("<i4", order="C").view(f"<i{4 // node.per_cell}") @ weights
    return formula.rounded(formula.rounded(exact, node.dtype) * node.scales[:, None], node.dtype)


def _dynamic_sums(node: nodes.DynamicAffine, x: Array, weights: Array) -> Array:
    """Each operation is in float32. A range includes 0, so that padding stays exact."""
    low, high = (end(x, axis=-1, keepdims=True, initial=0) for end in (np.min, np.max))
    span = np.maximum(high - low, node.LEAST_RANGE)
    sums = (np.rint(x * (node.STEPS / span)) @ weights).astype(np.float32)
    return np.asarray(sums * node.scales[:, None] * (span / node.STEPS))


def trace(
    graph: nodes.Graph, inputs: Mapping[str, Array], memories: Mapping[str, Array]
) -> CellTable:
    """Every value of one step, with a row for each of a few streams."""
    rows = len(next(iter(inputs.values())))
    values = CellTable(graph.sizes, np.float64, rows)
    for number, node in enumerate(graph.nodes):
        if isinstance(node, nodes.Input):
            frames = inputs[node.name].reshape(rows, node.across, -1)
            values.of(number)[:] = frames.swapaxes(1, 2).reshape(rows, -1)
        elif isinstance(node, nodes.Memory):
            values.of(number)[:] = memories[node.name].reshape(rows, -1)
        else:
            values.of(number)[:] = evaluate(node, [values[cells] for cells in node.inputs])
    return values
