"""From LLVM IR to callable machine code, through a cache on disk."""

import contextlib
import functools
import hashlib
import threading

import llvmlite
import llvmlite.binding as llvm

from voxloom.engine.codegen import python
from voxloom.engine.codegen.target import Target
from voxloom.engine.storage import atomic_write, home

_ENTRY_VERSION = 1  # of an entry's layout, and of the way in which `_optimised` compiles
_lock = threading.RLock()  # LLVM's global context is not thread-safe


class Library:
    """Machine code, loaded for as long as this object lives."""

    def __init__(self, source: str, target: Target) -> None:
        with _lock:
            empty = llvm.parse_assembly("")
            empty.triple = target.triple
            self._engine = llvm.create_mcjit_compiler(empty, _machine(target))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(_cached(source, target)))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(function))


def assembly(source: str, target: Target) -> str:
    """What the code looks like, on any CPU that LLVM knows."""
    with _lock:
        machine = _machine(target)
        return str(machine.emit_assembly(_optimised(source, target, machine)))


def _cached(source: str, target: Target) -> bytes:
    """The object file. The key covers all that decides it; weights are no part of the code."""
    made_by = (_ENTRY_VERSION, llvmlite.__version__, llvm.llvm_version_info, target)
    key = hashlib.sha256(f"{made_by}\n{source}".encode()).digest()
    path = home() / "code" / key.hex()[:40]
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(key + entry[32:]).digest():
            return entry[32:]
    machine = _machine(target)
    code: bytes = machine.emit_object(_optimised(source, target, machine))
    with contextlib.suppress(OSError):  # without a cache, the next start is only slower
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(hashlib.sha256(key + code).digest() + code)
    return code


def _optimised(source: str, target: Target, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)  # kernels are tuned as written
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _machine(target: Target) -> llvm.TargetMachine:
    _start_llvm()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, jit=True)


@functools.cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for name, address in python.imports().items():
        llvm.add_symbol(name, address)
