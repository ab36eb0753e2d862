"""Hiding instruction sets from this process, so that all contenders run as on an older CPU.

ONNX Runtime has no setting for that: it asks CPUID, as OpenVINO and LLVM do. Linux can make that
instruction fault, and a handler of the signal then gives the true answer with some bits cleared.
"""

import ctypes
import signal
import sys

import click
import llvmlite.binding as llvm

from voxloom.engine.codegen import ir, jit
from voxloom.engine.codegen.ir import I16, I32, I64, POINTER
from voxloom.engine.codegen.target import Target, host

_ARCH_PRCTL, _SET_CPUID, _SA_SIGINFO, _CPUID = 158, 0x1012, 4, 0xA20F - (1 << 16)
_RAX, _RBX, _RCX, _RDX, _RIP = 18, 16, 19, 17, 21  # words of a `ucontext_t`
# Leaf 7 has AVX-512, VNNI and AMX in these bits of EAX to EDX, by subleaf.
_NEWER = {0: (0, 0xDC230000, 0x5842, 0x3C0010C), 1: (0xA00030, 0, 0, 0x80530)}
_handlers: list[jit.Library] = []


def hold_to_avx2() -> None:
    """Call this before any peer is imported. It lasts for the life of the process."""
    if host.cache_info().currsize or {"onnxruntime", "openvino"} & sys.modules.keys():
        raise click.ClickException("it is too late: the CPU has been asked for its features")
    target = Target(llvm.get_process_triple(), "x86-64", "")
    if sys.platform != "linux" or target.architecture != "x86_64":
        raise click.ClickException("only Linux on x86-64 can hide instructions")
    _handle_fault(f := ir.Function("handler", target, [I32, POINTER, POINTER]))
    llvm.initialize_native_asmparser()
    _handlers.append(library := jit.Library(ir.module([f]), target))
    libc, action = ctypes.CDLL(None), (ctypes.c_uint64 * 19)()
    action[0], action[17] = library.address(f.name), _SA_SIGINFO
    libc.sigaction(signal.SIGSEGV, action, None)
    if libc.syscall(_ARCH_PRCTL, _SET_CPUID, 0):
        raise click.ClickException("this CPU cannot hide instructions: it lacks `cpuid_fault`")


def _handle_fault(f: ir.Function) -> None:
    number, _, context = f.parameters

    def allow_cpuid(allowed: int) -> None:
        f.call(I64, "syscall", *(f.constant(I64, x) for x in (_ARCH_PRCTL, _SET_CPUID, allowed)))

    for asked in f.either(context.item(_RIP, POINTER).load(I16).equals(_CPUID)):
        if not asked:  # A real fault comes again, and then ends the process.
            f.call(POINTER, "signal", number, f.constant(POINTER, 0))
            continue
        leaf, subleaf = (context.at(8 * word).load(I32) for word in (_RAX, _RCX))
        four, places = ir.Type("{i32, i32, i32, i32}"), "={ax},={bx},={cx},={dx},{ax},{cx}"
        allow_cpuid(1)
        answer = f.emit(four, f'call {four} asm sideeffect "cpuid", "{places}"({leaf}, {subleaf})')
        allow_cpuid(0)
        for i, word in enumerate((_RAX, _RBX, _RCX, _RDX)):
            bits = f.emit(I32, f"extractvalue {answer}, {i}").convert("zext", I64)
            for which, hidden in _NEWER.items():
                bits = (leaf.equals(7) & subleaf.equals(which)).select(bits & ~hidden[i], bits)
            context.put(word, bits)
        context.put(_RIP, context.item(_RIP) + 2)
