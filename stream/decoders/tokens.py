"""A CTC model's labels, and how they join into words."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from voxloom.stream.decoders.base import Layout
from voxloom.stream.texts import read_text

_SPACES = {" ", "|", "<space>", "▁"}
_MUTE = {"<s>", "</s>", "<pad>", "<eps>", "<sos/eos>", "[pad]", "[cls]", "[sep]"}
_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's, for characters that it lacks
_DISAMBIGUATION = re.compile(r"#[0-9]+")  # icefall lists them last, and they have no scores
_NUMBERED = re.compile(r"(.*?)[ \t]([0-9]{1,9})[ \t]*")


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
        if any(name in _SPACES or name.startswith("▁") for name in names):
            marked = [(x in _SPACES or x[:1] == "▁", x.lstrip("▁")) for x in names]
        else:  # BERT's pieces say what goes on. With no marks at all, each label is a word.
            marked = [(not x.startswith("##"), x.removeprefix("##")) for x in names]
        self.tokens = [Token(opens, _spelling(text)) for opens, text in marked]

    def words(self, tokens: Sequence[int]) -> list[tuple[str, int, int]]:
        """Give each word, with the places of its first token and its last."""
        pieces = [self.tokens[token] for token in tokens]
        edges = [0, *(at for at, piece in enumerate(pieces) if piece.opens), len(pieces)]
        words = []
        for start, stop in pairwise(edges):
            if spelt := [at for at in range(start, stop) if pieces[at].data]:
                data = b"".join(pieces[at].data for at in spelt)
                words.append((data.decode(errors="replace"), spelt[0], spelt[-1]))
        return words

    def text(self, words: Sequence[str]) -> str:
        return " ".join(words)


def _spelling(text: str) -> bytes:
    if byte := _BYTE.fullmatch(text):
        return bytes.fromhex(byte[1]).strip()
    return b"" if text in _SPACES or text.lower() in _MUTE else text.encode()


def read_labels(path: Path) -> list[str]:
    """Read a `vocab.json`, or lines that each have a label, and perhaps its column."""
    text = read_text(path)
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
