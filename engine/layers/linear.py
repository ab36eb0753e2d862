"""Matrix products."""

import math

import numpy as np

from voxloom.engine import limits
from voxloom.engine.builder import Builder, Tensor
from voxloom.engine.cells import Array
from voxloom.engine.errors import ModelError


def matmul(b: Builder, x: Tensor | Array, y: Tensor | Array) -> Tensor:
    """`numpy.matmul`. An array on either side becomes the weights of one affine node."""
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
    return b.reduce("add", x[..., :, None, :] * columns[..., None, :, :])


def _by_weights(x: Tensor, weights: Array) -> Tensor:
    """From x `(..., R, K)` and weights `(..., O, K)` to `(..., R, O)`."""
    batch = np.broadcast_shapes(x.shape[:-2], weights.shape[:-2])
    limits.check_size((*batch, *x.shape[-2:]))
    x = x.move(np.broadcast_to, (*batch, *x.shape[-2:]))
    matrix = weights.shape[-2:]
    if math.prod(weights.shape[:-2]) == 1:
        return x.builder.affine(x, weights.reshape(matrix))
    limits.check_size((*batch, *matrix), limits.MAX_WEIGHTS)
    groups = np.broadcast_to(weights, (*batch, *matrix)).reshape(-1, *matrix)
    return x.builder.affine(x.reshape(-1, *x.shape[-2:]), groups).reshape(*x.shape[:-1], -1)
