"""The batch: the record through which the driver tells kernels which streams are in the lanes."""

from typing import NamedTuple

from voxloom.engine.codegen.ir import I64, POINTER, Value

MOST_LANES = 48  # or streams that lie apart

# Byte offsets. ROWS and SLOTS have an int64 for each lane, and BAD an int32.
COUNT = 0  # lanes in use; the others repeat the last, and so store the same values again
PORTS = 8  # the address of a list of NumPy arrays: the memories, the inputs and the outputs
LANE = 16  # the stream that a call is for, when streams lie apart
ROWS = 24
SLOTS = ROWS + 8 * MOST_LANES
BAD = SLOTS + 8 * MOST_LANES
SIZE = BAD + 4 * MOST_LANES


class Port(NamedTuple):
    """An array outside the step."""

    number: int
    indexed_by: int  # ROWS or SLOTS


def data_of(array: Value) -> Value:
    """Where a NumPy array's elements are, given the `id` of the array.

    This is `PyArray_DATA`, which NumPy's C ABI fixes as the first field after the object header.
    Asking for six addresses in Python would take as long as half of a small model's step.
    """
    return array.at(object.__basicsize__).load(POINTER)


def pitch_of(array: Value) -> Value:
    """The bytes from one row to the next: `PyArray_STRIDES[0]`, three fields after the data."""
    return array.at(object.__basicsize__ + 24).load(POINTER).load(I64)
