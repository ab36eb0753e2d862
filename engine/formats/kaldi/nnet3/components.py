"""What each nnet3 component computes, in test mode."""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.custom import is_registered
from voxloom.engine.formats.kaldi import fallback
from voxloom.engine.formats.kaldi.record import MAX_OFFSET, Record, split
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import ZERO, Array
from voxloom.engine.layers.activations import relu, sigmoid, tanh
from voxloom.engine.layers.linear import matmul
from voxloom.engine.layers.norms import log_softmax, softmax

COMPOSITE = "CompositeComponent"
Function = Callable[[Tensor], Tensor]


class Component(NamedTuple):
    """A component's sizes and function. `apply` takes the input at each of `offsets`, joined."""

    inputs: int
    outputs: int
    apply: Function
    offsets: Sequence[int] = (0,)
    optional: Collection[int] = ()  # offsets that are zero where Kaldi cannot compute them


def component_of(record: Record, name: str) -> Component:
    if record.kind == COMPOSITE:
        return _composite([component_of(part, name) for (part,) in record.parts])
    if record.kind in _COMPONENTS:
        return _COMPONENTS[record.kind](record)
    tags = ["<Dim>"] * 2 if "<Dim>" in record.fields else ["<InputDim>", "<OutputDim>"]
    inputs, outputs = map(record.size, tags)
    return Component(inputs, outputs, lambda x: fallback.call(record, name, x, outputs))


def is_known(kind: str) -> bool:
    return kind in _COMPONENTS or kind == COMPOSITE or is_registered(kind)


def unknown_kinds(record: Record) -> list[str]:
    inner = [part for (part,) in record.parts] if record.kind == COMPOSITE else [record]
    return [part.kind for part in inner if not is_known(part.kind)]


def _composite(inner: list[Component]) -> Component:
    if not inner or any(tuple(each.offsets) != (0,) for each in inner):
        raise ModelError("it must hold components that read one frame each")
    if any(first.outputs != second.inputs for first, second in pairwise(inner)):
        raise ModelError("the sizes of the components inside it do not match")

    def apply(x: Tensor) -> Tensor:
        for each in inner:
            x = each.apply(x).reshape(-1)
        return x

    return Component(inner[0].inputs, inner[-1].outputs, apply)


def _same_size(record: Record, apply: Function) -> Component:
    return Component(record.size("<Dim>"), record.size("<Dim>"), apply)


def _scaled(record: Record, scale: float) -> Component:
    return _same_size(record, lambda x: x if scale == 1 else x * scale)


def _dense(weights: Array, bias: Array | None) -> Component:
    return Component(weights.shape[1], len(weights), lambda x: x.builder.affine(x, weights, bias))


def _affine(record: Record) -> Component:
    weights = record.matrix("<LinearParams>")
    unbiased = record.kind == "TdnnComponent" and not record.arrays[-1].size
    return _dense(weights, None if unbiased else record.vector("<BiasParams>", len(weights)))


def _tdnn(record: Record) -> Component:
    offsets, dense = record.offsets("<TimeOffsets>").tolist(), _affine(record)
    return dense._replace(inputs=split(dense.inputs, len(offsets)), offsets=offsets)


def _block_affine(record: Record) -> Component:
    blocks, flat = record.size("<NumBlocks>"), record.matrix("<LinearParams>")
    weights = flat.reshape(blocks, split(len(flat), blocks), -1)
    bias = record.vector("<BiasParams>", len(flat)).reshape(blocks, -1)

    def apply(x: Tensor) -> Tensor:
        return x.builder.affine(x.reshape(blocks, -1), weights, bias)

    return Component(blocks * flat.shape[1], len(flat), apply)


def _repeated_affine(record: Record) -> Component:
    n, one = record.size("<NumRepeats>"), _affine(record)
    return Component(n * one.inputs, n * one.outputs, lambda x: one.apply(x.reshape(n, -1)))


