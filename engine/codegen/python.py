"""Where Python meets machine code: a built-in function that is handed NumPy arrays.

A call through ctypes, with an address for each array, would take a fifth of a small model's step.
All that is used here is fixed by CPython's stable ABI, or by NumPy's C ABI.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from voxloom.engine.codegen.ir import I64, POINTER, Function, Value

_IMPORTS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyBool_FromLong",
    "PyByteArray_AsString",
    "PyByteArray_Size",
)
_FASTCALL = 0x80  # the function takes its owner, an array of arguments, and their count
_HEADER = object.__basicsize__
_NAME = np.frombuffer(b"drive\0", np.uint8)

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def built_in(address: int, owner: object) -> Callable[..., bool]:
    """The code at this address as a Python function, which keeps `owner` alive."""
    # A `PyMethodDef`. The cycle collector could free a ctypes structure before the function.
    method = np.array([_NAME.ctypes.data, address, _FASTCALL, 0], np.int64)
    function: Callable[..., bool] = _new_function(method.ctypes.data, (method, owner), None)
    return function


def imports() -> dict[str, int]:
    found = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in _IMPORTS}
    return {name: address.value or 0 for name, address in found.items()}


@contextmanager
def unlocked(f: Function) -> Iterator[None]:
    """Let other Python threads run."""
    thread = f.call(POINTER, "PyEval_SaveThread")
    yield
    f.call(None, "PyEval_RestoreThread", thread)


def boolean(number: Value) -> Value:
    return number.function.call(POINTER, "PyBool_FromLong", number)


def contents_of(buffer: Value) -> tuple[Value, Value]:
    """The address and the length of a bytearray. This needs the interpreter's lock."""
    f = buffer.function
    return f.call(POINTER, "PyByteArray_AsString", buffer), f.call(I64, "PyByteArray_Size", buffer)


def data_of(array: Value) -> Value:
    """`PyArray_DATA`: where the elements are."""
    return array.at(_HEADER).load(POINTER)


def length_of(array: Value) -> Value:
    """`PyArray_DIMS[0]`."""
    return array.at(_HEADER + 16).load(POINTER).load(I64)


def stride_of(array: Value) -> Value:
    """`PyArray_STRIDES[0]`, in bytes."""
    return array.at(_HEADER + 24).load(POINTER).load(I64)
