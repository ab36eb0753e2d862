"""What a stream gives back."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import compress
from operator import or_
from typing import Any, TypeVar

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged

K = TypeVar("K", bound=Hashable)

Widths = dict[str, int]  # scores in a row of each stage, in order; 0 for one that makes audio,
EVENTS_ONLY = -1  # and this for one that gives neither

# Events that a later one makes needless. Only those who listen live have a use for them.
PROVISIONAL = "speech_start", "partial"


@dataclass(frozen=True, slots=True)
class Word:
    """A word that was said. Times are seconds of the input's own clock."""

    text: str
    start: float
    end: float
    confidence: float | None = None  # from 0 to 1; None where a decoder has no honest figure


@dataclass(frozen=True, slots=True)
class Alternative:
    """One reading of an utterance."""

    text: str
    words: tuple[Word, ...]
    confidence: float  # its share, from 0 to 1, of the readings that the search has kept


@dataclass(frozen=True, slots=True)
class Event:
    """Something found in a stream. Times are seconds of the input's own clock."""

    type: str
    start: float
    end: float | None = None
    label: str | None = None
    score: float | None = None
    stage: str | None = None  # its name, if the pipeline has several
    audio: Array | None = field(default=None, compare=False, repr=False)  # of an utterance
    text: str | None = None  # of a "partial", a "transcript" or a "warning"
    words: tuple[Word, ...] | None = None  # of a "partial" or a "transcript"
    alternatives: tuple[Alternative, ...] | None = None  # of a "transcript", its own text first
    language: str | None = None  # of a "transcript", where the model knows several
    continues: bool | None = None  # True if a "transcript" was cut for its length, with no pause

    def as_dict(self) -> dict[str, Any]:
        """Give the fields that apply to this event, apart from its audio."""
        return _plain(self)


def _plain(record: Event | Alternative | Word) -> dict[str, Any]:
    values = {each.name: getattr(record, each.name) for each in fields(record) if each.compare}
    return {
        name: [*map(_plain, value)] if name in ("words", "alternatives") else value
        for name, value in values.items()
        if value is not None
    }


def said(type: str, words: Iterable[Word], now: float) -> Event:
    """Make a "partial" or a "transcript". It spans its words, or else is the instant `now`."""
    words = tuple(words)
    start, end = (words[0].start, words[-1].end) if words else (now, now)
    return Event(type, start, end, text=" ".join(word.text for word in words), words=words)


def retimed(event: Event, time: Callable[[float], float]) -> Event:
    """Put an event's times, and those of its words, through a function."""

    def moved(words: tuple[Word, ...]) -> tuple[Word, ...]:
        return tuple(Word(x.text, time(x.start), time(x.end), x.confidence) for x in words)

    others = event.alternatives
    return replace(
        event,
        start=time(event.start),
        end=None if event.end is None else time(event.end),
        words=event.words and moved(event.words),
        alternatives=others and tuple(replace(x, words=moved(x.words)) for x in others),
    )


def shifted(event: Event, seconds: float) -> Event:
    """Put an event of a run that began at this time on the input's clock."""
    return retimed(event, lambda time: round(time + seconds, 9))


def main_stages(widths: Widths) -> set[str]:
    """Name the last stage that gives scores and the last that makes audio, as far as there are any.

    Theirs are a result's `scores` and `audio`.
    """
    scoring = [name for name, width in widths.items() if width > 0]
    denoising = [name for name, width in widths.items() if width == 0]
    return {*scoring[-1:], *denoising[-1:]}


# A struct that the garbage collector ignores takes half as long to make as a plain dataclass.
@dataclass(init=False, repr=False, eq=False, match_args=False)  # for `dataclasses.replace`
class Result(msgspec.Struct, eq=False, gc=False, repr_omit_defaults=True):
    """What a stream has given since its previous result."""

    scores: Array  # (frames, width)
    events: list[Event] = msgspec.field(default_factory=list)  # noqa: RUF009
    audio: Array | None = None  # at the input's rate, if the pipeline makes audio
    error: str | None = None  # why the stream failed
    final: bool = False  # whether the stream has ended
    saturations: int = 0  # in a final result: the stream's values that did not fit fixed point
    widths: Widths | None = None
    others: dict[str, Array] | None = None  # than `scores` and `audio`
    behind: float = 0.0  # seconds, when a server says that it has fallen behind a live stream

    @property
    def stages(self) -> dict[str, "Result"]:
        """Each stage's own scores, audio and events, if the pipeline has several."""
        widths, stages = self.widths or {}, {}
        main = main_stages(widths)
        for name, width in widths.items():
            events = [event for event in self.events if event.stage == name]
            if width == EVENTS_ONLY:
                stages[name] = Result(np.zeros((0, 0), "f"), events, None, self.error, self.final)
                continue
            own = (self.others or {}).get(name, np.zeros((0, width) if width else 0, np.float32))
            if name in main:
                own = self.scores if width else own if self.audio is None else self.audio
            scores, audio = (own, None) if width else (np.zeros((0, 0), np.float32), own)
            stages[name] = Result(scores, events, audio, self.error, self.final)
        return stages


