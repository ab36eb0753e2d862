"""What one step of a chain gave, and how that becomes results and batches."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.results import EVENTS_ONLY, Batch, Event, Result, Widths, fields_of, unpacked

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_FEW = 64  # streams, beyond which NumPy is quicker at leaving out those with no output


@dataclass(slots=True)
class StepOutput:
    """The output of some streams, by rising slot. Its arrays last until the next step."""

    streams: Array  # a `REPORT` for each: its slot, its count of rows and of samples, and flags
    scores: Array
    audio: Array | None
    tapped: dict[int, Array]  # decoded samples; this and the rest are keyed by slot
    events: dict[int, list[Event]] = field(default_factory=dict)
    event_rows: dict[int, list[int | None]] = field(default_factory=dict)  # as in `Rows`
    errors: dict[int, str] = field(default_factory=dict)  # new, or of a failed stream that ends
    ended: dict[int, int] = field(default_factory=dict)  # with their saturations
    origins: Mapping[int, int] = field(default_factory=dict)  # from which those rows count
    widths: Widths | None = None  # if the pipeline has several stages,
    others: dict[int, dict[str, Array]] | None = None  # and what those gave that are not the last

    @property
    def slots(self) -> Array:
        return self.streams[:, 0]

    @property
    def frames(self) -> Array:
        return self.streams[:, 1]

    @property
    def samples(self) -> Array:
        return self.streams[:, 2]

    def results(self, ids: Sequence[K]) -> dict[K, Result]:
        """Copy the output of each stream that has any. `ids` has a key for each slot."""
        streams, scores, audio = self.streams, self.scores, self.audio
        sparse: Iterable[tuple[K, str, object]] = ()
        if self.events or self.errors or self.ended or self.others:
            beside = self.events, self.errors, self.ended, self.others or {}
            sparse = [(ids[slot], name, x) for slot, name, x in fields_of(*beside, {})]
        elif len(streams) == 1 and len(scores):  # Cutting up would slow a lone stream by 3%.
            result = Result(scores.copy(), [], None if audio is None else audio.copy())
            result.widths = self.widths
            return {ids[streams.item(0)]: result}
        if len(streams) > _FEW:
            streams = streams.compress(self.frames | self.samples, axis=0)
        slots, frames, samples, _ = streams.T.tolist()
        listed = map(ids.__getitem__, slots)
        return unpacked(listed, frames, scores, samples, audio, self.widths, sparse)

    def batch(self, ids: Sequence[Hashable]) -> Batch | None:
        """Copy the output of all streams into a batch, unless none of them has any."""

        def named(by_slot: dict[int, T]) -> dict[Hashable, T]:
            return {ids[slot]: value for slot, value in by_slot.items()}

        if not self.has_output().any():
            return None
        listed = list(map(ids.__getitem__, self.slots.tolist()))
        audio = None if self.audio is None else self.audio.copy()
        arrays = self.frames.copy(), self.scores.copy(), self.samples.copy(), audio
        beside = named(self.events), named(self.errors), named(self.ended)
        return Batch(listed, *arrays, *beside, self.widths, named(self.others or {}))

    def made(self) -> dict[int, Array]:
        """Copy the audio, or else the scores, of each stream that has any."""
        values, found, at = self.scores if self.audio is None else self.audio, {}, 0
        for slot, frames, samples, _ in self.streams.tolist():
            if count := frames if self.audio is None else samples:
                found[slot] = values[at : (at := at + count)].copy()
        return found

    def join(self, made: Mapping[int, dict[int, Array]], widths: Widths, main: Set[str]) -> None:
        """Add what all the stages `made`, by their numbers, to the first one's output.

        The scores and the audio of the `main` stages go in the arrays, and the rest beside them.
        """
        others: dict[int, dict[str, Array]] = {}
        self.widths, self.others = widths, others
        for number, (name, width) in enumerate(widths.items()):
            own = made.get(number, {})
            if name not in main:
                for slot, values in own.items() if width != EVENTS_ONLY else ():
                    others.setdefault(slot, {})[name] = values
            elif number and width:
                self.frames[:], self.scores = self._in_order(own, _nothing(width))
            elif number:
                self.samples[:], self.audio = self._in_order(own, _nothing(width))

    def has_output(self) -> Array:
        """Say for each stream whether it has any output."""
        some = (self.frames | self.samples | self.streams[:, 3]) > 0
        if slots := self._outside_arrays():
            some[self.slots.searchsorted(list(slots))] = True
        return np.asarray(some)

    def _in_order(self, made: dict[int, Array], nothing: Array) -> tuple[list[int] | int, Array]:
        """Give each stream's count of values, and all the values."""
        if not made:
            return 0, nothing
        own = [made.get(slot, nothing) for slot in self.slots.tolist()]
        return list(map(len, own)), np.concatenate(own)

    def _outside_arrays(self) -> set[int]:
        return {*self.events, *self.errors, *(self.others or ())}


@functools.cache
def _nothing(width: int) -> Array:
    return np.empty((0, width) if width else 0, np.float32)
