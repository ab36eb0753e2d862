"""What a stream gives back."""

from collections.abc import Sequence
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
