"""Rewriting a graph in fixed point.

Affines become integer, and tanh and sigmoid become tables. Every result is brought back to real
units before anything else reads it, so sums, products, concatenations and memory loops need no
agreement on scales, and a cell that accumulates for hours cannot saturate.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import piecewise, timekeeping
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Cells
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.graph.nodes import DRAINED, SATURATIONS, Affine, Graph, Memory, Node
from voxloom.engine.passes import simplify
from voxloom.engine.passes.rewrite import rewrite
from voxloom.engine.passes.winograd import use_winograd
from voxloom.engine.precisions import LayerReport, Quantization
from voxloom.engine.quantize import blocks, calibration
from voxloom.engine.quantize.choice import TOLERANCE, Chooser, check_overrides, override
from voxloom.engine.quantize.structure import Structure, is_activation, operator
from voxloom.engine.runtime.runnable import Runnable

Data = Iterable[Mapping[str, ArrayLike]]
M = TypeVar("M", bound=Runnable)
_TABLE = LayerReport("int16", 1.0, float(piecewise.ONE), reason="a table")


class Quantizer:
    """One network after calibration. It builds the quantised graph anew as layers are widened."""

    def __init__(
        self,
        model: Runnable,
        precision: str,
        data: Data | None,
        copies: Sequence[Data] = (),
        before_logarithm: bool = False,
        *,
        input_scales: Mapping[str, float] | None = None,
        layers: Mapping[str, str] | None = None,
        pwl_segments: int | None = None,
        pwl_max_error: float | None = None,
    ) -> None:
        """`copies` are the data at other levels, and the keywords are `Model.quantize`'s."""
        self._table = piecewise.design(pwl_segments, pwl_max_error)
        self._usual_table = piecewise.design()
        self._wants_tables = pwl_segments is not None or pwl_max_error is not None
        graph = simplify(model.graph)
        # This pass takes only float layers. Those on magnitudes keep 16 bits, enough for its sums.
        magnitudes = Structure(graph, before_logarithm).takes_magnitudes
        self._graph = graph = use_winograd(graph, magnitudes)
        self._precision, self._overrides, scales = precision, layers or {}, input_scales or {}
        _check_request(model, graph, precision, scales, self._overrides)
        if data is None:
            self.utterances, stated = calibration.synthetic(model, scales), model.ranges
        else:
            self.utterances, stated = calibration.checked(model, data), {}
        levels = [self.utterances, *(calibration.checked(model, copy) for copy in copies)]
        self.structure = Structure(graph, before_logarithm)
        self.chooser = Chooser(
            graph, self.structure, precision, self._overrides, levels, scales, stated
        )
        self._lags = timekeeping.flush_lags(graph)

    @property
    def overridden(self) -> bool:
        """Whether pinning the user's choices changes the graph."""
        if self.chooser.precisions(pinned=True) != self.chooser.precisions(pinned=False):
            return True
        return self._table != self._usual_table or self._tables(True) != self._tables(False)

    def build(self, kind: type[M], pinned: bool) -> M:
        """Unless `pinned`, the user's choices are followed only where they are the wider."""
        layers: dict[str, LayerReport] = {}
        totals: dict[str, Tensor] = {}
        tables, table = self._tables(pinned), self._table if pinned else self._usual_table

        @functools.cache
        def drained(b: Builder) -> Tensor:  # a count may need it before its own turn
            return b.memory(DRAINED, np.zeros(()))

        def count(b: Builder, number: int, name: str, saturated: Tensor) -> None:
            if (lag := self._lags.get(number)) is not None:
                saturated = b.where(drained(b) > lag if lag else drained(b), 0, saturated)
            so_far = totals[name] if name in totals else b.memory(name, np.zeros(()))
            totals[name] = so_far + saturated
            b.write(name, totals[name])

        def visit(b: Builder, number: int, node: Node) -> Cells:
            if isinstance(node, Memory) and node.name == DRAINED:
                return drained(b).cells
            with b.layer(node.layer):
                if isinstance(node, Affine):
                    parts, layer = self.chooser.choose(number, pinned)
                    before = layers.setdefault(node.layer, layer)
                    layers[node.layer] = max(layer, before, key=_severity)
                    if parts and parts[0].relative:
                        return blocks.build_relative(b, node, parts)
                    if parts:
                        cells, saturated = blocks.build(b, node, parts)
                        with b.layer(name := SATURATIONS + node.layer):
                            count(b, number, name, saturated)
                        return cells
                elif number in tables:
                    layers.setdefault(node.layer, _TABLE)
                    x = Tensor(b, node.inputs[0])
                    if operator(node) == "tanh":
                        return b.map("piecewise", x, table=table).cells
                    return (b.map("piecewise", x * 0.5, table=table) * 0.5 + 0.5).cells
                return b.add(node)

        graph = rewrite(self._graph, visit)
        report = Quantization(self._precision, self.chooser.input_scales, layers)
        return kind(graph, quantization=report)

    def _tables(self, pinned: bool) -> set[int]:
        """The activations that become tables: those between an integer affine and a later layer.

        A table is slower than float, but gives every CPU the same bits. So it gains nothing once
        a float layer has rounded its input, and at an output it would lose small scores.
        """
        fixed = {n for n, to in self.chooser.precisions(pinned).items() if to != FLOAT}
        tables, inexact = set[int](), set[int]()
        for number, node in enumerate(self._graph.nodes):
            if not isinstance(node, Affine) and fixed & node.parents:
                fixed.add(number)
            if inexact & node.parents or (isinstance(node, Affine) and number not in fixed):
                inexact.add(number)
            asked = override(self._overrides, node) if is_activation(node) else FLOAT
            useful = self._wants_tables or number not in inexact
            between = useful and number in fixed and self.structure.is_inner(number)
            if asked != FLOAT and (between or (asked and pinned)):
                tables.add(number)
        return tables


def _severity(layer: LayerReport) -> tuple[bool, float]:
    """A layer of several affines is reported as the integer one with the largest error."""
    return layer.precision != FLOAT, layer.error


def _check_request(
    model: Runnable,
    graph: Graph,
    precision: str,
    input_scales: Mapping[str, float],
    overrides: Mapping[str, str],
) -> None:
    if precision not in TOLERANCE:
        known = "'int16', 'int8', 'int8x8' or 'int7x8'"
        raise ModelError(f"precision must be {known}, not {precision!r}")
    for name, scale in input_scales.items():
        if name not in model.inputs:
            raise ModelError(f"there is no input {name!r}: the model has {list(model.inputs)}")
        if not isinstance(scale, Real) or not 1e-15 <= float(scale) <= 1e15:
            raise ModelError(
                f"the scale of input {name!r} must be a positive number, not {scale!r}"
            )
    check_overrides(graph, overrides)
