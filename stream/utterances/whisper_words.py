"""From Whisper's tokens and their alignment to words, each in one piece of an utterance."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.texts import UNSPACED

FRAME = 320  # samples. Whisper's encoder gives a row for each, and all positions here count them.

_LONGEST = 75  # frames that a token may last. A longer one has taken in a pause, or lost speech.
_SKIPPED = 50  # frames of sound between two words, that may be speech
_USUAL = 10  # frames of a token
_SLIPPED = 3  # tokens
_LEAD = 3  # frames by which the attention is ahead of the sound
_FADE = 10  # frames at the end of a word that the punctuation after it takes
_SOUND = 3  # frames that are more than a click
_QUIET = 10 ** (-30 / 10)  # of the power of a piece's loud frames
_SOUTHEAST_ASIAN = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff]")  # These have no spaces.
_LEADING = "เแโใไເແໂໃໄ"  # Thai and Lao write these vowels before their consonant.
_OPENING = re.compile("[(\\[{¿¡«„“「『《\uff08]")
_SPOKEN = "%&#@"  # Unicode counts these as punctuation.


class Span(NamedTuple):
    start: int
    end: int


@dataclass
class Spoken:
    """A word. Its text has its punctuation, and any space that comes before it."""

    text: str
    start: int
    end: int
    confidence: float
    language: str


class Unit(NamedTuple):
    """The fewest tokens that make whole characters."""

    text: str
    start: int
    end: int
    chances: Sequence[float]

    @property
    def is_spoken(self) -> bool:
        return any(unicodedata.category(c)[0] in "LMNS" or c in _SPOKEN for c in self.text)


def audible(audio: Array, pieces: Sequence[Span]) -> Array:
    """Tell for each frame whether it is loud enough to be part of its piece's speech."""
    frames = np.pad(audio, (0, -len(audio) % FRAME)).reshape(-1, FRAME)
    power = frames.var(axis=1)
    loud = np.zeros(len(power), bool)
    for start, end in pieces:
        floor, peak = np.quantile(power[start:end], [0.1, 0.95])
        # Steady noise is no speech, unless nothing is much louder.
        loud[start:end] = power[start:end] > max(peak * _QUIET, min(3 * floor, peak / 4))
    return loud


def words(
    units: Sequence[Unit], pieces: Sequence[Span], loud: Array, language: str
) -> Iterator[Spoken]:
    """The alignment leaves no time out, so each word is cut down to where its sound is."""
    groups = list(_grouped(_anchored(units, loud)))
    for number, group in enumerate(groups):
        spoken = [unit for unit in group if unit.is_spoken]
        opens = not number or not groups[number - 1][-1].is_spoken
        following = number + 1 < len(groups)
        closes = not following or not group[-1].is_spoken
        span = Span(spoken[0].start + _LEAD, spoken[-1].end + _LEAD)
        fading = min(_FADE, group[-1].end - spoken[-1].end) if following else _FADE
        start, end = _placed(span, fading, pieces, loud)
        if end - start > _LONGEST + _USUAL * len(spoken):
            length = _LONGEST // 2 + _USUAL * len(spoken)
            start, end = (start, start + length) if closes and not opens else (end - length, end)
        confidence = float(np.prod([x for unit in spoken for x in unit.chances]))
        yield Spoken("".join(unit.text for unit in group), start, end, confidence, language)


def _anchored(units: Sequence[Unit], loud: Array) -> list[Unit]:
    """Where speech was skipped between two sentences, the second's first tokens may slip back."""
    moved, first = list(units), 0
    for last, unit in enumerate(units):
        if not unit.is_spoken:
            first = last + 1
        elif 0 < last - first <= _SLIPPED and loud[unit.start : unit.end].sum() > _LONGEST:
            for number in range(first, last + 1):
                end = max(unit.end - (last - number) * _USUAL, units[number].end)
                moved[number] = units[number]._replace(start=end - _USUAL, end=end)
    return moved


def _grouped(units: Sequence[Unit]) -> Iterator[list[Unit]]:
    """Punctuation goes with the word before it, unless it opens the next."""
    group, opening = list[Unit](), list[Unit]()
    for number, unit in enumerate(units):
        if unit.is_spoken:
            if group and (opening or _begins_word(group[-1].text, unit.text)):
                yield group
                group = []
            group += [*opening, unit]
            opening = []
            continue
        following = units[number + 1].text if number + 1 < len(units) else " "
        leans_on = unit.text[:1].isspace() and not following[:1].isspace()
        is_opening = opening or not group or leans_on or _OPENING.match(unit.text.strip()[-1:])
        (opening if is_opening else group).append(unit)
    if group:
        yield group


def _begins_word(before: str, text: str) -> bool:
    """In a script that has no spaces, each unit counts as a word."""
    if text[0].isspace():
        return True
    is_unspaced = any(x.search(before[-1:] + text[0]) for x in (UNSPACED, _SOUTHEAST_ASIAN))
    return is_unspaced and before[-1] not in _LEADING and unicodedata.category(text[0])[0] != "M"


def _placed(span: Span, fading: int, pieces: Sequence[Span], loud: Array) -> Span:
    """A pause counts towards the word after it, so a word is in the last piece where it sounds."""
    first = min(span.start, pieces[-1].end - 1)
    last = max(span.end, first + 1)

    def sound(piece: Span) -> int:
        return min(int(loud[max(first, piece.start) : min(last, piece.end)].sum()), _SOUND)

    piece = max((x for x in reversed(pieces) if x.start < last and first < x.end), key=sound)
    start, end = max(first, piece.start), min(last + fading, piece.end)
    if len(heard := np.flatnonzero(loud[start:end])):
        return Span(start + int(heard[0]), start + int(heard[-1]) + 1)
    return Span(start, end)


def gaps(heard: Sequence[Spoken], pieces: Sequence[Span], loud: Array) -> Iterator[Span]:
    """Yield each piece that has no word, and each long stretch of sound between words."""
    for piece in pieces:
        own = [word for word in heard if piece.start <= word.start < piece.end]
        edges = [piece.start, *(x for word in own for x in (word.start, word.end)), piece.end]
        for start, end in list(pairwise(edges))[::2]:
            if loud[start:end].sum() >= (_SKIPPED if own else _USUAL):
                yield Span(start, end)
