"""The most arithmetic that this core can do."""

import ctypes

from voxloom.engine.codegen import ir, jit
from voxloom.engine.codegen.target import host
from voxloom.tools.bench.timing import race

_SUMS, _ROUNDS = 12, 200_000  # enough independent sums to hide every CPU's latency


def flops() -> float:
    """float32 operations a second, from multiply-adds that never leave the registers."""
    target = host()
    f = ir.Function("peak", target, 1)
    (data,) = f.parameters
    factor, *starts = data.fields(*[ir.F32.times(target.width)] * (_SUMS + 1))
    sums = [ir.Variable(start) for start in starts]
    with f.loop(0, _ROUNDS):
        for total in sums:
            total.value = total.value.multiply_add(factor, factor)
    for i, total in enumerate(sums):
        data.at(i * factor.type.size).store(total.value)
    library = jit.Library(ir.module([f]), target)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(f.name))
    memory = ctypes.create_string_buffer((_SUMS + 1) * factor.type.size)
    return 2 * _SUMS * _ROUNDS * target.width / race({0: lambda: run(memory)}, 0.1)[0]
