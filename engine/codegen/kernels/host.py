"""A host node calls from the compiled step back into Python."""

import ctypes
import threading

import numpy as np

from voxloom.engine.codegen.abi import BATCH, KernelCall
from voxloom.engine.codegen.layout import StepLayout
from voxloom.engine.graph.nodes import Host

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_COUNT = 8 * BATCH.names.index("count")
_pending = threading.local()  # an exception cannot cross native code, so it waits here


def lower(layout: StepLayout, number: int, node: Host) -> KernelCall:
    shape = layout.lanes * layout.streams, layout.plan.size // 4
    strides = (layout.stride, 4) if layout.lanes == 1 else (4, 4 * layout.lanes)
    inputs = [layout.plan.address(cells) // 4 for cells in node.inputs]
    start = layout.plan.buffers[number].offset // 4

    def call(scratch: int, _: int, batch: int) -> None:
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * layout.size).from_address(scratch))
        streams = np.ndarray(shape, np.float32, memory, strides=strides)
        count = ctypes.c_int64.from_address(batch + _COUNT).value
        result = streams[:, start : start + node.size]
        try:
            result[:count] = node.function([streams[:count].take(x, axis=1) for x in inputs])
            result[count:] = result[count - 1]
        except BaseException as error:
            result[:] = np.nan
            _pending.error = error

    return KernelCall(_Callback(call), (), batched=True)


def raise_pending() -> None:
    """Raise what a host function raised in this thread's last native call, if anything."""
    if error := vars(_pending).pop("error", None):
        raise error
