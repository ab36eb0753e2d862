"""Numba, for loops with too many branches to be a graph."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from voxloom.engine.graph.cells import Array
from voxloom.stream.extras import needing
from voxloom.stream.recognition.cache import announce

with needing("recognition"):
    import numba
    from numba.core import cgutils, event

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they can do without reference counts, which cost more than the work.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class _Compiling(event.Listener):  # type: ignore[misc]
    def on_start(self, compiling: Any) -> None:
        if compiling.data["dispatcher"].__module__.startswith(__package__):
            announce()

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Compiling())


def kernel(function: Function) -> Function:
    """Compiled at its first call, and cached. It checks no index.

    Numba renews its cache only when the kernel's own file changes, so keep its parts there too.
    """
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # no folder can be written
        return cast(Function, numba.njit(**_OPTIONS)(function))


def part(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(
        Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    )


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """In a kernel: start to bring an element into the processor's cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        values = [address, *map(cgutils.int32_t, (0, 3, 1))]  # to read, and to keep, data
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [x.type for x in values])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), values
        )

    return numba.void(array, numba.int64), emit


prefetch: Callable[[Array, int], None] = numba.extending.intrinsic(_prefetch)
