"""A polyphase filter on the engine, whose sums do not depend on how rows are batched.

Outputs are cut into blocks of whole periods, counted from the start of their stream. Every block
then has the same weights, and is one row for a model with one affine node. A block that is not
complete yet is run all the same, so nothing waits for it, and run again with the next samples.
"""

import numpy as np

from voxloom.engine import Engine, Model
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.cells import Array
from voxloom.stream.runtime import ragged

_LEAST = 96  # outputs in a block, so that the overlap of its inputs is a small part of them
_GROUP = 8  # neighbouring outputs that share their inputs, with zero weights at the ends
_ROWS = 512  # in one step
_LARGEST = 1e30  # that the engine takes


class Block:
    """The model of one block. Output k weighs the inputs from `k * down // up` on."""

    def __init__(self, filters: Array, up: int, down: int) -> None:
        periods = -(-_LEAST // up)
        self.up, self.down, self.taps = up, down, filters.shape[1]
        self.outputs, self.hop = periods * up, periods * down
        groups = -(-self.outputs // _GROUP)
        starts, phases = np.divmod(np.arange(groups * _GROUP).reshape(groups, -1) * down, up)
        shifts = starts - starts[:, :1]
        span = int(shifts.max()) + self.taps
        weights = np.zeros((groups, _GROUP, span), np.float32)
        np.put_along_axis(weights, shifts[..., None] + np.arange(self.taps), filters[phases], 2)
        self.width = int(starts[-1, 0]) + span

        b = Builder()
        y = b.affine(b.input("x", [self.width])[starts[:, :1] + np.arange(span)], weights)
        self.model = Model(b.finish({"y": y.reshape(-1)[: self.outputs]}))


class Blocks:
    def __init__(self, block: Block) -> None:
        self._block, self._engine = block, Engine(block.model, _ROWS)

    def run(self, line: Array, origins: Array, firsts: Array, made: Array) -> Array:
        """Stream i's `made[i]` outputs from `firsts[i]` on. Its input p is at `origins[i] + p`."""
        block = self._block
        # A row may reach outside its stream, but only with zero weights or for unwanted outputs.
        margin = np.zeros(block.width, np.float32)
        line, origins = np.concatenate([margin, line, margin]), origins + block.width
        bad = None
        if not -_LARGEST < line.min() <= line.max() < _LARGEST:
            bad = ~(abs(line) < _LARGEST)
            line[bad] = 0

        earliest, skipped = np.divmod(firsts, block.outputs)
        counts = -(-(skipped + made) // block.outputs) * (made > 0)
        at = ragged.ramps(earliest, counts) * block.hop + origins.repeat(counts)
        windows = ragged.windows(line, block.width)
        rows = np.empty((len(at), block.outputs), np.float32)
        for first in range(0, len(at), _ROWS):
            x = windows[at[first : first + _ROWS]]
            y = self._engine.step({"x": x}, np.arange(len(x)))["y"]
            np.add(y, 0, out=rows[first : first + _ROWS])  # a zero weight could flip a zero's sign
        output = ragged.take(rows.ravel(), ragged.starts(counts) * block.outputs + skipped, made)

        if bad is not None:  # it spoils the outputs that weigh it, and so fails its own stream
            begins = ragged.ramps(firsts, made) * block.down // block.up + origins.repeat(made)
            before = bad.cumsum()
            output[before[begins + block.taps - 1] > before[begins - 1]] = np.nan
        return output
