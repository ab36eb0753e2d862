"""Dividing transcripts into the units that other APIs list, and saying how sure each is."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from voxloom.stream.results import Event, Word
from voxloom.stream.subtitles import is_title, spaced
from voxloom.stream.texts import joined

_PAUSE = 1.0  # seconds of silence that end a sentence with no stop
_STOP = re.compile(r"[.?!…。\uff1f\uff01\u061f\u0964]\W*\Z")


@dataclass(frozen=True, slots=True)
class Passage:
    """Some words in a row, each with the space that comes before it."""

    words: Sequence[Word]

    @property
    def text(self) -> str:
        return "".join(word.text for word in self.words).lstrip()

    @property
    def start(self) -> float:
        return self.words[0].start

    @property
    def end(self) -> float:
        return self.words[-1].end

    @property
    def confidence(self) -> float:
        """The mean of its words', or 0 if they have none."""
        return fmean([x.confidence for x in self.words if x.confidence is not None] or [0])

    def split(self, pause: float) -> Iterator["Passage"]:
        """Divide it at each silence of so many seconds."""
        words, first = self.words, 0
        for at in range(1, len(words) + 1):
            if at == len(words) or words[at].start - words[at - 1].end >= pause:
                yield Passage(words[first:at])
                first = at


def passage_of(transcripts: Iterable[Event]) -> Passage:
    """Join transcripts. One that has text but no words counts as a single word."""
    words, before = list[Word](), ""
    for each in transcripts:
        own = each.words or [Word(each.text or "", each.start, each.end or each.start)]
        words += spaced(own, continuation(before, each.text or "")) if each.text else ()
        before = each.text or before
    return Passage(words)


def continuation(before: str, text: str) -> str:
    """Give a transcript's text with the space, if any, that parts it from the one before."""
    letter = next(filter(str.isalpha, reversed(before)), before[-1:])
    return joined([letter, text])[1:] if before else text


def sentences(transcripts: Iterable[Event]) -> Iterator[Passage]:
    """A sentence ends at a stop, at a long pause, or with its transcript."""
    for passage in (x for each in transcripts for x in passage_of([each]).split(_PAUSE)):
        first = 0
        for at, word in enumerate(passage.words, 1):
            if at == len(passage.words) or (_STOP.search(word.text) and not is_title(word.text)):
                yield Passage(passage.words[first:at])
                first = at


def bare(word: Word) -> str:
    """Take the punctuation from round a word, unless that is all that it has."""
    marks = {x for x in word.text if unicodedata.category(x).startswith("P") and x not in "%#&@"}
    return word.text.strip(" " + "".join(marks)) or word.text.strip()


def languages_in(transcripts: Iterable[Event]) -> list[str]:
    """List the languages that were detected, the one with the most text first."""
    lengths = Counter[str]()
    for each in transcripts:
        lengths.update({each.language: len(each.text or "")} if each.language else {})
    return [code for code, _ in lengths.most_common()]
