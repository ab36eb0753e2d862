"""What a stream gives back."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from voxloom.engine.graph.cells import Array


@dataclass(frozen=True, slots=True)
class Event:
    """Something found in a stream. Times are seconds of the input's own clock."""

    type: str
    start: float
    end: float | None = None
    label: str | None = None
    score: float | None = None

    def as_dict(self) -> dict[str, str | float]:
        """The fields that apply to this event."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(slots=True, eq=False)  # Frozen, it would take four times as long to make.
class Result:
    """A stream's news since its previous result."""

    scores: Array  # (frames, width)
    events: list[Event] = field(default_factory=list)
    audio: Array | None = None  # at the input's rate, if the pipeline makes audio
    error: str | None = None  # why the stream failed
    final: bool = False  # whether the stream has ended
    saturations: int = 0  # in a final result: the stream's values that did not fit fixed point


@dataclass(slots=True, eq=False)
class Batch:
    """The news of many streams, in arrays. Rows and samples follow one another as `ids` do."""

    ids: list[Hashable]  # each at most once; a stream may be listed that has no news
    frames: Array  # how many rows of `scores` each has
    scores: Array
    samples: Array  # how much of `audio` each has
    audio: Array | None
    events: dict[Hashable, list[Event]]
    errors: dict[Hashable, str]  # of the streams that failed just now, or that end having failed
    ended: dict[Hashable, int]  # the streams whose last news this is, each with its saturations

    def results(self) -> Iterator[tuple[Hashable, Result]]:
        """Each stream that has news, and a copy of it."""
        row = sample = 0
        counts = zip(self.ids, self.frames.tolist(), self.samples.tolist(), strict=True)
        for id, frames, samples in counts:
            if frames or samples or id in self.events or id in self.errors or id in self.ended:
                scores = self.scores[row : row + frames].copy()
                audio = None if self.audio is None else self.audio[sample : sample + samples].copy()
                events, error = self.events.get(id, []), self.errors.get(id)
                final, saturations = id in self.ended, self.ended.get(id, 0)
                yield id, Result(scores, events, audio, error, final, saturations)
            row, sample = row + frames, sample + samples

    @classmethod
    def of(cls, id: Hashable, result: Result) -> "Batch":
        """One stream's result as a batch."""
        samples = 0 if result.audio is None else len(result.audio)
        return cls(
            [id],
            np.array([len(result.scores)]),
            result.scores,
            np.array([samples]),
            result.audio,
            {id: result.events} if result.events else {},
            {} if result.error is None else {id: result.error},
            {id: result.saturations} if result.final else {},
        )


def joined(results: Sequence[Result]) -> Result:
    """One stream's consecutive results as one."""
    last = results[-1]
    if len(results) == 1:
        return last
    audio = [result.audio for result in results if result.audio is not None]
    return Result(
        np.concatenate([result.scores for result in results]),
        [event for result in results for event in result.events],
        np.concatenate(audio) if audio else None,
        last.error,
        last.final,
        last.saturations,
    )
