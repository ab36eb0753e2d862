"""Finding hotwords and keywords in the text of a hypothesis, however it is split into tokens."""

import bisect
import codecs
import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from voxloom.stream.decoders.tokens import Tokens

MAX_TEXT = 200_000  # characters in all the phrases of a list
_REMEMBERED = 4096  # steps of one matcher

# These scripts put no spaces round a name, so each of their characters is matched as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u3040-\ud7ff\U00020000-\U0003ffff]")
_PUNCTUATION = re.compile(r'[-_.,;:!?"()¡¿«»\u2010-\u2015\u201c-\u201f\u3001-\u300f]')
_APOSTROPHES = re.compile("[\u2018\u2019\u02bc]")
_SPACES = re.compile(r"\s+")
_QUOTED = re.compile(r"(?<= )'(.+?)'(?= )")  # These are no apostrophes.


def folded(text: str) -> str:
    """Drop what cannot be heard: case, punctuation, and the choice among equal characters."""
    text = _APOSTROPHES.sub("'", unicodedata.normalize("NFKC", text).casefold())
    return _SPACES.sub(" ", _UNSPACED.sub(r" \g<0> ", _PUNCTUATION.sub(" ", text)))


class Match(NamedTuple):
    """Where a token leaves the matching. Progress is counted in characters."""

    tail: bytes = b" "  # the longest end of the text that begins a phrase
    completed: tuple[str, ...] = ()  # the phrases that this token has shown to be whole
    gained: int = 0  # by those
    begun: int = 0  # of a phrase that is under way
    closing: tuple[str, ...] = ()  # the phrases that are whole if the word ends here


class Speller:
    """Knows what a model's tokens can spell."""

    def __init__(self, vocabulary: Tokens) -> None:
        self.pieces = [b" " * token.opens + token.data for token in vocabulary.tokens]
        texts = {folded(piece.decode(errors="ignore")) for piece in self.pieces}
        self._texts = {text.rstrip() for text in texts}
        self._longest = max(map(len, self._texts))
        self._has_space = " " in texts
        # Pieces that hold part of a character can spell any character between them.
        self._has_bytes = any("\ufffd" in piece.decode(errors="replace") for piece in self.pieces)

    def can_spell(self, word: str) -> bool:
        if self._has_bytes or (self._has_space and self._texts.issuperset(word)):
            return True
        text, reached = f" {word}", {0, int(self._has_space)}
        for start in range(len(text)):
            if start in reached:
                ends = range(start + 1, min(start + self._longest, len(text)) + 1)
                reached.update(end for end in ends if text[start:end] in self._texts)
        return len(text) in reached


class Matcher:
    """Follows a list of phrases through tokens. A phrase is matched in whole words."""

    def __init__(self, phrases: Sequence[str], speller: Speller) -> None:
        if sum(map(len, phrases)) > MAX_TEXT:
            raise ValueError(f"the phrases have more than {MAX_TEXT:,} characters in all")
        self._pieces = speller.pieces
        self.labels: dict[str, str] = {}  # each phrase as typed, by its folded text between spaces
        missing: dict[str, None] = {}
        for phrase in filter(str.strip, phrases):
            text = _QUOTED.sub(r"\1", folded(f" {phrase} "))
            if text != " " and all(map(speller.can_spell, text.split())):
                self.labels.setdefault(text, phrase.strip())
            else:
                wrong = [x for x in phrase.split() if not all(map(speller.can_spell, _words(x)))]
                missing |= dict.fromkeys(wrong or [phrase.strip()])
        self.missing = list(missing)  # the words that keep phrases out of the list
        self._sorted = sorted(self.labels)
        self.step = functools.lru_cache(_REMEMBERED)(
            functools.partial(_step, self._sorted, self._pieces)
        )

    def follow(self, tokens: Sequence[int]) -> Iterator[Match]:
        match = Match()
        for token in tokens:
            yield (match := self.step(match.tail, token))

    def place_of(self, text: str, tokens: Sequence[int], closing: bool) -> tuple[int, int]:
        """Give the first and last token of a phrase that the last of these has completed.

        A `closing` phrase is completed by the pause after them.
        """

        def holds(first: int, last: int, after: str) -> bool:
            data = b"".join(self._pieces[token] for token in tokens[first : last + 1])
            return text in folded(f" {data.decode(errors='ignore')}{after}")

        end = len(tokens) - 1
        first = next((at for at in range(end, 0, -1) if holds(at, end, " " * closing)), 0)
        return first, next((at for at in range(first, end) if holds(first, at, " ")), end)


def _words(text: str) -> list[str]:
    return folded(text).split()


def _step(phrases: list[str], pieces: list[bytes], tail: bytes, token: int) -> Match:
    """Add a token to a tail. Either may end inside a character."""
    data = tail + pieces[token]
    text, used = codecs.utf_8_decode(data, "ignore", False)
    text, seen = folded(text), len(tail.decode(errors="ignore"))
    ends = [at + 1 for at in range(seen, len(text)) if text[at] == " "]
    completed = tuple(found for end in ends for found in _ending(phrases, text[:end]))
    rest = next((x for x in _suffixes(text) if _first_from(phrases, x).startswith(x)), "")
    closing = () if text.endswith(" ") else _ending(phrases, f"{rest} ")
    gained = max(map(worth, completed), default=0)
    return Match(rest.encode() + data[used:], completed, gained, worth(rest), closing)


def worth(text: str) -> int:
    """Count the characters that earn a bonus."""
    return len(text.strip())


def _ending(phrases: list[str], text: str) -> tuple[str, ...]:
    return tuple(x for x in _suffixes(text) if _first_from(phrases, x) == x)


def _suffixes(text: str) -> Iterator[str]:
    """Give the ends of a text that begin at a space, the longest first."""
    return (text[at:] for at, character in enumerate(text) if character == " ")


def _first_from(phrases: list[str], text: str) -> str:
    at = bisect.bisect_left(phrases, text)
    return phrases[at] if at < len(phrases) else ""
