"""One stream's search: from rows of scores to `partial` and `transcript` events."""

import math
from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.decoders.words import MAX_UTTERANCE, frames_in
from voxloom.stream.recognition import beam
from voxloom.stream.recognition.language import Language
from voxloom.stream.recognition.settings import Search
from voxloom.stream.results import Event, Word, said

_MAX_ROWS = 1 << 40  # rows of a stream
# A look at the best path costs as much as the path is long. So looks get rarer, in proportion, once
# an utterance is longer than this many seconds.
_LONG_UTTERANCE = 20

_Steps = list[tuple[int, int]]  # words and marks, each with its frame


class UtteranceState(msgspec.Struct):
    """The state of a search, between two calls and in a snapshot."""

    start: int = 0  # the stream's rows before it
    phrases: tuple[str, ...] = ()
    voiced: Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)] = 0  # as in a token
    frames: int = 0
    offset: float = 0.0
    tokens: bytes = b""
    trail: bytes = b""
    shown: list[int] = []  # the words of the latest `partial`


class Searcher:
    """Streams that take turns may share their `work`. A row of scores stands for `seconds`."""

    def __init__(
        self, language: Language, seconds: float, work: beam.Work, settings: Search
    ) -> None:
        self._language, self._seconds, self._work = language, seconds, work
        self._long = math.ceil(_LONG_UTTERANCE / seconds)
        self.overflowed = False  # whether paths have been lost for lack of room
        self.tune(settings)
        self._begin(0, 0)

    def tune(self, settings: Search) -> None:
        """Take new settings. A change of phrases ends the utterance before the next row."""
        self._phrases, self._wanted = settings.phrases, self._language.choice(settings.phrases)
        self._every = frames_in(settings.partial_ms / 1000, self._seconds)
        self._config = beam.Config(
            self._language.transitions,
            np.array(settings.rules(self._seconds), beam.ENDPOINT),
            float(settings.beam),
            float(settings.beam_delta),
            settings.max_active,
            min(settings.min_active, settings.max_active),
            float(settings.acoustic_scale),
        )

    def search(self, scores: Array) -> Iterator[tuple[Event, int]]:
        """Search rows of scores. Gives each event, and the number of the row that showed it."""
        if not len(scores):
            return
        if self.utterance.phrases != self._phrases:
            yield from ((event, self.rows) for event in self.finish())
        self._load()
        tally = self._work.tally[0]
        while len(scores):
            now, every = self.utterance, self._every
            rows = scores[: every - now.frames % every] if every else scores
            grammar = self._choice.grammar
            taken = beam.advance(self._language.graph, grammar, self._config, self._work, rows)
            scores, now.frames = scores[taken:], now.frames + taken
            now.voiced = int(tally["voiced"])
            if tally["overflowed"]:
                self.overflowed = True
            if tally["ended"]:
                yield from ((event, self.rows - 1) for event in self._conclude())
                self._load()
            elif every and not now.frames % (every * (1 + now.frames // self._long)):
                path = self._trace(final=False)[0]
                if (heard := [what for what, _ in path if what > 0]) != now.shown:
                    now.shown = heard
                    yield self._event("partial", path), self.rows - 1
        now = self.utterance
        now.tokens = self._work.tokens[: tally["tokens"]].tobytes()
        now.trail, now.offset = self._work.trail[: tally["steps"]].tobytes(), float(tally["offset"])

    def finish(self) -> list[Event]:
        """End the utterance."""
        self._load()
        return self._conclude()

    @property
    def rows(self) -> int:
        return self.utterance.start + self.utterance.frames

    def cost(self) -> float:
        """Give the cost of the best path, if the utterance ended here."""
        self._load()
        return self._trace(final=True)[1]

    def resume(self, saved: UtteranceState) -> None:
        """Check and take a saved state. It may come from a peer, and the search checks no index."""
        try:
            choice = self._language.choice(saved.phrases)
            tokens = np.frombuffer(saved.tokens, beam.TOKEN)
            trail = np.frombuffer(saved.trail, beam.STEP)
        except ValueError:
            raise snapshots.refusal("it is damaged") from None
        words, known = trail["what"][trail["what"] > 0], self._language.vocabulary.ids
        ranges = [
            (np.array([saved.start]), 0, _MAX_ROWS),
            (np.array([saved.frames]), 0, MAX_UTTERANCE / self._seconds + 1),
            (np.array([len(tokens)]), saved.frames > 0, beam.MAX_TOKENS + 1),
            (np.array([len(trail)]), 0, beam.MAX_STEPS + 1),
            (tokens["state"], 0, len(self._language.graph.states) - 1),
            (tokens["history"], 0, len(choice.grammar.states) - 1),
            (tokens["step"], -1, len(trail)),
            (trail["before"], -1, np.arange(len(trail))),
            (trail["frame"], 0, saved.frames + 1),
            (known.searchsorted(words), 0, len(known)),
        ]
        if not all(((low <= values) & (values < high)).all() for values, low, high in ranges):
            raise snapshots.refusal("it is damaged")
        self.utterance, self._choice = saved, choice

    def _begin(self, start: int, voiced: int) -> None:
        self.utterance = UtteranceState(start, self._phrases, voiced)
        self._choice = self._wanted

    def _load(self) -> None:
        now, work, tally = self.utterance, self._work, self._work.tally[0]
        work.tokens.view(np.uint8).data[: len(now.tokens)] = now.tokens
        work.trail.view(np.uint8).data[: len(now.trail)] = now.trail
        tally["tokens"] = len(now.tokens) // beam.TOKEN.itemsize
        tally["steps"] = len(now.trail) // beam.STEP.itemsize
        tally["frames"], tally["offset"], tally["voiced"] = now.frames, now.offset, now.voiced
        tally["grammar"] = self._choice.number

    def _conclude(self) -> list[Event]:
        """An utterance with no words has a transcript only if that withdraws a `partial`."""
        event, shown = self._event("transcript", self._trace(final=True)[0]), self.utterance.shown
        self._begin(self.rows, self.utterance.voiced)
        return [event] if event.words or shown else []

    def _trace(self, final: bool) -> tuple[_Steps, float]:
        count, cost = beam.trace(self._language.graph, self._choice.grammar, self._work, final)
        steps = self._work.trail.take(self._work.scratch[:count][::-1]).tolist()
        return [(what, frame) for _, what, frame in steps], cost

    def _event(self, kind: str, path: _Steps) -> Event:
        """A graph may put a word's label before or after its phones, but it keeps their order."""
        now, marked = self.utterance, self._language.marks_words
        cuts = [(what, frame) for what, frame in path if what < 0 or not marked]
        ends = [frame for _, frame in cuts[1:]] + [now.frames]
        spans = (
            (frame, end)
            for (what, frame), end in zip(cuts, ends, strict=False)
            if what != beam.PAUSE_BEGINS
        )

        def time(frame: int) -> float:
            return round((now.start + frame) * self._seconds, 9)

        def spelling(id: int) -> str:
            return self._choice.spellings.get(id) or self._language.vocabulary.spelling(id)

        words = [
            Word(spelling(what), *map(time, next(spans, [now.frames] * 2)))
            for what, _ in path
            if what > 0
        ]
        return said(kind, words, time(now.frames))
