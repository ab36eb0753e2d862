"""Gates, which turn the events of earlier stages into the spans of audio that a stage hears.

Positions are samples at the stream's own rate, and times are emission times.
"""

import math
from collections.abc import Iterable

import msgspec

from voxloom.stream.runtime.history import Position
from voxloom.stream.runtime.ordering import Emitted, Timing

PATIENCE = 5.0  # seconds that a keyword's gate waits for speech
OWN_SPEECH = 0.5  # speech that ends so soon after a keyword was only the keyword


class GateSpan(msgspec.Struct):
    """A stretch of audio on which a gated stage runs afresh."""

    start: Position
    opened: float  # the time at which its start was known,
    closed: float = math.inf  # and its stop
    stop: Position | None = None
    fed: Position = 0  # the samples that the stage has been given

    def time_of_row(self, timing: Timing, number: int, row: int | None) -> float:
        """Give the time at which the gated stage makes a row of this span, or else ends it."""
        rate = timing.rate
        if row is None or (needed := timing.loaded[number].needed_for_row(rate, row)) > self.fed:
            return max(self.opened, self.closed, timing.of_hearing(number, self.stop or 0))
        return max(self.opened, timing.of_passing(number, self.start + needed))


class Gate(msgspec.Struct):
    """One stream's gate before one stage. Only the last of its spans can still be open."""

    spans: list[GateSpan] = msgspec.field(default_factory=list, name="windows")
    speaking: bool = False
    after: float = -math.inf  # seconds: speech that ends by then does not close it
    deadline: Position | None = None  # the speech stage's row on which it closes, if nobody speaks
    flushed: Position = 0  # No span begins before this.

    @property
    def is_open(self) -> bool:
        return bool(self.spans) and self.spans[-1].closed == math.inf

    def advance(self, timing: Timing, number: int, events: Iterable[Emitted], length: int) -> None:
        """Take the new events of a stream, in order, up to its first `length` samples."""
        stage = timing.stages[number]
        for each in events:
            self._expire(timing, stage.speech, each.time)
            event = each.event
            if each.stage == stage.speech:
                self._note_speech(timing, each)
            if self.is_open:
                continue
            if (stage.when, each.stage, event.type) == ("speech", stage.speech, "speech_start"):
                self._open(round((event.start - stage.pre_roll) * timing.rate), each.time)
            elif (stage.when, each.stage, event.type) == ("keyword", stage.keyword, "keyword"):
                end = event.end or event.start
                self._open(round((end - stage.pre_roll) * timing.rate), each.time)
                self.after = end + OWN_SPEECH
                row_seconds = timing.loaded[stage.speech].layout.seconds(1)
                self.deadline = int((end + PATIENCE) / row_seconds)
        self._expire(timing, stage.speech, length + 1)

    def flush(self, position: int, time: float) -> None:
        self.flushed = position
        if self.is_open:
            self._close(position, time)

    def drop_first(self, timing: Timing, number: int) -> None:
        """The stage has finished the first span, and could not have begun the next before."""
        done = self.spans.pop(0)
        for span in self.spans[:1]:
            span.opened = max(span.opened, done.time_of_row(timing, number, None))

    def _open(self, start: int, time: float) -> None:
        self.spans.append(GateSpan(max(start, self.flushed), time))

    def _note_speech(self, timing: Timing, emitted: Emitted) -> None:
        kind, end, row = emitted.event.type, emitted.event.end, emitted.row
        self.speaking = kind == "speech_start" or (self.speaking and kind != "speech")
        if kind == "speech" and row is not None and self.is_open and (end or 0) > self.after:
            self._close(timing.row_end(emitted.stage, row), emitted.time)

    def _expire(self, timing: Timing, speech: int, now: float) -> None:
        """Close a keyword's span, if its deadline has passed with nobody speaking."""
        if (row := self.deadline) is not None and (due := timing.of_row(speech, row)) < now:
            self.deadline = None
            if self.is_open and not self.speaking:
                self._close(timing.row_end(speech, row), due)

    def _close(self, position: int, time: float) -> None:
        span, self.deadline = self.spans[-1], None
        span.stop, span.closed = max(position, span.start + span.fed), time
