"""A component as it is stored: tags, each followed by its values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.kaldi.reader import KaldiError, Number, TokenReader
from voxloom.engine.graph.cells import Array

T = TypeVar("T")
Value = Number | bool | Array
MAX_COMPONENTS = 2000
MAX_SIZE = 1 << 20  # values that a component takes or gives for one frame
MAX_OFFSET = 1000  # frames
_MAX_VALUES = 256  # of one component


@dataclass
class Record:
    """A component's fields. All tags are read alike, so unknown training settings do no harm."""

    kind: str
    fields: dict[str, list[Value]] = field(default_factory=dict)
    arrays: list[Array] = field(default_factory=list)  # in order: nnet1 gives most of them no tag
    parts: list[list["Record"]] = field(default_factory=list)  # networks inside this component

    def read_field(self, reader: TokenReader, tag: str, lists: Mapping[str, int]) -> None:
        """Read up to the next tag. `lists` has the tags of lists of integers (1) or pairs (2)."""
        values = self.fields.setdefault(tag, [])
        if tag in lists:
            values.append(reader.integers(lists[tag]))
        while (first := reader.next_byte()) not in (b"<", b""):
            if reader.at_array():
                with np.errstate(all="ignore"):
                    self.arrays.append(reader.array().astype(np.float32, copy=False))
                values.append(self.arrays[-1])
            elif first in (b"T", b"F"):
                values.append(reader.take(1) == b"T")
            else:
                values.append(reader.number())
            if len(values) > _MAX_VALUES:
                break
        if max(len(values), len(self.fields)) > _MAX_VALUES:
            raise KaldiError(f"it has more than {_MAX_VALUES} fields")

    def size(self, tag: str, default: int | None = None, least: int = 1) -> int:
        if default is not None and tag not in self.fields:
            return default
        whole = self._first(tag, Number).whole
        if whole is None or not least <= whole <= MAX_SIZE:
            raise ModelError(f"its {tag} is not a whole number from {least} to {MAX_SIZE:,}")
        return whole

    def real(self, tag: str, default: float | None = None) -> float:
        if default is not None and tag not in self.fields:
            return default
        real = self._first(tag, Number).real
        if not abs(real) < 1e38:
            raise ModelError(f"its {tag} is {real}")
        return real

    def flag(self, tag: str) -> bool:
        """Kaldi writes some flags as a tag and T or F, and others as a tag alone."""
        return tag in self.fields and (not self.fields[tag] or self._first(tag, bool))

    def integers(self, tag: str) -> Array:
        values = self._first(tag, np.ndarray)
        if not values.size or values.dtype.kind != "i":
            raise ModelError("a list of its offsets or sizes is empty")
        return values

    def offsets(self, tag: str) -> Array:
        values = self.integers(tag)
        if np.abs(values).max() > MAX_OFFSET:
            raise ModelError(f"it reads further than {MAX_OFFSET:,} frames")
        return values

    def matrix(self, key: str | int, rows: int | None = None, columns: int | None = None) -> Array:
        """The array under a tag, or at a position. It has this shape, where one is given."""
        if isinstance(key, int) and key >= len(self.arrays):
            raise ModelError("some of its weights are missing")
        array = self.arrays[key] if isinstance(key, int) else self._first(key, np.ndarray)
        what = key if isinstance(key, str) else f"array {key + 1}"
        if not array.size:
            raise ModelError(f"its {what} is empty")
        wanted = (rows or len(array), columns or array.shape[1])
        if array.shape != wanted:
            raise ModelError(f"its {what} has shape {array.shape}, where {wanted} is needed")
        if not np.isfinite(array).all():
            raise ModelError(f"its {what} holds NaN or infinity")
        return array

    def vector(self, key: str | int, size: int | None = None) -> Array:
        return np.asarray(self.matrix(key, 1, size)[0])

    def _first(self, tag: str, kind: type[T]) -> T:
        values = self.fields.get(tag)
        if not values or not isinstance(values[0], kind):
            raise ModelError(f"its {tag} is missing or of the wrong kind")
        return values[0]


def split(size: int, part: int) -> int:
    """How many parts of this size make the whole."""
    if part < 1 or size % part:
        raise ModelError(f"its {size} values do not divide into parts of {part}")
    return size // part
