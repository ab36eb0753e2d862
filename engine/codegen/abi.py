"""This says how the driver calls a kernel, and describes the batch that the kernel works on."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from voxloom.engine.codegen.ir import Fields, Function, Value
from voxloom.engine.codegen.target import Target
from voxloom.engine.graph.cells import Array
from voxloom.engine.structs import Struct

# A port is one of the caller's arrays. Port 0 holds the slots' records, and the inputs and the
# outputs follow it.
PORT, RECORDS = Struct("address* pitch"), 0

BATCH = Struct(
    "count "  # streams in the batch; any further lanes repeat the last, and store the same values
    "ports* "
    "stream streams"  # the first that a call is for, and how many; its scratch is the first's
)
MAX_STREAMS = 48
# These are the offsets of four tables that follow a `BATCH`. Each stream has three int64: its row,
# its slot and the steps that its rings have taken. An int32 is set if the stream met a bad value.
ROWS, SLOTS, STEPS, BAD = (BATCH.size + 8 * MAX_STREAMS * table for table in range(4))
BATCH_SIZE = BAD + 4 * MAX_STREAMS


class KernelFunction(Function):
    """A kernel's function takes the scratch memory, its call's arguments, and the batch."""

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, target, 3)
        self.scratch, self.arguments, self.batch_address = self.parameters

    @property
    def batch(self) -> Fields:
        return self.batch_address.record(BATCH)

    def workspace(self, offset: Value, stride: Value) -> Value:
        """Give the address of memory that all separate streams share."""
        return self.scratch.at(offset - self.batch.stream * stride)

    def record_of(self, stream: Value) -> Value:
        """Give the address of the record of one of the batch's streams."""
        address, pitch = self.batch.ports.record(PORT, RECORDS)
        return address.at(self.batch_address.at(SLOTS).item(stream) * pitch)


class Kernel(NamedTuple):
    """`write(function, *options)` emits the code. Nodes with equal kernels share one function."""

    write: Callable[..., None]
    options: tuple[Hashable, ...] = ()


class KernelCall(NamedTuple):
    """A call does one node's work. Each argument becomes an int64: a number or an address."""

    code: Kernel | Any  # or a ctypes callback
    arguments: tuple[int | Array, ...]
    batched: bool = False  # one call serves all separate streams; otherwise they take turns
    layer: str | None = None  # None for the calls that store the outputs and the state


def emit(kernels: Iterable[Kernel], target: Target) -> list[Function]:
    functions: list[Function] = []
    for number, (write, options) in enumerate(kernels):
        functions.append(KernelFunction(f"{write.__name__}.{number}", target))
        write(functions[-1], *options)
    return functions