@dataclass(slots=True, eq=False)
class Batch:
    """The results of many streams, in arrays. Rows and samples follow one another as `ids` do."""

    ids: list[Hashable]  # each at most once; a stream may be listed that has no result
    frames: Array  # how many rows of `scores` each has
    scores: Array
    samples: Array  # how much of `audio` each has
    audio: Array | None
    events: dict[Hashable, list[Event]]
    errors: dict[Hashable, str]  # of the streams that failed just now, or that end having failed
    ended: dict[Hashable, int]  # the streams whose last result this is, each with its saturations
    widths: Widths | None = field(default=None, repr=False)
    others: dict[Hashable, dict[str, Array]] = field(default_factory=dict, repr=False)
    behind: dict[Hashable, float] = field(default_factory=dict)  # as in `Result`

    def results(self) -> Iterator[tuple[Hashable, Result]]:
        """Yield a copy of each stream's result, if it has one."""
        return iter(self.by_id().items())

    def by_id(self) -> dict[Hashable, Result]:
        """Give a copy of each stream's result, if it has one."""
        arrays = self.frames.tolist(), self.scores, self.samples.tolist(), self.audio
        sparse = fields_of(self.events, self.errors, self.ended, self.others, self.behind)
        return unpacked(self.ids, *arrays, self.widths, sparse)

    @classmethod
    def of(cls, results: dict[Hashable, Result]) -> "Batch":
        """Make a batch of several streams' results, which are all of one width."""
        whole, each = joined(list(results.values())), results.items()
        return cls(
            list(results),
            np.array([len(result.scores) for _, result in each]),
            whole.scores,
            np.array([0 if result.audio is None else len(result.audio) for _, result in each]),
            whole.audio,
            {id: result.events for id, result in each if result.events},
            {id: result.error for id, result in each if result.error is not None},
            {id: result.saturations for id, result in each if result.final},
            whole.widths,
            {id: result.others for id, result in each if result.others},
            {id: result.behind for id, result in each if result.behind},
        )


def unpacked(
    ids: Iterable[K],
    frames: list[int],
    scores: Array,
    samples: list[int],
    audio: Array | None,
    widths: Widths | None,
    sparse: Iterable[tuple[K, str, object]],
) -> dict[K, Result]:
    """Copy many streams' arrays into a result for each stream that has anything.

    `sparse` has the fields that few streams have, each as an id, a field's name and its value.
    """
    if audio is None:
        made = map(Result, ragged.split(scores, [*filter(None, frames)]))
        results = dict(zip(compress(ids, frames), made))  # noqa: B905 (a keyword is slow)
    else:
        some = [*map(or_, frames, samples)]
        made = map(Result, ragged.split(scores, [*compress(frames, some)]))
        results = dict(zip(compress(ids, some), made))  # noqa: B905
        sounds = ragged.split(audio, [*compress(samples, some)])
        for result, sound in zip(results.values(), sounds):  # noqa: B905
            result.audio = sound
    for id, name, value in sparse:
        if id not in results:
            results[id] = Result(scores[:0].copy(), [], None if audio is None else audio[:0].copy())
        setattr(results[id], name, value)
    for result in results.values() if widths else ():
        result.widths = widths
    return results


def fields_of(
    events: Mapping[K, list[Event]],
    errors: Mapping[K, str],
    ended: Mapping[K, int],
    others: Mapping[K, dict[str, Array]],
    behind: Mapping[K, float],
) -> Iterator[tuple[K, str, object]]:
    """List a batch's mappings as the `sparse` of `unpacked`."""
    names = "events", "error", "saturations", "final", "others", "behind"
    mappings = events, errors, ended, dict.fromkeys(ended, True), others, behind
    for name, values in zip(names, mappings, strict=True):
        for id, value in values.items():
            yield id, name, value


def joined(results: Sequence[Result]) -> Result:
    """Join one stream's consecutive results."""
    last = results[-1]
    if len(results) == 1:
        return last
    audio = [result.audio for result in results if result.audio is not None]
    others: dict[str, list[Array]] = {}
    for name, values in (item for result in results for item in (result.others or {}).items()):
        others.setdefault(name, []).append(values)
    return Result(
        np.concatenate([result.scores for result in results]),
        [event for result in results for event in result.events],
        np.concatenate(audio) if audio else None,
        last.error,
        last.final,
        last.saturations,
        last.widths,
        {name: np.concatenate(parts) for name, parts in others.items()} or None,
        max(result.behind for result in results),
    )
