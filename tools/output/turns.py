"""Putting the words of several speakers into turns, in the order in which one would read them."""

import re
import unicodedata
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from voxloom.stream import Event, Word
from voxloom.stream.subtitles import spaced
from voxloom.stream.texts import UNSPACED

# These are seconds. Another speaker's turn may come in at a pause of:
_BREATH = 0.2  # if a sentence has ended, or if the other has just said something
_PAUSE = 0.6  # if the text has no punctuation to tell where its sentences end
_SILENCE = 2.0  # in any case
_INTERJECTION = 1.5  # the longest, such as "oh I see", that waits for the other's turn to end
_BACKCHANNEL = 1.0  # the longest, of one or two words, that does not end the other's sentence
_OVERLAP = 0.5  # by which an answer may begin before its question has ended
_LONGEST_WORD = 1.5  # A recogniser may stretch a word over a whole silence.

_QUESTION = "?\uff1f\u061f"
_STOP = re.compile(rf"[{_QUESTION}.!\u3002\uff01\u0964\u06d4][\"'\u201d\u00bb\u300d)]*$")


@dataclass(frozen=True)
class Turn:
    """What one speaker says at a stretch: a word, a phrase, or a whole turn."""

    channel: int
    start: float
    end: float
    text: str  # It begins with a space if one parts it from the speaker's text before it.
    pause: float = _PAUSE  # the shortest after it that ends a phrase

    @property
    def is_question(self) -> bool:
        return self.text.endswith(tuple(_QUESTION))

    @property
    def is_backchannel(self) -> bool:
        brief = self.end - self.start <= _BACKCHANNEL and len(self.text.split()) <= 2
        return brief and not self.is_question

    def interjects(self, other: "Turn") -> bool:
        """Whether it is a short remark that the other speaker talks through."""
        brief = self.end - self.start <= _INTERJECTION and not self.is_question
        return brief and self.end <= other.end


def turns(channels: Sequence[Sequence[Event]]) -> list[Turn]:
    """Make turns of each channel's transcripts, or of its speech if there are no words.

    The words and their pauses decide, as one transcript may span many turns of the other speaker.
    """
    words = [list(_words(channel, events)) for channel, events in enumerate(channels)]
    phrases = [_phrases(own, []) for own in words]
    if len(channels) == 1:  # Nobody's turn would part it into paragraphs.
        return phrases[0]
    remarks = sorted((x.end, x.channel) for own in phrases for x in own if not x.is_backchannel)
    phrases = [
        _phrases(own, [end for end, speaker in remarks if speaker != channel])
        for channel, own in enumerate(words)
    ]
    ordered = _in_reading_order(sorted((x for own in phrases for x in own), key=lambda x: x.start))
    return [_joined([*own]) for _, own in groupby(ordered, key=lambda x: x.channel)]


def trimmed(word: Word) -> Word:
    return replace(word, end=min(word.end, word.start + _LONGEST_WORD))


def _words(channel: int, events: Iterable[Event]) -> Iterator[Turn]:
    before = ""
    for event in sorted(events, key=lambda event: event.start):
        words = [*map(trimmed, spaced(event.words or (), event.text or ""))]
        if words and not (_is_unspaced(before[-1:]) and _is_unspaced(words[0].text[:1])):
            words[0] = replace(words[0], text=" " + words[0].text.lstrip())
        punctuated = any(_STOP.search(word.text) for word in words)
        for word in words or [Word("", event.start, event.end or event.start)]:
            pause = _BREATH if _STOP.search(word.text) else _SILENCE if punctuated else _PAUSE
            yield Turn(channel, word.start, word.end, before := word.text, pause)


def _is_unspaced(character: str) -> bool:
    """Chinese and Japanese have no space between their sentences either."""
    if not character or UNSPACED.match(character):
        return bool(character)
    return unicodedata.east_asian_width(character) in "WF" and not character.isalpha()


def _phrases(words: Sequence[Turn], remarks: Sequence[float]) -> list[Turn]:
    """Group a speaker's words. `remarks` are the times, in order, at which others stop talking."""
    groups: list[list[Turn]] = []
    for word in words:
        if groups:
            last = groups[-1][-1]
            answers = bisect(remarks, last.end) < bisect(remarks, word.start + _OVERLAP)
            if word.start - last.end < (_BREATH if answers else last.pause):
                groups[-1].append(word)
                continue
        groups.append([word])
    return [*map(_joined, groups)]


def _in_reading_order(phrases: Iterable[Turn]) -> Iterator[Turn]:
    """Keep the order of start, except that interjections wait until the speaker stops."""
    floor: Turn | None = None  # the latest phrase of the speaker who has the floor
    waiting: list[Turn] = []
    for phrase in phrases:
        if floor and phrase.channel != floor.channel and phrase.interjects(floor):
            waiting.append(phrase)
            continue
        if floor and (phrase.channel != floor.channel or phrase.start - floor.end >= _SILENCE):
            yield from waiting
            waiting = []
        yield (floor := phrase)
    yield from waiting


def _joined(parts: Sequence[Turn]) -> Turn:
    return replace(parts[0], end=max(x.end for x in parts), text="".join(x.text for x in parts))
