"""Delay lines and caches: the parts of a memory that only move along by a row on each step.

Compiled code keeps each as a *ring*. Its rows stay where they are, and the newest takes the place
of the oldest. The cells show which parts these are, whatever the shape and the axis of time.
"""

from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array, element_of, node_of
from voxloom.engine.graph.nodes import Graph, Memory

_NARROWEST = 32  # elements in a row
_FEWEST = 1024  # elements that a memory's rings must save from moving


class RingSpan(NamedTuple):
    """Rows that follow one another in a slot's record. With one row, it is no ring."""

    start: int  # in elements, from the start of the memory
    rows: int
    width: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.width


class Rings(NamedTuple):
    """How a memory lies in a record. After t steps, a span's row r is at `(r + t) % rows`."""

    order: Array  # the memory's elements as they lie after a reset: oldest rows first
    spans: tuple[RingSpan, ...]

    def after(self, steps: int) -> Array:
        """The elements as they lie so many steps later."""
        parts = list[Array]()
        for span in self.spans:  # `np.roll` would copy each once more, and is slow to start.
            cut = span.end - steps % span.rows * span.width
            parts += self.order[cut : span.end], self.order[span.start : cut]
        return np.concatenate(parts)


def find_rings(graph: Graph) -> dict[str, Rings]:
    found = {}
    for number, node in enumerate(graph.nodes):
        if isinstance(node, Memory) and node.size > _FEWEST:
            written = graph.writes[node.name].ravel()
            moves = (node_of(written) == number) & (element_of(written) != np.arange(node.size))
            rings = _chains(np.where(moves, element_of(written), -1))
            if sum(ring[1:].size for ring in rings) >= _FEWEST:
                found[node.name] = _laid_out(rings, node.size)
    return found


def _chains(source: Array) -> list[Array]:
    """`(rows, width)` elements, of which each row takes the next one's values."""
    takers = np.bincount(source[source >= 0], minlength=len(source))
    if takers.max() > 1:
        return []
    rows, rings = [np.flatnonzero((takers == 0) & (source >= 0))], []
    while len(rows[-1]) >= _NARROWEST:
        if (newest := source[rows[-1]] < 0).any():
            table = np.stack(rows)
            ring, rows = table[:, newest], list(table[:, ~newest])
            if ring.shape[1] >= _NARROWEST:
                rings.append(ring)
        rows.append(source[rows[-1]])
    return rings


def _laid_out(rings: list[Array], size: int) -> Rings:
    rest = np.ones(size, np.bool_)
    for ring in rings:
        rest[ring] = False
    parts = [*rings, np.flatnonzero(rest)[None]] if rest.any() else rings
    starts = np.cumsum([0, *(part.size for part in parts)]).tolist()
    spans = tuple(RingSpan(start, *part.shape) for start, part in zip(starts, parts, strict=False))
    return Rings(np.concatenate([part.ravel() for part in parts]), spans)
