"""The settings that the searches over tokens share."""

import functools
import math
from collections.abc import Mapping
from typing import Annotated, Self, cast

from msgspec import Meta

from voxloom.stream import validation
from voxloom.stream.decoders import missing
from voxloom.stream.decoders.base import Layout
from voxloom.stream.decoders.matching import Matcher, Speller
from voxloom.stream.decoders.tokens import Tokens
from voxloom.stream.decoders.words import Phrases, Words
from voxloom.stream.errors import collecting, warn

MAX_BEAM = 128
KEYWORD_WAIT = 1.0  # seconds after its end, within which a keyword is given or never
LONG_UTTERANCE = 60.0  # seconds, to which any stream may raise its `max_utterance_s`
_NARROW = 8  # A beam up to this is cheap even when it is full.
_LISTS = 16  # of phrases, whose matchers are kept for the next streams

Beam = Annotated[int, Meta(ge=1, le=MAX_BEAM)]
Margin = Annotated[float, Meta(gt=0, le=1000)]
Delay = Annotated[float, Meta(ge=0, le=1000)]
Bonus = Annotated[float, Meta(ge=0, le=10)]


class Lexicon:
    """What all streams of a stage share: the tokens, and how long their frames are."""

    def __init__(self, settings: "TokenSearch", layout: Layout, frames: int, width: int) -> None:
        """Each row holds `frames` frames, and each of those gives `width` scores."""
        if not -width <= settings.blank < width:
            raise ValueError(f"blank is column {settings.blank}, but there are {width} scores")
        self.frames, self.blank = frames, settings.blank % width
        self._step, self._rate = layout.step, layout.rate * frames
        self.seconds = self.time(1)
        own = Layout(layout.rate, layout.step, width, layout.locate)
        self.vocabulary = Tokens(settings.labels, self.blank, own)
        speller = functools.cache(functools.partial(Speller, self.vocabulary))
        self.matcher = functools.lru_cache(_LISTS)(lambda phrases: Matcher(phrases, speller()))

    def time(self, frame: int) -> float:
        return frame * self._step / self._rate


class TokenSearch(Words, frozen=True, kw_only=True):
    slow = True

    labels: list[str] | str
    blank: int = 0  # a negative column counts from the end
    beam: Beam = 4
    margin: Margin = 6
    delay_ms: Delay = 0  # from a word's start to its first token
    token_bonus: Bonus = 0  # to the log probability, for each token, when the best is chosen
    hotwords: Phrases = ()
    hotword_bonus: Bonus = 0.7  # to the log probability, for each character
    keywords: Phrases = ()
    keyword_bonus: Bonus = 1
    keyword_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.3

    @property
    def subject(self) -> str:  # type: ignore[override]
        return "events" if self.keywords else "words"

    @property
    def wakes(self) -> bool:  # type: ignore[override]
        return bool(self.keywords)

    @property
    def phrases(self) -> tuple[str, ...]:
        return self.keywords or self.hotwords

    def sizes(self, layout: Layout) -> tuple[int, int]:
        """Count the frames in a row and the scores of a frame. Raises ValueError on a misfit."""
        raise NotImplementedError

    def lexicon(self, layout: Layout) -> Lexicon:
        if "lexicon" not in layout.shared:
            layout.shared["lexicon"] = Lexicon(self, layout, *self.sizes(layout))
        return cast(Lexicon, layout.shared["lexicon"])

    def check(self, layout: Layout) -> None:
        lexicon = self.lexicon(layout)
        if not self.phrases:
            return
        words = (matcher := lexicon.matcher(self.phrases)).missing
        if self.keywords and not matcher.labels:
            named = missing.named(words or self.keywords)
            raise ValueError(f"the model can spell no keyword: {named}")
        if words:
            warn(f"the model cannot spell {missing.named(words)}, so those phrases are left out")

    def lookahead(self, layout: Layout) -> int:
        return math.ceil(KEYWORD_WAIT / layout.seconds(1)) if self.wakes else 0

    def wake_words(self, layout: Layout) -> list[str]:
        return [*self.lexicon(layout).matcher(self.keywords).labels.values()] if self.wakes else []

    def changed(self, keys: Mapping[str, object], layout: Layout) -> Self:
        """A frame costs up to the square of the beam, times the length of the utterance."""
        with collecting([]):  # A stream is told of missing words by events, and not in a log.
            own = super().changed(keys, layout)
        longest = max(self.max_utterance_s, LONG_UTTERANCE)
        most = {"beam": max(self.beam, _NARROW), "max_utterance_s": longest}
        if self.beam > _NARROW:
            most["margin"] = 1.25 * self.margin
        validation.check_limits(own, most, {})
        return own
