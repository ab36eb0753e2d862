"""The batch: the record through which the driver tells kernels which streams are in the lanes."""

from typing import NamedTuple

MOST_LANES = 48  # or streams that lie apart

# Byte offsets. ROWS and SLOTS have an int64 for each lane, and BAD an int32.
COUNT = 0  # lanes in use; the others repeat the last, and so store the same values again
PORTS = 8  # the address of the job's ports: the slots' records, the inputs and the outputs
LANE = 16  # the stream that a call is for, when streams lie apart
ROWS = 24
SLOTS = ROWS + 8 * MOST_LANES
BAD = SLOTS + 8 * MOST_LANES
SIZE = BAD + 4 * MOST_LANES


class Port(NamedTuple):
    """An array outside the step."""

    number: int
    indexed_by: int  # ROWS or SLOTS


RECORDS = Port(0, SLOTS)
