"""From checked rows to jobs for a backend: which frames run together, and on which thread."""

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime.arguments import FLOAT32
from voxloom.engine.runtime.backend import ONE_ROUND, Job, State
from voxloom.engine.runtime.runnable import Runnable
from voxloom.engine.runtime.threads import Helpers

Plan = tuple[Array, Array, Array]  # a job's slots, rows and cuts
Results = tuple[list[Array], Array]  # the outputs, and which rows were lost

_SHARE = 32  # A thread's share is a multiple of this, which fills the lanes of every CPU.
_JOBS_A_THREAD = 4  # in a step, so that a thread whose core is slower can take fewer


class Dispatcher:
    def __init__(self, model: Runnable, state: State, threads: int, backend: str) -> None:
        self._execute = model.backend(backend).execute
        self._state, self._shapes = state, list(model.outputs.items())
        self._counting = np.arange(len(state.failed))
        self._unread = np.zeros_like(state.failed)  # a step's row is lost if its slot has failed
        self._threads = threads
        self._helpers = Helpers(threads - 1)
        self._groups = model.frame_groups if backend == "native" and state.memories else None
        self.may_pause = True  # to compile frame groups; whoever serves live streams says no

    def step(self, inputs: list[Array], slots: Array) -> dict[str, Array]:
        """One frame for each slot. This is written out flat: each call slows a small step by 3%."""
        rows, results = len(slots), {}
        for name, shape in self._shapes:
            results[name] = np.empty((rows, *shape), FLOAT32)
        outputs = [*results.values()]
        if rows > _SHARE and self._threads > 1:
            failures = self._share_out(self._steps(inputs, outputs, slots))
        else:
            job = self._state, inputs, outputs, self._unread, slots, self._counting, ONE_ROUND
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

        shares = self._shares(len(slots), 1) if counts.any() else []
        if self._share_out([(self._state, inputs, outputs, lost, *plan(own)) for own in shares]):
            _spoil(outputs, lost)
        return outputs, lost

    def _steps(self, inputs: list[Array], outputs: list[Array], slots: Array) -> list[Job]:
        whole = self._state, inputs, outputs, self._unread
        shares = self._shares(len(slots), _JOBS_A_THREAD)
        return [(*whole, slots[own], self._counting[own], ONE_ROUND) for own in shares]

    def _shares(self, streams: int, each: int) -> list[slice]:
        """Runs of the streams, up to `each` for a thread."""
        size = -(-streams // (self._threads * each * _SHARE)) * _SHARE
        return [slice(first, first + size) for first in range(0, streams, size)]

    def _share_out(self, jobs: list[Job]) -> bool:
        """Each thread takes the next job that is left. Says whether any row was lost."""
        left = iter(jobs)

        def work() -> bool:
            try:
                return sum(map(self._execute, left)) > 0
            except Exception:  # from a host call: the other streams must still take their step
                work()
                raise

        return self._helpers.together(work, len(jobs[1 : self._threads]))


def ramps(counts: Array) -> Array:
    """0 to count - 1 for each count, joined."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def _spoil(outputs: list[Array], lost: Array) -> None:
    for output in outputs:
        output[lost] = np.nan
