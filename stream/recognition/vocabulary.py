"""A model's words, in arrays that processes can share."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.formats.kaldi.reader import shown
from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition.cache import read_only
from voxloom.stream.recognition.compiling import inline, kernel
from voxloom.stream.recognition.openfst import MAX_COUNT, Symbols
from voxloom.stream.recognition.texts import lines_of


class Vocabulary(NamedTuple):
    ids: Array  # rising
    bounds: Array  # of each one's spelling in `letters`
    letters: Array
    buckets: Array  # a hash table of places in `ids`, with -1 for none

    @classmethod
    def of(cls, symbols: Symbols) -> Self:
        ids = sorted(id for id in symbols if 0 < id <= MAX_COUNT)
        spelt = [symbols[id] for id in ids]
        bounds, letters = np.cumsum([0, *map(len, spelt)]), np.frombuffer(b"".join(spelt), np.uint8)
        buckets = np.full(2 << len(ids).bit_length(), -1, np.int32)
        _fill(bounds, letters, buckets)
        return read_only(cls(np.array(ids, np.int64), bounds, letters, buckets))

    def spelling(self, id: int) -> str:
        place = self.ids.searchsorted(id)
        spelt = self.letters[self.bounds[place] : self.bounds[place + 1]]
        return spelt.tobytes().decode(errors="replace")

    def find(self, words: Sequence[str]) -> Array:
        """Find the words' places in `ids`, or -1 for those it lacks. No word may hold a space."""
        text = np.frombuffer(" ".join([*words, ""]).encode(errors="surrogatepass"), np.uint8)
        places = np.empty(len(ends := np.flatnonzero(text == ord(" "))), np.int64)
        _find(self, text, ends, places)
        return places


@kernel
def _fill(bounds: Array, letters: Array, buckets: Array) -> None:
    for place in range(len(bounds) - 1):
        at = _bucket(bounds, letters, buckets, letters[bounds[place] : bounds[place + 1]])
        if buckets[at] < 0:
            buckets[at] = place


@kernel
def _find(known: Vocabulary, text: Array, ends: Array, places: Array) -> None:
    for n in range(len(ends)):
        word = text[ends[n - 1] + 1 if n else 0 : ends[n]]
        places[n] = known.buckets[_bucket(known.bounds, known.letters, known.buckets, word)]


@inline
def _bucket(bounds: Array, letters: Array, buckets: Array, word: Array) -> int:
    """Find the bucket that holds a word, or else the empty one where it belongs, by FNV-1a."""
    at = 0x811C9DC5
    for letter in word:
        at = ((at ^ int(letter)) * 0x01000193) & 0xFFFFFFFF
    while True:
        at &= len(buckets) - 1
        place = buckets[at]
        if place < 0 or _equal(letters[bounds[place] : bounds[place + 1]], word):
            return at
        at += 1


@inline
def _equal(a: Array, b: Array) -> bool:
    same = 0
    while same < min(len(a), len(b)) and a[same] == b[same]:
        same += 1
    return same == len(a) == len(b)


def read(path: Path) -> Symbols:
    """Read a `words.txt`, in which each line has a word and its number."""
    symbols: Symbols = {}
    for number, line in enumerate(lines_of(path), 1):
        match line.encode().split():  # as bytes, since a word may hold a no-break space
            case [word, id] if id.isdigit() and len(id) <= 10:
                if symbols.setdefault(int(id), word) != word:
                    raise ModelError(f"line {number} has an earlier word's number: {shown(line)}")
            case [_, *_]:
                raise ModelError(f"line {number} is not a word and its number: {shown(line)}")
    return symbols
