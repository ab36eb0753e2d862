"""Choosing each layer's precision and scales, and rewriting the graph to match.

Affines become integer, and tanh and sigmoid become tables. Every result is brought back to real
units before anything else reads it, so sums, products, concatenations and memory loops need no
agreement on scales, and a cell that accumulates for hours cannot saturate.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import piecewise
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import ZERO, Array, Cells, cells_of, node_of, sources
from voxloom.engine.graph.formula import FLOAT, INT16_MAX
from voxloom.engine.graph.nodes import DRAINED, SATURATIONS, Affine, Graph, Input, Map, Memory, Node
from voxloom.engine.passes import simplify
from voxloom.engine.passes.rewrite import readers, rewrite
from voxloom.engine.quantize import blocks, calibration, flush
from voxloom.engine.quantize.report import PRECISIONS, Layer, Quantization
from voxloom.engine.runtime.runnable import Runnable

# The relative error that nine frames in ten must stay within, or the layer is made wider.
_TOLERANCE = {blocks.BYTES: 0.015, "int8": 0.015, "int16": 0.004}
_HEADROOM = 2  # over the calibrated peak, before the scale is rounded down to a power of two
_FEWEST_TAPS, _FEWEST_OUTPUTS = 32, 8  # below which converting costs more than it saves


def quantize(
    model: Runnable,
    precision: str,
    data: Iterable[Mapping[str, ArrayLike]] | None,
    input_scales: Mapping[str, float],
    overrides: Mapping[str, str],
    table: bytes,
) -> tuple[Graph, Quantization]:
    graph = simplify(model.graph)
    _check_request(model, graph, precision, input_scales, overrides)
    if data is None:
        utterances, stated = calibration.imagined(model, input_scales), model.ranges
    else:
        utterances, stated = calibration.checked(model, data), {}
    chooser = _Chooser(graph, precision, overrides, utterances, input_scales, stated)
    layers: dict[str, Layer] = {}
    totals: dict[str, Tensor] = {}
    lags = flush.lags(graph)

    @functools.cache
    def drained(b: Builder) -> Tensor:  # a count may need it before its own turn
        return b.memory(DRAINED, np.zeros(()))

    def visit(b: Builder, number: int, node: Node) -> Cells:
        if isinstance(node, Memory) and node.name == DRAINED:
            return drained(b).cells
        with b.layer(node.layer):
            if isinstance(node, Affine):
                parts, layer = chooser.choose(number)
                before = layers.setdefault(node.layer, layer)
                layers[node.layer] = max(layer, before, key=_severity)
                if layer.precision == blocks.BYTES:
                    return blocks.build_bytes(b, node, parts)
                if parts:
                    cells, saturated = blocks.build(b, node, parts)
                    with b.layer(name := SATURATIONS + node.layer):
                        if number in lags:
                            idle = drained(b) > lags[number] if lags[number] else drained(b)
                            saturated = b.where(idle, 0, saturated)
                        so_far = totals[name] if name in totals else b.memory(name, np.zeros(()))
                        totals[name] = so_far + saturated
                        b.write(name, totals[name])
                    return cells
            elif _is_activation(node) and _override(overrides, node) != FLOAT:
                layers.setdefault(
                    node.layer, Layer("int16", 1.0, float(piecewise.ONE), reason="a table")
                )
                x = Tensor(b, node.inputs[0])
                if _operator(node) == "tanh":
                    y = b.map("piecewise", x, table=table)
                else:
                    y = b.map("piecewise", x * 0.5, table=table) * 0.5 + 0.5
                return y.cells
            return b.add(node)

    return rewrite(graph, visit), Quantization(precision, chooser.input_scales, layers)


class _Chooser:
    def __init__(
        self,
        graph: Graph,
        precision: str,
        overrides: Mapping[str, str],
        utterances: list[calibration.Utterance],
        input_scales: Mapping[str, float],
        stated: Mapping[str, tuple[Array, Array]],
    ) -> None:
        self._graph, self._precision, self._overrides = graph, precision, overrides
        self._stated, self._readers = stated, readers(graph)
        self._blocks: dict[object, list[blocks.Block]] = {}  # so that shared weights stay shared
        numbered = list(enumerate(graph.nodes))
        inputs = {n.name: cells_of(i, n.size) for i, n in numbered if isinstance(n, Input)}
        affines = [
            n.inputs[0] for i, n in numbered if isinstance(n, Affine) and not self._spared(i)
        ]
        self._observed = calibration.Observed(graph, [*inputs.values(), *affines], utterances)
        self.input_scales = {
            name: float(input_scales.get(name) or _scale(self._peak(cells)))
            for name, cells in inputs.items()
        }

    def choose(self, number: int) -> tuple[list[blocks.Block], Layer]:
        """An affine's integer blocks (none, if it stays in float), and the reasons."""
        node = self._graph.nodes[number]
        assert isinstance(node, Affine)
        if reason := self._spared(number):
            return [], Layer(FLOAT, reason=reason)
        x, forced = node.inputs[0], _override(self._overrides, node)
        scales = self._tap_scales(x)
        layer = Layer(FLOAT, self._peak(x), reason="asked for" if forced else "")
        for precision in [forced] if forced else PRECISIONS[PRECISIONS.index(self._precision) : -1]:
            key = node.weights_id, scales.tobytes(), precision
            if key not in self._blocks:
                self._blocks[key] = blocks.split(node.weights, scales, precision)
            parts = self._blocks[key]
            samples = self._observed.samples(x, most=1 << 20)
            errors = np.concatenate([blocks.errors(node, parts, frames) for frames in samples])
            error = float(f"{np.quantile(errors, 0.9):.3g}")
            if forced or error <= _TOLERANCE[precision]:
                scale = 0.0 if precision == blocks.BYTES else float(scales.min())
                return parts, replace(layer, precision=precision, scale=scale, error=error)
            layer = replace(layer, reason=f"{precision} has an error of {error:.2%}")
        return [], layer

    def _spared(self, number: int) -> str:
        """Why an affine stays in float whatever the data, if it does."""
        nodes = self._graph.nodes
        node = nodes[number]
        assert isinstance(node, Affine)
        if forced := _override(self._overrides, node):
            return "asked for" if forced == FLOAT else ""
        if any(
            _operator(nodes[source]) in ("sqrt", "square") for source in sources(node.inputs[0])
        ):
            return "takes a spectrum"
        after = {
            _operator(nodes[reader]) for reader in self._readers[number] if reader < len(nodes)
        }
        if after & {"square", "log"}:
            return "feeds a spectrum or a logarithm"
        _, outputs, taps = node.weights.shape
        return "too small to gain" if taps < _FEWEST_TAPS or outputs < _FEWEST_OUTPUTS else ""

    def _tap_scales(self, x: Cells) -> Array:
        """Each tap gets the scale of the largest value that is read from the same node."""
        scales = np.full(x.shape, np.inf)
        for source in sources(x[x != ZERO]):
            own, node = node_of(x) == source, self._graph.nodes[source]
            if isinstance(node, Input):
                scales[own] = self.input_scales[node.name]
            else:
                scales[own] = _scale(self._peak(x[own]))
        by_tap = scales.min(axis=(0, 1))
        return np.asarray(np.where(np.isinf(by_tap), by_tap.min(), by_tap))

    def _peak(self, cells: Cells) -> float:
        layers = {self._graph.nodes[source].layer for source in sources(cells)}
        stated = [np.abs(x).max() for name in layers for x in self._stated.get(name, ())]
        return float(max([self._observed.peaks(cells).max(), *stated]))