def _diagonal(record: Record, scales: Array | None, offsets: Array | None) -> Component:
    """Scale and shift each value. Vectors shorter than the input are repeated."""
    block = next(vector.size for vector in (scales, offsets) if vector is not None)
    size = record.size("<Dim>", block)
    blocks = split(size, block)

    def apply(x: Tensor) -> Tensor:
        x = x.reshape(blocks, block)
        x = x if scales is None else x * scales
        return x if offsets is None else x + offsets

    return Component(size, size, apply)


def _scale_and_offset(record: Record) -> Component:
    scales = record.vector("<Scales>")
    scales = np.where(scales < 0, np.minimum(scales, -1e-4), np.maximum(scales, 1e-4))
    return _diagonal(record, scales, record.vector("<Offsets>", scales.size))


def _batch_norm(record: Record) -> Component:
    if not record.real("<Count>"):
        raise ModelError("it has no statistics: it has never seen data")
    block, epsilon = record.size("<BlockDim>"), record.real("<Epsilon>")
    if epsilon <= 0:
        raise ModelError("its <Epsilon> is not positive")
    variance = np.maximum(record.vector("<StatsVar>", block).astype(np.float64), 0)
    scales = record.real("<TargetRms>") / np.sqrt(variance + epsilon)
    return _diagonal(record, scales, -record.vector("<StatsMean>", block) * scales)


def _normalize(record: Record) -> Component:
    size = record.size("<Dim>" if "<Dim>" in record.fields else "<InputDim>")
    block, rms = record.size("<BlockDim>", size), record.real("<TargetRms>", 1)
    blocks, logged = split(size, block), record.flag("<AddLogStddev>")
    if rms < 1e-10:
        raise ModelError("its <TargetRms> is not positive")

    def apply(x: Tensor) -> Tensor:
        b, x = x.builder, x.reshape(blocks, block)
        power = b.reduce("add", x * x, keepdims=True) * (1 / (block * rms**2))
        root = b.map("sqrt", b.map("max", 2.0**-66, power))
        y = x * (1 / root)
        return b.concat([y, b.map("log", root * rms)], axis=1) if logged else y

    return Component(size, size + blocks * logged, apply)


def _folded(record: Record, apply: Callable[[Tensor, int], Tensor]) -> Component:
    """A component that combines several inputs into each output."""
    inputs, outputs = record.size("<InputDim>"), record.size("<OutputDim>")
    split(inputs, outputs)
    return Component(inputs, outputs, lambda x: apply(x, outputs))


