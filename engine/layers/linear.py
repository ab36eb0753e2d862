"""Matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array

_SHORTEST = 8  # outputs of a product that is worth a kernel


def matmul(b: Builder, x: Tensor | Array, y: Tensor | Array) -> Tensor:
    """Multiply as `numpy.matmul` does. An array on either side becomes an affine's weights."""
    if not x.ndim or not y.ndim or x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        raise ModelError(f"cannot multiply matrices of shapes {x.shape} and {y.shape}")
    if y.ndim == 1:
        return matmul(b, x, y[:, None])[..., 0]
    if x.ndim == 1:
        return matmul(b, x[None], y)[..., 0, :]
    if not isinstance(y, Tensor):
        return _by_weights(b.tensor(x), y.swapaxes(-1, -2))
    columns = y.move(np.swapaxes, -1, -2)
    if not isinstance(x, Tensor):
        return _by_weights(columns, x).move(np.swapaxes, -1, -2)
    return _by_tensor(x, columns)


def einsum(
    b: Builder, operands: Sequence[Tensor | Array], terms: Sequence[str], result: str
) -> Tensor:
    """A sum of products, where a term names each axis of its operand with a different letter."""
    for x, term in zip(operands, terms, strict=True):
        if not x.ndim == len(term) == len(set(term)):
            raise ModelError(f"{term!r} does not name each axis of shape {x.shape} once")
    x, have = operands[0], terms[0]
    for number in range(1, len(operands)):
        y, term, later = operands[number], terms[number], result + "".join(terms[number + 1 :])
        shared = [c for c in have if c in term and c in later]
        summed = [c for c in have if c in term and c not in later]
        rows, columns = [c for c in have if c not in term], [c for c in term if c not in have]
        outer = [x.shape[have.index(c)] for c in rows] + [y.shape[term.index(c)] for c in columns]
        product = matmul(
            b, _matrices(x, have, shared, rows, summed), _matrices(y, term, shared, summed, columns)
        )
        x, have = product.reshape(*product.shape[:-2], *outer), "".join(shared + rows + columns)
    order = [*result, *(c for c in have if c not in result)]
    ordered = b.tensor(x).move(np.transpose, [have.index(c) for c in order])
    return b.reduce("add", ordered, range(len(result), len(have)))


def _matrices(
    x: Tensor | Array, term: str, batch: list[str], rows: list[str], columns: list[str]
) -> Tensor | Array:
    x = x.transpose(*(term.index(c) for c in batch + rows + columns))
    return x.reshape(*x.shape[: len(batch)], math.prod(x.shape[len(batch) :][: len(rows)]), -1)


def _by_tensor(x: Tensor, y: Tensor) -> Tensor:
    """Multiply x `(..., R, K)` by y `(..., O, K)`, giving `(..., R, O)`."""
    (rows, taps), outputs = x.shape[-2:], y.shape[-2]
    if max(rows, outputs) < _SHORTEST or taps < 2 or not x.size * y.size:
        return x.builder.reduce("add", x[..., :, None, :] * y[..., None, :, :])
    if outputs < min(rows, _SHORTEST):  # the kernel has its outputs across the lanes
        return _by_tensor(y, x).move(np.swapaxes, -1, -2)
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    limits.check_size((*batch, max(rows, outputs), taps))
    x, y = (each.move(np.broadcast_to, (*batch, *each.shape[-2:])) for each in (x, y))
    made = x.builder.product(x.reshape(-1, rows, taps), y.reshape(-1, outputs, taps))
    return made.reshape(*batch, rows, outputs)


def _by_weights(x: Tensor, weights: Array) -> Tensor:
    """Multiply x `(..., R, K)` by weights `(..., O, K)`, giving `(..., R, O)`."""
    batch = np.broadcast_shapes(x.shape[:-2], weights.shape[:-2])
    limits.check_size((*batch, *x.shape[-2:]))
    x = x.move(np.broadcast_to, (*batch, *x.shape[-2:]))
    matrix = weights.shape[-2:]
    if math.prod(weights.shape[:-2]) == 1:
        return x.builder.affine(x, weights.reshape(matrix))
    limits.check_size((*batch, *matrix), limits.MAX_WEIGHTS)
    groups = np.broadcast_to(weights, (*batch, *matrix)).reshape(-1, *matrix)
    return x.builder.affine(x.reshape(-1, *x.shape[-2:]), groups).reshape(*x.shape[:-1], -1)
