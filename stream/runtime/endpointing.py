"""Cutting a stream's speech into utterances, at its pauses.

Positions are samples at the stream's own rate, and times are emission times.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

from voxloom.stream.results import Event
from voxloom.stream.runtime.gating import OWN_SPEECH, PATIENCE
from voxloom.stream.runtime.history import AudioHistory, Position
from voxloom.stream.runtime.ordering import Emitted, Timing
from voxloom.stream.utterances.base import TurnSettings, UtteranceSettings

Keys = list[dict[str, Any]]  # for each stage, the keys of its decoder that a stream has set
Cause = Literal["pause", "length", "silence", "flush"]

SOUND = Event("sound", 0.0)  # A row has scored as speech. Only endpointers are told of that.
_DOUBT = 1.0  # the most seconds by which such rows put a cut off
_QUIET = 0.3  # seconds: speech that is too long is cut in its quietest stretch of this length


class Cut(msgspec.Struct):
    """The speech since the cut before, which may be none."""

    cause: Cause
    time: float
    start: Position
    end: Position
    earliest: Position  # A margin reaches no further back than this,
    latest: Position  # and no further on than this.
    keys: Keys  # those of the stream at that time


@dataclass(frozen=True, slots=True)
class Listening:
    """What an endpointer needs to know of its stage and its stream."""

    timing: Timing
    number: int
    settings: UtteranceSettings
    keys: Keys
    history: AudioHistory

    def samples(self, seconds: float) -> int:
        return round(seconds * self.timing.rate)


class Endpointer(msgspec.Struct):
    """Where one stream stands before one utterance stage."""

    start: Position | None = None  # of the speech that has not been cut yet
    end: Position | None = None  # of the last speech, while the silence after it is timed
    sound: Position = 0  # the end of the last row that scored as speech
    known: Position = 0  # the end of the row that gave the last event
    earliest: Position = 0
    woken: Position | None = None  # the end of a keyword that waits for its command

    def advance(self, at: Listening, events: Iterable[Emitted], length: int) -> Iterator[Cut]:
        """Take the new events of a stream, in order, up to its first `length` samples."""
        for each in events:
            yield from self._expire(at, min(each.time, length + 1))
            self._note(at, each)
        yield from self._expire(at, length + 1)

    def flush(self, at: Listening, time: float) -> Cut:
        cut = self._cut(at, "flush", time, at.history.end)
        self.end = None
        return cut

    def _note(self, at: Listening, emitted: Emitted) -> None:
        stage, event = at.timing.stages[at.number], emitted.event
        if (stage.when, emitted.stage, event.type) == ("keyword", stage.keyword, "keyword"):
            self.woken = at.samples(event.end or event.start)
        if emitted.stage != stage.speech:
            return
        if emitted.row is not None:
            self.known = at.timing.row_end(stage.speech, emitted.row)
        if event is SOUND:
            self.sound = self.known
        elif event.type == "speech_start":
            self.start, self.end = (
                at.samples(event.start) if self.start is None else self.start,
                None,
            )
        elif event.type == "speech":
            self.end = at.samples(event.end or 0)

    def _expire(self, at: Listening, now: float) -> Iterator[Cut]:
        timing, speech = at.timing, at.timing.stages[at.number].speech
        while due := self._due(at):
            cause, position = due
            row = timing.loaded[speech].row_at(timing.rate, max(position, self.known))
            position = timing.row_end(speech, row)
            if (time := timing.of_passing(at.number, position)) >= now:
                return
            if cause == "length":
                position = self._quietest(at)
            yield self._cut(at, cause, time, position)

    def _due(self, at: Listening) -> tuple[Cause, int] | None:
        """Give the next cut that will be made, unless an event comes before it."""
        settings = at.settings
        if self.end is None:
            longest = at.samples(settings.max_utterance_s)
            return None if self.start is None else ("length", self.start + longest)
        # Speech is announced only once it has lasted, and must not be cut in its first word.
        quiet = max(self.end, min(self.sound, self.end + at.samples(_DOUBT)))
        if self.start is not None:
            return "pause", quiet + at.samples(settings.pause_ms / 1000)
        if isinstance(settings, TurnSettings):
            return "silence", quiet + at.samples(settings.max_silence_ms / 1000)
        return None

    def _cut(self, at: Listening, cause: Cause, time: float, position: int) -> Cut:
        end = position if self.end is None else min(self.end, position)
        start = end if self.start is None else min(self.start, end)
        cut = Cut(cause, time, start, end, self.earliest, position, at.keys)
        self.start = position if cause == "length" else None
        self.earliest = end if cause in ("pause", "silence") else position
        if cause == "silence" or not isinstance(at.settings, TurnSettings):
            self.end = None
        if at.timing.stages[at.number].when == "keyword":
            self._keep_command(at, cut)
        return cut

    def _keep_command(self, at: Listening, cut: Cut) -> None:
        """Leave in a cut only the speech that follows a keyword, as a gate would."""
        woken = self.woken
        if woken is None or cut.end <= woken + at.samples(OWN_SPEECH):
            cut.start = cut.end
        elif cut.start > woken + at.samples(PATIENCE):
            cut.start, self.woken = cut.end, None
        else:
            before = at.samples(at.timing.stages[at.number].pre_roll)
            cut.earliest = max(cut.earliest, woken - before)
            cut.start = max(cut.start, cut.earliest)
            self.woken = cut.end if cut.cause == "length" else None

    def _quietest(self, at: Listening) -> int:
        """Find where to cut the speech under way, in the latter half of its greatest length."""
        assert self.start is not None
        half, width = at.samples(at.settings.max_utterance_s / 2), at.samples(_QUIET)
        audio = at.history.between(self.start + half, self.start + 2 * half)
        energy = np.square(np.frombuffer(audio, np.float32), dtype=np.float64).cumsum()
        stretches = energy[width:] - energy[:-width]  # There are none after a denoiser has failed.
        return self.start + half + width // 2 + (int(stretches.argmin()) if len(stretches) else 0)
