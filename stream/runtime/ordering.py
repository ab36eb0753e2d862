"""Putting the events of several stages in one order, however their stream was cut into packets.

An event's *emission time* is the length, in samples, that the stream's input must have for the
event to be known. It follows from the row that showed the event, and from nothing else.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from voxloom.stream.results import Event
from voxloom.stream.stages.stage import INPUT, Stage


class Emitted(NamedTuple):
    time: float  # infinite for an event that the stream's end brought
    stage: int
    event: Event
    row: int | None = None


def in_order(events: Iterable[Emitted]) -> list[Emitted]:
    return sorted(events, key=lambda each: (each.time, each.stage))


class Timing:
    """Works out emission times for the streams of one rate. Stages go by their numbers."""

    def __init__(self, stages: Sequence[Stage], rate: int) -> None:
        self.stages, self.rate = stages, rate
        self.loaded = [stage.at(rate) for stage in stages]

    def of_row(self, number: int, row: int, origin: int = 0) -> int:
        """Give the time at which a stage that has no gate makes a row, counted from `origin`."""
        needed = origin + self.loaded[number].needed_for_row(self.rate, row)
        waits = self.stages[number].turns != INPUT
        return (self.of_passing if waits else self.of_hearing)(number, needed)

    def of_passing(self, number: int, length: int) -> int:
        """Give the time at which so many samples have also been searched for speech."""
        speech = self.stages[number].speech
        searched = self.of_row(speech, self.loaded[speech].row_at(self.rate, length))
        return max(searched, self.of_hearing(number, length))

    def of_hearing(self, number: int, length: int) -> int:
        """Give the time at which so many samples have passed the denoisers before a stage."""
        while (number := self.stages[number].hears) != INPUT:
            length = self.loaded[number].needed_for_audio(self.rate, length)
        return length

    def row_end(self, number: int, row: int) -> int:
        return self.loaded[number].row_end(self.rate, row)
