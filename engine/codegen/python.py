"""Compiled code is called as a built-in function, which reads NumPy's arrays for itself.

A call through ctypes, with an address for each array, would take a fifth of a small model's step.
All that is used here is fixed by CPython's stable ABI, or by NumPy's C ABI.
"""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from voxloom.engine import system
from voxloom.engine.codegen.ir import I64, POINTER, Function, Value
from voxloom.engine.errors import ModelError
from voxloom.engine.structs import Struct

_IMPORTS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyBool_FromLong",
    "PyByteArray_AsString",
    "PyByteArray_Size",
)
_FASTCALL = 0x80  # the function takes its owner, an array of arguments, and their count
_NAME = np.frombuffer(b"drive\0", np.uint8)
_HEADER = object.__basicsize__
_ARRAY = Struct("data* rank shape* strides*")  # follows the header; the rank has only 32 bits


def require_known_abi() -> None:
    """Refuse an interpreter under which generated code would read stray memory."""
    if sys.implementation.name != "cpython":
        fault = "it needs CPython"
    elif struct.calcsize("P") != 8 or sys.byteorder != "little":
        fault = "it needs a 64-bit, little-endian build"
    elif not getattr(sys, "_is_gil_enabled", lambda: True)():
        fault = "it needs the global interpreter lock, so set PYTHON_GIL=1"
    elif not hasattr(ctypes.pythonapi, "PyCFunction_NewEx"):
        fault = "this build does not export Python's C API"
    elif not _has_known_layout(np.zeros((5, 7), np.float32)[1::2]):
        fault = "its arrays are laid out in a new way, so use an earlier NumPy or a later Voxloom"
    else:
        return
    version = ".".join(map(str, sys.version_info[:3]))
    raise ModelError(
        f"Voxloom cannot compile models under {sys.implementation.name} {version} "
        f"with NumPy {np.__version__}: {fault}"
    )


def _has_known_layout(array: np.ndarray) -> bool:
    """Read an array as generated code would. A pointer is followed only once it looks right."""
    if type(array).__basicsize__ < _HEADER + _ARRAY.size:
        return False
    fields = ctypes.string_at(id(array) + _HEADER, _ARRAY.size)
    data, rank, shape, strides = struct.unpack("PiPP", fields)
    if (data, rank, strides - shape) != (array.ctypes.data, array.ndim, 8 * array.ndim):
        return False
    return tuple((ctypes.c_int64 * (2 * rank)).from_address(shape)) == array.shape + array.strides


def built_in(address: int, owner: object) -> Callable[..., bool]:
    """Make a Python function of the code at this address. The function keeps `owner` alive."""
    # This is a `PyMethodDef`. As a ctypes structure, it could be collected before the function.
    method = np.array([_NAME.ctypes.data, address, _FASTCALL, 0], np.int64)
    form = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_function = form(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., bool] = new_function(method.ctypes.data, (method, owner), None)
    return function


def imports() -> dict[str, int]:
    """Give the addresses of the interpreter's and the system's functions that our code calls."""
    found = {name: ctypes.pythonapi[name] for name in _IMPORTS} | system.runtime_functions()
    return {name: ctypes.cast(each, ctypes.c_void_p).value or 0 for name, each in found.items()}


@contextmanager
def unlocked(f: Function) -> Iterator[None]:
    """Release the GIL for the code that the block emits."""
    thread = f.call(POINTER, "PyEval_SaveThread")
    yield
    f.call(None, "PyEval_RestoreThread", thread)


def boolean(number: Value) -> Value:
    return number.function.call(POINTER, "PyBool_FromLong", number)


def contents_of(buffer: Value) -> tuple[Value, Value]:
    """Give the address and the length of a bytearray. This needs the GIL."""
    f = buffer.function
    return f.call(POINTER, "PyByteArray_AsString", buffer), f.call(I64, "PyByteArray_Size", buffer)


def data_of(array: Value) -> Value:
    return array.at(_HEADER).record(_ARRAY).data


def length_of(array: Value) -> Value:
    return array.at(_HEADER).record(_ARRAY).shape.item(0)


def stride_of(array: Value) -> Value:
    return array.at(_HEADER).record(_ARRAY).strides.item(0)
