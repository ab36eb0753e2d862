"""A target is the CPU that code is made for, with the sizes that follow from it."""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str  # as LLVM writes them: "+avx2,-avx512f"

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @functools.cached_property
    def width(self) -> int:
        """A vector register holds this many float32 values."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @functools.cached_property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or self.architecture == "aarch64" else 16

    @property
    def fused_multiply_add(self) -> bool:
        return self.has("fma") or self.architecture == "aarch64"

    @property
    def lanes(self) -> int:
        """A full batch has this many streams: several vectors, so that each weight is reused."""
        return self.width * (4 if self.architecture == "aarch64" else 2)


@functools.cache
def host() -> Target:
    import llvmlite.binding as llvm  # slow to import, and the planner is used without it

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask on every system; the CPU's name then implies them
        features = ""
    found = np.show_config("dicts").get("SIMD Extensions", {})
    if "ASIMDDP" in (*found.get("baseline", ()), *found.get("found", ())):  # LLVM does not ask
        features = f"{features},+dotprod".lstrip(",")
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