def _product(x: Tensor, outputs: int) -> Tensor:
    return reduce(operator.mul, _pieces(x, [outputs] * (x.size // outputs)))


def _two_norm(x: Tensor, outputs: int) -> Tensor:
    return x.builder.map("sqrt", x.builder.reduce("add", (x * x).reshape(outputs, -1)))


def _sum_block(record: Record) -> Component:
    scale = record.real("<Scale>")
    return _folded(record, lambda x, n: x.builder.reduce("add", x.reshape(-1, n), 0) * scale)


def _sum_group(record: Record) -> Component:
    sizes = record.integers("<Sizes>")
    if sizes.min() < 1:
        raise ModelError("its <Sizes> must be positive")
    limits.check_size((sizes.size, sizes.max()))

    def apply(x: Tensor) -> Tensor:
        groups = np.full((sizes.size, sizes.max()), ZERO)
        groups[np.arange(sizes.max()) < sizes[:, None]] = x.cells
        return x.builder.reduce("add", Tensor(x.builder, groups))

    return Component(int(sizes.sum()), sizes.size, apply)


def _permute(record: Record) -> Component:
    columns = record.integers("<ColumnMap>")
    if not np.array_equal(np.sort(columns), np.arange(columns.size)):
        raise ModelError("its <ColumnMap> is not a permutation")
    return Component(columns.size, columns.size, lambda x: x[columns])


def _constant(values: Array, inputs: int = 0) -> Component:
    offsets = (0,) if inputs else ()
    return Component(inputs, values.size, lambda x: x.builder.tensor(values), offsets)


def _dropout_mask(record: Record) -> Component:
    mean = 1 if record.flag("<Continuous>") else 1 - record.real("<DropoutProportion>")
    return _constant(np.full(record.size("<OutputDim>"), mean))


def _lstm(record: Record) -> Component:
    """It takes four gates, the last cell state and any dropout masks, and gives cell and output."""
    peep_i, peep_f, peep_o = record.matrix("<Params>", rows=3)
    cells, masked = peep_i.size, record.flag("<UseDropout>")

    def apply(x: Tensor) -> Tensor:
        i, f, g, o, old = _pieces(x, [cells] * 5)

        def gate(value: Tensor, number: int) -> Tensor:
            return sigmoid(value) * x[5 * cells + number] if masked else sigmoid(value)

        c = gate(f + old * peep_f, 1) * old + gate(i + old * peep_i, 0) * tanh(g)
        return x.builder.concat([c, gate(o + c * peep_o, 2) * tanh(c)])

    return Component(5 * cells + 3 * masked, 2 * cells, apply)


def _gru(record: Record) -> Component:
    cells, recurrent = record.size("<CellDim>"), record.size("<RecurrentDim>")
    weights = record.matrix("<w_h>", cells, recurrent)
    sizes = [cells, recurrent, cells, cells] + [recurrent] * (recurrent != cells)

    def apply(x: Tensor) -> Tensor:
        z, r, part, *old = _pieces(x, sizes)  # the cell state, then any projection of it
        return _gru_state(z, part + x.builder.affine(r * old[-1], weights), old[0])

    return Component(sum(sizes), 2 * cells, apply)


def _output_gru(record: Record) -> Component:
    cells = record.size("<CellDim>")
    weights = record.vector("<w_h>", cells)

    def apply(x: Tensor) -> Tensor:
        z, part, old = _pieces(x, [cells] * 3)
        return _gru_state(z, part + old * weights, old)

    return Component(3 * cells, 2 * cells, apply)


def _gru_state(z: Tensor, candidate: Tensor, old: Tensor) -> Tensor:
    h = tanh(candidate)
    return z.builder.concat([h, h - z * h + z * old])


def _convolution(record: Record) -> Component:
    """Convolve over time and height. A frame is laid out `(height, filters)`."""
    filters, height = record.size("<NumFiltersIn>"), record.size("<HeightIn>")
    positions, step = record.size("<HeightOut>"), record.size("<HeightSubsampleOut>")
    taps = record.offsets("<Offsets>")
    times, rises = taps.reshape(split(taps.size, 2), 2).T
    offsets, frames = np.unique(times, return_inverse=True)
    weights = record.matrix("<LinearParams>", record.size("<NumFiltersOut>"), times.size * filters)
    bias = record.vector("<BiasParams>", len(weights))
    limits.check_size((positions, weights.shape[1]))

    def apply(x: Tensor) -> Tensor:
        heights = np.arange(positions)[:, None] * step + rises
        padded = x.reshape(-1, height, filters).move(np.pad, [(0, 0), (0, 1), (0, 0)])
        patches = padded[frames, np.where((heights >= 0) & (heights < height), heights, height)]
        return x.builder.affine(patches.reshape(positions, -1), weights, bias)

    optional = {*offsets.tolist()} - {*record.offsets("<RequiredTimeOffsets>").tolist()}
    return Component(height * filters, positions * len(weights), apply, offsets.tolist(), optional)


def _attention(record: Record) -> Component:
    """Each head's input is a key, a value, a query, and a bias for each frame of the window."""
    heads, keys, values = (record.size(tag) for tag in ("<NumHeads>", "<KeyDim>", "<ValueDim>"))
    stride, scale = record.size("<TimeStride>"), record.real("<KeyScale>")
    left, right, left_needed, right_needed = (
        record.size(f"<Num{side}Inputs{need}>", least=0)
        for need in ("", "Required")
        for side in ("Left", "Right")
    )
    if max(left, right) * stride > MAX_OFFSET:
        raise ModelError(f"it reads further than {MAX_OFFSET:,} frames")
    offsets = range(-left * stride, right * stride + 1, stride)
    sizes, shown = [keys, values, keys, len(offsets)], record.flag("<OutputContext>")

    def apply(x: Tensor) -> Tensor:
        b = x.builder
        key, value, query, bias = _pieces(x.reshape(len(offsets), heads, -1), sizes)
        match = matmul(b, query[left, :, None], key.transpose(1, 2, 0))[:, 0]
        shares = softmax(match * scale + bias[left])
        mixed = matmul(b, shares[:, None], value.transpose(1, 0, 2))[:, 0]
        return b.concat([mixed, shares], axis=1) if shown else mixed

    optional = [n for n in offsets if not -left_needed * stride <= n <= right_needed * stride]
    outputs = heads * (values + len(offsets) * shown)
    return Component(heads * sum(sizes), outputs, apply, offsets, optional)


def _pieces(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [x[..., end - n : end] for n, end in zip(sizes, np.cumsum(sizes), strict=True)]


_KINDS: dict[str, Callable[[Record], Component]] = {
    "Affine": _affine,
    "NaturalGradientAffine": _affine,
    "FixedAffine": _affine,
    "Linear": lambda r: _dense(r.matrix("<Params>"), None),
    "Tdnn": _tdnn,
    "BlockAffine": _block_affine,
    "RepeatedAffine": _repeated_affine,
    "NaturalGradientRepeatedAffine": _repeated_affine,
    "TimeHeightConvolution": _convolution,
    "RestrictedAttention": _attention,
    "LstmNonlinearity": _lstm,
    "GruNonlinearity": _gru,
    "OutputGruNonlinearity": _output_gru,
    "RectifiedLinear": lambda r: _same_size(r, relu),
    "Sigmoid": lambda r: _same_size(r, sigmoid),
    "Tanh": lambda r: _same_size(r, tanh),
    "Softmax": lambda r: _same_size(r, softmax),
    "LogSoftmax": lambda r: _same_size(r, log_softmax),
    "BatchNorm": _batch_norm,
    "Normalize": _normalize,
    "PerElementScale": lambda r: _diagonal(r, r.vector("<Params>"), None),
    "NaturalGradientPerElementScale": lambda r: _diagonal(r, r.vector("<Params>"), None),
    "PerElementOffset": lambda r: _diagonal(r, None, r.vector("<Offsets>")),
    "FixedScale": lambda r: _diagonal(r, r.vector("<Scales>"), None),
    "FixedBias": lambda r: _diagonal(r, None, r.vector("<Bias>")),
    "ScaleAndOffset": _scale_and_offset,
    "ElementwiseProduct": lambda r: _folded(r, _product),
    "Pnorm": lambda r: _folded(r, _two_norm),
    "SumBlock": _sum_block,
    "SumGroup": _sum_group,
    "Permute": _permute,
    "Constant": lambda r: _constant(r.vector("<Output>")),
    "ConstantFunction": lambda r: _constant(r.vector("<Output>"), r.size("<InputDim>")),
    "Dropout": lambda r: _scaled(r, 1 - r.real("<DropoutProportion>")),
    "DropoutMask": _dropout_mask,
    "BackpropTruncation": lambda r: _scaled(r, r.real("<Scale>", 1)),
    **dict.fromkeys(
        ["NoOp", "ClipGradient", "GeneralDropout", "SpecAugmentTimeMask"], lambda r: _scaled(r, 1)
    ),
}
_COMPONENTS = {f"{kind}Component": make for kind, make in _KINDS.items()}
