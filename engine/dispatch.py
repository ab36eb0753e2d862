"""From checked rows to jobs for a backend: which frames run together, and on which thread."""

from collections.abc import Callable
from concurrent.futures import wait

import numpy as np

from voxloom.engine.arguments import FLOAT32
from voxloom.engine.backend import ONE_ROUND, State
from voxloom.engine.cells import Array
from voxloom.engine.model import Model
from voxloom.engine.threads import Threads

Plan = tuple[Array, Array, Array]  # a job's slots, rows and cuts
Results = tuple[list[Array], Array]  # the outputs, and which rows were lost

_SHARE = 32  # A thread's share is a multiple of this, which fills the lanes of every CPU.


class Dispatcher:
    def __init__(self, model: Model, state: State, threads: int, backend: str) -> None:
        self._execute = model._backend(backend).execute
        self._state, self._shapes = state, list(model.outputs.items())
        self._counting = np.arange(len(state.failed))
        self._unread = np.zeros_like(state.failed)  # a step's row is lost if its slot has failed
        self._threads = threads
        self._helpers = Threads(threads - 1) if threads > 1 else None
        self._groups = model._frame_groups if backend == "native" and state.memories else None
        self.may_pause = True  # to compile frame groups; whoever serves live streams says no

    def step(self, inputs: list[Array], slots: Array) -> dict[str, Array]:
        """One frame for each slot. A small model takes no longer than a dozen Python calls."""
        rows, counting, results = len(slots), self._counting, {}
        for name, shape in self._shapes:
            results[name] = np.empty((rows, *shape), FLOAT32)
        outputs, lost = [*results.values()], self._unread
        if self._helpers and rows > _SHARE:
            failures = self._shared(
                inputs, (outputs, lost), rows, lambda own: (slots[own], counting[own], ONE_ROUND)
            )
        else:
            job = self._state, inputs, outputs, lost, slots, counting, ONE_ROUND
            failures = self._execute(job)
        if failures:
            _spoil(outputs, self._state.failed[slots])
        return results

    def run(self, inputs: list[Array], slots: Array, counts: Array) -> Results:
        """`counts` consecutive frames for each slot."""
        outputs = [np.empty((len(inputs[0]), *shape), FLOAT32) for _, shape in self._shapes]
        lost = np.zeros(len(inputs[0]), np.bool_)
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
                return owners, rows, ONE_ROUND
            order = np.argsort(frames, kind="stable")
            return owners[order], rows[order], np.cumsum(np.bincount(frames))[:-1]

        if counts.any() and self._shared(inputs, (outputs, lost), len(slots), plan):
            _spoil(outputs, lost)
        return outputs, lost

    def _shared(
        self, inputs: list[Array], results: Results, streams: int, plan: Callable[[slice], Plan]
    ) -> bool:
        """Give each thread a run of the streams. Says whether any row was lost."""
        share = -(-streams // (self._threads * _SHARE)) * _SHARE
        mine, *jobs = (
            (self._state, inputs, *results, *plan(slice(first, first + share)))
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


def _spoil(outputs: list[Array], lost: Array) -> None:
    for output in outputs:
        output[lost] = np.nan
