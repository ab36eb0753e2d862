"""The audio that a stream keeps, so that a span or an utterance can begin before it is known to.

Positions are samples at the stream's own rate.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.sample_format import FLOAT_SIZE
from voxloom.stream.results import Event

MAX_UTTERANCE = 60  # seconds of one that are kept; history is kept no longer for a gate

Position = Annotated[int, msgspec.Meta(ge=0, lt=1 << 53)]


class AudioHistory(msgspec.Struct):
    """The latest float32 samples of some audio, at the start of a memory that is used again."""

    begin: Position
    data: bytearray
    size: Position = 0  # the bytes that are in use

    @property
    def end(self) -> int:
        return self.begin + self.size // FLOAT_SIZE

    def set_end(self, end: int) -> None:
        """Take note of the samples that a turn has written into `spare`."""
        self.size = FLOAT_SIZE * (end - self.begin)

    def spare(self) -> Array:
        return np.frombuffer(self.data, np.float32, offset=self.size)

    def append(self, samples: Array) -> bool:
        """Add samples. Says whether the memory had to grow, in which case it is time to `trim`."""
        start, self.size = self.size, self.size + samples.nbytes
        grows = self.size > len(self.data)
        self.data[start : self.size] = samples.data
        return grows

    def between(self, start: int, stop: int) -> bytearray:
        start, stop = (min(FLOAT_SIZE * max(at - self.begin, 0), self.size) for at in (start, stop))
        return self.data[start:stop]

    def trim(self, start: int, rate: int) -> None:
        """Drop what lies before `start`, and leave room for one to three seconds more."""
        start = min(max(start, self.begin), self.end)
        kept, second = self.between(start, self.end), FLOAT_SIZE * rate
        if not second <= len(self.data) - len(kept) <= 3 * second:
            self.data = bytearray(len(kept) + 2 * second)
        self.begin, self.size, self.data[: len(kept)] = start, len(kept), kept

    def saved(self) -> "AudioHistory":
        return AudioHistory(self.begin, self.data[: self.size], self.size)


class UtteranceAudio(msgspec.Struct):
    """Gathers the samples of the speech under way."""

    start: Position | None = None
    data: bytearray = bytearray()

    def note(self, event: Event, history: AudioHistory, rate: int) -> Iterable[Event]:
        """Give the event back with its audio, and another if that had to be cut."""
        if event.type == "speech_start":
            self.start, self.data = max(round(event.start * rate), history.begin), bytearray()
        if event.type != "speech" or event.end is None or self.start is None:
            return [event]
        self.gather(history, rate)
        start, end, self.start = self.start, round(event.end * rate), None
        audio = np.frombuffer(self.data[: FLOAT_SIZE * max(end - start, 0)], np.float32)
        self.data, whole = bytearray(), replace(event, audio=audio)
        if end - start <= MAX_UTTERANCE * rate:
            return [whole]
        return [whole, replace(event, type="utterance_cut", start=start / rate + MAX_UTTERANCE)]

    def gather(self, history: AudioHistory, rate: int) -> None:
        if self.start is not None:
            stop = self.start + MAX_UTTERANCE * rate
            self.data += history.between(self.start + len(self.data) // FLOAT_SIZE, stop)
