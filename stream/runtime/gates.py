"""What a stream keeps so that a stage, or an utterance, can begin before it is known to.

Positions are samples at the stream's own rate. A *moment* is the length that its input must have
for something to happen. It does not depend on how the input was cut, so it puts the events of
several stages in order.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from voxloom.stream.results import Event

MAX_UTTERANCE = 60  # seconds of one that are kept; no history is longer either
PATIENCE = 5.0  # seconds that a keyword's gate waits for speech
_OWN_SPEECH = 0.5  # speech that ends so soon after a keyword was only the keyword

Position = Annotated[int, msgspec.Meta(ge=0, lt=1 << 53)]


class Found(NamedTuple):
    moment: float
    stage: int
    event: Event
    row: int | None  # of its stage; None at the stream's end


class History(msgspec.Struct):
    """The latest float32 samples of some audio, at the start of a memory that is used again."""

    begin: Position
    data: bytearray
    size: Position = 0  # the bytes that are in use

    @property
    def end(self) -> int:
        return self.begin + self.size // 4

    def between(self, start: int, stop: int) -> bytearray:
        start, stop = (min(4 * max(at - self.begin, 0), self.size) for at in (start, stop))
        return self.data[start:stop]

    def trim(self, start: int, rate: int) -> None:
        """Leave room for a second or two more."""
        start = min(max(start, self.end - MAX_UTTERANCE * rate, self.begin), self.end)
        kept = self.between(start, self.end)
        if not 4 * rate <= len(self.data) - len(kept) <= 12 * rate:
            self.data = bytearray(len(kept) + 8 * rate)
        self.begin, self.size, self.data[: len(kept)] = start, len(kept), kept

    def saved(self) -> "History":
        return History(self.begin, self.data[: self.size], self.size)


class Utterance(msgspec.Struct):
    """Gathers the samples of the speech under way."""

    start: Position | None = None
    data: bytearray = bytearray()

    def note(self, event: Event, history: History, rate: int) -> Iterable[Event]:
        """The event with its audio, and another if that had to be cut."""
        if event.type == "speech_start":
            self.start, self.data = max(round(event.start * rate), history.begin), bytearray()
        if event.type != "speech" or event.end is None or self.start is None:
            return [event]
        self.gather(history, rate)
        start, end, self.start = self.start, round(event.end * rate), None
        audio = np.frombuffer(self.data[: 4 * max(end - start, 0)], np.float32)
        self.data, whole = bytearray(), replace(event, audio=audio)
        if end - start <= MAX_UTTERANCE * rate:
            return [whole]
        return [whole, replace(event, type="utterance_cut", start=start / rate + MAX_UTTERANCE)]

    def gather(self, history: History, rate: int) -> None:
        if self.start is not None:
            stop = self.start + MAX_UTTERANCE * rate
            self.data += history.between(self.start + len(self.data) // 4, stop)


class Window(msgspec.Struct):
    """A stretch of audio that a gated stage is to hear."""

    start: Position
    opened: float  # moments
    closed: float = math.inf
    stop: Position | None = None
    fed: Position = 0


class Gate(msgspec.Struct):
    """Turns the events of earlier stages into windows. Only the last can still be open."""

    windows: list[Window] = []
    speaking: bool = False
    after: float = -math.inf  # seconds: speech that ends by then does not close it
    deadline: Position | None = None  # the speech stage's row on which it closes, if nobody speaks

    @property
    def is_open(self) -> bool:
        return bool(self.windows) and self.windows[-1].closed == math.inf

    def open(self, start: int, moment: float) -> None:
        self.windows.append(Window(max(start, 0), moment))

    def await_speech(self, keyword_end: float, row_seconds: float) -> None:
        self.after = keyword_end + _OWN_SPEECH
        self.deadline = int((keyword_end + PATIENCE) / row_seconds)

    def note_speech(self, found: Found, position: Callable[[int], int]) -> None:
        """`position` gives where a row of the speech stage ends."""
        kind, end = found.event.type, found.event.end
        self.speaking = kind == "speech_start" or (self.speaking and kind != "speech")
        if kind == "speech" and found.row is not None and self.is_open and (end or 0) > self.after:
            self._close(position(found.row), found.moment)

    def expire(self, position: int, moment: float) -> None:
        self.deadline = None
        if self.is_open and not self.speaking:
            self._close(position, moment)

    def _close(self, position: int, moment: float) -> None:
        window, self.deadline = self.windows[-1], None
        window.stop, window.closed = max(position, window.start + window.fed), moment
