"""One float affine as integer blocks: runs of taps, each with its own scales and int32 sums."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import ZERO, Array, Cells
from voxloom.engine.graph.formula import FLOAT, INT16_MAX
from voxloom.engine.graph.limits import MAX_ROW_SUM
from voxloom.engine.graph.nodes import SATURATIONS, Affine, IntegerAffine

# A row's weights share MAX_ROW_SUM, so a shorter block leaves more bits for each.
_MOST_TAPS = {"int16": 256, "int8": 512}
_SPREAD = 4  # Taps whose scales differ by more than this go in different blocks.


class Block(NamedTuple):
    taps: Array
    input_scale: float
    weights: Array  # (groups, outputs, pairs * 2): tap k is paired with tap k + pairs
    weight_scales: Array  # (groups, outputs): an integer weight is the real one times this

    @property
    def scales(self) -> Array:
        """From a sum back to real units."""
        return np.asarray(1 / (self.weight_scales * self.input_scale), FLOAT)


def split(weights: Array, tap_scales: Array, precision: str) -> list[Block]:
    blocks, left = [], np.ones(len(tap_scales), np.bool_)
    while left.any():
        scale = float(tap_scales[left].min())
        taps = np.flatnonzero(left & (tap_scales <= scale * _SPREAD))
        left[taps] = False
        for part in np.array_split(taps, math.ceil(len(taps) / _MOST_TAPS[precision])):
            blocks.append(Block(part, scale, *_rounded(weights[..., part], precision)))
    return blocks


def _rounded(weights: Array, precision: str) -> tuple[Array, Array]:
    """Each row is scaled as far as its largest weight, and the sum of all, allow."""
    sizes = np.abs(weights, dtype=np.float64)
    room = MAX_ROW_SUM - weights.shape[2] / 2  # each may be rounded up by a half
    unit = np.maximum(sizes.max(axis=2) / np.iinfo(precision).max, sizes.sum(axis=2) / room)
    scales = 1 / np.maximum(unit, 1e-20)
    integers = _paired(np.rint(weights * scales[..., None]).astype(precision))
    return integers.reshape(*scales.shape, -1), scales


def _paired(values: Array) -> Array:
    """`(..., taps)` as `(..., pairs, 2)`. Pairing the two halves keeps the reads contiguous."""
    even = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
    return np.stack(np.split(even, 2, axis=-1), axis=-1)


def errors(node: Affine, blocks: Sequence[Block], x: Array) -> Array:
    """For each frame of x, the RMS error that the blocks make, over the RMS of the true result."""

    def times(inputs: Array, weights: Array) -> Array:  # one product for each group, not each frame
        rows = inputs.swapaxes(0, 1).reshape(len(weights), -1, weights.shape[2])
        return np.asarray(rows.astype(np.float64) @ weights.astype(np.float64).swapaxes(1, 2))

    def energy(y: Array) -> Array:
        return np.asarray(np.square(y).reshape(len(y), len(x), -1).sum(axis=(0, 2)))

    true = times(x, node.weights)
    made = np.zeros_like(true)
    for block in blocks:
        integers = np.rint(x[..., block.taps] * block.input_scale).clip(-INT16_MAX, INT16_MAX)
        pairs = _paired(integers).reshape(*x.shape[:-1], -1)
        made += times(pairs, block.weights) * block.scales[:, None]
    return np.sqrt(energy(made - true) / np.maximum(energy(true + node.bias[:, None]), 1e-30))


def build(b: Builder, node: Affine, blocks: Sequence[Block]) -> tuple[Cells, Tensor]:
    """Add the nodes. Returns the cells of the result, and the count of inputs that saturate."""
    packed = [_packed(b, node, block) for block in blocks]
    with b.layer(SATURATIONS + node.layer):
        counts = b.concat([counts for _, counts in packed])
        saturated = b.reduce("add", counts) if counts.size else b.tensor(0)
    total: Tensor | None = None
    for block, (pairs, _) in zip(blocks, packed, strict=True):
        bias = node.bias if total is None else np.zeros_like(node.bias)
        part = IntegerAffine(
            layer=node.layer, inputs=(pairs,), weights=block.weights, scales=block.scales, bias=bias
        )
        y = Tensor(b, b.add(part))
        total = y if total is None else total + y
    assert total is not None
    return total.cells, saturated


def _packed(b: Builder, node: Affine, block: Block) -> tuple[Cells, Tensor]:
    """Cells that hold a block's inputs as pairs of int16, and each distinct pair's saturations."""
    pairs, scale = _paired(node.inputs[0][..., block.taps]), block.input_scale
    real = (pairs != ZERO).any(axis=-1)
    real.flat[0] = True
    distinct, places = np.unique(pairs[real], axis=0, return_inverse=True)
    halves = [Tensor(b, half) for half in distinct.T]
    cells = np.full(real.shape, ZERO)
    packed = b.map("pair", *(b.map("to_int16", half * scale) for half in halves))
    cells[real] = packed.cells[places.ravel()]
    # Rounding would hide a NaN, so it gets into the count, where it fails its stream.
    limit = (INT16_MAX + 0.5) / scale
    with b.layer(SATURATIONS + node.layer):
        low, high = (b.where(b.map("abs", half) < limit, 0, half * 0 + 1) for half in halves)
        return cells, low + high
