"""What lowering a node needs to know, and what it gives."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from voxloom.engine.codegen.arena import LINE, Arena
from voxloom.engine.codegen.costs import SECOND_CACHE
from voxloom.engine.codegen.planner import plan
from voxloom.engine.codegen.records import Records
from voxloom.engine.codegen.target import Target
from voxloom.engine.graph.cells import Array, Cells
from voxloom.engine.graph.nodes import Affine, weight_bytes


class Kernel(NamedTuple):
    """Code: `write(function, *options)` makes it. Nodes with equal kernels share one function.

    The function takes three pointers: the scratch memory, its call's arguments, and the batch.
    """

    write: Callable[..., None]
    options: tuple[Hashable, ...]


class Call(NamedTuple):
    """One node's work. Each argument is an int64: a number, or the address of an array."""

    code: Kernel | Any  # or a ctypes callback
    arguments: tuple[int | Array, ...]
    takes_all: bool = False  # streams that lie apart; otherwise it is called for each


Stored = tuple[Affine, Hashable, Any]


class Weights:
    """A model's weights in the orders that kernels have asked for. Each is made once."""

    def __init__(self, earlier: Iterable[Stored] = ()) -> None:
        self._orders = {(node.weights_id, order): x for node, order, x in earlier}
        self.made: list[Stored] = []
        self.arena = Arena()

    def in_order(self, node: Affine, order: Hashable, make: Callable[[], Any]) -> Any:
        if (key := (node.weights_id, order)) not in self._orders:
            self._orders[key] = make()
            self.made.append((node, order, self._orders[key]))
        return self._orders[key]


@dataclass
class Layout:
    """A batch's scratch memory: `[element][lane]`, or with one lane `[stream][element]`."""

    records: Records
    target: Target
    weights: Weights
    lanes: int
    streams: int = 1  # that lie apart

    def __post_init__(self) -> None:
        self.graph = self.records.graph
        # A lone stream has its elements across the vector, and the last may overhang a buffer.
        self.plan = plan(self.records, alignment=LINE if self.lanes == 1 else 1)
        self.stride = _stride(self.plan.size * self.lanes)
        self._uses = Counter[Hashable]()
        self._spare = 0
        # A frame group fetches the weights of its other nodes only once for all its frames.
        each_frame = [x for x in self.graph.nodes if isinstance(x, Affine) and x.across == 1]
        self.overflows_cache = weight_bytes(each_frame) > SECOND_CACHE

    @property
    def size(self) -> int:
        return self.stride * self.streams + self._spare

    def spare(self, size: int) -> int:
        """Where a kernel may keep so many bytes, for as long as its call lasts."""
        self._spare = max(self._spare, size)
        return self.stride * self.streams

    def start(self, node: int) -> int:
        return self.plan.buffers[node].offset * self.lanes

    def address(self, cells: Cells) -> Array:
        return (self.plan.address(cells) * self.lanes).astype(np.int32)

    def table(self, values: ArrayLike, dtype: DTypeLike) -> Array:
        """A contiguous copy, next to this layout's other tables."""
        source = np.asarray(values)
        memory = self.weights.arena.take(source.size * np.dtype(dtype).itemsize)
        copy = memory.view(dtype).reshape(source.shape)
        copy[...] = source
        return copy

    def to_and_fro(self, weights: Hashable, tiles: Array) -> Array:
        """Each use of the same weights begins with those that the last one left in the cache."""
        self._uses[weights] += 1
        return tiles if self._uses[weights] % 2 else tiles[::-1]


def _stride(size: int) -> int:
    """An odd number of cache lines, so that the streams' values fall in different sets."""
    return (size // LINE + 1 | 1) * LINE


def places(array: Array, axes: int) -> Array:
    """The offset of each item along the first axes of a contiguous array.

    Tables hold offsets and never addresses, so that they can be kept on disk.
    """
    items = np.arange(math.prod(array.shape[:axes])).reshape(array.shape[:axes])
    return np.asarray(items * array[(0,) * axes].nbytes)


def starts(size: int, tile: int) -> Array:
    """Where tiles begin. The last may overlap the one before, so no kernel has a remainder loop."""
    return np.minimum(np.arange(0, size, tile), size - tile)
