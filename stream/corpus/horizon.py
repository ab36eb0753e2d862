"""How far the events of a live input's channels are known, so that they can be listed by start."""

import math
from collections.abc import Iterable

from voxloom.stream.decoders.keywords import Keywords
from voxloom.stream.decoders.speech import Speech
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.results import PROVISIONAL, Event
from voxloom.stream.stages.stage import Stage

_MARGIN = 0.25  # seconds, for a resampler's delay and a frame that is not complete
_REVISION = 3.0  # seconds by which a recogniser may put a word before those that it has shown


class Horizon:
    def __init__(self, lag: float) -> None:
        self._lag = lag
        self._open: dict[tuple[int, str | None], float] = {}  # starts, by stream and stage

    def take(self, stream: int, events: Iterable[Event]) -> None:
        for event in events:
            if event.type in PROVISIONAL:
                self._open.setdefault((stream, event.stage), event.start)
            elif event.type in ("speech", "transcript"):
                self._open.pop((stream, event.stage), None)

    def at(self, seconds: float) -> float:
        """After so much audio: the time before which no event is still to start."""
        return min([seconds, *self._open.values()]) - self._lag


def lag_of(pipeline: Pipeline) -> float:
    """The most seconds from an event's start until something tells of it, which may be infinite."""
    return pipeline.latency + _MARGIN + sum(map(_lag, pipeline.stage_list))


def _lag(part: Stage) -> float:
    match decoder := part.decoder:
        case Speech():
            unsure = decoder.min_speech_duration_ms + decoder.min_silence_duration_ms
            return part.pre_roll + (unsure + decoder.speech_pad_ms) / 1000
        case Keywords():
            return part.pre_roll + decoder.smoothing_ms / 1000
    return {None: 0, "words": part.pre_roll + _REVISION}.get(decoder.subject, math.inf)
