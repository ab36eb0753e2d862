"""What one turn gave."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
from voxloom.stream.results import Batch, Event, Result, Widths

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

SCORES, EVENTS, AUDIO, UTTERANCES = 1, 2, 4, 8  # what a stream wants
WANTS = {"scores": SCORES, "events": EVENTS, "audio": AUDIO, "utterances": UTTERANCES}


@dataclass(slots=True)
class StepOutput:
    """Of some streams, by rising slot. Its arrays last until the next turn."""

    streams: Array  # for each: its slot, its count of rows and of samples, and flags
    scores: Array
    audio: Array | None
    heard: dict[int, Array]  # by slot, as are the rest: the samples of streams that are tapped
    events: dict[int, list[Event]] = field(default_factory=dict)
    moments: dict[int, list[int | None]] = field(default_factory=dict)  # as in `Rows`
    errors: dict[int, str] = field(default_factory=dict)  # new, or of a failed stream that ends
    ended: dict[int, int] = field(default_factory=dict)  # with their saturations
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
        """A copy of the news of each stream that has any. `ids` has a key for each slot."""
        results, scores, audio, row, at = {}, self.scores, self.audio, 0, 0
        others = self.others
        sparse = self.beside() if self.events or self.errors else others or ()
        for slot, frames, samples, flags in self.streams.tolist():
            if frames or samples or flags or slot in sparse:
                sound = None if audio is None else audio[at : (at := at + samples)].copy()
                result = Result(scores[row : (row := row + frames)].copy(), [], sound)
                results[ids[slot]] = result
                if others is not None:
                    result.widths, result.others = self.widths, others.get(slot)
        if self.events or self.errors or self.ended:
            for slot, events in self.events.items():
                results[ids[slot]].events = events
            for slot, error in self.errors.items():
                results[ids[slot]].error = error
            for slot, saturations in self.ended.items():
                results[ids[slot]].final, results[ids[slot]].saturations = True, saturations
        return results

    def batch(self, ids: Sequence[Hashable]) -> Batch:
        """Likewise, in arrays."""

        def named(by_slot: dict[int, T]) -> dict[Hashable, T]:
            return {ids[slot]: value for slot, value in by_slot.items()}

        listed = list(map(ids.__getitem__, self.slots.tolist()))
        audio = None if self.audio is None else self.audio.copy()
        arrays = self.frames.copy(), self.scores.copy(), self.samples.copy(), audio
        beside = named(self.events), named(self.errors), named(self.ended)
        return Batch(listed, *arrays, *beside, self.widths, named(self.others or {}))

    def outputs(self) -> dict[int, Array]:
        """A copy of the audio, or else the scores, of each stream that has any."""
        values, column = (self.scores, 1) if self.audio is None else (self.audio, 2)
        found, at = {}, 0
        for stream in self.streams.tolist():
            if count := stream[column]:
                found[stream[0]] = values[at : (at := at + count)].copy()
        return found

    def wanted(self, wants: Array) -> "StepOutput":
        """Less what streams do not want. `wants` has an entry for every slot."""
        own, streams, others = wants[self.slots], self.streams.copy(), {}
        streams[:, 1] *= own & SCORES > 0
        streams[:, 2] *= own & AUDIO > 0
        scores = self.scores[ragged.ramps(ragged.starts(self.frames), streams[:, 1])]
        audio = self.audio
        if audio is not None:
            audio = ragged.take(audio, ragged.starts(self.samples), streams[:, 2])
        events = {slot: own for slot, own in self.events.items() if wants[slot] & EVENTS}
        for slot, outputs in (self.others or {}).items():
            kept = {
                k: x for k, x in outputs.items() if wants[slot] & (SCORES if x.ndim > 1 else AUDIO)
            }
            if kept:
                others[slot] = kept
        return replace(
            self,
            streams=streams,
            scores=scores,
            audio=audio,
            events=events,
            others=others if self.widths else None,
        )

    def has_news(self) -> Array:
        """For each stream."""
        some = self.frames | self.samples | self.streams[:, 3] > 0
        if slots := self.beside():
            some[self.slots.searchsorted(list(slots))] = True
        return np.asarray(some)

    def beside(self) -> set[int]:
        """The streams that have news outside the arrays."""
        return {*self.events, *self.errors, *(self.others or ())}
