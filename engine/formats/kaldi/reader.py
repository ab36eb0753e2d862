"""Kaldi's serialisation: words, numbers, vectors and matrices, as text or binary.

Kaldi's own readers are no use here: they run a name that ends in "|" as a command, and allocate
whatever size a damaged header claims. This one takes memory only for bytes that have arrived.
"""

import codecs
import io
import math
import re
import struct
from typing import NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.cells import Array

MAX_WORD = 4096  # bytes of a key, a tag or a number
MAX_LINE = 1 << 24  # bytes of a line of text
_SIZE_LIMIT = f"the limit is {limits.MAX_WEIGHTS:,} numbers"
_BLOCK = 1 << 16
_SPACE, _NON_SPACE = re.compile(rb"\s"), re.compile(rb"\S")
_LINE_END, _ROW_END = re.compile(rb"[\r\n]"), re.compile(rb"[\r\n;\]]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_UTF16 = ("\udcff\udcfe", "\udcfe\udcff")
_PLAIN = {b"FM": "<f4", b"FV": "<f4", b"DM": "<f8", b"DV": "<f8"}
_COMPRESSED = (b"CM", b"CM2", b"CM3")
_ARRAY = re.compile(rb"[FD][MV] |CM[ 23]")


class KaldiError(ModelError):
    """The bytes are not what Kaldi writes. Whoever opened the file adds its name."""


class Number(NamedTuple):
    """Binary files do not say whether a number is whole, so both readings are kept."""

    whole: int | None
    real: float


class TokenReader:
    """Reads a file or a pipe, and never waits for more of a pipe than it needs."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self.binary = False
        self._file = file
        self._buffer, self._at = b"", 0

    def begin(self) -> None:
        """Start an object, which says here whether it is binary."""
        self.skip_mark()
        self.binary = self.accept(b"\0B")

    def skip_mark(self) -> None:
        """Pass the byte-order mark that an editor may have added."""
        self.accept(codecs.BOM_UTF8)

    def tell(self) -> int:
        return self._file.tell() - (len(self._buffer) - self._at)

    def peek(self, count: int = 1) -> bytes:
        while len(self._buffer) - self._at < count and self._more():
            pass
        return self._buffer[self._at : self._at + count]

    def accept(self, expected: bytes) -> bool:
        """Pass these bytes if they come next."""
        found = self.peek() == expected[:1] and self.peek(len(expected)) == expected
        self._at += len(expected) * found
        return found

    def take(self, count: int) -> bytearray:
        taken = bytearray(self._buffer[self._at : self._at + count])
        self._at += len(taken)
        while len(taken) < count:
            block = self._file.read(min(count - len(taken), _BLOCK << 4))
            if not block:
                raise KaldiError("it is cut short")
            taken += block
        return taken

    def next_byte(self) -> bytes:
        """The next byte that is not white space, still unread. Empty at the end."""
        while not (found := _NON_SPACE.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._more():
                return b""
        self._at = found.start()
        return found[0]

    def word(self) -> str:
        """The text up to the next white space, which is passed too."""
        if not self.next_byte():
            raise KaldiError("it is cut short")
        return self._until(_SPACE, MAX_WORD, "word")[0].decode(errors="surrogateescape")

    def key(self) -> str:
        """The word before an object in an archive."""
        self.skip_mark()
        if _CONTROL.search(key := self.word()) or key.startswith(_UTF16):
            raise KaldiError(f"expected a key in UTF-8, but found {shown(key)}")
        return key

    def expect(self, expected: str) -> None:
        if (word := self.word()) != expected:
            raise KaldiError(f"expected {expected}, but found {shown(word)}")

    def line(self) -> str:
        """The next line that is not blank."""
        if not self.next_byte():
            raise KaldiError("it is cut short")
        return self._until(_LINE_END, MAX_LINE, "line")[0].decode(errors="replace")

    def skip_past(self, marker: str) -> bool:
        """Pass everything up to the end of `marker`. False if it never comes."""
        wanted = marker.encode()
        while (found := self._buffer.find(wanted, self._at)) < 0:
            self._at = max(self._at, len(self._buffer) - len(wanted))
            if not self._more():
                return False
        self._at = found + len(wanted)
        return True

    def number(self) -> Number:
        if not self.binary:
            real = _real(self.word())
            return Number(int(real) if real.is_integer() else None, real)
        size = self.take(1)[0]
        if size not in (4, 8):
            raise KaldiError("expected a number")
        raw = self.take(size)
        real = struct.unpack("<f" if size == 4 else "<d", raw)[0]
        return Number(int.from_bytes(raw, "little", signed=True), real)

    def count(self) -> int:
        """A whole number that is not negative."""
        whole = self.number().whole
        if whole is None or not 0 <= whole < 2**31:
            raise KaldiError("a size is negative, too large or not whole")
        return whole

    def integers(self, each: int = 1) -> Array:
        """A list of whole numbers, or of pairs of them, flattened."""
        if self.binary:
            return self._block("<i4", self.count() * each).astype(np.int64)
        values = self._text_rows(pairs=each > 1).ravel()
        if not ((np.abs(values) < 2**31) & (values == np.floor(values))).all():
            raise KaldiError("expected whole numbers")
        return values.astype(np.int64)

    def at_array(self) -> bool:
        return bool(_ARRAY.match(self.peek(3))) if self.binary else self.next_byte() == b"["

    def array(self) -> Array:
        """A matrix in any of its encodings, or a vector as one row."""
        if not self.binary:
            return self._text_rows()
        kind = self.word().encode(errors="replace") if self.at_array() else b""
        if kind in _COMPRESSED:
            with np.errstate(all="ignore"):
                return self._compressed(kind)
        if kind not in _PLAIN:
            raise KaldiError("expected a matrix or a vector of real numbers")
        rows = self.count() if kind.endswith(b"M") else 1
        return self._block(_PLAIN[kind], rows, self.count())

    def symmetric(self, size: int) -> Array:
        """A matrix of so many rows, of which the file has the lower triangle."""
        lower = np.tril_indices(size)
        if not self.binary:
            self.expect("[")
            values = np.array([_real(word) for word in iter(self.word, "]")])
        elif (kind := self.word()) in ("FP", "DP") and self.count() == size:
            values = self._block("<f4" if kind == "FP" else "<f8", len(lower[0]))
        else:
            values = np.zeros(0)
        if len(values) != len(lower[0]):
            raise KaldiError(f"expected a symmetric matrix of {size} rows")
        matrix = np.empty((size, size), values.dtype)
        matrix[lower] = matrix.T[lower] = values
        return matrix

    def _block(self, dtype: str, *shape: int) -> Array:
        size = math.prod(max(dim, 1) for dim in shape)
        if size > limits.MAX_WEIGHTS or min(shape) < 0:
            raise KaldiError(f"an array has shape {shape}: {_SIZE_LIMIT}")
        raw = self.take(size * all(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(raw, dtype).reshape(shape)

    def _compressed(self, kind: bytes) -> Array:
        least, span = self._block("<f4", 2)
        rows, columns = self._block("<i4", 2).tolist()
        if not columns:  # Kaldi writes four bytes too many for an empty matrix
            self.accept(bytes(4))
            return np.zeros((0, 0), np.float32)
        if kind != b"CM":
            dtype, top = ("<u2", 65535) if kind == b"CM2" else ("u1", 255)
            step = np.float32(float(span) / top)
            return np.asarray(least + self._block(dtype, rows, columns) * step)
        # Each column has four quantiles, and its bytes 0, 64, 192 and 255 stand for them.
        marks = least + span * np.float32(1 / 65535) * self._block("<u2", columns, 4)
        codes = self._block("u1", columns, rows).T
        piece = (codes > 64).astype(np.int8) + (codes > 192)
        low, high = (marks[np.arange(columns), piece + end] for end in (0, 1))
        first, length = np.array([[0, 64, 192], [64, 128, 63]], np.float32)[:, piece]
        return np.ascontiguousarray(low + (high - low) * (codes - first) / length)

    def _text_rows(self, pairs: bool = False) -> Array:
        if self.next_byte() != b"[":
            raise KaldiError(f"expected [, but found {shown(self.word())}")
        self._at += 1
        rows, size, end = list[Array](), 0, b"["
        while end != b"]":
            text, end = self._until(_ROW_END, MAX_LINE, "line")
            if not end:
                raise KaldiError("it is cut short: a ] is missing")
            if words := (text.replace(b",", b" ") if pairs else text).split():
                rows.append(np.array([_real(word) for word in words]))
                size += len(words)
                if len(words) != len(rows[0]):
                    lengths = f"{len(rows[0])} at first, and {len(words)} in row {len(rows)}"
                    raise KaldiError(f"its rows differ in length: {lengths}")
                if size > limits.MAX_WEIGHTS:
                    raise KaldiError(f"an array is too large: {_SIZE_LIMIT}")
        return np.array(rows) if rows else np.zeros((0, 0))

    def _until(self, stop: re.Pattern[bytes], most: int, what: str) -> tuple[bytes, bytes]:
        """The bytes before `stop`, and the one that matched it: none at the end of the file."""
        parts, size = [], 0
        while True:
            found = stop.search(self._buffer, self._at)
            start, end = found.span() if found else (len(self._buffer),) * 2
            parts.append(self._buffer[self._at : start])
            size += len(parts[-1])
            self._at = end
            if size > most:
                raise KaldiError(f"a {what} is longer than {most:,} bytes")
            if found or not self._more():
                return b"".join(parts), found[0] if found else b""

    def _more(self) -> bool:
        block = self._file.read1(_BLOCK)
        self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)


def _real(word: str | bytes) -> float:
    try:
        return float(word)
    except ValueError:
        text = word if isinstance(word, str) else word.decode(errors="replace")
        raise KaldiError(f"expected a number, but found {shown(text)}") from None


def shown(word: str) -> str:
    """A word from a file, fit for a message."""
    return ascii(word[:40])
