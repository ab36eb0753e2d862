"""A step's layout says where its values, tables and weights lie. Every node's lowering reads it."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from voxloom.engine.codegen.arena import LINE, Arena
from voxloom.engine.codegen.costs import L2_CACHE
from voxloom.engine.codegen.planner import plan
from voxloom.engine.codegen.records import RecordPlan
from voxloom.engine.codegen.target import Target
from voxloom.engine.graph.cells import Array, Cells
from voxloom.engine.graph.nodes import Affine, weight_bytes

OrderedWeights = tuple[Affine, Hashable, Any]  # a node, the name of an order, and the weights in it


class WeightStore:
    """A store holds a model's weights in the orders that kernels ask for, and makes each once."""

    def __init__(self, earlier: Iterable[OrderedWeights]) -> None:
        self._orders = {(node.weights_id, order): x for node, order, x in earlier}
        self.made: list[OrderedWeights] = []
        self.arena = Arena()

    def in_order(self, node: Affine, order: Hashable, make: Callable[[], Any]) -> Any:
        if (key := (node.weights_id, order)) not in self._orders:
            self._orders[key] = make()
            self.made.append((node, order, self._orders[key]))
        return self._orders[key]


class StepLayout:
    """Scratch is `[element][lane]`, or with one lane `[stream][element]` for separate streams."""

    def __init__(
        self, records: RecordPlan, target: Target, weights: WeightStore, lanes: int, streams: int
    ) -> None:
        self.records, self.graph, self.target = records, records.graph, target
        self.weights, self.lanes, self.streams = weights, lanes, streams
        # A separate stream's elements fill vectors, and the last vector may overhang its buffer.
        self.plan = plan(records, LINE if lanes == 1 else 1, lanes == records.steps == 1)
        # An odd number of cache lines puts the streams' values in different sets of the cache.
        self.stride = (self.plan.size * lanes // LINE + 1 | 1) * LINE
        self.size = self.stride * streams
        self._uses = Counter[Hashable]()
        # A frame group fetches the weights of its other nodes only once for all its frames.
        each_frame = [x for x in self.graph.nodes if isinstance(x, Affine) and x.across == 1]
        self.overflows_cache = weight_bytes(each_frame) > L2_CACHE

    def workspace(self, size: int) -> int:
        """Give the offset of `size` bytes of scratch that a kernel may use while its call lasts."""
        self.size = max(self.size, self.stride * self.streams + size)
        return self.stride * self.streams

    def start(self, node: int) -> int:
        return self.plan.buffers[node].offset * self.lanes

    def address(self, cells: Cells) -> Array:
        return (self.plan.address(cells) * self.lanes).astype(np.int32)

    def table(self, values: ArrayLike, dtype: DTypeLike = np.int32) -> Array:
        """Make a contiguous copy of these values, next to the step's other tables."""
        source = np.asarray(values)
        memory = self.weights.arena.take(source.size * np.dtype(dtype).itemsize)
        copy = memory.view(dtype).reshape(source.shape)
        copy[...] = source
        return copy

    def tile_table(self, weights: Hashable, tiles: Array) -> Array:
        """Reverse the tiles on every other use of their weights, to start on those in the cache."""
        self._uses[weights] += 1
        return self.table(tiles if self._uses[weights] % 2 else tiles[::-1], np.int64)


def item_offsets(array: Array, axes: int) -> Array:
    """Give the byte offset of each item along the first axes of a contiguous array.

    Tables hold offsets and never addresses, so that they can be kept on disk.
    """
    items = np.arange(math.prod(array.shape[:axes])).reshape(array.shape[:axes])
    return np.asarray(items * array[(0,) * axes].nbytes)


def tiled(size: int, tile: int) -> Array:
    """Give the indices of each tile. The last may overlap, so no kernel has a remainder loop."""
    return np.minimum(np.arange(0, size, tile), size - tile)[:, None] + np.arange(tile)
