"""Host nodes: a call from the compiled step back into Python."""

import ctypes
import threading

import numpy as np

from voxloom.engine.codegen import batch as field
from voxloom.engine.codegen.layout import Call, Layout
from voxloom.engine.graph import Host

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_pending = threading.local()  # an exception cannot cross native code, so it waits here


def lower(layout: Layout, number: int, node: Host) -> Call:
    lanes, length = layout.lanes, layout.plan.size // 4
    inputs = [layout.plan.address(cells) // 4 for cells in node.inputs]
    start = layout.plan.buffers[number].offset // 4

    def call(scratch: int, _: int, batch: int) -> None:
        memory = (ctypes.c_float * (length * lanes)).from_address(scratch)
        streams = np.ctypeslib.as_array(memory).reshape(length, lanes).T
        count = ctypes.c_int64.from_address(batch + field.COUNT).value
        result = streams[:, start : start + node.size]
        try:
            result[:count] = node.function([streams[:count].take(x, axis=1) for x in inputs])
            result[count:] = result[count - 1]
        except BaseException as error:
            result[:] = np.nan
            _pending.error = error

    return Call(_Callback(call), ())


def raise_pending() -> None:
    """Raise what a host function raised in this thread's last native call, if anything."""
    error = vars(_pending).pop("error", None)
    if error:
        raise error
