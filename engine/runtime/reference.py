"""The backend that interprets a graph in NumPy: the compiler's oracle, and its fallback."""

import numpy as np

from voxloom.engine.backend import Job
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.limits import MAX_INPUT
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.graph.rings import Rings
from voxloom.engine.graph.semantics import trace

_BATCH = 16  # rows at a time, since every node's result is kept until the step ends


class Reference:
    """The backend that interprets a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.rings: dict[str, Rings] = {}

    def prepare(self, streams: int) -> None:
        pass

    def execute(self, job: Job) -> bool:
        state, _, _, slots, firsts, counts, done = job
        good = np.zeros(len(slots), np.int64)
        counts = counts[: len(slots)]
        for frame in range(counts.max(initial=0)):
            going = np.flatnonzero((counts > frame) & ~state.failed[slots])
            for first in range(0, len(going), _BATCH):
                batch = going[first : first + _BATCH]
                self._step(job, firsts[batch] + frame, slots[batch])
            good[going] += ~state.failed[slots[going]]
        done[: len(slots)] = good
        return bool(state.failed[slots].any())

    def _step(self, job: Job, rows: Array, slots: Array) -> None:
        graph, (state, given, outputs, *_) = self._graph, job
        inputs = {name: x[rows] for name, x in zip(graph.inputs, given, strict=True)}
        step = trace(graph, inputs, {name: held[slots] for name, held in state.memories.items()})

        def within(values: Array, limit: np.float32) -> Array:
            return np.asarray((np.abs(values) <= limit).reshape(len(rows), -1).all(axis=1))

        good = [within(x, np.float32(MAX_INPUT)) for x in inputs.values()]
        good += [within(step[cells], np.finfo(np.float32).max) for cells in graph.results]
        for output, cells in zip(outputs, graph.outputs.values(), strict=True):
            output[rows] = step[cells]
        for name, cells in graph.writes.items():
            state.memories[name][slots] = step[cells]
        state.failed[slots] = ~np.all(good, axis=0)
