"""The names that a transcript of a dialogue has before each turn, such as `Agent:`."""

import re
from collections.abc import Iterable

# A name is one word, or a few that each begin with a capital or a digit. A time may come with it.
_TIME = r"(?:[\[(]?\d+:\d\d[\d:.,]*[\])]?)"
_NAME = r"[^\W\d_][\w.'-]{0,30}(?: (?![a-z])\w[\w.'-]{0,30}){0,2}"
_TURN = re.compile(rf"^[ \t>-]*(?:{_TIME} *)?({_NAME})(?: {_TIME})? ?[:\uff1a](?!\d|//)", re.M)
_WITHIN_A_LINE = re.compile(r"(?<=\s)([^\W\d_][\w'-]{0,30}(?: \d+)?):(?=\s)")


class Speakers:
    """Of one file, whose texts show whether it is a dialogue or only has a stray colon."""

    def __init__(self, texts: Iterable[str]) -> None:
        lines = [line for text in texts for line in text.split("\n") if line.strip()]
        turns = [line for line in lines if _TURN.match(line)]
        self._cases = {self._case(name) for line in turns for name in _TURN.findall(line)}
        named = sum(len(self.split(line)[0]) for line in turns)
        self.is_dialogue = named > 1 and len(turns) * 5 >= len(lines)

    def split(self, text: str) -> tuple[list[str], str]:
        """The names in a text, and the text without them."""
        names = _TURN.findall(text)

        def take(match: re.Match[str]) -> str:
            if self._case(match[1]) not in self._cases:  # as in "Agent: my number is: five"
                return match[0]
            names.append(match[1])
            return ""

        return names, _WITHIN_A_LINE.sub(take, _TURN.sub("", text)) if names else text

    @staticmethod
    def _case(name: str) -> bool:
        return name[0].islower()
