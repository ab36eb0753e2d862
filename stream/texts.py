"""Reading the text files that users write, joining words, and making text safe to print."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

MAX_BYTES = 1 << 28

# These are the characters of Chinese and Japanese, which have no spaces between their words.
UNSPACED = re.compile(
    "[\u2e80-\u2fdf\u3005-\u3007\u3040-\u312f\u31a0-\u31ff\u3400-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U0003ffff]"
)


class TextError(ValueError):
    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"

    @property
    def cause(self) -> str:
        return str(self.args[1])


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """Read a UTF-8 file, and give its text with "\\n" for line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise TextError(path, "it is not UTF-8 text: save it as UTF-8") from None
    if len(text) > limit:
        raise TextError(path, f"it is larger than {limit >> 20} MiB")
    return text


def joined(words: Sequence[str], before: bool = True, after: bool = True) -> str:
    """Join words with spaces, but for those of Chinese and Japanese.

    Where they meet other words, there may be a space `before` them and `after` them.
    """
    gaps = {(True, True): False, (False, True): before, (True, False): after, (False, False): True}
    pairs = pairwise(bool(UNSPACED.match(word)) for word in words)
    rest = (" " * gaps[pair] + word for pair, word in zip(pairs, words[1:], strict=True))
    return "".join([*words[:1], *rest])


def printable(text: str) -> str:
    """Put `text` on one line, with escapes for control characters and a file name's stray bytes."""
    return "".join(c if c.isprintable() or c in "\u200c\u200d" else _escape(c) for c in text)


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()
