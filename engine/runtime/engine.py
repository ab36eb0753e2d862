"""An engine holds a model, and the state of many streams."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.backend import State
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import DRAINED, SATURATIONS, STEPS
from voxloom.engine.runtime import arguments
from voxloom.engine.runtime.arguments import FLOAT32
from voxloom.engine.runtime.claims import Claims, Slots
from voxloom.engine.runtime.runnable import Runnable
from voxloom.engine.runtime.threads import SHARE, Background, Helpers

_JOBS_A_THREAD = 4  # in a step, so that a thread whose core is slower can take fewer


class Engine:
    """An engine runs a model on `slots` independent streams.

    Bad values never raise: they put the slot in `failed`, and its rows are NaN until `reset`.
    Threads may use different slots at once; a call on a slot in use raises `BusyError`.
    """

    def __init__(
        self, model: Runnable, slots: int = 1, threads: int = 1, backend: str = "native"
    ) -> None:
        if not isinstance(model, Runnable):
            raise TypeError(f"model must come from load(), not be a {type(model).__name__}")
        self.model = model
        self.slots = arguments.positive("slots", slots)
        self.threads = arguments.positive("threads", threads)
        self._rows = arguments.InputChecker(model.inputs, model.input_scales)
        self._shapes = list(model.outputs.items())
        chosen = model.backend(backend)
        chosen.prepare(self.slots)
        self._state = State(model.graph, chosen.rings, self.slots)
        self._memories = {name: self._state.memories[name] for name in model.states}
        self._drained = self._state.memories.get(DRAINED)
        self._claims = Claims(self._state)
        self._execute = chosen.execute
        self._groups = model.frame_groups if backend == "native" else None
        firsts = np.arange(self.slots)  # A step's `Job` ends with these firsts, counts and done.
        self._one_each = firsts, np.ones_like(firsts), np.empty_like(firsts)
        self._helpers, self._background = Helpers(self.threads - 1), Background()

    @property
    def failed(self) -> frozenset[int]:
        """These slots have met a non-finite value, or an input above 1e30, since their reset."""
        used = self._claims.used()
        return frozenset(used[self._state.failed[used]].tolist())

    def saturations(self, slot: int | None = None) -> dict[str, int]:
        """Count by layer the values that did not fit int16 since the reset, in a slot or all."""
        chosen = self._claims.used(None if slot is None else [slot])
        found = Counter[str]()
        for name, counts in self._state.memories.items():
            if SATURATIONS in name:
                found[name.partition(SATURATIONS)[2]] += int(np.nansum(counts[chosen], dtype=float))
        return dict(+found)

    def step(self, inputs: Mapping[str, ArrayLike], slots: Slots | None = None) -> dict[str, Array]:
        """Give each slot (by default, all) one frame. Returns a row for each, in that order.

        With look-ahead or a stride, a row is zero on the steps that have no output.
        """
        chosen, claim = self._claims.take(slots)  # `holding` would add a fifth to a small step
        try:
            if self._drained is not None:
                self._check_open(chosen)
            return self._step(self._rows.checked(inputs, len(chosen)), chosen)
        finally:
            self._claims.release(claim)

    def submit(
        self, inputs: Mapping[str, ArrayLike], slots: Slots | None = None
    ) -> Future[dict[str, Array]]:
        """Do `step` in the background, on copies of the inputs. The slots are busy meanwhile."""
        with ExitStack() as stack:
            chosen = stack.enter_context(self._claims.holding(slots))
            rows = [x.copy() for x in self._rows.checked(inputs, len(chosen))]
            claim = stack.pop_all()

        def work() -> dict[str, Array]:
            with claim:
                self._check_open(chosen)
                return self._step(rows, chosen)

        future = self._background.submit(work)
        future.add_done_callback(lambda _: claim.close())  # also if it is cancelled
        return future

    def run(self, inputs: Mapping[str, ArrayLike], slot: int = 0) -> dict[str, Array]:
        """Give one slot consecutive frames. Returns the rows that are ready; see `flush`."""
        with self._claims.holding([slot]) as chosen:
            rows = self._rows.checked(inputs, None)
            self._check_open(chosen)
            return self._run_one(rows, chosen)

    def run_many(
        self, inputs: Mapping[str, ArrayLike], slots: Slots, counts: Slots
    ) -> tuple[dict[str, Array], Array]:
        """Do `run` for many slots at once: the first takes `counts[0]` rows, and so on.

        Returns the outputs, in the same order, and their counts. A failed slot's rows end before
        the frame on which it failed.
        """
        with self._claims.holding(slots) as chosen:
            frames = arguments.counts(counts, len(chosen))
            rows = self._rows.checked(inputs, int(frames.sum()))
            self._check_open(chosen)
            outputs, keep, good = self._run(rows, chosen, frames)
        if (keep := keep & good).all():
            return outputs, frames
        kept = np.bincount(np.arange(len(chosen)).repeat(frames)[keep], minlength=len(chosen))
        return {name: x[keep] for name, x in outputs.items()}, kept

    def flush(self, slot: int = 0) -> dict[str, Array]:
        """End a stream, and return the rows that look-ahead still holds. Then `reset` the slot."""
        with self._claims.holding([slot]) as chosen:
            graph, drained, count = self.model.graph, self._drained, 0
            if drained is not None and not drained[slot] and (graph.lookahead or graph.tail):
                drained[slot], count = 1, graph.tail
            rows = [np.zeros((count, *shape), np.float32) for shape in self._rows.shapes.values()]
            return self._run_one(rows, chosen)

    def reset(self, slots: int | Slots | None = None) -> None:
        """Make a slot, several, or by default all, as in a new engine."""
        self._claims.clear([slots] if isinstance(slots, int | np.integer) else slots)

    def query_state(self, slot: int = 0) -> dict[str, Array]:
        """Copy a slot's memories, keyed and shaped as `model.states`."""
        with self._claims.holding([slot]):
            return {name: np.array(held[slot]) for name, held in self._memories.items()}

    def set_state(self, slot: int, state: Mapping[str, ArrayLike]) -> None:
        """Replace the memories named, all of them or none. A failed slot stays failed."""
        with self._claims.holding([slot]):
            for name, value in arguments.state(self._memories, state).items():
                self._memories[name][slot] = value
                self._state.failed[slot] |= not np.isfinite(value).all()

    def _step(self, inputs: list[Array], slots: Array) -> dict[str, Array]:
        """Take one step. Nothing is factored out, since a call slows a small step by 3%."""
        rows, results = len(slots), {}
        for name, shape in self._shapes:
            results[name] = np.empty((rows, *shape), FLOAT32)
        outputs = [*results.values()]
        if rows > SHARE and self.threads > 1:
            failures = self._share_out(inputs, outputs, (slots, *self._one_each), _JOBS_A_THREAD)
        else:
            failures = self._execute((self._state, inputs, outputs, slots, *self._one_each))
        if failures:
            for output in outputs:
                output[self._state.failed[slots]] = np.nan
        return results

    def _run(
        self, inputs: list[Array], slots: Array, counts: Array
    ) -> tuple[dict[str, Array], Array, Array]:
        """Give all rows, and masks of those that are due and those that precede any failure."""
        outputs = {name: np.empty((len(inputs[0]), *s), FLOAT32) for name, s in self._shapes}
        firsts, done = np.cumsum(counts) - counts, np.empty_like(counts)
        frames = np.arange(len(inputs[0])) - firsts.repeat(counts)
        valid = np.ones(len(frames), np.bool_)
        if self.model.lookahead or self.model.stride > 1:
            due = frames + self._state.memories[STEPS][slots].repeat(counts) - self.model.lookahead
            valid = (due >= 0) & (due % self.model.stride == 0)
        if self._groups:
            self._groups.consider(counts)
        self._share_out(inputs, [*outputs.values()], (slots, firsts, counts, done), 1)
        return outputs, valid, frames < done.repeat(counts)

    def _run_one(self, inputs: list[Array], slot: Array) -> dict[str, Array]:
        outputs, valid, good = self._run(inputs, slot, np.array([len(inputs[0])]))
        for output in outputs.values():
            output[~good] = np.nan
        return outputs if valid.all() else {name: x[valid] for name, x in outputs.items()}

    def _share_out(
        self, inputs: list[Array], outputs: list[Array], streams: tuple[Array, ...], each: int
    ) -> bool:
        slots, firsts, counts, done = streams
        jobs = [
            (self._state, inputs, outputs, slots[own], firsts[own], counts[own], done[own])
            for own in self._helpers.shares(len(slots), each)
        ]
        return self._helpers.share_out(self._execute, jobs)

    def _check_open(self, slots: Array) -> None:
        if self._drained is not None and (ended := self._drained[slots] != 0).any():
            raise ValueError(f"slot {slots[ended][0]} was flushed: reset it first")
