"""The array layer: streams known by slot number, fed and run many at a time.

It is for one thread. `Hub` puts names, locks and limits on it; a server can use it directly.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime import arguments
from voxloom.stream.audio.encodings import ENCODINGS, Bytes
from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.build import validation
from voxloom.stream.build.stages import Stage
from voxloom.stream.errors import StreamError
from voxloom.stream.runtime import snapshots
from voxloom.stream.runtime.group import Batch, Group
from voxloom.stream.runtime.inbox import Inbox

TURN = 1 << 16  # samples of one stream in one step
MAX_SLOTS = 1 << 17
MAX_FOREIGN_RATES = 64  # in use at once: each has a filter, and a row of history for every slot


class Bank:
    def __init__(
        self,
        stage_at: Callable[[int], Stage],
        slots: int,
        threads: int = 1,
        backend: str = "native",
        live: bool = True,
    ) -> None:
        """A `live` bank never stops to compile faster code for one long stream."""
        self.slots = arguments.positive("slots", slots)
        if slots > MAX_SLOTS:
            raise ValueError(f"slots must be at most {MAX_SLOTS:,}, not {slots:,}")
        self._stage_at = stage_at
        self._options = arguments.positive("threads", threads), backend, live
        self._groups: dict[int, Group] = {}
        self._inbox = Inbox(self.slots)
        self._natives = np.zeros(self.slots, np.int64)  # each slot's group; 0 while it is free
        self._rates = np.zeros(self.slots, np.int64)
        self._ending = np.zeros(self.slots, np.bool_)
        self._free = list(reversed(range(self.slots)))
        self.queued = (
            self._inbox.queued
        )  # each slot's samples that wait; bounding them is for callers

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self.queued.any() or self._ending.any())

    def is_open(self, slot: int) -> bool:
        return bool(self._natives[slot])

    def prepare(self, rate: int) -> Group:
        """Load and compile what streams of this rate need, which otherwise the first one does."""
        stage = self._stage_at(rate)
        if stage.rate not in self._groups:
            self._groups[stage.rate] = Group(stage, self.slots, *self._options)
        return self._groups[stage.rate]

    def open(
        self, rate: int | None, encoding: str | None = None, snapshot: bytes | None = None
    ) -> int:
        """Take a slot for a new stream, or for one that goes on from a snapshot."""
        saved = None if snapshot is None else snapshots.decode(snapshot)
        if saved is not None:
            if rate not in (None, saved.rate) or encoding not in (None, saved.encoding):
                raise snapshots.refusal(f"it is of {saved.encoding} at {saved.rate} Hz")
            rate, encoding = saved.rate, saved.encoding
        encoding = encoding or "s16le"
        rate = checked_rate(rate, encoding)
        if not self._free:
            raise StreamError("full", f"all {self.slots} slots are in use")
        group = self.prepare(rate)
        if rate != group.stage.rate:
            foreign = np.unique(self._rates[self._rates != self._natives])
            if len(foreign) >= MAX_FOREIGN_RATES and rate not in foreign:
                raise StreamError(
                    "rate", f"{len(foreign)} other rates are in use, the most at once"
                )
        if saved is not None:
            if (saved.pipeline, saved.precision) != (
                group.stage.fingerprint,
                group.stage.precision,
            ):
                raise snapshots.refusal("it was taken with other weights, settings or precision")
            if len(saved.partial) >= ENCODINGS[encoding].width:
                raise snapshots.refusal("it is damaged")
        group.open(self._free[-1], rate, saved)
        slot = self._free.pop()
        self._inbox.open(slot, encoding, saved.partial if saved else b"")
        self._natives[slot], self._rates[slot] = group.stage.rate, rate
        return slot

    def feed(self, slots: ArrayLike, data: Bytes, sizes: ArrayLike) -> None:
        """Queue packets that follow one another in `data`: `sizes[i]` bytes for `slots[i]`."""
        chosen = self._live(slots)
        lengths = arguments.counts(np.asarray(sizes), len(chosen))
        if lengths.sum() != memoryview(data).nbytes:
            raise ValueError(f"sizes add up to {lengths.sum()}, not to the length of the data")
        self._inbox.put_bytes(chosen, data, lengths)

    def feed_samples(self, slots: ArrayLike, samples: Array, counts: ArrayLike) -> None:
        """Likewise for float32 samples, whatever the streams' encodings. No slot may repeat."""
        chosen, _ = arguments.slots(self._live(slots), self.slots)
        lengths = arguments.counts(np.asarray(counts), len(chosen))
        if samples.shape != (lengths.sum(),):
            raise ValueError(f"counts add up to {lengths.sum()}, not to the number of samples")
        self._inbox.put(chosen, np.ascontiguousarray(samples, np.float32), lengths)

    def end(self, slots: ArrayLike) -> None:
        """No more audio will come. The step that marks such a stream `final` frees its slot."""
        self._ending[self._live(slots)] = True

    def step(self, turn: int = TURN, only: int | None = None) -> list[Batch]:
        """Give a turn to every stream that has work, or to `only` one. A batch for each rate."""
        waiting = (self.queued > 0) | self._ending
        ready = np.flatnonzero(waiting) if only is None else np.array([only])[waiting[[only]]]
        batches = []
        for native, group in self._groups.items():
            slots = ready[self._natives[ready] == native]
            if len(slots):
                samples, counts = self._inbox.take(slots, self._share(group, slots, turn))
                last = self._ending[slots] & (self.queued[slots] == 0)
                batches.append(group.push(slots, samples, counts, last))
                for slot in slots[last].tolist():
                    self.close(slot)
        return batches

    def run(self, slot: int, samples: Array) -> Iterator[Batch]:
        """Float32 samples of one stream that has none waiting, without the copies of a queue."""
        slots, group, last = self._live([slot]), self._group(slot), np.zeros(1, np.bool_)
        share = self._share(group, slots, len(samples))
        for at in range(0, len(samples), max(share, 1)):
            part = samples[at : at + share]
            yield group.push(slots, part, np.array([len(part)]), last)

    def close(self, slot: int) -> None:
        """Free a slot at once, with no flush."""
        self._group(slot).close(slot)
        self._inbox.clear(slot)
        self._natives[slot] = self._rates[slot] = 0
        self._ending[slot] = False
        self._free.append(slot)

    def source(self, slot: int) -> tuple[int, str, int]:
        """A stream's rate and encoding, and how many of its bytes have been fed."""
        encoding = self._inbox.encoding(slot)
        samples = int(self._group(slot).taken[slot] + self.queued[slot])
        offset = samples * ENCODINGS[encoding].width + len(self._inbox.partial(slot))
        return int(self._rates[slot]), encoding, offset

    def snapshot(self, slot: int) -> bytes:
        """A stream as of its last step. Audio that is still queued lies after its offset."""
        group = self._group(slot)
        if error := group.error(slot):
            raise StreamError("failed", error)
        encoding = self._inbox.encoding(slot)
        partial = b"" if self.queued[slot] else self._inbox.partial(slot)
        arrays, decoder = group.save(slot)
        snapshot = snapshots.Snapshot(
            pipeline=group.stage.fingerprint,
            precision=group.stage.precision,
            rate=int(self._rates[slot]),
            encoding=encoding,
            offset=int(group.taken[slot]) * ENCODINGS[encoding].width + len(partial),
            partial=partial,
            arrays=arrays,
            decoder=decoder,
        )
        return snapshots.encode(snapshot)

    def _share(self, group: Group, slots: Array, turn: int) -> int:
        """Resampling and overlapping frames multiply audio; past a point, a turn shrinks."""
        framing, slowest = group.stage.framing, int(self._rates[slots].min())
        growth = group.stage.rate / slowest * framing.size / framing.hop
        return math.ceil(turn * min(8 / growth, 1))

    def _group(self, slot: int) -> Group:
        if not 0 <= slot < self.slots or not self._natives[slot]:
            raise ValueError(f"slot {slot} is not open")
        return self._groups[int(self._natives[slot])]

    def _live(self, slots: ArrayLike) -> Array:
        chosen = np.asarray(slots, np.int64).reshape(-1)
        known = chosen[(chosen >= 0) & (chosen < self.slots)]
        if len(known) < len(chosen) or not self._natives[known].all() or self._ending[known].any():
            raise ValueError("a slot is not open, or its stream has ended")
        return chosen


def check_encoding(encoding: str) -> None:
    if encoding not in ENCODINGS:
        fix = validation.suggestion(str(encoding), ENCODINGS)
        raise StreamError("encoding", f"there is no encoding {encoding!r}: {fix}")


def checked_rate(rate: int | None, encoding: str) -> int:
    check_encoding(encoding)
    if not isinstance(rate, int | np.integer) or not MIN_RATE <= rate <= MAX_RATE:
        limits = f"a whole number of hertz from {MIN_RATE:,} to {MAX_RATE:,}"
        raise StreamError("rate", f"the sample rate must be {limits}, not {rate!r}")
    return int(rate)
