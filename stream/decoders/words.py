"""The settings that every search for words has, and its rules for ending an utterance."""

import math
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from voxloom.stream.decoders.base import Milliseconds, Settings

MAX_UTTERANCE = 300.0  # seconds, whatever the endpoint rules say
MAX_ALTERNATIVES = 100
MAX_PHRASES, MAX_PHRASE = 10_000, 1_000  # the second counts characters

Seconds = Annotated[float, Meta(ge=0)]
Phrases = Annotated[
    tuple[Annotated[str, Meta(max_length=MAX_PHRASE)], ...], Meta(max_length=MAX_PHRASES)
]


class Endpoint(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An utterance ends when all of this holds for its best path."""

    speech: bool = True  # whether it must have more than silence
    silence: Seconds = 0  # at its end
    cost: Annotated[float, Meta(ge=0)] | None = None  # the most that ending here may add
    length: Seconds = 0


Endpoints = Annotated[tuple[Endpoint, ...], Meta(max_length=16)]
UtteranceSeconds = Annotated[float, Meta(ge=1, le=MAX_UTTERANCE)]


class Rule(NamedTuple):
    """An endpoint, counted in frames."""

    speech: bool
    silence: int
    length: int
    cost: float


class Words(Settings, frozen=True, kw_only=True):
    subject = "words"

    endpoint_ms: Milliseconds | None = 800  # of silence after a word
    max_utterance_s: UtteranceSeconds = 20
    endpoints: Endpoints = ()
    partial_ms: Milliseconds = 150  # between looks at the best path; 0 for none
    alternatives: Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)] = 0

    def rules(self, seconds: float) -> list[Rule]:
        """Give all that can end an utterance, for frames that are `seconds` apart."""
        endpoints = [*self.endpoints, Endpoint(speech=False, length=self.max_utterance_s)]
        if self.endpoint_ms is not None:
            endpoints.append(Endpoint(silence=max(self.endpoint_ms / 1000, seconds)))
        return [
            Rule(
                each.speech,
                frames_in(each.silence, seconds),
                frames_in(each.length, seconds),
                math.inf if each.cost is None else each.cost,
            )
            for each in endpoints
        ]


def frames_in(time: float, seconds: float) -> int:
    """Count the frames, `seconds` apart, that last at least this time."""
    return math.ceil(min(time, MAX_UTTERANCE) / seconds - 1e-6)