def _severity(layer: Layer) -> tuple[bool, float]:
    """A layer of several affines is reported as the integer one with the largest error."""
    return layer.precision != FLOAT, layer.error


def _scale(peak: float) -> float:
    """A power of two, so that scaling is exact. A value that was always 0 is taken to be 1."""
    exponent = math.floor(math.log2(INT16_MAX / _HEADROOM / (peak or 1)))
    return 2.0 ** min(max(exponent, -60), 60)


def _operator(node: Node) -> str:
    """What a node of one operation does."""
    if not isinstance(node, Map):
        return ""
    op, same = node.formula[-1].op, len(node.inputs) == 2 and np.array_equal(*node.inputs)
    return "square" if op == "mul" and same else op


def _is_activation(node: Node) -> bool:
    return (
        isinstance(node, Map) and len(node.formula) == 2 and _operator(node) in ("tanh", "sigmoid")
    )


def _override(overrides: Mapping[str, str], node: Node) -> str | None:
    """The last match wins."""
    found = [to for name, to in overrides.items() if matches(node.layer, name)]
    return found[-1] if found else None


def matches(layer: str, pattern: str) -> bool:
    return layer == pattern or fnmatchcase(layer, pattern)


def _check_request(
    model: Runnable,
    graph: Graph,
    precision: str,
    input_scales: Mapping[str, float],
    overrides: Mapping[str, str],
) -> None:
    if model.quantization:
        raise ModelError(f"the model is already {model.precision}: start from the float one")
    if precision not in _TOLERANCE:
        raise ModelError(f"precision must be 'int16', 'int8' or 'int8x8', not {precision!r}")
    for name, scale in input_scales.items():
        if name not in model.inputs:
            raise ModelError(f"there is no input {name!r}: the model has {list(model.inputs)}")
        if not isinstance(scale, Real) or not 1e-15 <= float(scale) <= 1e15:
            raise ModelError(
                f"the scale of input {name!r} must be a positive number, not {scale!r}"
            )
    changeable = [node for node in graph.nodes if isinstance(node, Affine) or _is_activation(node)]
    for name, to in overrides.items():
        if to not in PRECISIONS:
            raise ModelError(f"layer {name!r} can be {', '.join(PRECISIONS)}, not {to!r}")
        if not any(matches(node.layer, name) for node in changeable):
            raise ModelError(f"no affine or activation is named {name!r}: see `voxloom inspect`")
