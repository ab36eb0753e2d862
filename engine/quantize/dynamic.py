"""int8x8 with no data: affines whose inputs find their own scales, row by row, as they run."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array, Cells
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.graph.limits import MAX_BYTE_TAPS
from voxloom.engine.graph.nodes import Affine, DynamicAffine, Graph, Node
from voxloom.engine.passes import simplify
from voxloom.engine.passes.rewrite import rewrite
from voxloom.engine.precisions import BYTES, LayerReport, Quantization
from voxloom.engine.quantize.choice import check_overrides, override
from voxloom.engine.quantize.structure import Structure

_LEVELS = np.arange(1, 256, dtype=FLOAT)  # that a row's largest weight can lie from zero
_MOST_NOISE = 0.012  # of the weights' RMS. Rounding normally distributed ones gives about 0.008.
_SLACK = 1e-3  # of a step. float32 errs by a tenth of this, and a wrong step by 1/255 or more.


class Weights(NamedTuple):
    """The real weights are `(integers + offsets) * scales`. The last two have one for each row."""

    integers: Array
    scales: Array
    offsets: Array


def as_stored(graph: Graph, layers: Collection[str]) -> tuple[Graph, Quantization | None]:
    """Give these layers, which a file runs in 8 bits, the integers that their weights came from."""
    if not layers:
        return graph, None
    structure = Structure(graph)

    def float_reason(number: int) -> str:
        stored = graph.nodes[number].layer in layers
        return structure.float_reason(number, only_bytes=True) if stored else "as in the file"

    narrow, report = _narrowed(graph, float_reason, _recovered)
    return (narrow, report) if is_dynamic(narrow) else (graph, None)


def rounded(graph: Graph, overrides: Mapping[str, str]) -> tuple[Graph, Quantization]:
    """Round the weights of every layer that is safe without data to judge by."""
    graph = simplify(in_float(graph, lambda node: override(overrides, node) == FLOAT))
    check_overrides(graph, overrides)
    structure = Structure(graph)

    def float_reason(number: int) -> str:
        node = graph.nodes[number]
        assert isinstance(node, Affine)
        if asked := override(overrides, node):
            return "asked for" if asked == FLOAT else ""
        if reason := structure.float_reason(number, only_bytes=True):
            return reason
        return "its weights have outliers" if _has_outliers(node.weights) else ""

    return _narrowed(graph, float_reason, _rounded)


def in_float(graph: Graph, chosen: Callable[[Node], bool] = lambda _: True) -> Graph:
    """Give each chosen dynamic affine the float weights that its own stand for."""
    real: dict[object, Array] = {}  # so that shared weights stay shared

    def widened(node: Node) -> Node:
        if not (isinstance(node, DynamicAffine) and chosen(node)):
            return node
        if (key := (node.weights_id, node.scales.tobytes())) not in real:
            real[key] = node.weights * node.scales[..., None]
        return Affine(layer=node.layer, inputs=node.inputs, weights=real[key], bias=node.bias)

    return replace(graph, nodes=tuple(map(widened, graph.nodes)))


def is_dynamic(graph: Graph) -> bool:
    return any(isinstance(node, DynamicAffine) for node in graph.nodes)


def _narrowed(
    graph: Graph, float_reason: Callable[[int], str], convert: Callable[[Array], Weights | None]
) -> tuple[Graph, Quantization]:
    layers: dict[str, LayerReport] = {}
    converted: dict[object, Weights | None] = {}  # so that shared weights stay shared

    def visit(b: Builder, number: int, node: Node) -> Cells:
        if isinstance(node, DynamicAffine):
            layers[node.layer] = LayerReport(BYTES)
        elif isinstance(node, Affine):
            reason = "too long" if node.weights.shape[2] > MAX_BYTE_TAPS else float_reason(number)
            if not reason and node.weights_id not in converted:
                converted[node.weights_id] = convert(node.weights)
            if not reason and (weights := converted[node.weights_id]):
                layers[node.layer] = LayerReport(BYTES)
                with b.layer(node.layer):
                    return _build(b, node, weights).cells.ravel()
            reason = reason or "its weights do not fit 8 bits"
            layers.setdefault(node.layer, LayerReport(FLOAT, reason=reason))
        return b.add(node)

    return rewrite(graph, visit), Quantization(BYTES, {}, layers)


def _build(b: Builder, node: Affine, weights: Weights) -> Tensor:
    integers, scales, offsets = weights
    bias = np.pad(node.bias, ((0, 0), (0, scales.shape[1] - node.shape[2])))
    made = DynamicAffine(
        layer=node.layer, inputs=node.inputs, weights=integers, scales=scales, bias=bias
    )
    y = Tensor(b, b.add(made).reshape(made.shape))
    if not offsets.any():
        return y
    return y[..., :-1] + y[..., -1:] * (offsets * scales[:, :-1])[:, None]


def _rounded(weights: Array) -> Weights:
    scales = np.maximum(np.abs(weights).max(axis=2) / 127, np.finfo(FLOAT).tiny)
    integers = np.rint(weights / scales[..., None]).astype(np.int8, order="C")
    return Weights(integers, scales, np.zeros_like(scales))


def _has_outliers(weights: Array) -> bool:
    """Whether a few large weights make the steps too coarse for the rest.

    Rounding errs evenly over a step, so its mean square is a twelfth of the step's.
    """
    steps = np.abs(weights).max(axis=2) / 127
    noise = np.square(steps, dtype=float) * np.count_nonzero(weights, axis=2) / 12
    return bool(noise.sum() > _MOST_NOISE**2 * np.square(weights, dtype=float).sum())


def _recovered(weights: Array) -> Weights | None:
    """Find each row's step from its values alone, whatever the importer has done to the file's."""
    rows = np.ascontiguousarray(weights).reshape(-1, weights.shape[2])
    low, high = rows.min(axis=1), rows.max(axis=1)
    peaks = np.where((low == 0) & (high == 0), 1, np.maximum(-low, high))
    shares, levels = rows / peaks[:, None], np.ones(len(rows), FLOAT)
    # A few taps settle nearly every row, which spares passes over all of them.
    if not (_refine(levels, shares[:, :16]) and _refine(levels, shares)):
        return None
    low, high = (np.rint(end / peaks * levels) for end in (low, high))
    if (high - low).max() > 255:
        return None
    offsets = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
    integers = (np.rint(shares * levels[:, None]) - offsets[:, None]).astype(np.int8)
    integers = integers.reshape(weights.shape)
    scales, offsets = (x.reshape(weights.shape[:2]) for x in (peaks / levels, offsets))
    if offsets.any():  # One more output adds up the inputs, by which the offsets are multiplied.
        integers = np.pad(integers, ((0, 0), (0, 1), (0, 0)), constant_values=1)
        scales = np.pad(scales, ((0, 0), (0, 1)), constant_values=1)
    return Weights(integers, scales, offsets)


def _refine(levels: Array, shares: Array) -> bool:
    """Raise each row's level to the least multiple that makes its shares whole, if there is one."""
    rows = np.arange(len(shares))
    while len(rows):
        misses = _from_whole(shares[rows] * levels[rows, None])
        taps, wrong = misses.argmax(axis=1), misses.max(axis=1) > _SLACK
        rows, taps = rows[wrong], taps[wrong]
        tried = levels[rows, None] * _LEVELS
        fits = (_from_whole(shares[rows, taps, None] * tried) <= _SLACK) & (tried <= _LEVELS[-1])
        if not fits.any(axis=1).all():
            return False
        levels[rows] *= _LEVELS[fits.argmax(axis=1)]
    return True


def _from_whole(values: Array) -> Array:
    return np.asarray(np.abs(values - np.rint(values)))
