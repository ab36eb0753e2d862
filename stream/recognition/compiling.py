"""Numba, for loops with too many branches to be a graph."""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from voxloom.engine import folders
from voxloom.engine.graph.cells import Array
from voxloom.stream.extras import needing
from voxloom.stream.recognition.cache import announce

with needing("recognition"):
    import numba
    from numba.core import caching, cgutils, registry, serialize
    from numba.extending import is_jitted

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they can do without reference counts, which cost more than the work.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class _Cache(caching.NullCache, caching.CompileResultCacheImpl):  # type: ignore[misc]
    """A kernel's code lies with the engine's. Numba's own cache would run a damaged file."""

    def __init__(self, function: Callable[..., Any]) -> None:
        helpers = [x.py_func for x in function.__globals__.values() if is_jitted(x)]
        files = sorted({inspect.getfile(each) for each in [function, *helpers]})
        source = [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files]
        compiler = sys.version, numba.__version__, _OPTIONS, numba.config.BOUNDSCHECK
        self._identity = function.__qualname__, source, compiler

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        if code := folders.read_code(self._key(signature, context.codegen())):
            return self.rebuild(context, pickle.loads(code))
        announce()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        code = serialize.dumps(self.reduce(result))
        folders.write_code(self._key(signature, result.codegen), code)

    def _key(self, signature: Any, codegen: Any) -> str:
        return str((self._identity, [*map(str, signature)], codegen.magic_tuple()))


class _Kernel(registry.CPUDispatcher):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, {}, {"nopython": True, **_OPTIONS})
        self._cache = _Cache(function)


def kernel(function: Function) -> Function:
    """Compile a function at its first call, and cache the code. It checks no index.

    It is compiled again when its own file changes, or that of an inline function that it imports.
    """
    return cast(Function, _Kernel(function))


def inline(function: Function) -> Function:
    """Compile a function into the kernels that call it. Python cannot call it."""
    compile = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return cast(Function, compile(function))


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring an element into the processor's cache. Only a kernel can call this."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        values = [address, *map(cgutils.int32_t, (0, 3, 1))]  # a read, of data, to be kept
        kind = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [x.type for x in values])
        intrinsic = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(intrinsic, values)

    return numba.void(array, numba.int64), emit


prefetch: Callable[[Array, int], None] = numba.extending.intrinsic(_prefetch)
