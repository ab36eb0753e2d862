"""CTC's prefix beam search, which sums over all the alignments of each sequence of labels."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Self

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots, validation
from voxloom.stream.decoders.base import Count, Decoder, Layout, Milliseconds, Rows, Settings
from voxloom.stream.decoders.tokens import Tokens
from voxloom.stream.results import Event, Word, said

MAX_BEAM = 128
_NARROW = 8  # A beam up to this is cheap even when it is full.
_NEVER = -math.inf

Choices = list[tuple[int, float]]  # a row's likely labels, and their log scores


class CtcBeam(Settings, frozen=True):
    subject, fixed = "words", ("labels", "blank", "beam")

    labels: list[str] | str
    blank: int = 0  # a negative column counts from the end
    beam: Annotated[int, msgspec.Meta(ge=1, le=MAX_BEAM)] = 8
    margin: Annotated[float, msgspec.Meta(gt=0, le=1000)] = 10
    endpoint_ms: Milliseconds = 800
    max_utterance_s: Annotated[float, msgspec.Meta(ge=1, le=120)] = 20

    def changed(self, keys: Mapping[str, object], layout: Layout) -> Self:
        """A row costs up to the square of the beam, times the length of the utterance."""
        own = super().changed(keys, layout)
        most = {"max_utterance_s": max(self.max_utterance_s, 60)}
        if self.beam > _NARROW:
            most["margin"] = 1.25 * self.margin
        validation.check_limits(own, most, {})
        return own

    def create(self, layout: Layout, slots: int) -> Decoder:
        if not -layout.width <= self.blank < layout.width:
            raise ValueError(f"blank is column {self.blank}, but there are {layout.width} scores")
        return _PrefixSearch(self, layout)


class _Prefix(msgspec.Struct, array_like=True):
    tokens: tuple[Count, ...] = ()
    spans: tuple[tuple[Count, Count], ...] = ()  # the rows of each, on its likeliest alignment
    closed: float = 0.0  # the log score of its alignments that end in a blank,
    open: float = _NEVER  # and of those that end in its last token

    @property
    def score(self) -> float:
        return _either(self.closed, self.open)


class _SearchState(msgspec.Struct):
    beam: list[_Prefix]  # the best first
    began: Count = 0  # a row
    shown: str = ""  # the text of the last partial


class _PrefixSearch(Decoder):
    def __init__(self, settings: CtcBeam, layout: Layout) -> None:
        self._layout, self._blank = layout, settings.blank % layout.width
        if "vocabulary" not in layout.shared:  # Each stream with its own settings has a decoder.
            layout.shared["vocabulary"] = Tokens(settings.labels, self._blank, layout)
        self._vocabulary: Tokens = layout.shared["vocabulary"]
        self._width, self._margin = settings.beam, settings.margin
        self._pause = max(layout.rows(settings.endpoint_ms), 1)
        self._longest = layout.rows(1000 * settings.max_utterance_s)
        self._streams: dict[int, _SearchState] = {}

    def open(self, slot: int, saved: bytes | None) -> None:
        self._streams[slot] = _SearchState([_Prefix()]) if saved is None else self._restored(saved)

    def close(self, slot: int) -> None:
        self._streams.pop(slot, None)

    def save(self, slot: int) -> bytes:
        return msgspec.msgpack.encode(self._streams[slot])

    def decode(self, rows: Rows) -> None:
        places = rows.owners().tolist(), rows.numbers().tolist()
        for slot, row, choices in zip(*places, self._choices(rows.scores), strict=True):
            rows.emit(slot, *self._step(self._streams[slot], row, choices), row=row)

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        if words := self._words(self._streams[slot].beam[0]):
            rows.emit(slot, said("transcript", words, 0))

    def _choices(self, scores: Array) -> list[Choices]:
        """Rows may hold probabilities, their logs, or logits: only differences of logs count."""
        scores = scores.astype(np.float64)
        shares = (scores.min(axis=1) >= 0) & (abs(scores.sum(axis=1) - 1) < 0.05)
        with np.errstate(divide="ignore"):
            scores[shares] = np.log(scores[shares])
        scores -= scores.max(axis=1, keepdims=True)
        found = []
        for row in scores:
            likely = np.flatnonzero(row >= -self._margin)
            if len(likely) > self._width:
                likely = likely[np.argsort(-row[likely], kind="stable")[: self._width]]
            found.append(list(zip(likely.tolist(), row[likely].tolist(), strict=True)))
        return found

    def _step(self, utterance: _SearchState, row: int, choices: Choices) -> Iterator[Event]:
        before = utterance.beam[0].tokens
        utterance.beam = self._extended(utterance.beam, row, choices)
        best, now = utterance.beam[0], self._layout.seconds(row + 1)
        paused = row + 1 - max(self._last_sound(best), utterance.began) >= self._pause
        overlong = row + 1 - utterance.began >= self._longest
        if paused or overlong:
            done, best = (best, _Prefix()) if paused else self._cut(best)
            utterance.beam, utterance.began = [best], row + 1
            if words := self._words(done):
                utterance.shown = ""
                yield said("transcript", words, now)
        if paused or overlong or best.tokens != before:
            partial = said("partial", self._words(best), now)
            if partial.text != utterance.shown:
                utterance.shown = partial.text or ""
                yield partial

    def _extended(self, beam: list[_Prefix], row: int, choices: Choices) -> list[_Prefix]:
        found: dict[tuple[int, ...], _Prefix] = {}

        def add(new: _Prefix) -> None:
            if (old := found.setdefault(new.tokens, new)) is not new:
                old.spans = new.spans if new.score > old.score else old.spans
                old.closed, old.open = _either(old.closed, new.closed), _either(old.open, new.open)

        for prefix in beam:
            tokens, spans, total = prefix.tokens, prefix.spans, prefix.score
            for token, score in choices:
                if token == self._blank:
                    add(_Prefix(tokens, spans, total + score, _NEVER))
                    continue
                # The same token again is a new one only after a blank.
                again = tokens[-1:] == (token,)
                if again:
                    longer = *spans[:-1], (spans[-1][0], row + 1)
                    add(_Prefix(tokens, longer, _NEVER, prefix.open + score))
                reached = (prefix.closed if again else total) + score
                add(_Prefix((*tokens, token), (*spans, (row, row + 1)), _NEVER, reached))
        ranked = sorted(found.values(), key=lambda prefix: -prefix.score)[: self._width]
        floor = ranked[0].score - self._margin
        return [prefix for prefix in ranked if prefix.score >= floor]

    def _last_sound(self, prefix: _Prefix) -> int:
        """Give the row at which its last word ends."""
        pairs = zip(reversed(prefix.tokens), reversed(prefix.spans), strict=True)
        return next((end for token, (_, end) in pairs if self._vocabulary.tokens[token].data), 0)

    def _cut(self, prefix: _Prefix) -> tuple[_Prefix, _Prefix]:
        """Cut before the last word, which may be unfinished, or else before the last token."""
        tokens, spans, words = prefix.tokens, prefix.spans, self._vocabulary.words(prefix.tokens)
        at = words[-1][1] if len(words) > 1 else len(tokens) - 1
        rest = _Prefix(tokens[at:], spans[at:], prefix.closed, prefix.open)
        return _Prefix(tokens[:at], spans[:at]), rest

    def _words(self, prefix: _Prefix) -> list[Word]:
        seconds, spans = self._layout.seconds, prefix.spans
        return [
            Word(text, seconds(spans[first][0]), seconds(spans[last][1]))
            for text, first, last in self._vocabulary.words(prefix.tokens)
        ]

    def _restored(self, saved: bytes) -> _SearchState:
        def sound(prefix: _Prefix) -> bool:
            known = max(prefix.tokens, default=0) < self._layout.width
            numbers = prefix.closed < 1e30 and prefix.open < 1e30 and prefix.score > -1e30
            return known and numbers and len(prefix.tokens) == len(prefix.spans)

        search = snapshots.unpack(saved, _SearchState)
        if not (0 < len(search.beam) <= MAX_BEAM and all(map(sound, search.beam))):
            raise snapshots.refusal("it is damaged")
        return search


def _either(a: float, b: float) -> float:
    """Give the log of a sum, from the logs of its terms."""
    high, low = (a, b) if a > b else (b, a)
    return high if low == _NEVER else high + math.log1p(math.exp(low - high))
