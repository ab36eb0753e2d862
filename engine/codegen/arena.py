"""Weights, tables and scratch get their memory here.

Weights that only just fit a cache do not fit it when they lie on scattered 4 KiB pages, some of
which compete for the same sets. On a huge page they are contiguous, and need one TLB entry.
"""

import numpy as np

from voxloom.engine import system
from voxloom.engine.graph.cells import Array

LINE = 64  # bytes in a cache line, and in the widest vector
_HUGE_PAGE = 2 << 20
_SMALL = 128 << 10  # less than this is not worth a huge page


class Arena:
    """An arena hands out zeroed bytes that start on a cache line, from as few pages as it can."""

    def __init__(self) -> None:
        self._free = aligned(0)
        self._taken = 0

    def take(self, size: int) -> Array:
        """Take `size` bytes. A kernel may read up to a cache line past their end."""
        padded = size + -size % LINE
        self._taken += padded
        if (needed := padded + LINE) > len(self._free):
            self._free = aligned(max(needed, _HUGE_PAGE) if self._taken > _SMALL else needed)
        taken, self._free = self._free[:size], self._free[padded:]
        return taken


def aligned(size: int) -> Array:
    """Allocate zeroed bytes that start on a cache line, or on a huge page if they are many."""
    whole = size + -size % _HUGE_PAGE
    if size >= _SMALL and (pages := system.huge_pages(whole + _HUGE_PAGE)):
        memory = np.frombuffer(pages, np.uint8)
        return memory[-memory.ctypes.data % _HUGE_PAGE :][:whole]
    memory = np.zeros(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size]
