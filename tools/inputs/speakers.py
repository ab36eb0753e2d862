"""The names that a transcript of a dialogue has before each turn, such as `Agent:`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from voxloom.stream.texts import UNSPACED

# A name is one word, or a few that each begin with a capital or a digit. Brackets, emphasis, a time
# or a remark may come with it.
_CLOCK = r"\d+:\d\d[\d:.,]*"
_TIME = rf"[\[(]?{_CLOCK}(?: ?(?:-{{1,2}}>?|[\u2013\u2014]) ?{_CLOCK})?[\])]?"
_NAME = r"[^\W\d_][\w.'-]{0,30}(?: (?![a-z])\w[\w.'-]{0,30}){0,2}"
_COLON = r"(?!(?<=\d):\d|://)[:\uff1a]"
_TURN = (
    rf"^[ \t>*-]*(?:{_TIME} *|\d+[.)] )?[\[(<*]*(NAME)[\])>*]*"
    rf"(?: {_TIME}| \([^()\n]{{1,40}}\))? ?{_COLON}\**"
)
_WITHIN_A_LINE = rf"(?<=\s)(?:{_TIME} )?(NAME):(?=\s)"
_ANY_NAME = r"[^\W\d_][\w'-]{0,30}(?: \d+)?"
_LABEL = re.compile(rf"(?<!\S)(\S{{0,40}}[^\W\d_][^\s:]{{0,3}}){_COLON}")
_BARE_TIME = re.compile(rf"^\[{_CLOCK} ?[-\u2013\u2014] ?{_CLOCK}\]", re.M)


class Said(NamedTuple):
    speaker: str | None  # None if the text has no names
    text: str


class Speakers:
    """The speakers of a file. Its texts show whether it is a dialogue or has a stray colon."""

    def __init__(self, texts: Iterable[str], known: Collection[str] = ()) -> None:
        """Names that are `known`, from a heading or an option, count whatever their form."""
        self._known = known
        own = [f"(?i:{re.escape(name)})" for name in sorted(known, key=len, reverse=True)]
        self._turn = re.compile(_TURN.replace("NAME", "|".join([*own, _NAME])), re.M)
        lines = [line for text in texts for line in text.split("\n") if line.strip()]
        starts = [line for line in lines if self._turn.match(line)]
        self._names = {name for line in starts for name in self._turn.findall(line)}
        named = sum(len(self.turns(line)) for line in starts)
        self.is_dialogue = named > 1 and len(starts) * 5 >= len(lines)
        self.is_dialogue |= not {*map(key, known)}.isdisjoint(map(key, self._names))
        self._names.update(known)

    def turns(self, text: str) -> list[Said]:
        """Split a text at its names. What comes before the first is that speaker's too.

        In mid-line, a name is one that starts a line elsewhere, unless the text is all one line.
        """
        title, *parts = self._turn.split(text)
        if not parts:
            return [Said(None, text)]
        names, texts = parts[::2], [title + parts[1], *parts[3::2]]
        guesses = "\n" not in text.strip() and not self._known
        cases = {name[0].islower() for name in names} if guesses else set()
        own = "|".join(
            [*map(re.escape, self._names.intersection([*names, *self._known])), _ANY_NAME]
        )
        within, found = re.compile(_WITHIN_A_LINE.replace("NAME", own)), []
        for name, said in zip(names, texts, strict=True):
            at, speaker = 0, name
            for match in within.finditer(said):
                # Any other is a word, as in "Agent: my number is: five".
                if match[1] in self._names or match[1][0].islower() in cases:
                    found.append(Said(speaker, said[at : match.start()]))
                    at, speaker = match.end(), match[1]
            found.append(Said(speaker, said[at:]))
        return [Said(speaker, _BARE_TIME.sub("", said)) for speaker, said in found]


def key(name: str) -> str:
    """A name is the same in any case, and however its accents are saved."""
    return unicodedata.normalize("NFC", name).casefold()


def likest(said: str, heard: Sequence[str]) -> int | None:
    """Find the channel in which most of a speaker's words were heard, if one stands out."""

    def terms(text: str) -> tuple[Counter[object], Counter[object]]:
        words = re.findall(r"\w+", UNSPACED.sub(r" \g<0> ", key(text)))
        return Counter(pairwise(words)), Counter(words)  # Pairs are seldom shared by chance.

    own = terms(said)
    shared = [[(a & b).total() for a, b in zip(own, terms(x), strict=True)] for x in heard]
    return shared.index(max(shared)) if shared.count(max(shared)) == 1 else None


def possible_names(text: str) -> list[str]:
    """The words before a colon that have a capital, come again, or are near the start of a line."""
    found = _LABEL.findall(text)
    starts = "\n".join(" ".join(line.split()[:3]) for line in text.split("\n"))
    early, counts = set(_LABEL.findall(starts)), Counter(found)
    return [word for word in found if word in early or counts[word] > 1 or not word.islower()]
