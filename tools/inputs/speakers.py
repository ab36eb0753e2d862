"""The names that a transcript of a dialogue has before each turn, such as `Agent:`."""

import re
from collections import Counter
from collections.abc import Iterable

# A name is one word, or a few that each begin with a capital or a digit. Brackets, emphasis, a time
# or a remark may come with it.
_TIME = r"[\[(]?\d+:\d\d[\d:.,]*[\])]?"
_NAME = r"[^\W\d_][\w.'-]{0,30}(?: (?![a-z])\w[\w.'-]{0,30}){0,2}"
_COLON = r"(?!(?<=\d):\d|://)[:\uff1a]"
_TURN = re.compile(
    rf"^[ \t>*-]*(?:{_TIME} *|\d+[.)] )?[\[(<*]*({_NAME})[\])>*]*"
    rf"(?: {_TIME}| \([^()\n]{{1,40}}\))? ?{_COLON}\**",
    re.M,
)
_WITHIN_A_LINE = r"(?<=\s)({}):(?=\s)"
_ANY_NAME = r"[^\W\d_][\w'-]{0,30}(?: \d+)?"
_LABEL = re.compile(rf"(?<!\S)(\S{{0,40}}[^\W\d_][^\s:]{{0,3}}){_COLON}")


class Speakers:
    """The speakers of a file. Its texts show whether it is a dialogue or has a stray colon."""

    def __init__(self, texts: Iterable[str]) -> None:
        lines = [line for text in texts for line in text.split("\n") if line.strip()]
        turns = [line for line in lines if _TURN.match(line)]
        self._names = {name for line in turns for name in _TURN.findall(line)}
        named = sum(len(self.split(line)[0]) for line in turns)
        self.is_dialogue = named > 1 and len(turns) * 5 >= len(lines)

    def split(self, text: str) -> tuple[list[str], str]:
        """The names in a text, and the text without them.

        In mid-line, a name is one that starts a line elsewhere, unless the text is all one line.
        """
        if not (names := _TURN.findall(text)):
            return names, text
        cases, one_line = {name[0].islower() for name in names}, "\n" not in text.strip()
        known = "|".join([*map(re.escape, self._names.intersection(names)), _ANY_NAME])

        def take(match: re.Match[str]) -> str:
            if not (match[1] in self._names or (one_line and match[1][0].islower() in cases)):
                return match[0]  # as in "Agent: my number is: five"
            names.append(match[1])
            return ""

        return names, re.sub(_WITHIN_A_LINE.format(known), take, _TURN.sub("", text))


def possible_names(text: str) -> list[str]:
    """The words before a colon that have a capital, come again, or are near the start of a line."""
    found = _LABEL.findall(text)
    starts = "\n".join(" ".join(line.split()[:3]) for line in text.split("\n"))
    early, counts = set(_LABEL.findall(starts)), Counter(found)
    return [word for word in found if word in early or counts[word] > 1 or not word.islower()]
