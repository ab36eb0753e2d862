"""This decides when to compile frame groups, which serve a few streams with many frames ready."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.engine.passes.grouping import PASSING, can_unroll

if TYPE_CHECKING:
    from voxloom.engine.codegen.program import Program

_MOST_NODES = 5_000  # of a graph worth unrolling
_HEAVY = 1e5  # cycles of a step, below which a live stream gains too little for a slower start
_BUILD_CYCLES, _BUILD_CYCLES_A_NODE = 3e8, 3e6  # what compiling them costs


class FrameGroups:
    """The variant is built once the frames that it would have sped up have paid for it."""

    def __init__(self, program: "Program") -> None:
        schedule = program.schedule
        graph, graphs = schedule.whole, schedule.phases or [schedule.whole]
        self._program, self.frames = program, program.target.lanes * len(graphs)
        nodes = sum(len(each.nodes) for each in graphs)
        small = nodes <= _MOST_NODES and can_unroll(graph)
        plain = len(graph.parts()) == 1 and PASSING not in graph.outputs
        self._wanted = small and plain and bool(graph.memories)
        self._debt = _BUILD_CYCLES + _BUILD_CYCLES_A_NODE * nodes

    def build(self, lanes: int = 0, phase: int = 0) -> None:
        from voxloom.engine.codegen.variants import GroupShape

        if self._wanted:
            with suppress(ModelError):  # too large when unrolled
                self._program.add_groups(GroupShape(lanes or self._program.target.lanes, phase))
            self._wanted = False

    def expect(self, first: int, frames: int) -> None:
        """Build now, for streams that come so many `frames` at a time after their `first` ones."""
        target, costs = self._program.target, self._program.costs
        period = self.frames // target.lanes
        lanes = min(frames // period // target.width * target.width, target.lanes)
        if lanes and costs.cycles >= _HEAVY:
            self.build(lanes, first % period)

    def consider(self, counts: Array) -> None:
        """Take note of a job with `counts` frames for its streams, and build if it is time."""
        self._wanted &= not self._program.has_chains  # which share the weights as well
        if self._wanted and counts.max(initial=0) >= self.frames:
            enough = self._program.costs.groups_below
            shared = np.partition(counts, -enough)[-enough] if len(counts) >= enough else 0
            groups = np.maximum(counts - shared, 0) // self.frames
            self._debt -= groups.sum() * self.frames * self._program.costs.cycles
            if self._debt <= 0:
                self.build()
