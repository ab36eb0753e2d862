"""What the runtime hands to a backend."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import Graph


class State:
    """Every slot's memories. A memory is `(slots, *shape)`, whatever the CPU's lane width."""

    def __init__(self, graph: Graph, slots: int) -> None:
        self._initial = {name: node.initial for name, node in graph.memories.items()}
        self.memories = {
            name: np.empty((slots, *initial.shape), initial.dtype)
            for name, initial in self._initial.items()
        }
        self.failed = np.zeros(slots, np.bool_)
        self.arrays = self.failed, *self.memories.values()
        self.reset(np.arange(slots))

    def reset(self, slots: Array) -> None:
        for name, initial in self._initial.items():
            self.memories[name][slots] = initial
        self.failed[slots] = False


# Steps to take: step i feeds row `rows[i]` of the inputs to slot `slots[i]`. They come in rounds.
# No memory is used twice in a round, so a round can run as a batch. All arrays are already checked,
# and contiguous but for the distance between rows. A class would be slow to make.
Job = tuple[
    State,
    Sequence[Array],  # inputs, in the graph's order
    Sequence[Array],  # outputs
    Array,  # lost: a bool for each row, set if its slot has failed by the end of that step
    Array,  # slots, int64
    Array,  # rows, int64
    Array,  # cuts, int64: the steps at which a new round begins
]
ONE_ROUND = np.zeros(0, np.int64)


class Backend(Protocol):
    def execute(self, job: Job) -> bool:
        """Take the steps, and say whether any row was lost. Calls may overlap."""
