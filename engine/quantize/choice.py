"""Choosing each affine's precision and scales, from the values that reach it in calibration."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import ZERO, Array, Cells, cells_of, node_of, sources
from voxloom.engine.graph.formula import FLOAT, INT16_MAX
from voxloom.engine.graph.nodes import Affine, Graph, Input, Node
from voxloom.engine.precisions import BYTES, NARROW, PRECISIONS, LayerReport
from voxloom.engine.quantize import blocks, calibration
from voxloom.engine.quantize.structure import Structure, is_activation

# The relative error that nine frames in ten must stay within, or the layer is made wider.
TOLERANCE = {NARROW: 0.025, BYTES: 0.015, "int8": 0.015, "int16": 0.004}
_HEADROOM = 2  # over the calibrated peak, before the scale is rounded down to a power of two

Choice = tuple[int, str]  # an affine's number and a precision


class Chooser:
    def __init__(
        self,
        graph: Graph,
        structure: Structure,
        precision: str,
        overrides: Mapping[str, str],
        data: Sequence[list[calibration.Utterance]],
        input_scales: Mapping[str, float],
        stated: Mapping[str, tuple[Array, Array]],
    ) -> None:
        """`data` is the calibration data, and then any copies of it at other levels."""
        self._graph, self._structure, self._stated = graph, structure, stated
        self._precision, self._overrides = precision, overrides
        self.harmful: set[Choice] = set()  # to the final result, so that a wider one is taken
        self._blocks: dict[object, list[blocks.Block]] = {}  # so that shared weights stay shared
        self._errors: dict[tuple[int, str, int], float] = {}
        numbered = list(enumerate(graph.nodes))
        inputs = {n.name: cells_of(i, n.size) for i, n in numbered if isinstance(n, Input)}
        affines = {i: n for i, n in numbered if isinstance(n, Affine)}
        self._affines = {i: n for i, n in affines.items() if not self._float_reason(i, pinned=True)}
        watched = [*inputs.values(), *(node.inputs[0] for node in self._affines.values())]
        self._observed = calibration.observe(graph, watched, data)
        self.input_scales = {
            name: float(input_scales.get(name) or self._scale(cells))
            for name, cells in inputs.items()
        }
        # A spectrum's level varies too much for a fixed scale, and its bins too much for 8 bits.
        self._spectral = set(filter(structure.takes_magnitudes, self._affines))
        self._scales = {i: self._tap_scales(n.inputs[0]) for i, n in self._affines.items()}

    def choose(self, number: int, pinned: bool) -> tuple[list[blocks.Block], LayerReport]:
        """An affine's integer blocks (none, if it stays in float), and the reasons.

        An override is final if `pinned`, and otherwise only the narrowest that is tried.
        """
        if reason := self._float_reason(number, pinned):
            return [], LayerReport(FLOAT, reason=reason)
        node = self._affines[number]
        asked, peak = override(self._overrides, node), max(self._peaks(node.inputs[0]))
        layer = LayerReport(FLOAT, peak, reason="asked for" if asked else "")
        narrowest = asked or self._precision
        if number in self._spectral and not (asked and pinned) and narrowest != "int16":
            narrowest, layer = "int16", replace(layer, reason="takes a spectrum")
        for precision in PRECISIONS[PRECISIONS.index(narrowest) : -1]:
            error, final = self._error(number, precision), asked and pinned
            if not final and error > TOLERANCE[precision]:
                layer = replace(layer, reason=f"{precision} has an error of {error:.2%}")
            elif not final and (number, precision) in self.harmful:
                layer = replace(layer, reason=f"{precision} makes the result worse")
            else:
                parts = self._split(number, precision)
                scale = 0.0 if parts[0].relative else float(self._scales[number].min())
                return parts, replace(layer, precision=precision, scale=scale, error=error)
        return [], layer

    def precisions(self, pinned: bool) -> dict[int, str]:
        return {number: self.choose(number, pinned)[1].precision for number in self._affines}

    def errors(self) -> dict[Choice, float]:
        """Each integer layer's own error, at the level where that is largest."""
        return {
            (number, to): max(self._error(number, to, n) for n in range(len(self._observed)))
            for number, to in self.precisions(pinned=False).items()
            if to != FLOAT
        }

    def _float_reason(self, number: int, pinned: bool) -> str:
        asked = override(self._overrides, self._graph.nodes[number])
        if asked == FLOAT:
            return "asked for"
        return "" if asked and pinned else self._structure.float_reason(number)

    def _error(self, number: int, precision: str, level: int = 0) -> float:
        if (key := (number, precision, level)) not in self._errors:
            node, parts = self._affines[number], self._split(number, precision)
            samples = self._observed[level].samples(node.inputs[0], most=1 << 20)
            errors = np.concatenate([blocks.errors(node, parts, frames) for frames in samples])
            self._errors[key] = float(f"{np.quantile(errors, 0.9):.3g}")
        return self._errors[key]

    def _split(self, number: int, precision: str) -> list[blocks.Block]:
        node, scales = self._affines[number], self._scales[number]
        options = precision, number in self._spectral
        if (key := (node.weights_id, scales.tobytes(), *options)) not in self._blocks:
            self._blocks[key] = blocks.split(node.weights, scales, *options)
        return self._blocks[key]

    def _tap_scales(self, x: Cells) -> Array:
        """Each tap gets the scale of the largest value that is read from the same node."""
        scales = np.full(x.shape, np.inf)
        for source in sources(x[x != ZERO]):
            own, node = node_of(x) == source, self._graph.nodes[source]
            if isinstance(node, Input):
                scales[own] = self.input_scales[node.name]
            else:
                scales[own] = self._scale(x[own])
        by_tap = scales.min(axis=(0, 1))
        return np.asarray(np.where(np.isinf(by_tap), by_tap.min(), by_tap))

    def _scale(self, cells: Cells) -> float:
        """A power of two with headroom, or else the largest short number that fits the copies."""
        usual, *extremes = self._peaks(cells)
        roomy = _HEADROOM * (usual or max(extremes, default=0) or 1)  # 1, if it was always 0
        return min([_fitting_scale(roomy, 1), *(_fitting_scale(x, 5) for x in extremes if x)])

    def _peaks(self, cells: Cells) -> list[float]:
        """The largest magnitude of these cells, at each level of the data."""
        layers = {self._graph.nodes[source].layer for source in sources(cells)}
        stated = [np.abs(x).max() for name in layers for x in self._stated.get(name, ())]
        return [float(max([level.peaks(cells).max(), *stated])) for level in self._observed]


def _fitting_scale(peak: float, bits: int) -> float:
    """The largest scale with so many significant bits at which this peak fits int16."""
    fraction, exponent = math.frexp(min(max(INT16_MAX / peak, 2.0**-60), 2.0**60))
    return math.ldexp(math.floor(fraction * 2**bits), exponent - bits)


def check_overrides(graph: Graph, overrides: Mapping[str, str]) -> None:
    changeable = [node for node in graph.nodes if isinstance(node, Affine) or is_activation(node)]
    for name, to in overrides.items():
        if to not in PRECISIONS:
            raise ModelError(f"layer {name!r} can be {', '.join(PRECISIONS)}, not {to!r}")
        if not any(matches(node.layer, name) for node in changeable):
            raise ModelError(f"no affine or activation is named {name!r}: see `voxloom inspect`")


def override(overrides: Mapping[str, str], node: Node) -> str | None:
    """The precision that the user asks for this node. The last pattern that matches wins."""
    found = [to for name, to in overrides.items() if matches(node.layer, name)]
    return found[-1] if found else None


def matches(layer: str, pattern: str) -> bool:
    return layer == pattern or fnmatchcase(layer, pattern)
