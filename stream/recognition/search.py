"""One stream's search: from rows of scores to `partial` and `transcript` events."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.decoders.words import MAX_UTTERANCE, frames_in
from voxloom.stream.recognition import beam, lattice, trail
from voxloom.stream.recognition.language import Language
from voxloom.stream.recognition.settings import Search
from voxloom.stream.results import Alternative, Event, Word, said

_MAX_ROWS = 1 << 40  # rows of a stream
_MAX_MISFIT = 1e37
# A look at the best path costs as much as the path is long. So looks get rarer, in proportion, once
# an utterance is longer than this many seconds.
_LONG_UTTERANCE = 20
_NEAR = 0.3  # seconds within which two paths' words count as the same one
_MIN_LATTICE_BEAM = 2  # With less, a trail has too few rivals for honest confidences.
_MAX_OTHER_WORDS = 5000  # in a transcript's further alternatives, while other streams wait


class _Heard(NamedTuple):
    """A word of a path. Its times are frames of the utterance."""

    id: int
    begin: int
    end: int
    misfit: float


class UtteranceState(msgspec.Struct):
    """The state of a search, between two calls and in a snapshot."""

    start: int = 0  # the stream's rows before it
    phrases: tuple[str, ...] = ()
    voiced: Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)] = 0  # as in a token
    frames: int = 0
    offset: float = 0.0
    tokens: bytes = b""
    steps: bytes = b""  # of the trail
    shown: list[int] = []  # the words of the latest `partial`
    misfit: float = 0.0
    lattice_beam: float = 0.0
    trail: bytes = b""  # Snapshots from before there were joins have this in place of `steps`.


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
        self._alternatives = settings.alternatives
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
        tally, head = self._work.tally[0], self._work.trail.head[0]
        while len(scores):
            now, every = self.utterance, self._every
            rows = scores[: every - now.frames % every] if every else scores
            grammar = self._choice.grammar
            taken = beam.advance(self._language.graph, grammar, self._config, self._work, rows)
            scores, now.frames = scores[taken:], now.frames + taken
            now.voiced, now.offset = int(tally["voiced"]), float(tally["offset"])
            now.misfit, now.lattice_beam = float(head["misfit"]), float(head["beam"])
            if tally["overflowed"]:
                self.overflowed = True
            if tally["ended"]:
                continues = self._is_unpaused() or None
                for event in self._conclude():
                    yield (
                        replace(event, continues=continues if event.words else None),
                        self.rows - 1,
                    )
                self._load()
            elif every and not now.frames % (every * (1 + now.frames // self._long)):
                yield from ((event, self.rows - 1) for event in self._look())
        now = self.utterance
        now.tokens = self._work.tokens[: tally["tokens"]].tobytes()
        now.steps = self._steps().tobytes()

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
        return self.utterance.offset + self._best_path(final=True)[1]

    def resume(self, saved: UtteranceState) -> None:
        """Check and take a saved state. It may come from a peer, and the search checks no index."""
        try:
            choice = self._language.choice(saved.phrases)
            tokens = np.frombuffer(saved.tokens, beam.TOKEN)
            if saved.trail:
                saved.steps, saved.trail = trail.without_joins(saved.trail).tobytes(), b""
            steps = np.frombuffer(saved.steps, trail.STEP)
        except ValueError:
            raise snapshots.refusal("it is damaged") from None
        words, known = steps["what"][steps["what"] > 0], self._language.vocabulary.ids
        joins, numbers = steps["what"] == trail.JOIN, np.arange(len(steps))
        ranges: list[tuple[Array, Array | float, Array | float]] = [
            (np.array([saved.start]), 0, _MAX_ROWS),
            (np.array([saved.frames]), 0, MAX_UTTERANCE / self._seconds + 1),
            (np.array([len(tokens)]), saved.frames > 0, beam.MAX_TOKENS + 1),
            (np.array([len(steps)]), 0, trail.MAX_STEPS + 1),
            (tokens["state"], 0, len(self._language.graph.states) - 1),
            (tokens["history"], 0, len(choice.grammar.states) - 1),
            (tokens["step"], -1, len(steps)),
            (steps["before"], -1, numbers),
            (steps["rival"], -1, numbers * joins),
            (np.append(steps["cost"][joins], saved.lattice_beam), 0, trail.BEAM + 1),
            (np.abs(np.append(steps["cost"], saved.misfit)), 0, _MAX_MISFIT),
            (steps["frame"], 0, saved.frames + 1),
            (known.searchsorted(words), 0, len(known)),
        ]
        if not all(((low <= values) & (values < high)).all() for values, low, high in ranges):
            raise snapshots.refusal("it is damaged")
        self.utterance, self._choice = saved, choice

    def _begin(self, start: int, voiced: int) -> None:
        self.utterance = UtteranceState(start, self._phrases, voiced)
        self._choice = self._wanted

    def _load(self) -> None:
        now, work = self.utterance, self._work
        tally, head = work.tally[0], work.trail.head[0]
        work.tokens.view(np.uint8).data[: len(now.tokens)] = now.tokens
        work.trail.steps.view(np.uint8).data[: len(now.steps)] = now.steps
        tally["tokens"], tally["offset"] = len(now.tokens) // beam.TOKEN.itemsize, now.offset
        tally["voiced"], tally["grammar"] = now.voiced, self._choice.number
        head["steps"], head["frames"] = len(now.steps) // trail.STEP.itemsize, now.frames
        head["misfit"], head["beam"] = now.misfit, now.lattice_beam

    def _steps(self) -> Array:
        return self._work.trail.steps[: self._work.trail.head[0]["steps"]]

    def _best_path(self, final: bool) -> tuple[Array, float]:
        step, cost = beam.best_step(self._language.graph, self._choice.grammar, self._work, final)
        return lattice.best_to(self._steps(), step), cost

    def _look(self) -> list[Event]:
        """Give a `partial` if the best path's words have changed."""
        now, (path, cost) = self.utterance, self._best_path(final=False)
        whats = self._steps()["what"][path[::-1]]
        if (ids := whats[whats > 0].tolist()) == now.shown:
            return []
        now.shown, heard = ids, self._heard(path, cost)
        return [said("partial", map(self._word, heard), self._time(now.frames))]

    def _is_unpaused(self) -> bool:
        """Whether the best path ends in less silence than any rule for a pause asks for."""
        tokens = self._work.tokens[: self._work.tally[0]["tokens"]]
        silence = tokens["silence"][tokens["cost"] == 0][:1].sum()
        return bool(all(silence < each for each in self._config.endpoints["silence"] if each))

    def _conclude(self) -> list[Event]:
        """An utterance with no words has a transcript only if that withdraws a `partial`."""
        now, (path, cost) = self.utterance, self._best_path(final=True)
        paths, heard = lattice.Lattice(self._steps()), self._heard(path, cost)
        words = map(self._word, heard, self._confidences(paths, path, heard))
        event = said("transcript", words, self._time(now.frames))
        if self._alternatives:
            event = replace(event, alternatives=tuple(self._n_best(paths, event)))
        self._begin(self.rows, now.voiced)
        return [event] if event.words or now.shown else []

    def _confidences(
        self, paths: lattice.Lattice, best: Array, heard: list[_Heard]
    ) -> list[float | None]:
        if self.utterance.lattice_beam < _MIN_LATTICE_BEAM:
            return [None] * len(heard)
        chances = paths.posteriors(best, int(_NEAR / self._seconds + 1e-6))
        if self.utterance.phrases:
            listed = len(self._choice.grammar.states) - 2  # It has a state for each word.
            for n, (id, begin, end, misfit) in enumerate(heard):
                if id != self._language.unknown_id:
                    chances[n] *= lattice.against_filler(misfit, end - begin, listed)
        return [round(chance, 6) for chance in chances]

    def _n_best(self, paths: lattice.Lattice, own: Event) -> Iterator[Alternative]:
        ranked = itertools.islice(paths.ranked(), self._alternatives)
        yield Alternative(own.text or "", own.words or (), next(ranked)[1])
        word, room = functools.cache(self._word), _MAX_OTHER_WORDS
        for path, share in ranked:
            words = tuple(map(word, self._heard(path, 0)))
            if (room := room - len(words)) < 0:
                return
            yield Alternative(" ".join(word.text for word in words), words, share)

    def _heard(self, path: Array, cost: float) -> list[_Heard]:
        """A graph may put a word's label before or after its phones, but it keeps their order."""
        now, steps = self.utterance, self._steps().take(path[::-1])
        whats, marked = steps["what"], self._language.marks_words
        cuts = steps[(whats != trail.JOIN) & ((whats < 0) | (not marked))]
        frames = np.append(cuts["frame"], now.frames)
        misfits = np.diff(cuts["cost"], append=now.misfit + cost)
        spans = np.flatnonzero(cuts["what"] != trail.PAUSE_BEGINS)
        found = zip(*(x[spans].tolist() for x in (frames, frames[1:], misfits)), strict=True)
        late = now.frames, now.frames, 0.0
        return [_Heard(id, *next(found, late)) for id in whats[whats > 0].tolist()]

    def _word(self, heard: _Heard, confidence: float | None = None) -> Word:
        text = self._choice.spellings.get(heard.id) or self._language.vocabulary.spelling(heard.id)
        return Word(text, self._time(heard.begin), self._time(heard.end), confidence)

    def _time(self, frame: int) -> float:
        return round((self.utterance.start + frame) * self._seconds, 9)
