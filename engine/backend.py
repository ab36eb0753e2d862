"""The runtime hands a backend the state of all slots, and jobs to run on them."""

import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine import system
from voxloom.engine.graph.cells import Array, Shape
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.graph.rings import Rings
from voxloom.engine.structs import Struct

# A slot's record begins with this. `failed` is read as one byte, and `steps` advances the rings.
HEADER = Struct("failed steps")
_LINE = 64  # bytes of a cache line
_LARGE = 1 << 16  # bytes of a record whose pages are worth giving back


def offsets(graph: Graph) -> tuple[dict[str, int], int]:
    """Say where each memory begins in a slot's record, and where the last ends."""
    starts, end = {}, HEADER.size
    for name, node in graph.memories.items():
        starts[name] = end + -end % (_LINE if node.initial.nbytes >= _LINE else 4)
        end = starts[name] + node.initial.nbytes
    return starts, end + -end % 8


class RingView:
    """This lets a memory that has rings be read and written by slot, like a plain array."""

    def __init__(self, flat: Array, steps: Array, rings: Rings, shape: Shape) -> None:
        self._flat, self._steps, self._rings = flat, steps, rings
        self.shape, self.dtype = (len(flat), *shape), flat.dtype

    def __getitem__(self, slots: Array | int) -> Array:
        chosen = np.reshape(slots, -1)
        values = np.empty((len(chosen), self._flat.shape[1]), self.dtype)
        for row, slot in zip(values, chosen, strict=True):
            row[self._rings.after(int(self._steps[slot]))] = self._flat[slot]
        return values.reshape(np.shape(slots) + self.shape[1:])

    def __setitem__(self, slots: Array | int, values: ArrayLike) -> None:
        chosen = np.reshape(slots, -1)
        for row, slot in zip(np.reshape(values, (len(chosen), -1)), chosen, strict=True):
            self._flat[slot] = row[self._rings.after(int(self._steps[slot]))]


class State:
    """Each slot has one flat record, with `extra` bytes at its end for the caller's own state.

    `memories` are indexed by slot, and are the same whatever the CPU's lane width.
    """

    def __init__(
        self, graph: Graph, rings: Mapping[str, Rings], slots: int, extra: int = 0
    ) -> None:
        starts, self.size = offsets(graph)
        lines = math.ceil((self.size + extra) / _LINE) | 1  # odd, to spread slots over the cache
        self._initial = np.zeros(lines * _LINE, np.uint8)
        size = slots * len(self._initial) + _LINE
        self._pages = _pages(size) if len(self._initial) >= _LARGE else None
        memory = np.frombuffer(self._pages, np.uint8) if self._pages else np.zeros(size, np.uint8)
        self.records = memory[-memory.ctypes.data % _LINE :][: len(memory) - _LINE]
        self.records = self.records.reshape(slots, -1)
        self.failed = self.records[:, 0].view(np.bool_)
        self.memories: dict[str, Array | RingView] = {}
        for name, node in graph.memories.items():
            initial, own = node.initial, slice(starts[name], starts[name] + node.initial.nbytes)
            flat = self.records[:, own].view(initial.dtype)
            if name in rings:
                steps = self.records[:, : HEADER.size].view(HEADER.dtype)["steps"][:, 0]
                self.memories[name] = RingView(flat, steps, rings[name], initial.shape)
                initial = initial.ravel()[rings[name].order]
            else:
                self.memories[name] = flat.reshape(slots, *initial.shape)
            self._initial[own] = np.frombuffer(initial.tobytes(), np.uint8)

    def reset(self, slots: Array | int | slice) -> None:
        """A slot must be reset before its first use. Until then it takes no memory."""
        self.records[slots] = self._initial

    def release(self, slots: Sequence[int]) -> None:
        """Give the memory of large records back. They must be reset before their next use."""
        if self._pages:
            pitch, page = len(self._initial), mmap.PAGESIZE
            for slot in slots:
                first, end = math.ceil(slot * pitch / page), (slot + 1) * pitch // page
                system.release(self._pages, first * page, max(end - first, 0) * page)


def _pages(size: int) -> mmap.mmap | None:
    try:
        return system.huge_pages(size, reserve=False)
    except OSError:
        raise MemoryError(f"there is no room for {size:,} bytes of slots") from None


# Stream i feeds `counts[i]` rows of the inputs, from `firsts[i]` on, to slot `slots[i]`. All arrays
# are already checked, and contiguous but for the distance between the rows of an input. A class
# would be slow to make.
Job = tuple[
    State,
    Sequence[Array],  # inputs, in the graph's order
    Sequence[Array],  # outputs, with a row for each row of the inputs
    Array,  # slots, int64, all different
    Array,  # firsts
    Array,  # counts
    Array,  # done: for the backend to say how many rows came before the stream's slot failed
]


class Backend(Protocol):
    rings: dict[str, Rings]  # that it keeps in a `State`

    def prepare(self, streams: int) -> None:
        """Make what jobs of up to this many streams need."""

    def execute(self, job: Job) -> bool:
        """Take the steps, and say whether any of the slots has failed. Calls may overlap."""
