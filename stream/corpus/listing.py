"""Listing a model's events: which count as results, which are repeats, and which are in order."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from voxloom.stream.decoders.keywords import Keywords
from voxloom.stream.decoders.speech import Speech
from voxloom.stream.decoders.words import Words
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.results import PROVISIONAL, Event
from voxloom.stream.stages.stage import Stage
from voxloom.stream.utterances.base import UtteranceSettings

_MARGIN = 0.25  # seconds, for a resampler's delay and a frame that is not complete
_REVISION = 3.0  # seconds by which a recogniser may put a word before those that it has shown


@dataclass(frozen=True)
class EventFilter:
    """Picks one event where several stages tell of the same stretch of audio."""

    subject: str | None  # what the model finds, such as "speech"; None if it has no events
    stages: Mapping[str, str | None] = field(default_factory=dict)  # the same of each, in order

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        return cls(pipeline.subject, {x.name: x.decoder.subject for x in pipeline.stage_list})

    def is_result(self, event: Event) -> bool:
        """The results are words, if the model has any; else keywords and labels; else speech."""
        if self.subject == "words":
            return bool(event.words)
        if event.stage and self.stages.get(event.stage) == "speech":
            return "events" not in self.stages.values() and self.is_turn(event)
        return True

    def is_turn(self, event: Event) -> bool:
        """Whether it is a speaker's turn: an event of the last detector, or else a result."""
        detectors = [name for name, subject in self.stages.items() if subject == "speech"]
        if detectors and event.stage:
            return event.stage == detectors[-1]
        return self.subject != "words" or bool(event.words)


class WarningFilter:
    """Tells an input's warnings from their repeats, as each of its channels may give one."""

    def __init__(self) -> None:
        self._told: set[tuple[str | None, str]] = set()

    def is_new(self, event: Event) -> bool:
        kind = event.stage, re.sub(r"[0-9][0-9,.]*", "", event.text or "")  # Counts may differ.
        new = kind not in self._told
        self._told.add(kind)
        return new


class Watermark:
    """Tracks how far the events of a live input's channels are known, to list them by start."""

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
        """Return the time before which no new event can start, after `seconds` of audio."""
        return min([seconds, *self._open.values()]) - self._lag


def lag_of(pipeline: Pipeline) -> float:
    """Bound the seconds from an event's start until it is first reported. It may be infinite."""
    return pipeline.latency + _MARGIN + sum(map(_lag, pipeline.stage_list))


def _lag(stage: Stage) -> float:
    match decoder := stage.decoder:
        case Speech():
            unsure = decoder.min_speech_duration_ms + decoder.min_silence_duration_ms
            return stage.pre_roll + (unsure + decoder.speech_pad_ms) / 1000
        case Keywords():
            return stage.pre_roll + decoder.smoothing_ms / 1000
        case UtteranceSettings():  # Its answers take any time.
            return math.inf
        case Words() if decoder.wakes:  # A keyword is told once it is whole.
            return stage.pre_roll + decoder.max_utterance_s
    return {None: 0, "words": stage.pre_roll + _REVISION}.get(decoder.subject, math.inf)
