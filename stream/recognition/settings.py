"""The keys of a `[decoder]` table of type "kaldi"."""

from typing import Annotated

from msgspec import Meta, Struct

from voxloom.stream.decoders.base import Count, Milliseconds
from voxloom.stream.decoders.words import (
    MAX_UTTERANCE,
    Endpoint,
    Endpoints,
    Phrases,
    UtteranceSeconds,
    Words,
)

ACOUSTIC = "acoustic"  # the decoder's one network
MAX_ACTIVE = 1 << 18
MAX_PHRASE_TEXT, MAX_PHRASE_WORDS = 1_000_000, 100_000  # in all the phrases together

ENDPOINTS = (  # Kaldi's five
    Endpoint(speech=False, silence=5),
    Endpoint(silence=0.5, cost=2),
    Endpoint(silence=1, cost=8),
    Endpoint(silence=2),
    Endpoint(speech=False, length=20),
)


class Ivector(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The options of `ivector-extract-online2`."""

    folder: str
    period: Annotated[int, Meta(ge=1, le=1000)] = 10
    num_gselect: Annotated[int, Meta(ge=1, le=100)] = 5
    min_post: Annotated[float, Meta(ge=0, lt=0.5)] = 0.025
    posterior_scale: Annotated[float, Meta(gt=0, le=1)] = 0.1
    max_count: Annotated[float, Meta(ge=0, le=1e9)] = 100
    skip_silence: bool = True  # leave out the frames that are silence on the best path


class Search(Words, frozen=True, kw_only=True):
    slow, networks = True, (ACOUSTIC,)
    fixed = (
        *("graph", "grammar", "disambiguation", "transitions", "words", "word_boundaries"),
        *("silence_phones", "ivector", "online_cmvn"),
    )

    graph: str
    transitions: str
    grammar: str | None = None
    disambiguation: str | None = None
    words: str | None = None  # needed unless the graph or the grammar has them
    word_boundaries: str | None = None
    silence_phones: tuple[Count, ...] | None = None  # None: those outside words
    ivector: Ivector | None = None
    online_cmvn: str | None = None  # statistics from which the network's own normalisation starts

    beam: Annotated[float, Meta(gt=0, le=1e6)] = 16
    beam_delta: Annotated[float, Meta(gt=0, le=1e6)] = 0.5
    max_active: Annotated[int, Meta(ge=2, le=MAX_ACTIVE)] = 7000
    min_active: Annotated[int, Meta(ge=0, le=MAX_ACTIVE)] = 200
    acoustic_scale: Annotated[float, Meta(gt=0, le=100)] = 0.1
    endpoint_ms: Milliseconds | None = None
    max_utterance_s: UtteranceSeconds = MAX_UTTERANCE
    endpoints: Endpoints = ENDPOINTS
    phrases: Phrases = ()
