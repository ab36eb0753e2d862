"""Running a stream that has many frames ready, and too few neighbours to fill the lanes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import as_strided

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.passes.grouping import PASSING, group_frames
from voxloom.engine.runtime.backend import State

if TYPE_CHECKING:
    from voxloom.engine.codegen.program import Program

_MOST_NODES, _MOST_CELLS = 5_000, 1 << 20  # of a graph worth unrolling
_BUILD_CYCLES, _BUILD_CYCLES_A_NODE = 3e8, 3e6  # what making the second program costs


class FrameGroups:
    """A second program for a model, built when the frames that it would have sped up pay for it."""

    def __init__(self, graph: Graph, single: "Program") -> None:
        self._graph, self._single = graph, single
        self.frames = single.target.lanes
        cells = sum(graph.sizes) + sum(x.size for _, x in graph.reads())
        small = len(graph.nodes) <= _MOST_NODES and cells <= _MOST_CELLS
        self._possible = small and len(graph.parts()) == 1 and PASSING not in graph.outputs
        self._debt = _BUILD_CYCLES + _BUILD_CYCLES_A_NODE * len(graph.nodes)
        self._program: Program | None = None

    def build(self) -> None:
        if self._possible and not self._program:
            try:
                grouped = group_frames(self._graph, self.frames)
                self._passing = grouped.outputs[PASSING].size
                self._program = type(self._single)(grouped, self._single.target, batches=False)
            except ModelError:  # too large when unrolled
                self._possible = False

    def heads(self, counts: Array, may_build: bool) -> Array | None:
        """How many of its first frames each stream should run in groups; None for none."""
        if not self._possible or not len(counts) or counts.max() < self.frames:
            return None
        crowd = self._single.costs.crowd
        shared = np.partition(counts, -crowd)[-crowd] if len(counts) >= crowd else 0
        heads = np.maximum(counts - shared, 0) // self.frames * self.frames
        if not self._program and may_build:
            self._debt -= heads.sum() * self._single.costs.cycles
            if self._debt <= 0:
                self.build()
        return np.asarray(heads) if self._program else None

    def run(
        self, state: State, slot: int, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> bool:
        """Whole groups. On a failure the state is put back, for the slow way to find the frame."""
        assert self._program
        if state.failed[slot]:
            return False
        saved = [held[slot].copy() for held in state.memories.values()]
        steps = np.arange(groups := len(inputs[0]) // self.frames)
        given = [x.reshape(groups, self.frames, -1) for x in inputs]
        # The states between frames are stored only to be checked, so all groups share one row.
        passing = as_strided(np.empty(self._passing, np.float32), (groups, self._passing), (0, 4))
        made = [*(y.reshape(groups, -1) for y in outputs), passing]
        slots, lost = np.full(groups, slot), np.zeros(groups, np.bool_)
        if not self._program.execute((state, given, made, lost, slots, steps, steps[1:])):
            return True
        for held, value in zip(state.memories.values(), saved, strict=True):
            held[slot] = value
        state.failed[slot] = False
        return False
