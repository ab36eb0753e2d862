"""Time stamps, put between the calls of a step to profile it. A normal step has none."""

import ctypes
import time

from voxloom.engine.codegen.ir import I32, I64, POINTER, Function
from voxloom.engine.codegen.layout import Call, Kernel
from voxloom.engine.graph.cells import Array


def stamp(f: Function) -> None:
    """Add the time in nanoseconds to a total. Totals may wrap, since only differences count."""
    total, clock_gettime, clock = f.parameters[1].fields(POINTER, POINTER, I32)
    now = f.stack(I64.times(2))
    f.call(None, clock_gettime, clock, now)
    seconds, nanoseconds = now.fields(I64, I64)
    total.store(total.load(I64) + seconds * 10**9 + nanoseconds)


KERNEL = Kernel(stamp, ())


def lower(total: Array) -> Call:
    clock_gettime = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0
    return Call(KERNEL, (total, clock_gettime, time.CLOCK_MONOTONIC), takes_all=True)
