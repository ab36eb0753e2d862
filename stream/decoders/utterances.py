"""One stream's beam of hypotheses, and its events: partials, transcripts and keywords."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import msgspec

from voxloom.stream.decoders import missing
from voxloom.stream.decoders.base import Count
from voxloom.stream.decoders.hypotheses import Hypothesis
from voxloom.stream.decoders.search import KEYWORD_WAIT, Lexicon, TokenSearch
from voxloom.stream.decoders.words import frames_in
from voxloom.stream.results import Alternative, Event, Word

_WORD_END = 0.2  # seconds with no token, after which a keyword is not the start of a longer word
_UNFINISHED = 0.5  # seconds after its last token for which a word may still go on
_LATE = 0.2  # seconds after a stream's end, by which a doubtful word must have begun
_FAINT = 0.1  # the least chance of a token that is a whole utterance
_LEAST_BEAM = 4  # A bonus that is given ahead needs other hypotheses to fall back on.

Span = tuple[int, int]  # the first frame, and the one after the last


class SearchState(msgspec.Struct):
    """The state of a search, in a snapshot too."""

    beam: list[Hypothesis]  # the best first
    began: Count = 0  # a frame
    shown: str = ""  # the text of the last partial
    frames: Count = 0  # of the stream so far
    spoken: Count = 0  # the frame at which the last transcript's words end
    spotting: bool = False  # whether it gives keywords in place of text
    told: dict[str, Count] = {}  # for some keywords, the first frame at which one can begin
    heard: Count = 0  # the frame at which the last keyword ends
    unknown: list[str] = []  # words that cannot be spelt, yet to be reported


class StreamSearch:
    """Reads a beam after each frame. The decoder extends the beam."""

    def __init__(self, settings: TokenSearch, lexicon: Lexicon, utterance: SearchState) -> None:
        self.utterance, self._lexicon = utterance, lexicon
        self.length = math.inf  # seconds of audio so far; the silence that ends it has no times
        self._tune(settings)

    def change(self, settings: TokenSearch) -> None:
        before, now = self.settings, self.utterance
        self._tune(settings)
        if settings.phrases != before.phrases and self.matcher:
            now.unknown = self.matcher.missing
        new = {*settings.keywords} - {*before.keywords}
        now.told |= {keyword.strip(): now.frames for keyword in sorted(new)}

    def start(self) -> list[Event]:
        """Give the events that a change of settings has left for the next frame."""
        now, events = self.utterance, []
        if now.unknown:
            events, now.unknown = missing.events(now.unknown, self._time(now.frames)), []
        if now.spotting != bool(self.settings.keywords):
            # What has been said since a keyword belongs to the transcript that it asks for.
            best = self._best()
            kept = sum(start >= now.heard for start, _ in best.spans) if now.spotting else 0
            events += [] if now.spotting else self._transcript(best, 0)
            self._begin(best, kept)
            now.spotting = not now.spotting
        return events

    def listen(self, ends_row: bool) -> Sequence[Event]:
        """Count a frame. Rows come whole, so only the last frame of one can give a partial."""
        now, best = self.utterance, self._best()
        now.frames += 1
        sound = self._last_sound(best)
        silence = now.frames - max(sound, now.began)
        length = now.frames - max(best.spans[0][0] if sound else 0, now.began)
        events = list[Event]()
        if now.spotting and best.earned:
            events += self._keywords(best, silence >= self._word_end)
        for rule in self._rules:
            if silence >= rule.silence and length >= rule.length and (sound or not rule.speech):
                whole = rule.silence or silence >= self._unfinished
                events += self._conclude(best, 0 if whole else self._unfinished_tokens(best))
                break
        if ends_row and self._every and not now.spotting:
            events += self._partial()
        return events

    def finish(self) -> list[Event]:
        return [*self.start(), *self._conclude(self._best(), 0)]

    def _tune(self, settings: TokenSearch) -> None:
        self.settings, seconds = settings, self._lexicon.seconds
        self.matcher = self._lexicon.matcher(settings.phrases) if settings.phrases else None
        self.bonus = settings.keyword_bonus if settings.keywords else settings.hotword_bonus
        self.beam = self.tried = settings.beam  # hypotheses kept, and tokens tried for each
        if self.matcher:
            self.beam, self.tried = max(self.beam, _LEAST_BEAM), max(self.beam, 2 * _LEAST_BEAM)
        self._rules = settings.rules(seconds)
        self._every = frames_in(settings.partial_ms / 1000, seconds)
        self._word_end, self._unfinished = (frames_in(x, seconds) for x in (_WORD_END, _UNFINISHED))
        self._delay = frames_in(settings.delay_ms / 1000, seconds)
        self._looked_at: tuple[int, ...] | None = None
        for hypothesis in self.utterance.beam:
            hypothesis.rematch(self.matcher)

    def _final_score(self, hypothesis: Hypothesis) -> float:
        length = self.settings.token_bonus * len(hypothesis.tokens)
        return hypothesis.score + length + self.bonus * hypothesis.earned

    def _best(self) -> Hypothesis:
        beam = self.utterance.beam
        return beam[0] if len(beam) == 1 else max(beam, key=self._final_score)

    def _last_sound(self, hypothesis: Hypothesis) -> int:
        """Give the frame at which its last word ends."""
        tokens, known = hypothesis.tokens, self._lexicon.vocabulary.tokens
        at = len(tokens) - 1
        while at >= 0 and not known[tokens[at]].data:
            at -= 1
        return hypothesis.spans[at][1] if at >= 0 else 0

    def _unfinished_tokens(self, best: Hypothesis) -> int:
        """Count the tokens of the last word or of a phrase under way, or else one token."""
        words = self._lexicon.vocabulary.words(best.tokens)
        kept = max(len(best.match.tail.split()), 1)
        return len(best.tokens) - words[-kept][1] if len(words) > kept else min(len(best.tokens), 1)

    def _conclude(self, best: Hypothesis, kept: int) -> list[Event]:
        """End the utterance, and carry so many of its last tokens over to the next."""
        if self.utterance.spotting:
            events = [*self._keywords(best, ended=not kept)]
        else:
            events = self._transcript(best, kept)
        self._begin(best, kept)
        return events

    def _begin(self, best: Hypothesis, kept: int) -> None:
        now, rest = self.utterance, best.part(slice(len(best.tokens) - kept, None))
        rest.rematch(self.matcher)
        now.beam, now.began = [rest], now.frames
        first = rest.spans[0][0] if kept else now.frames
        now.told = {keyword: frame for keyword, frame in now.told.items() if frame > first}
        self._looked_at = None

    def _partial(self) -> list[Event]:
        now, best, row = self.utterance, self._best(), self._lexicon.frames
        is_due = now.frames // self._every > (now.frames - row) // self._every
        if not is_due or best.tokens == self._looked_at:
            return []
        self._looked_at = best.tokens
        partial = self._event("partial", () if _is_faint(best) else self._words(best, scored=False))
        if partial.text == now.shown:
            return []
        now.shown = partial.text or ""
        return [partial]

    def _transcript(self, best: Hypothesis, kept: int) -> list[Event]:
        """An utterance with no words has a transcript only if that withdraws a partial."""
        now = self.utterance
        said = best.part(slice(len(best.tokens) - kept))
        words = () if _is_faint(said) else self._words(said, scored=True)
        if not words and not now.shown:
            return []
        event = self._event("transcript", words, self._alternatives(best, words, kept))
        event = replace(event, continues=True) if kept else event
        now.shown, now.spoken = "", max(now.spoken, self._last_sound(said))
        return [event]

    def _alternatives(
        self, best: Hypothesis, words: tuple[Word, ...], kept: int
    ) -> tuple[Alternative, ...] | None:
        """Hypotheses with one text count as one. Each is cut where the best one is."""
        if not self.settings.alternatives:
            return None
        end = best.spans[-kept][0] if kept else math.inf
        readings, shares = dict[str, tuple[Word, ...]](), dict[str, float]()
        for each in sorted(self.utterance.beam, key=self._final_score, reverse=True):
            said = each.part(slice(sum(start < end for start, _ in each.spans)))
            own = words if each is best else self._words(said, scored=True)
            readings.setdefault(text := self._text(own), own)
            share = math.exp(self._final_score(each) - self._final_score(best))
            shares[text] = shares.get(text, 0.0) + share
        first, *others = readings
        texts = [first, *sorted(others, key=shares.__getitem__, reverse=True)]
        total = sum(shares.values())
        return tuple(
            Alternative(text, readings[text], shares[text] / total)
            for text in texts[: self.settings.alternatives]
        )

    def _keywords(self, best: Hypothesis, ended: bool) -> Iterator[Event]:
        """Report each keyword of a hypothesis once. Its last word counts if that has `ended`."""
        assert self.matcher
        tokens, told = best.tokens, self.utterance.told
        matches = enumerate(self.matcher.follow(tokens))
        found = [(text, at, False) for at, match in matches for text in match.completed]
        found += [(text, len(tokens) - 1, True) for text in best.match.closing if ended]
        for text, at, closing in found:
            label = self.matcher.labels[text]
            if best.spans[at][0] < told.get(label, 0):
                continue
            first, last = self.matcher.place_of(text, tokens[: at + 1], closing)
            start, end = best.spans[first][0], best.spans[last][1]
            score = _keyword_score(best.chances[first : last + 1])
            is_sure = score >= self.settings.keyword_threshold
            is_late = self._lexicon.time(self.utterance.frames - end) > KEYWORD_WAIT
            is_new = start >= told.get(label, 0)
            if is_sure and is_new and not (is_late or self._is_invented(start, score)):
                told[label], self.utterance.heard = end, max(self.utterance.heard, end)
                yield Event("keyword", *self._times([(start, end)])[0], label, score)

    def _words(self, hypothesis: Hypothesis, scored: bool) -> tuple[Word, ...]:
        spans, chances, found = hypothesis.spans, hypothesis.chances, []
        for text, first, last in self._lexicon.vocabulary.words(hypothesis.tokens):
            start, confidence = spans[first][0], _confidence(chances[first : last + 1])
            if not self._is_invented(start, confidence or 0):
                found.append((text, (start, spans[last][1]), confidence if scored else None))
        times = self._times([span for _, span, _ in found])
        return tuple(Word(x, *own, y) for (x, _, y), own in zip(found, times, strict=True))

    def _is_invented(self, start: int, confidence: float) -> bool:
        """Models hear faint words in the silence that is added after a stream's end."""
        return confidence < 0.5 and self._lexicon.time(start) > self.length + _LATE

    def _event(
        self, kind: str, words: tuple[Word, ...], others: tuple[Alternative, ...] | None = None
    ) -> Event:
        """It spans its words, or else is this instant."""
        now = self._time(self.utterance.frames)
        start, end = (words[0].start, words[-1].end) if words else (now, now)
        return Event(kind, start, end, text=self._text(words), words=words, alternatives=others)

    def _text(self, words: Sequence[Word]) -> str:
        return self._lexicon.vocabulary.text([word.text for word in words])

    def _time(self, frame: int) -> float:
        return min(self._lexicon.time(frame), self.length)

    def _times(self, spans: Sequence[Span]) -> list[tuple[float, float]]:
        """Words that come out after the stream's end get its last frames, one for each."""
        time = self._lexicon.time
        spans = _earlier(spans, self._delay, self.utterance.spoken) if self._delay else spans
        times = [(time(start), time(end)) for start, end in spans]
        if not times or times[-1][1] <= self.length:
            return times
        edges = [max(self.length - time(left), 0.0) for left in range(len(times), -1, -1)]
        pairs = zip(times, pairwise(edges), strict=True)
        return [(min(start, low), min(end, high)) for (start, end), (low, high) in pairs]


def _earlier(spans: Sequence[Span], delay: int, floor: int) -> list[Span]:
    """Start each word so many frames before its first token, and end it by the next one's start."""
    moved = list[Span]()
    for start, end in spans:
        start = min(start, max(start - delay, floor))
        if moved and start > moved[-1][0]:
            moved[-1] = moved[-1][0], min(moved[-1][1], start)
        moved.append((start, end))
        floor = start + 1
    return moved


def _is_faint(hypothesis: Hypothesis) -> bool:
    """Models hear one unlikely token in the silence with which a stream begins."""
    return len(hypothesis.chances) == 1 and 0 <= hypothesis.chances[0] < _FAINT


def _confidence(chances: Sequence[float]) -> float | None:
    return math.prod(chances) if min(chances) >= 0 else None


def _keyword_score(chances: Sequence[float]) -> float:
    """Fewer tokens come about more easily by accident, so they have to be surer."""
    return math.pow(max(sum(chances), 0) / len(chances), 1 + 1 / len(chances))
