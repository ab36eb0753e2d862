"""The kinds of CPU that code is made for, and which of them this one can run."""

from dataclasses import replace

from voxloom.engine.codegen import abi, driver, ir, jit
from voxloom.engine.codegen.target import Target, host
from voxloom.engine.codegen.variants import Variant, lower_variant

_X86 = "x86_64-unknown-linux-gnu"
SSE2 = Target(_X86, "x86-64", "")
AVX2 = Target(_X86, "haswell", "+avx,+avx2,+fma")
AVX512 = Target(_X86, "skylake-avx512", f"{AVX2.features},+avx512f")
VNNI = Target(_X86, "icelake-server", f"{AVX512.features},+avx512bw,+avx512vl,+avx512vnni")
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
DOTPROD = replace(NEON, features="+neon,+dotprod")
AVX_VNNI = Target(_X86, "alderlake", f"{AVX2.features},+avxvnni")


def assembly(model, target):
    """The model's code for one stream, a few and many."""
    lowered = [lower_variant(model.schedule, target, variant, 4) for variant in list(Variant)[:3]]
    kernels = dict.fromkeys(kernel for each in lowered for kernel in each.kernels)
    functions = [*driver.functions(target, True), *abi.emit(kernels, target)]
    return jit.assembly(ir.module(functions), target)


def runnable(*targets):
    """Those whose instructions this CPU has, or its own kind if it is none of them."""
    return [
        replace(target, triple=host().triple)
        for target in targets
        if target.architecture == host().architecture
        and all(host().has(feature[1:]) for feature in target.features.split(",") if feature)
    ] or [host()]
