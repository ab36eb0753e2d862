"""The .bin file: little-endian arrays, each found by an offset and a size."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.markup import Attributes
from voxloom.engine.graph import limits
from voxloom.engine.graph.cells import Array

_STORED = {
    **{f"{kind}{bits}": f"<{kind}{bits // 8}" for kind in "iu" for bits in (8, 16, 32, 64)},
    **{f"{kind}{bits}": f"<f{bits // 8}" for kind in ("f", "fp") for bits in (16, 32, 64)},
    **{"bf16": "<u2", "bool": "u1", "boolean": "u1"},
}


def dtype_of(precision: str) -> np.dtype[Any]:
    """The type in which values of this precision are computed."""
    name = precision.strip().lower()
    if name not in _STORED:
        raise ModelError(f"precision {precision!r} is not supported")
    return np.dtype(np.float32 if "f" in name else np.bool_ if "bool" in name else _STORED[name])


class Blob(NamedTuple):
    file: "WeightsFile"
    offset: int
    size: int  # in bytes
    precision: str

    def read(self) -> Array:
        return self.file.read(self)


class WeightsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._length = path.stat().st_size if path.is_file() else None
        self._arrays: dict[Blob, Array] = {}
        self._count = 0

    def locate(self, place: Attributes, precision: str) -> Blob:
        offset, size = place.integer("offset", 0), place.integer("size")
        if size and self._length is None:
            raise ModelError(f"its weights belong in {self._path}, which is missing")
        if size and not 0 <= offset < offset + size <= (self._length or 0):
            raise ModelError(
                f"its weights lie at bytes {offset:,} to {offset + size:,} of {self._path.name}, "
                f"which has {self._length:,}: is that file cut short, or another model's?"
            )
        return Blob(self, offset if size else 0, size, precision.strip().lower())

    def read(self, blob: Blob) -> Array:
        """Return a flat, read-only array. Layers that point at the same bytes share it."""
        if blob not in self._arrays:
            self._arrays[blob] = self._decode(blob)
            self._arrays[blob].flags.writeable = False
        return self._arrays[blob]

    def _decode(self, blob: Blob) -> Array:
        dtype, stored = dtype_of(blob.precision), np.dtype(_STORED[blob.precision])
        count, rest = divmod(blob.size, stored.itemsize)
        if rest:
            raise ModelError(f"{blob.size} bytes are no whole number of {blob.precision} values")
        self._count += count  # blobs may overlap, so the file's length bounds nothing
        if self._count > limits.MAX_WEIGHTS:
            raise ModelError(f"the model is too large: it has over {limits.MAX_WEIGHTS:,} weights")
        if not count:
            return np.zeros(0, dtype)
        values = np.fromfile(self._path, stored, count, offset=blob.offset)
        if blob.precision == "bf16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        with np.errstate(all="ignore"):
            return values.astype(dtype, copy=False)
