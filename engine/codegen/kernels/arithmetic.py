"""The affine kernels do three kinds of sum: of floats, of int16 pairs, and of int8 quads."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from voxloom.engine.codegen.ir import F32, I8, I16, I32, Type, Value, Variable
from voxloom.engine.codegen.target import Target
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import SHORT_SUM_CAP, Affine, IntegerAffine, short_sums

Constants = Callable[[int], Value]  # loads one of the `constants` of the outputs in hand
_TOP_BITS = 0x80808080 - (1 << 32)  # Flipping these adds 128 to each byte of an int32.
_PMADDWD = {  # by lanes: the intrinsic, and the feature that it needs
    4: ("llvm.x86.sse2.pmadd.wd", ""),
    8: ("llvm.x86.avx2.pmadd.wd", "avx2"),
    16: ("llvm.x86.avx512.pmaddw.d.512", "avx512bw"),
}
_PMADDUBSW = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


@dataclass(frozen=True)
class Arithmetic:
    """This class sums floats, and its subclasses sum integers."""

    input: Type = F32
    stored_as: str = "float32"  # the type of the weights
    weight_size: int = 4  # bytes for one output and one tap
    skips_padding: bool = True
    together: int = 1  # cells that `add_cells` takes
    held: int = 1  # registers that it needs for each vector of inputs

    def constants(self, node: Affine) -> list[Array]:
        return [node.bias, node.scales] if isinstance(node, IntegerAffine) else [node.bias]

    def weights(self, address: Value, count: int) -> Value:
        return address.load(self.input.times(count))

    def start(self, constant: Constants) -> Value:
        return constant(0)

    def add(self, total: Value, x: Value, w: Value) -> Value:
        return x.multiply_add(w, total)

    def add_cells(self, total: Value, xs: Sequence[Value], ws: Sequence[Value]) -> Value:
        return self.add(total, *xs, *ws)

    def accumulate(self, sums: list[Variable], x: Value, weights: Iterable[Value]) -> None:
        for total, w in zip(sums, weights, strict=True):
            total.value = self.add(total.value, x, w)

    def finish(self, total: Value, constant: Constants) -> Value:
        return total + 0.0  # Only one kernel skips padding, which can change the sign of a zero.


@dataclass(frozen=True)
class Pairs(Arithmetic):
    """Each int32 lane holds two int16, and adds both products."""

    def weights(self, address: Value, count: int) -> Value:
        if self.weight_size == 4:
            return super().weights(address, count)
        return address.load(I8.times(2 * count)).convert("sext", I16).bits_as(I32.times(count))

    def start(self, constant: Constants) -> Value:
        bias = constant(0)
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

    def finish(self, total: Value, constant: Constants) -> Value:
        return total.convert("sitofp", F32) * constant(1) + constant(0)


@dataclass(frozen=True)
class Quads(Pairs):
    """Each int32 lane holds four int8.

    VNNI takes its inputs unsigned. So each has 128 added, padding too, and the sum starts lower.
    """

    def constants(self, node: Affine) -> list[Array]:
        return [*super().constants(node), -128 * node.weights.sum(axis=2, dtype=int)]

    def start(self, constant: Constants) -> Value:
        lower = constant(2).convert("fptosi", I32)
        return lower if has_vpdpbusd(lower.function.target, lower.type.lanes) else lower.like(0)

    def add(self, total: Value, x: Value, w: Value) -> Value:
        target, lanes = total.function.target, total.type.lanes
        if multiplies_bytes(target, lanes):
            return add_bytes(total, x ^ _TOP_BITS if has_vpdpbusd(target, lanes) else x, w)
        for shift in 8, 0:  # the even bytes as int16, and then the odd ones
            a, b = (quads.bits_as(I16.times(2 * lanes)) << shift >> 8 for quads in (x, w))
            total = super().add(total, a.bits_as(total.type), b.bits_as(total.type))
        return total


@dataclass(frozen=True)
class SignedQuads(Quads):
    """Without VNNI, `pmaddubsw` adds two products of bytes, and saturates at 16 bits.

    They fit if an input gives its sign to the weight, which must therefore not be -128.
    """

    def add(self, total: Value, x: Value, w: Value) -> Value:
        if total.type.lanes != 8:
            return super().add(total, x, w)
        x, w = (quads.bits_as(I8.times(32)) for quads in (x, w))
        signed = total.function.call(x.type, "llvm.x86.avx2.psign.b", w, x)
        return _add_short_sums(total, [(x < 0).select(0 - x, x)], [signed])


@dataclass(frozen=True)
class NarrowQuads(Quads):
    """These weights are so small that `pmaddubsw` of two cells adds up within 16 bits."""

    def start(self, constant: Constants) -> Value:
        lower = constant(2).convert("fptosi", I32)
        return lower if lower.type.lanes in _PMADDUBSW else lower.like(0)

    def add(self, total: Value, x: Value, w: Value) -> Value:
        if total.type.lanes not in _PMADDUBSW:
            return super().add(total, x, w)
        return self.add_cells(total, [x], [w])

    def add_cells(self, total: Value, xs: Sequence[Value], ws: Sequence[Value]) -> Value:
        return _add_short_sums(total, [x ^ _TOP_BITS for x in xs], ws)


def _add_short_sums(total: Value, xs: Sequence[Value], ws: Sequence[Value]) -> Value:
    """Add the products of unsigned and signed bytes in 16 bits, and only then widen them."""
    f, lanes = total.function, total.type.lanes
    factors = (
        [each.bits_as(I8.times(4 * lanes)) for each in xw] for xw in zip(xs, ws, strict=True)
    )
    first, *others = (f.call(I16.times(2 * lanes), _PMADDUBSW[lanes], *xw) for xw in factors)
    return BYTE_PAIRS.add(total, sum(others, first), first.like(1))


def has_vpdpbusd(target: Target, lanes: int) -> bool:
    return lanes >= 4 and any(map(target.has, ("avx512vnni", "avxvnni")))


def multiplies_bytes(target: Target, lanes: int) -> bool:
    return has_vpdpbusd(target, lanes) or (lanes == 4 and target.has("dotprod"))


def add_bytes(total: Value, x: Value, w: Value) -> Value:
    """Add four products to each lane. The bytes of x are unsigned on x86, and signed on Arm."""
    f, lanes = total.function, total.type.lanes
    if has_vpdpbusd(f.target, lanes):
        return f.call(total.type, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total, x, w)
    x, w = (quads.bits_as(I8.times(16)) for quads in (x, w))
    return f.call(total.type, "llvm.aarch64.neon.sdot.v4i32.v16i8", total, x, w)


FLOATS, BYTE_PAIRS = Arithmetic(), Pairs(I32, "int8", 2)
QUADS = Quads(I32, "int8", skips_padding=False)


def of(node: Affine, target: Target) -> Arithmetic:
    """Give the quickest arithmetic that is exact for a node's weights."""
    if not isinstance(node, IntegerAffine):
        return FLOATS
    weights = node.weights
    if node.per_cell == 2:
        return Pairs(I32, weights.dtype.name, 2 * weights.itemsize)
    if target.has("avx512bw" if target.width == 16 else "avx2") and not has_vpdpbusd(target, 8):
        if weights.shape[2] % 8 == 0 and short_sums(weights).max() <= SHORT_SUM_CAP:
            return NarrowQuads(I32, "int8", skips_padding=False, together=2, held=3)
        if target.width == 8 and weights.min() > -128:
            return SignedQuads(I32, "int8", held=3)
    return QUADS
