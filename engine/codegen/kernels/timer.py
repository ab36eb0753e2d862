"""Profiling puts a timer between the calls of a step. A normal step has none."""

from collections.abc import Iterator, Mapping

import numpy as np

from voxloom.engine import system
from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import I32, I64, POINTER
from voxloom.engine.graph.cells import Array

_TIME_UTC = 1  # the one clock that every C library has

Totals = Mapping[str | None, Array]  # an int64 of nanoseconds for each `KernelCall.layer`


def timer(f: KernelFunction) -> None:
    """Add the time since the last reading to the total that it named, and name the next."""
    total, last, timespec_get, base = f.arguments.fields(POINTER, POINTER, POINTER, I32)
    (timespec := f.stack(I64.times(2))).put(1, f.constant(I64, 0))  # Windows fills only 32 bits.
    f.call(None, timespec_get, timespec, base)
    now = timespec.item(0) * 10**9 + timespec.item(1)
    ended, then = last.fields(POINTER, I64)
    ended.store(ended.load(I64) + now - then)
    last.store(total)
    last.put(1, now)


KERNEL = Kernel(timer)


def around(totals: Totals, calls: list[KernelCall]) -> Iterator[KernelCall]:
    """Give the calls, with a timer before each and one after the last."""
    clock = system.c_function("timespec_get"), _TIME_UTC
    unused = np.zeros(1, np.int64)
    last = np.array([unused.ctypes.data, 0], np.int64)
    for call in calls:
        yield KernelCall(KERNEL, (totals[call.layer], last, *clock), call.batched)
        yield call
    yield KernelCall(KERNEL, (unused, last, *clock), batched=True)
