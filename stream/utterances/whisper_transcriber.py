"""Making transcripts. What Whisper invents is dropped, and what it skips is heard again."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.results import Event, Word
from voxloom.stream.utterances import whisper_repeats, whisper_words
from voxloom.stream.utterances.base import Utterance
from voxloom.stream.utterances.whisper_network import (
    Draft,
    Encoded,
    Network,
    language_code,
    language_tag,
)
from voxloom.stream.utterances.whisper_words import FRAME, Span, Spoken

_SHORTEST = 5  # frames of audio that could hold a word
_RETRIES = 4  # for an utterance, each of which costs as much as the first try
_NO_SPEECH = 0.6  # the chance of that, above which a window without words is left alone
# For some chances of no speech, this is the least likelihood of a text that was really said.
_LIKELIHOODS = {0: 0.12, 0.4: 0.2, _NO_SPEECH: 0.35, 1: 0.7}
_RETRY_MARGIN = 0.15
# Invented text is short or repeats itself, while an odd voice can get a high chance of no speech.
# So for a text of this many different tokens, that chance counts as no more than even.
_VARIED = 20
_LOYALTY = 20  # the odds, before a window is heard, on the language that has been spoken so far
_PROMPT = 96  # tokens of hotwords. A longer prompt favours each of them less.
_COMPARED = 48  # characters of a hotword, by which it is ranked


class Options(Protocol):
    @property
    def language(self) -> str: ...
    @property
    def beam(self) -> int: ...
    @property
    def hotwords(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class _Window:
    """Some spans of an utterance, which the model hears one after another."""

    spans: Sequence[Span]
    encoded: Encoded
    language: str


class Transcriber:
    def __init__(self, network: Network) -> None:
        self._network = network

    def __call__(self, utterance: Utterance, options: Options) -> list[Event]:
        return self.many([utterance], options)[0]

    def many(self, utterances: Sequence[Utterance], options: Options) -> list[list[Event]]:
        """Give what each would give alone, in less time."""
        windows = {
            number: self._window(each.audio, _pieces(each), options, each.language)
            for number, each in enumerate(utterances)
            if len(each.audio) >= _SHORTEST * FRAME and each.audio.any()
        }
        drafts = self._drafts([*windows.values()], options)
        events: list[list[Event]] = [[] for _ in utterances]
        for (number, window), draft in zip(windows.items(), drafts, strict=True):
            words = self._completed(utterances[number].audio, window, draft, options)
            events[number] += _transcripts(words, window.spans, utterances[number])
        return events

    def _window(
        self, audio: Array, spans: Sequence[Span], options: Options, usual: str | None
    ) -> _Window:
        encoded = self._network.encode(
            np.concatenate([audio[start * FRAME : end * FRAME] for start, end in spans])
        )
        if not (language := language_code(options.language)):
            chances, favoured = self._network.languages(encoded), language_code(usual or "auto")
            language = max(chances, key=lambda x: chances[x] * (_LOYALTY if x == favoured else 1))
        return _Window(spans, encoded, language)

    def _drafts(self, windows: Sequence[_Window], options: Options) -> list[Draft]:
        encoded, languages = [x.encoded for x in windows], [x.language for x in windows]
        return self._network.decode(encoded, languages, options.beam)

    def _completed(
        self, audio: Array, first: _Window, draft: Draft, options: Options
    ) -> list[Spoken]:
        """Give the words of a draft, and then of the sound that it has left out."""
        loud = whisper_words.audible(audio, first.spans)
        window, words, waiting = first, list[Spoken](), deque[Sequence[Span]]()
        for retries in range(_RETRIES + 1):
            if retries:
                window = self._window(audio, waiting.popleft(), options, first.language)
                [draft] = self._drafts([window], options)
            heard = self._words(window, draft, loud, options, is_retry=retries > 0)
            gaps = list(whisper_words.gaps(heard, window.spans, loud))
            if gaps and heard and not draft.is_cut:
                waiting.append(gaps)
            elif gaps and (heard or draft.no_speech < _NO_SPEECH):
                waiting += _halves(gaps, loud)  # The whole would fail in the same way again.
            words += heard
            if not waiting:
                break
        return whisper_repeats.without_echoes(sorted(words, key=lambda word: word.start))

    def _words(
        self, window: _Window, draft: Draft, loud: Array, options: Options, is_retry: bool
    ) -> list[Spoken]:
        """Their frames are those of the utterance."""
        if _is_invented(self._judged(window, draft), is_retry):
            return []
        draft = self._favouring(options, window, draft)
        loop = whisper_repeats.loop_start(draft.tokens) if draft.is_cut else None
        units = self._network.align(window.encoded, window.language, draft.tokens[:loop])
        edges = accumulate((end - start for start, end in window.spans), initial=0)
        pieces = [Span(*pair) for pair in pairwise(edges)]
        frames = np.concatenate([np.arange(*span) for span in window.spans])
        words = list(whisper_words.words(units, pieces, loud[frames], window.language))
        if draft.is_cut and loop is None:  # Its last word may be half of one.
            words = words[:-1]
        return [
            replace(word, start=int(frames[word.start]), end=int(frames[word.end - 1]) + 1)
            for word in whisper_repeats.without_echoes(words)
        ]

    def _judged(self, window: _Window, draft: Draft) -> Draft:
        """A loop is sure of itself, so only what leads up to it counts for its likelihood."""
        if (loop := whisper_repeats.loop_start(draft.tokens)) is None:
            return draft
        units = self._network.align(window.encoded, window.language, draft.tokens[:loop])
        chances = [chance for unit in units for chance in unit.chances]
        return draft._replace(likelihood=float(np.prod(chances)) ** (1 / loop) if units else 0)

    def _favouring(self, options: Options, window: _Window, draft: Draft) -> Draft:
        """Decode again, after the hotwords that are most like something in the draft.

        So a list may be longer than a prompt, and noise is not answered with hotwords.
        """
        if not (phrases := [x for x in dict.fromkeys(map(str.strip, options.hotwords)) if x]):
            return draft
        from rapidfuzz import fuzz, process

        text = self._network.text(draft.tokens).casefold()
        starts = [phrase[:_COMPARED].casefold() for phrase in phrases]
        likeness = process.cdist([text], starts, scorer=fuzz.partial_ratio)[0]
        ranked = (phrases[n] for n in np.argsort(-likeness, kind="stable")[: _PROMPT // 2])
        context = self._network.tokens(f" {', '.join(ranked)}.")[:_PROMPT]
        [second] = self._network.decode([window.encoded], [window.language], options.beam, context)
        is_sound = second.tokens and second.is_cut <= draft.is_cut
        return second if is_sound else draft


def _is_invented(draft: Draft, is_retry: bool) -> bool:
    """Sound that the model has once passed over is more often noise, so it takes more proof."""
    no_speech = min(draft.no_speech, 0.5 if len({*draft.tokens}) >= _VARIED else 1)
    least = np.interp(no_speech, [*_LIKELIHOODS], [*_LIKELIHOODS.values()])
    return not draft.tokens or bool(draft.likelihood < least + _RETRY_MARGIN * is_retry)


def _pieces(utterance: Utterance) -> list[Span]:
    count = -(-len(utterance.audio) // FRAME)
    joins = (round(join * utterance.rate / FRAME) for join in utterance.joins)
    return [Span(*pair) for pair in pairwise(sorted({0, count, *(min(x, count) for x in joins)}))]


def _halves(spans: Sequence[Span], loud: Array) -> list[Sequence[Span]]:
    """Divide several spans at a join, and a single one where it is quiet."""
    if len(spans) > 1:
        return [spans[: len(spans) // 2], spans[len(spans) // 2 :]]
    [(start, end)] = spans
    if (third := (end - start) // 3) < 2 * _SHORTEST:
        return []
    sound = np.convolve(loud[start + third : end - third], np.ones(_SHORTEST), "valid")
    middle = start + third + int(sound.argmin()) + _SHORTEST // 2
    return [[Span(start, middle)], [Span(middle, end)]]


def _transcripts(
    words: Sequence[Spoken], pieces: Sequence[Span], utterance: Utterance
) -> Iterator[Event]:
    """Make one for each piece that has words."""
    joins = [0.0, *utterance.joins, utterance.duration]
    for piece in pieces:
        if own := [word for word in words if piece.start <= word.start < piece.end]:
            middle = min((piece.start + piece.end) / 2 * FRAME / utterance.rate, joins[-1])
            low, high = max(x for x in joins if x < middle), min(x for x in joins if x >= middle)
            samples = np.array([(word.start, word.end) for word in own]) * FRAME
            # A word to which the alignment gave no time must not overlap the next.
            samples = np.minimum.accumulate(samples.ravel()[::-1])[::-1].reshape(-1, 2)
            times = np.clip(samples / utterance.rate, low, high).tolist()
            timed = tuple(
                Word(word.text.strip(), start, end, word.confidence)
                for word, (start, end) in zip(own, times, strict=True)
            )
            text = "".join(word.text for word in own).strip()
            language = language_tag(own[0].language)
            yield Event(
                "transcript", times[0][0], times[-1][1], text=text, words=timed, language=language
            )
