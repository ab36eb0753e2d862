"""This kernel convolves each channel of one stream alone, with the channels across the lanes.

Its result lies row by row, as its input does: see `planner`. Padding is skipped.
"""

from math import ceil

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import F32, I32, Variable
from voxloom.engine.codegen.layout import StepLayout, tiled
from voxloom.engine.codegen.maths import activated
from voxloom.engine.graph.cells import ZERO
from voxloom.engine.graph.formula import Formula
from voxloom.engine.graph.nodes import Affine
from voxloom.engine.structs import Struct

# A panel is its biases and then its weights. `bounds` has the offset of each row's list of taps.
_ARGUMENTS = Struct("rows channels bounds* taps* panels* panel_size result")
_MOST_VECTORS = 8
_CACHE = 32 << 10  # A row's inputs and weights should stay in the L1 cache for the next row.


def depthwise(f: KernelFunction, vectors: int, activation: Formula | None) -> None:
    """A tile is `vectors` vectors of one row. A tap is the offsets of an input and its weights."""
    a, across = f.arguments.record(_ARGUMENTS), vectors * f.target.width
    tile, channels = [F32.times(f.target.width)] * vectors, a.channels
    with f.loop(0, channels, across) as first:
        own = f.scratch.at(first.min(channels - across) * 4)
        panel = a.panels.at(first // across * a.panel_size)
        with f.loop(0, a.rows) as row:
            sums = [Variable(bias) for bias in panel.fields(*tile)]
            start, end = a.bounds.item(row), a.bounds.item(row + 1)
            with f.records(a.taps.at(start), end - start, 8) as tap:
                source, column = tap.fields(I32, I32)
                xs, ws = own.at(source).fields(*tile), panel.at(column).fields(*tile)
                for total, x, w in zip(sums, xs, ws, strict=True):
                    total.value = x.multiply_add(w, total.value)
            place = own.at(a.result + row * channels * 4)
            for v, total in enumerate(sums):
                place.put(v * f.target.width, activated(total.value + 0.0, activation))


def lower(layout: StepLayout, number: int, node: Affine) -> KernelCall:
    (channels, rows, _), x, width = node.shape, node.inputs[0][0], layout.target.width
    needed = ceil(channels / width)
    most = _MOST_VECTORS // (2 if 8 * x.shape[1] * _MOST_VECTORS * width > _CACHE else 1)
    vectors = min(ceil(needed / ceil(needed / most)), channels // width)
    real = x != ZERO
    columns = (1 + real.nonzero()[1]) * vectors * width * 4
    taps = layout.table(np.stack([layout.address(x[real]), columns], axis=1))
    bounds = layout.table(8 * np.append(0, real.sum(axis=1).cumsum()), np.int64)
    by_channel = np.hstack([node.bias, node.weights[:, 0]])
    panels = layout.table(by_channel[tiled(channels, vectors * width)].swapaxes(1, 2), np.float32)
    arguments = rows, channels, bounds, taps, panels, panels[0].nbytes, layout.start(number)
    return KernelCall(Kernel(depthwise, (vectors, node.activation)), arguments)
