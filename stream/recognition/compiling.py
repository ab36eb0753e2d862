"""Numba, for loops with too many branches to be a graph."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from voxloom.stream.extras import needing

with needing("recognition"):
    import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they can do without reference counts, which cost more than the work.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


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
