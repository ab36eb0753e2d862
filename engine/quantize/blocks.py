"""One float affine as integer blocks: runs of taps, each with its own scales and int32 sums."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import ZERO, Array, Cells
from voxloom.engine.graph.formula import FLOAT, INT16_MAX
from voxloom.engine.graph.limits import MAX_ROW_SUM
from voxloom.engine.graph.nodes import SATURATIONS, SHORT_SUM_CAP, Affine, IntegerAffine, short_sums
from voxloom.engine.precisions import BYTES, NARROW

# A row's weights share MAX_ROW_SUM, so a shorter block leaves more bits for each.
_MOST_TAPS = {"int16": 256, "int8": 512}
_SPREAD = 4  # Taps whose scales differ by more than this go in different blocks.
_LEAST_PEAK, _SIDE_BY_SIDE = 1e-20, 32
_FOLDED = 4  # inputs that one formula compares, so that fewer are stored on the way to their peak


class Block(NamedTuple):
    taps: Array
    input_scale: float
    relative: bool  # The scale is that of the inputs over their peak, which each step finds.
    per_cell: int
    weights: Array  # (groups, outputs, cells * per_cell), in the order of `_in_cells`
    weight_scales: Array  # (groups, outputs): an integer weight is the real one times this

    @property
    def scales(self) -> Array:
        """The factors that take a sum back to real units."""
        return np.asarray(1 / (self.weight_scales * self.input_scale), FLOAT)

    def in_cells(self, values: Array) -> Array:
        return _in_cells(values, self.per_cell, self.weights.shape[2])


def split(weights: Array, tap_scales: Array, precision: str, relative: bool) -> list[Block]:
    """Inputs of 8 bits are always `relative`."""
    blocks, left = [], np.ones(len(tap_scales), np.bool_)
    dtype, per_cell = ("int8", 4) if precision in (BYTES, NARROW) else (precision, 2)
    full = 127 if per_cell == 4 else INT16_MAX if relative else 0
    while left.any():
        scale = float(tap_scales[left].min())
        taps = np.flatnonzero(left & (tap_scales <= scale * _SPREAD))
        left[taps] = False
        for part in np.array_split(taps, math.ceil(len(taps) / _MOST_TAPS[dtype])):
            size = len(part) + -len(part) % (2 * per_cell if precision == NARROW else per_cell)
            row = _in_cells(weights[..., part], per_cell, size).reshape(*weights.shape[:2], size)
            scales = _weight_scales(row, len(part), dtype, precision == NARROW)
            integers = np.rint(row * scales[..., None]).astype(dtype)
            blocks.append(Block(part, full or scale, bool(full), per_cell, integers, scales))
    return blocks


def _weight_scales(weights: Array, taps: int, dtype: str, narrow: bool) -> Array:
    """Each row is scaled as far as its largest weight, and the sum of all, allow."""
    sizes = np.abs(weights, dtype=np.float64)
    room = MAX_ROW_SUM - taps / 2  # each may be rounded up by a half
    unit = np.maximum(sizes.max(axis=2) / np.iinfo(dtype).max, sizes.sum(axis=2) / room)
    if narrow:
        unit = np.maximum(unit, short_sums(weights) / (SHORT_SUM_CAP - 4 / 2))
    return np.asarray(1 / np.maximum(unit, 1e-20))


def _in_cells(values: Array, per_cell: int, size: int) -> Array:
    """`(..., taps)` as `(..., cells, per_cell)`. One from each equal run keeps reads contiguous."""
    whole = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, size - values.shape[-1])])
    return np.stack(np.split(whole, per_cell, axis=-1), axis=-1)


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
        own = x[..., block.taps]
        peaks = np.abs(own).max((1, 2, 3), keepdims=True, initial=_LEAST_PEAK)
        unit = peaks if block.relative else 1
        integers = np.rint(own / unit * block.input_scale).clip(-INT16_MAX, INT16_MAX)
        cells = block.in_cells(integers * unit).reshape(*x.shape[:-1], -1)
        made += times(cells, block.weights) * block.scales[:, None]
    return np.sqrt(energy(made - true) / np.maximum(energy(true + node.bias[:, None]), 1e-30))


def build(b: Builder, node: Affine, blocks: Sequence[Block]) -> tuple[Cells, Tensor]:
    """Add the nodes. Returns the cells of the result, and the count of inputs that saturate."""
    pairs, counts = zip(*(_packed(b, node, block) for block in blocks), strict=True)
    with b.layer(SATURATIONS + node.layer):
        saturated = b.reduce("add", b.concat(counts))
    total = _sums(b, node, blocks[0], pairs[0], node.bias)
    for block, x in zip(blocks[1:], pairs[1:], strict=True):
        total += _sums(b, node, block, x, np.zeros_like(node.bias))
    return total.cells, saturated


def build_relative(b: Builder, node: Affine, blocks: Sequence[Block]) -> Cells:
    """Add the nodes of inputs that are scaled by their peak, and so cannot saturate."""
    total = b.tensor(node.bias[:, None])
    for block in blocks:
        x = node.inputs[0][..., block.taps]
        peak = _peak(b, np.unique(x))
        placed, parts = _distinct(b, block.in_cells(x))
        scale = block.input_scale / peak
        halves = [b.map("to_int16", part * scale) for part in parts]
        if block.per_cell == 4:
            halves = [b.map("bytes", *halves[:2]), b.map("bytes", *halves[2:])]
        y = _sums(b, node, block, placed(b.map("pair", *halves)), np.zeros_like(node.bias))
        total = y.reshape(*node.shape) * peak + total
    return total.cells.ravel()


def _peak(b: Builder, x: Cells) -> Tensor:
    """The largest magnitude, or infinity for a NaN. Stages let one stream use vectors too."""
    runs = np.resize(x, (_FOLDED, math.ceil(len(x) / _FOLDED)))
    sizes = (b.map("min", b.map("abs", Tensor(b, run)), math.inf) for run in runs)
    larger = functools.reduce(functools.partial(b.map, "max"), sizes).cells
    columns = np.resize(larger, (math.ceil(len(larger) / _SIDE_BY_SIDE), _SIDE_BY_SIDE))
    return b.map("max", b.reduce("max", b.reduce("max", Tensor(b, columns.T))), _LEAST_PEAK)


def _sums(b: Builder, node: Affine, block: Block, x: Cells, bias: Array) -> Tensor:
    part = IntegerAffine(
        layer=node.layer, inputs=(x,), weights=block.weights, scales=block.scales, bias=bias
    )
    return Tensor(b, b.add(part))


def _distinct(b: Builder, x: Cells) -> tuple[Callable[[Tensor], Cells], list[Tensor]]:
    """The parts of each distinct cell, and a function that puts their packed values in place."""
    real = (x != ZERO).any(axis=-1)
    real.flat[0] = True
    distinct, places = np.unique(x[real], axis=0, return_inverse=True)

    def placed(packed: Tensor) -> Cells:
        cells = np.full(real.shape, ZERO)
        cells[real] = packed.cells[places.ravel()]
        return cells

    return placed, [Tensor(b, part) for part in distinct.T]


def _packed(b: Builder, node: Affine, block: Block) -> tuple[Cells, Tensor]:
    """Cells that hold a block's inputs as pairs of int16, and each distinct pair's saturations."""
    placed, halves = _distinct(b, block.in_cells(node.inputs[0][..., block.taps]))
    scale = block.input_scale
    cells = placed(b.map("pair", *(b.map("to_int16", half * scale) for half in halves)))
    # Rounding would hide a NaN, so it gets into the count, where it fails its stream.
    limit = (INT16_MAX + 0.5) / scale
    with b.layer(SATURATIONS + node.layer):
        low, high = (b.where(b.map("abs", half) < limit, 0, half * 0 + 1) for half in halves)
        return cells, low + high
