"""The two kinds of sum that the affine kernels do: of floats, and of pairs of int16."""

from dataclasses import dataclass

from voxloom.engine.codegen.ir import F32, I8, I16, I32, Type, Value
from voxloom.engine.graph.nodes import Affine, IntegerAffine


@dataclass(frozen=True)
class Arithmetic:
    """Float sums."""

    input: Type = F32
    stored_as: str = "float32"  # the weights
    weight_size: int = 4  # bytes for one output and one tap

    def weights(self, address: Value, count: int) -> Value:
        return address.load(self.input.times(count))

    def start(self, bias: Value) -> Value:
        return bias

    def add(self, total: Value, x: Value, w: Value) -> Value:
        return x.multiply_add(w, total)

    def finish(self, total: Value, bias: Value, scale: Value) -> Value:
        return total + 0.0  # Only one kernel skips padding, which can change the sign of a zero.


@dataclass(frozen=True)
class Pairs(Arithmetic):
    """Each int32 lane holds two int16, and adds both products."""

    def weights(self, address: Value, count: int) -> Value:
        if self.stored_as == "int16":
            return super().weights(address, count)
        return address.load(I8.times(2 * count)).convert("sext", I16).bits_as(I32.times(count))

    def start(self, bias: Value) -> Value:
        return bias.function.constant(I32.times(bias.type.lanes), 0)

    def add(self, total: Value, x: Value, w: Value) -> Value:
        f, lanes = total.function, total.type.lanes
        if lanes == 16 and f.target.has("avx512vnni"):
            return f.call(total.type, "llvm.x86.avx512.vpdpwssd.512", total, x, w)
        x, w = (pairs.bits_as(I16.times(2 * lanes)) for pairs in (x, w))
        name, needs = _PMADDWD.get(lanes, ("", ""))
        if name and f.target.architecture == "x86_64" and (not needs or f.target.has(needs)):
            return total + f.call(total.type, name, x, w)  # LLVM joins these where there is VNNI
        for half in range(0, 2 * lanes, 2), range(1, 2 * lanes, 2):  # on NEON, a smlal each
            a, b = (pairs.shuffle(pairs, half).convert("sext", I32) for pairs in (x, w))
            total += a * b
        return total

    def finish(self, total: Value, bias: Value, scale: Value) -> Value:
        return total.convert("sitofp", F32) * scale + bias


_PMADDWD = {
    4: ("llvm.x86.sse2.pmadd.wd", ""),
    8: ("llvm.x86.avx2.pmadd.wd", "avx2"),
    16: ("llvm.x86.avx512.pmaddw.d.512", "avx512bw"),
}


def of(node: Affine) -> Arithmetic:
    if not isinstance(node, IntegerAffine):
        return Arithmetic()
    return Pairs(I32, node.weights.dtype.name, 2 * node.weights.itemsize)
