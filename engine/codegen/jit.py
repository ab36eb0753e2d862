"""This compiles LLVM IR to callable machine code, through a cache on disk."""

import functools
import threading

import llvmlite
import llvmlite.binding as llvm

from voxloom.engine import folders
from voxloom.engine.codegen import python
from voxloom.engine.codegen.target import Target

_ENTRY_VERSION = 2  # Raise this when `_optimised` changes, so that old entries are not used.
_lock = threading.RLock()  # LLVM's global context is not thread-safe


class Library:
    """A library keeps its machine code loaded for as long as it lives."""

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
    """Compile to assembly text, for any CPU that LLVM knows."""
    with _lock:
        machine = _machine(target)
        return str(machine.emit_assembly(_optimised(source, target, machine)))


def _cached(source: str, target: Target) -> bytes:
    """Give the object file. Its key covers all that decides it, which weights do not."""
    made_by = (_ENTRY_VERSION, llvmlite.__version__, llvm.llvm_version_info, target)
    key = f"{made_by}\n{source}"
    if (code := folders.read_code(key)) is None:
        machine = _machine(target)
        code = machine.emit_object(_optimised(source, target, machine))
        folders.write_code(key, code)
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
