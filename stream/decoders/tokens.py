"""A recogniser's labels, and how they join into words."""

import functools
import json
import re
import unicodedata
from collections.abc import Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

from voxloom.stream.decoders.base import Layout
from voxloom.stream.texts import UNSPACED, joined, read_text

_REMEMBERED = 1024  # words
_SPACES = {" ", "|", "<space>", "▁"}
_MUTE = {"<s>", "</s>", "<pad>", "<eps>", "<sos/eos>", "[pad]", "[cls]", "[sep]"}
_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's, for characters that it lacks
_DISAMBIGUATION = re.compile(r"#[0-9]+")  # icefall lists them last, and they have no scores
_NUMBERED = re.compile(r"(.*?)[ \t]([0-9]{1,9})[ \t]*")
_CLOSING = ".,;:!?%…)]}、。」』》】\uff01\uff09\uff0c\uff0e\uff1a\uff1b\uff1f"
_WORD = re.compile(f"(?s){UNSPACED.pattern}[{re.escape(_CLOSING)}]*|(?:(?!{UNSPACED.pattern}).)+")
_SPACED = re.compile(f"▁{UNSPACED.pattern}|{_BYTE.pattern}")

# In icefall's byte-level BPE, a byte that cannot be printed is a letter that NFKC leaves alone.
_LETTERS = (x for x in map(chr, count(256)) if unicodedata.is_normalized("NFKC", x))
_STAND_INS = {chr(byte) if 32 <= byte < 127 else next(_LETTERS): byte for byte in range(256)}

Spelt = tuple[str, int, int]


class Token(NamedTuple):
    opens: bool  # whether it begins a word
    data: bytes  # UTF-8, which may be part of a character


class Tokens:
    def __init__(self, labels: list[str] | str, blank: int, layout: Layout) -> None:
        """The labels may leave the blank out, as NeMo's do."""
        names = read_labels(layout.locate(labels)) if isinstance(labels, str) else list(labels)
        if all(map(_DISAMBIGUATION.fullmatch, names[layout.width :])):
            del names[layout.width :]
        if len(names) == layout.width - 1:
            names.insert(blank, "")
        if len(names) != layout.width:
            told = f"the network gives {layout.width} scores a frame"
            raise ValueError(f"there are {len(names)} labels, but {told}")
        names[blank] = ""
        byte_level = _is_byte_level(names)
        self.tokens = [_token(opens, text, byte_level) for opens, text in _marked(names)]
        # Each partial spells the words of the one before again.
        self._split = functools.lru_cache(_REMEMBERED)(functools.partial(_split, self.tokens))
        # Some models put a space between Chinese and other words, and some have no token for it.
        self._spaces_before = byte_level or any(map(_SPACED.match, names))
        self._spaces_after = not byte_level and any(token.opens for token in self.tokens)

    def words(self, tokens: Sequence[int]) -> list[Spelt]:
        """Give each word, with the places of its first token and its last.

        Each character of Chinese or Japanese is a word. Punctuation stays with the word before it.
        """
        known, tokens = self.tokens, tuple(tokens)
        edges = [0, *[at for at, token in enumerate(tokens) if known[token].opens], len(tokens)]
        words = list[Spelt]()
        for start, stop in pairwise(edges):
            for text, first, last in self._split(tokens[start:stop]):
                if words and not text.strip(_CLOSING):
                    words[-1] = words[-1][0] + text, words[-1][1], start + last
                else:
                    words.append((text, start + first, start + last))
        return words

    def text(self, words: Sequence[str]) -> str:
        return joined(words, self._spaces_before, self._spaces_after)


def _marked(names: list[str]) -> list[tuple[bool, str]]:
    """Say of each label whether it begins a word, and take that mark away."""
    if any(name in _SPACES or name.startswith("▁") for name in names):
        return [(x in _SPACES or x[:1] == "▁", x.lstrip("▁")) for x in names]
    plain = [name for name in names if name[:1] not in "<[#"]
    if all(len(name) == 1 for name in plain) and any(map(UNSPACED.match, plain)):
        return [(False, name) for name in names]  # Its Latin letters spell words.
    # BERT's pieces say what goes on. With no marks at all, each label is a word.
    return [(not x.startswith("##"), x.removeprefix("##")) for x in names]


def _is_byte_level(names: list[str]) -> bool:
    """Such pieces use the last of the stand-ins, which no alphabet does without other accents."""
    used = {*"".join(names)} - {"▁"}
    return used <= _STAND_INS.keys() and any(_STAND_INS[x] >= 0xE0 for x in used)


def _token(opens: bool, text: str, byte_level: bool) -> Token:
    if text in _SPACES or text.lower() in _MUTE:
        return Token(opens, b"")
    if byte := _BYTE.fullmatch(text):
        data = bytes.fromhex(byte[1])
    else:
        data = bytes(map(_STAND_INS.__getitem__, text)) if byte_level else text.encode()
    return Token(True, b"") if data.isspace() else Token(opens, data)


def _split(known: list[Token], tokens: tuple[int, ...]) -> list[Spelt]:
    """Give the words of tokens that have no space between them."""
    places = [at for at, token in enumerate(tokens) for _ in known[token].data]
    data = b"".join(known[token].data for token in tokens)
    words, end = [], 0
    for word in _WORD.findall(data.decode(errors="surrogateescape")):
        own = word.encode(errors="surrogateescape")
        end += len(own)
        words.append((own.decode(errors="replace"), places[end - len(own)], places[end - 1]))
    return words


def read_labels(path: Path) -> list[str]:
    """Read a `vocab.json`, or lines that each have a label, and perhaps its column."""
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer: fetch it with `git lfs pull`")
    try:
        if path.suffix.lower() == ".json":
            columns = list(json.loads(text).items())
        else:
            lines = text.rstrip().split("\n")
            lines = [line for line in lines if line]
            numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
            if len(numbered) < len(lines):  # SentencePiece puts a score after a tab
                names = [line.split("\t")[0].strip() or " " for line in lines]
                ends_in_space = text.rstrip("\n").endswith("\n ") and _SPACES.isdisjoint(names)
                return names + [" "] * ends_in_space
            columns = [(match[1].strip() or " ", int(match[2])) for match in numbered]
        labels = {column: label for label, column in columns}
        return [labels[column] for column in range(len(columns))]
    except KeyError as missing:
        raise ValueError(f"{path} has no label for column {missing}") from None
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise ValueError(f"{path} is not a JSON object of labels and their columns") from None
