"""The engine: a model, and the state of many streams."""

import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine import arguments
from voxloom.engine.backend import Job, State
from voxloom.engine.cells import Array
from voxloom.engine.errors import BusyError
from voxloom.engine.frame_groups import FrameGroups
from voxloom.engine.graph import DRAINED, SATURATIONS, STEPS
from voxloom.engine.model import Model

Slots = Sequence[int] | Array
_SHARE = 32  # A thread's share is a multiple of this, which fills the lanes of every CPU.


class Engine:
    """Runs a model on `slots` independent streams.

    Bad values never raise: they put the slot in `failed`, and its rows are NaN until `reset`.
    Threads may use different slots at once; a call on a slot in use raises `BusyError`.
    """

    def __init__(
        self, model: Model, slots: int = 1, threads: int = 1, backend: str = "native"
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must come from load(), not be a {type(model).__name__}")
        self.model = model
        self.slots = arguments.positive("slots", slots)
        self.threads = arguments.positive("threads", threads)
        self._inputs, self._outputs, self._scales = model.inputs, model.outputs, model.input_scales
        self._backend = model._backend(backend)
        self._state = State(model.graph, self.slots)
        self._memories = {name: self._state.memories[name] for name in model.states}
        self._groups = model._frame_groups if backend == "native" and self._state.memories else None
        self._may_pause = True  # to compile frame groups; whoever serves live streams says no
        self._helpers = ThreadPoolExecutor(self.threads - 1) if self.threads > 1 else None
        self._background = ThreadPoolExecutor(os.cpu_count())  # threads start on first use
        self._lock = threading.Lock()
        self._busy: set[int] = set()

    @property
    def failed(self) -> frozenset[int]:
        """Slots that met a non-finite value, or an input above 1e30, since their last reset."""
        return frozenset(np.flatnonzero(self._state.failed).tolist())

    def saturations(self, slot: int | None = None) -> dict[str, int]:
        """By layer, how many values did not fit int16 since the reset, in a slot or in all."""
        chosen = arguments.slots(range(self.slots) if slot is None else [slot], self.slots)[0]
        found = Counter[str]()
        for name, counts in self._state.memories.items():
            if SATURATIONS in name:
                found[name.partition(SATURATIONS)[2]] += int(np.nansum(counts[chosen], dtype=float))
        return dict(+found)

    def step(self, inputs: Mapping[str, ArrayLike], slots: Slots | None = None) -> dict[str, Array]:
        """Give each slot (by default, all) one frame. Returns a row for each, in that order.

        With look-ahead or a stride, a row is zero on the steps that have no output.
        """
        with self._claim(range(self.slots) if slots is None else slots) as chosen:
            rows = arguments.rows(self._inputs, self._scales, inputs, len(chosen))
            return self._execute(rows, chosen, None)[0]

    def submit(
        self, inputs: Mapping[str, ArrayLike], slots: Slots | None = None
    ) -> Future[dict[str, Array]]:
        """`step` in the background. The inputs are copied, and the slots busy until it is done."""
        with ExitStack() as stack:
            chosen = stack.enter_context(self._claim(range(self.slots) if slots is None else slots))
            rows = [
                x.copy() for x in arguments.rows(self._inputs, self._scales, inputs, len(chosen))
            ]
            claim = stack.pop_all()

        def work() -> dict[str, Array]:
            with claim:
                return self._execute(rows, chosen, None)[0]

        future = self._background.submit(work)
        future.add_done_callback(lambda _: claim.close())  # also if it is cancelled
        return future

    def run(self, inputs: Mapping[str, ArrayLike], slot: int = 0) -> dict[str, Array]:
        """Give one slot consecutive frames. Returns the rows that are ready; see `flush`."""
        with self._claim([slot]) as chosen:
            rows = arguments.rows(self._inputs, self._scales, inputs, None)
            return self._run(rows, chosen, np.array([len(rows[0])]))

    def run_many(
        self, inputs: Mapping[str, ArrayLike], slots: Slots, counts: Slots
    ) -> tuple[dict[str, Array], Array]:
        """`run` for many slots at once: `counts[0]` rows for the first slot, and so on.

        Returns the outputs, laid out likewise, and their counts. A failed slot's rows end before
        the frame on which it failed.
        """
        with self._claim(slots) as chosen:
            frames = arguments.counts(counts, len(chosen))
            rows = arguments.rows(self._inputs, self._scales, inputs, int(frames.sum()))
            valid = self._valid(chosen, frames)
            outputs, lost = self._execute(rows, chosen, frames)
        keep = valid & ~lost
        if keep.all():
            return outputs, frames
        owners = np.repeat(np.arange(len(chosen)), frames)
        kept = np.bincount(owners[keep], minlength=len(chosen))
        return {name: x[keep] for name, x in outputs.items()}, kept

    def flush(self, slot: int = 0) -> dict[str, Array]:
        """End a stream, and return the rows that look-ahead still holds. Then `reset` the slot."""
        with self._claim([slot]) as chosen:
            drained = self._state.memories.get(DRAINED)
            count = 0 if drained is None or drained[slot] else self.model.lookahead
            if drained is not None and count:
                drained[slot] = 1
            rows = [np.zeros((count, *shape), np.float32) for shape in self._inputs.values()]
            return self._run(rows, chosen, np.array([count]), flushing=True)

    def reset(self, slots: int | Slots | None = None) -> None:
        """Make a slot, several, or by default all, as in a new engine."""
        chosen = np.arange(self.slots) if slots is None else np.atleast_1d(slots)
        with self._claim(chosen) as checked:
            self._state.reset(checked)

    def query_state(self, slot: int = 0) -> dict[str, Array]:
        """Copies of a slot's memories, keyed and shaped as `model.states`."""
        with self._claim([slot]):
            return {name: np.array(held[slot]) for name, held in self._memories.items()}

    def set_state(self, slot: int, state: Mapping[str, ArrayLike]) -> None:
        """Replace the memories named, all of them or none. A failed slot stays failed."""
        with self._claim([slot]):
            for name, value in arguments.state(self._memories, state).items():
                self._memories[name][slot] = value
                self._state.failed[slot] |= not np.isfinite(value).all()

    def _claim(self, slots: Slots) -> "_Claim":
        return _Claim(self._lock, self._busy, *arguments.slots(slots, self.slots))

    def _run(
        self, rows: list[Array], slots: Array, counts: Array, flushing: bool = False
    ) -> dict[str, Array]:
        valid = self._valid(slots, counts)
        outputs, _ = self._execute(rows, slots, counts, flushing)
        return outputs if valid.all() else {name: x[valid] for name, x in outputs.items()}

    def _valid(self, slots: Array, counts: Array) -> Array:
        """Which of the coming steps have an output."""
        if not self.model.lookahead and self.model.stride == 1:
            return np.ones(counts.sum(), np.bool_)
        frame = np.repeat(self._state.memories[STEPS][slots], counts) + _ramps(counts)
        frame -= self.model.lookahead
        return np.asarray((frame >= 0) & (frame % self.model.stride == 0))

    def _execute(
        self, inputs: list[Array], slots: Array, counts: Array | None, flushing: bool = False
    ) -> tuple[dict[str, Array], Array]:
        """Run `counts` frames (None: one) on each slot. Returns the outputs and the lost rows."""
        drained = self._state.memories.get(DRAINED)
        if drained is not None and not flushing and drained[slots].any():
            raise ValueError(f"slot {slots[drained[slots] != 0][0]} was flushed: reset it first")
        total = len(inputs[0])
        outputs = [np.empty((total, *shape), np.float32) for shape in self._outputs.values()]
        lost = np.zeros(total, np.bool_)

        starts = None if counts is None else np.cumsum(counts) - counts
        if counts is not None and starts is not None and self._groups:
            done = self._run_groups(self._groups, inputs, outputs, slots, starts, counts)
            starts, counts = starts + done, counts - done

        def work(first: int, last: int) -> bool:
            if counts is None or starts is None:
                plan = slots[first:last], np.arange(first, last), np.array([last - first])
            else:
                own = slice(first, last)
                plan = _schedule(slots[own], starts[own], counts[own], bool(self._state.memories))
            return self._backend.execute(Job(self._state, inputs, outputs, lost, *plan))

        streams = len(slots)
        if self._helpers is None or streams <= _SHARE:
            any_lost = total > 0 and work(0, streams)
        else:
            share = -(-streams // (self.threads * _SHARE)) * _SHARE
            others = [
                self._helpers.submit(work, first, min(first + share, streams))
                for first in range(share, streams, share)
            ]
            try:
                any_lost = work(0, share)
            finally:
                wait(others)  # the slots stay claimed until nothing writes to them
            any_lost |= any([other.result() for other in others])  # noqa: C419
        if any_lost:
            for output in outputs:
                output[lost] = np.nan
        return dict(zip(self._outputs, outputs, strict=True)), lost

    def _run_groups(
        self,
        groups: FrameGroups,
        inputs: list[Array],
        outputs: list[Array],
        slots: Array,
        starts: Array,
        counts: Array,
    ) -> Array | int:
        """Run the first frames of long streams in frame groups. Returns how many of each."""
        heads = groups.heads(counts, self._may_pause)
        if heads is None:
            return 0
        for i in np.flatnonzero(heads):
            rows = slice(starts[i], starts[i] + heads[i])
            own = [x[rows] for x in inputs], [y[rows] for y in outputs]
            heads[i] *= groups.run(self._state, slots[i], *own)
        return heads


class _Claim:
    """Holds slots for one call. A class, since `contextmanager` is slow beside a small step."""

    def __init__(self, lock: threading.Lock, busy: set[int], slots: Array, wanted: set[int]):
        self._lock, self._busy, self._slots, self._wanted = lock, busy, slots, wanted

    def __enter__(self) -> Array:
        with self._lock:
            if not self._busy.isdisjoint(self._wanted):
                raise BusyError(f"slot {min(self._busy & self._wanted)} is busy with another call")
            self._busy |= self._wanted
        return self._slots

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._busy -= self._wanted


def _ramps(counts: Array) -> Array:
    """0 to count - 1 for each count, joined."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def _schedule(
    slots: Array, starts: Array, counts: Array, in_turn: bool
) -> tuple[Array, Array, Array]:
    """A job's slots, rows and rounds. Round t has each stream's frame t, if frames go in turn."""
    frames = _ramps(counts)
    slots, rows = np.repeat(slots, counts), np.repeat(starts, counts) + frames
    if not in_turn:
        return slots, rows, np.array([len(rows)])
    order = np.argsort(frames, kind="stable")
    return slots[order], rows[order], np.cumsum(np.bincount(frames))
