"""A model's words, in arrays that processes can share."""

import bisect
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.formats.kaldi.reader import shown
from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition.openfst import MAX_COUNT, Symbols
from voxloom.stream.recognition.texts import lines_of


class Vocabulary(NamedTuple):
    ids: Array  # rising
    bounds: Array  # of each one's spelling in `letters`
    letters: Array
    alphabetical: Array  # places in `ids`

    @classmethod
    def of(cls, symbols: Symbols) -> Self:
        ids = sorted(id for id in symbols if 0 < id <= MAX_COUNT)
        spelt = [symbols[id] for id in ids]
        return cls(
            np.array(ids, np.int64),
            np.cumsum([0, *map(len, spelt)]),
            np.frombuffer(b"".join(spelt), np.uint8),
            np.array(sorted(range(len(ids)), key=spelt.__getitem__), np.int32),
        )

    def spelling(self, id: int) -> str:
        return self._bytes(int(self.ids.searchsorted(id))).decode(errors="replace")

    def find(self, word: str) -> int | None:
        """Its place in `ids`."""
        wanted, order = word.encode(errors="replace"), self.alphabetical
        at = bisect.bisect_left(order, wanted, key=self._bytes)
        return int(order[at]) if at < len(order) and self._bytes(order[at]) == wanted else None

    def _bytes(self, place: int) -> bytes:
        return self.letters[self.bounds[place] : self.bounds[place + 1]].tobytes()


def read(path: Path) -> Symbols:
    """A `words.txt`: each line has a word and its number."""
    symbols = {}
    for number, line in enumerate(lines_of(path), 1):
        match line.encode().split():  # as bytes, since a word may hold a no-break space
            case [word, id] if id.isdigit() and len(id) <= 10:
                symbols[int(id)] = word
            case [_, *_]:
                raise ModelError(f"line {number} is not a word and its number: {shown(line)}")
    return symbols
