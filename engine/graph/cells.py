"""Cells: the names of single elements.

A cell is an int64 that says "element e of node n", and a tensor is an array of cells. Moving data
(slice, concat, transpose, pad, gather, scatter) is therefore NumPy applied to cells while the
graph is built, and costs nothing when it runs.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Cells = NDArray[np.int64]
Shape = tuple[int, ...]
C = TypeVar("C", int, Cells)

ZERO = 0  # Node 0 of every graph is the constant 0.0, so padding cells with 0 pads data with 0.


def cells_of(node: int, size: int) -> Cells:
    return np.arange(size, dtype=np.int64) + (node << 32)


def node_of(cells: C) -> C:
    return cells >> 32


def element_of(cells: C) -> C:
    return cells & 0xFFFFFFFF


def sources(cells: Cells) -> list[int]:
    """The nodes that these cells belong to, in order."""
    if not cells.size:
        return []
    first, last = node_of(int(cells.min())), node_of(int(cells.max()))
    if first == last:
        return [first]
    found = np.flatnonzero(np.bincount(node_of(cells).ravel() - first)) + first
    return list(found.tolist())


class CellTable:
    """One entry for every cell of a graph, for analyses that work element by element.

    With `rows`, each cell has so many entries, along a first axis.
    """

    def __init__(self, sizes: Sequence[int], dtype: type, *rows: int) -> None:
        self._starts = np.cumsum([0, *sizes])
        self._entries: Array = np.zeros((*rows, self._starts[-1]), dtype)

    def of(self, node: int) -> Array:
        """A writable view of one node's entries."""
        return self._entries[..., self._starts[node] : self._starts[node + 1]]

    def __getitem__(self, cells: Cells) -> Array:
        return np.asarray(self._entries.take(self._positions(cells), axis=-1))

    def __setitem__(self, cells: Cells, value: object) -> None:
        self._entries[..., self._positions(cells)] = value

    def count(self, cells: Cells) -> None:
        """Add one to an entry for each time that its cell appears."""
        one = self._entries.dtype.type(1)  # NumPy is ten times slower with a Python number.
        np.add.at(self._entries, self._positions(cells), one)

    def _positions(self, cells: Cells) -> Cells:
        return np.asarray(self._starts[node_of(cells)] + element_of(cells))
