"""When to compile frame groups, for streams with many frames ready and too few neighbours."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.engine.passes import Schedule
from voxloom.engine.passes.grouping import PASSING

if TYPE_CHECKING:
    from voxloom.engine.codegen.program import Program

_MOST_NODES, _MOST_CELLS = 5_000, 1 << 20  # of a graph worth unrolling
_BUILD_CYCLES, _BUILD_CYCLES_A_NODE = 3e8, 3e6  # what making the second program costs


class FrameGroups:
    """A second program for a model, built when the frames that it would have sped up pay for it."""

    def __init__(self, schedule: Schedule, single: "Program") -> None:
        graph, graphs = schedule.whole, schedule.phases or [schedule.whole]
        self._single, self.frames = single, single.target.lanes * len(graphs)
        nodes = sum(len(each.nodes) for each in graphs)
        cells = sum(graph.sizes) + sum(x.size for _, x in graph.reads())
        small = nodes <= _MOST_NODES and cells <= _MOST_CELLS
        plain = len(graph.parts()) == 1 and PASSING not in graph.outputs
        self._wanted = small and plain and bool(graph.memories)
        self._debt = _BUILD_CYCLES + _BUILD_CYCLES_A_NODE * nodes

    def build(self) -> None:
        if self._wanted:
            with suppress(ModelError):  # too large when unrolled
                self._single.add_groups()
            self._wanted = False

    def consider(self, counts: Array) -> None:
        """Take note of a job with so many frames for each stream, and build if it is time."""
        if self._wanted and counts.max(initial=0) >= self.frames:
            crowd = self._single.costs.crowd
            shared = np.partition(counts, -crowd)[-crowd] if len(counts) >= crowd else 0
            groups = np.maximum(counts - shared, 0) // self.frames
            self._debt -= groups.sum() * self.frames * self._single.costs.cycles
            if self._debt <= 0:
                self.build()
