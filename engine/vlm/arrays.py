"""The arrays of a `.vlm` file. Weights lie as they are; cells are deflated differences."""

import hashlib
import math
import zlib
from typing import Annotated

import msgspec
import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.cells import Array

Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
Dims = Annotated[tuple[Size, ...], msgspec.Meta(max_length=32)]


class Stored(msgspec.Struct, frozen=True, array_like=True):
    dtype: Annotated[str, msgspec.Meta(pattern=r"\A(bool|u?int(8|16|32|64)|float(16|32|64))\Z")]
    shape: Dims
    offset: Size
    length: Size


class ArrayWriter:
    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self._length = 0
        self._offsets: dict[bytes, int] = {}  # by content, so that shared weights lie once

    def put(self, array: Array) -> Stored:
        little = array.dtype.newbyteorder("<")
        if array.dtype == np.int64:
            data = zlib.compress(np.diff(array.ravel(), prepend=0).astype(little).tobytes())
        else:
            data = array.astype(little, copy=False).tobytes()
        offset = self._offsets.setdefault(hashlib.sha256(data).digest(), self._length)
        if offset == self._length:
            self.chunks.append(data)
            self._length += len(data)
        return Stored(array.dtype.name, array.shape, offset, len(data))


class ArrayReader:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._read: dict[Stored, Array] = {}
        self._cells = self._bytes = 0

    def get(self, stored: Stored, *dtypes: str) -> Array:
        """The array, which must have one of these types if any are given."""
        if dtypes and stored.dtype not in dtypes:
            raise ModelError(f"an array is {stored.dtype}, where {' or '.join(dtypes)} is needed")
        limits.check_size(stored.shape, limits.MAX_WEIGHTS)
        if stored.dtype == "int64":
            self._cells += math.prod(stored.shape)
        elif stored not in self._read:
            self._bytes += stored.length
        # Many records may point at the same bytes, so the file's size is no bound by itself.
        if self._cells > 2 * limits.MAX_CELLS or self._bytes > 64 * len(self._data) + (1 << 20):
            raise ModelError("its arrays are too large")
        if stored not in self._read:
            self._read[stored] = self._decoded(stored)
        return self._read[stored]

    def _decoded(self, stored: Stored) -> Array:
        dtype = np.dtype(stored.dtype)
        size = math.prod(stored.shape) * dtype.itemsize
        data: bytes | memoryview = self._data[stored.offset :][: stored.length]
        if dtype == np.int64:
            try:
                data = zlib.decompressobj().decompress(data, size + 1)
            except zlib.error:
                raise ModelError("an array is damaged") from None
        if len(data) != size:
            raise ModelError(f"an array of shape {stored.shape} has {len(data):,} bytes")
        array = np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype)
        return (array.cumsum() if dtype == np.int64 else array).reshape(stored.shape)
