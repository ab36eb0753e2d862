"""Whether this Python is laid out as generated code takes it to be (see `python`).

A wrong guess would read stray memory, so it is tried on a known array before any code is made.
"""

import ctypes
import struct
import sys

import numpy as np

from voxloom.engine.errors import ModelError

_ARRAY = struct.Struct("PiPP")  # after an object's header: data, rank, shape and strides


def require() -> None:
    if fault := _fault():
        version = ".".join(map(str, sys.version_info[:3]))
        raise ModelError(
            f"Voxloom cannot compile models under {sys.implementation.name} {version} "
            f"with NumPy {np.__version__}: {fault}"
        )


def _fault() -> str | None:
    if sys.implementation.name != "cpython":
        return "it needs CPython"
    if struct.calcsize("P") != 8 or sys.byteorder != "little":
        return "it needs a 64-bit, little-endian build"
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        return "it needs the global interpreter lock, so set PYTHON_GIL=1"
    if not hasattr(ctypes.pythonapi, "PyCFunction_NewEx"):
        return "this build does not export Python's C API"
    if not _reads_truly(np.zeros((5, 7), np.float32)[1::2]):
        return "its arrays are laid out in a new way, so use an earlier NumPy or a later Voxloom"
    return None


def _reads_truly(array: np.ndarray) -> bool:
    """Pointers are followed only once they are seen to be the array's own."""
    header = object.__basicsize__
    if type(array).__basicsize__ < header + _ARRAY.size:
        return False
    data, rank, shape, strides = _ARRAY.unpack(ctypes.string_at(id(array) + header, _ARRAY.size))
    if (data, rank, strides - shape) != (array.ctypes.data, array.ndim, 8 * array.ndim):
        return False
    found = (ctypes.c_int64 * (2 * rank)).from_address(shape)
    return tuple(found) == array.shape + array.strides
