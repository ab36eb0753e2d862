"""From checked rows to jobs for a backend: which frames run together, and on which thread."""

from collections.abc import Callable
from concurrent.futures import wait

import numpy as np

from voxloom.engine.backend import Job, State
from voxloom.engine.cells import Array
from voxloom.engine.model import Model
from voxloom.engine.threads import Threads

Plan = tuple[Array, Array, Array]  # a job's slots, rows and rounds
Results = tuple[list[Array], Array]  # the outputs, and which rows were lost

_SHARE = 32  # A thread's share is a multiple of this, which fills the lanes of every CPU.


class Dispatcher:
    def __init__(self, model: Model, state: State, threads: int, backend: str) -> None:
        self._execute = model._backend(backend).execute
        self._state, self._shapes = state, list(model.outputs.values())
        self._counting = np.arange(len(state.failed) + 1)
        self._threads = threads
        self._helpers = Threads(threads - 1) if threads > 1 else None
        self._groups = model._frame_groups if backend == "native" and state.memories else None
        self.may_pause = True  # to compile frame groups; whoever serves live streams says no

    def step(self, inputs: list[Array], slots: Array) -> list[Array]:
        """One frame for each slot."""
        rows, counting = len(slots), self._counting
        outputs, lost = self._results(rows)
        if self._helpers and rows > _SHARE:
            failures = self._shared(
                inputs,
                (outputs, lost),
                rows,
                lambda own: (slots[own], counting[own], np.array([len(slots[own])])),
            )
        else:
            job = Job(
                self._state, inputs, outputs, lost, slots, counting, counting[rows : rows + 1]
            )
            failures = self._execute(job)
        return _spoiled(outputs, lost) if failures else outputs

    def run(self, inputs: list[Array], slots: Array, counts: Array) -> Results:
        """`counts` consecutive frames for each slot."""
        outputs, lost = self._results(len(inputs[0]))
        starts = np.cumsum(counts) - counts
        heads = self._groups.heads(counts, self.may_pause) if self._groups else None
        if self._groups and heads is not None:
            for i in np.flatnonzero(heads):
                rows = slice(starts[i], starts[i] + heads[i])
                own = [x[rows] for x in inputs], [y[rows] for y in outputs]
                heads[i] *= self._groups.run(self._state, slots[i], *own)
            starts, counts = starts + heads, counts - heads

        def plan(own: slice) -> Plan:
            """Round t has each stream's frame t. With no memory, any frames can run together."""
            frames = ramps(counts[own])
            owners, rows = slots[own].repeat(counts[own]), starts[own].repeat(counts[own]) + frames
            if not self._state.memories:
                return owners, rows, np.array([len(rows)])
            order = np.argsort(frames, kind="stable")
            return owners[order], rows[order], np.cumsum(np.bincount(frames))

        failures = counts.any() and self._shared(inputs, (outputs, lost), len(slots), plan)
        return _spoiled(outputs, lost) if failures else outputs, lost

    def _results(self, rows: int) -> Results:
        return [np.empty((rows, *shape), "f") for shape in self._shapes], np.zeros(rows, "?")

    def _shared(
        self, inputs: list[Array], results: Results, streams: int, plan: Callable[[slice], Plan]
    ) -> bool:
        """Give each thread a run of the streams. Says whether any row was lost."""
        share = -(-streams // (self._threads * _SHARE)) * _SHARE
        mine, *jobs = (
            Job(self._state, inputs, *results, *plan(slice(first, first + share)))
            for first in range(0, streams, share)
        )
        others = [self._helpers.submit(self._execute, job) for job in jobs if self._helpers]
        try:
            failures = [self._execute(mine)]
        finally:
            if others:
                wait(others)  # the slots stay claimed until nothing writes to them
        return any(failures + [other.result() for other in others])


def ramps(counts: Array) -> Array:
    """0 to count - 1 for each count, joined."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def _spoiled(outputs: list[Array], lost: Array) -> list[Array]:
    for output in outputs:
        output[lost] = np.nan
    return outputs
