"""Rewriting a body op by op, while following which real values its integers stand for.

A tensor that is quantised gets a *twin*: the real values, saturated but not rounded. Whatever moves
the integers moves the twin too, and dequantising gives the twin. The integers are then computed
only if something else reads them.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.lowering.walk import blame_op
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators.body import Body, Op
from voxloom.engine.operators.call import registrar
from voxloom.engine.operators.quantised import integer_range
from voxloom.engine.operators.recurrent import CELLS

MS = "com.microsoft."  # the domain of ONNX Runtime's own operators

# Each names what stands for the op's outputs, or nothing if the op is to stay.
EXPANSIONS: dict[str, Callable[[RewriteSite], str | list[str]]] = {}
expands = registrar(EXPANSIONS)

_MOVES = {"Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Pad"}
_MOVES |= {"Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_ON_BYTES = {"MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", MS + "QLinearConv"}
_ON_BYTES |= {MS + "DynamicQuantizeMatMul", MS + "DynamicQuantizeLSTM", MS + "QGemm"}
_CPU_LAYOUTS = (MS + "nchwc.", MS + "Nhwc", "com.ms.internal.nhwc.")


class Facts(NamedTuple):
    """What is known of a tensor before any shape is."""

    fixed: bool = False  # it follows from the weights alone
    value: Array | None = None
    low: float = -np.inf  # saturation to this range, or a wider one, is left out
    high: float = np.inf
    state: bool = False  # with `time=`, it may start or end a recurrence, which takes it as it is
    twin: str = ""
    grid: tuple[float, int] | None = None  # the scale and zero point that lead to the twin


@dataclass(frozen=True)
class RewriteSite:
    """An op that is being replaced. A call adds another op in its place, and names the result."""

    rewriter: Rewriter
    op: Op

    def __getitem__(self, position: int) -> str:
        return self.op.inputs[position] if position < len(self.op.inputs) else ""

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.op.attributes.get(attribute, default)

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add an op, whose inputs are names or constants, and return the name of its result."""
        names = [x if isinstance(x, str) else self("Constant", value=np.array(x)) for x in inputs]
        output = self.rewriter.fresh(self.op.name)
        self.rewriter.add(Op(self.op.name, kind, tuple(names), (output,), attributes))
        return output

    def plus(self, x: str, position: int) -> str:
        """Add an optional input to x, if the op has it."""
        return self("Add", x, self[position]) if self[position] else x


class Rewriter:
    def __init__(self, functions: Collection[str], untimed: Iterable[str] | None = None) -> None:
        """With `time=`, `untimed` has the inputs that it does not name."""
        self._functions, self._streams = functions, untimed is not None
        self._facts = ChainMap({name: Facts(low=0, state=True) for name in untimed or ()})
        self._numbers = itertools.count()
        self._ops: list[Op] = []
        self.readers: dict[str, set[str]] = {}  # the types of the ops that read each tensor
        self.unrounded: set[str] = set()  # integers in the file, and real values here
        self._rounded: set[str] = set()  # real values that the file has rounded to 8 bits
        self.byte_layers: set[str] = set()  # the names of the ops that it runs on such values

    def fresh(self, name: str) -> str:
        return f"{name}/part {next(self._numbers)}"

    def body(self, body: Body) -> Body:
        outer = self._ops, self._facts, self.readers
        weights = {name: Facts(True, value) for name, value in body.weights.items()}
        self._ops, self._facts = [], self._facts.new_child(weights)
        self.readers = {name: {"output"} for name in body.outputs}
        for op in body.ops:
            for name in op.reads:
                self.readers.setdefault(name, set()).add(op.type)
        for op in body.ops:
            with blame_op(op):
                self.add(op)
        result = replace(body, ops=tuple(self._ops))
        self._ops, self._facts, self.readers = outer
        return result

    def add(self, op: Op) -> None:
        site = RewriteSite(self, op)
        channels_last = op.type in EXPANSIONS and site.get("channels_last")
        if channels_last or op.type.startswith(_CPU_LAYOUTS):
            raise ModelError(
                "ONNX Runtime laid this file out for one kind of CPU. Use the original, "
                "or save it again with graph_optimization_level = ORT_ENABLE_EXTENDED"
            )
        if op.type in _ON_BYTES or not self._rounded.isdisjoint(op.inputs):
            self.byte_layers.add(op.name)
        if op.type in EXPANSIONS and op.type not in self._functions:
            if results := EXPANSIONS[op.type](site):
                return self._rename(op, [results] if isinstance(results, str) else results)
        elif op.type == "DequantizeLinear":
            x = self._of(site[0])
            if x.twin and x.grid == self._grid(site):
                if (zero := self._of(site[2]).value) is None or zero.itemsize == 1:
                    self._rounded.update(op.outputs)
                return self._rename(op, [x.twin])
        if op.bodies:
            inner = {k: self.body(x) for k, x in op.attributes.items() if isinstance(x, Body)}
            op = replace(op, attributes=op.attributes | inner)
        self._ops.append(op)
        self._facts.update(zip(op.outputs, self._learn(site), strict=False))
        return None

    def _rename(self, op: Op, results: list[str]) -> None:
        for number, (output, result) in enumerate(itertools.zip_longest(op.outputs, results)):
            if output and result:
                self.add(Op(op.name, "Identity", (result,), (output,), {}))
            elif output in self.readers:
                raise ModelError(f"its output {number} is not supported")

    def _of(self, name: str) -> Facts:
        return self._facts.get(name, Facts()) if name else Facts()

    def _learn(self, site: RewriteSite) -> Iterable[Facts]:
        """Work out the facts about each of an op's outputs."""
        op = site.op
        if all(self._of(name).fixed for name in op.reads):
            value = self._of(site[0]).value if op.type == "Identity" else site.get("value")
            plain = op.type in ("Constant", "Identity") and isinstance(value, np.ndarray)
            return itertools.repeat(Facts(True, value if plain else None))
        if op.type == "QuantizeLinear" and (grid := self._grid(site)):
            return [Facts(twin=self._saturated(site, *grid), grid=grid)]
        if op.type in CELLS:
            return [Facts(), *[Facts(state=self._streams)] * 2]
        return self._moved(site) if op.type in _MOVES else []

    def _grid(self, site: RewriteSite) -> tuple[float, int] | None:
        """Return the scale and the zero point, if there is just one of each and they are known."""
        scale, zero = self._of(site[1]).value, self._of(site[2]).value if site[2] else np.array(0)
        if scale is None or zero is None or scale.size != 1 or zero.size != 1:
            return None
        return (scale.item(), int(zero.item())) if 0 < scale.item() < np.inf else None

    def _saturated(self, site: RewriteSite, scale: float, zero: int) -> str:
        """Saturation stays, since quantisers drop each Relu and Clip that it can stand for."""
        low, high = ((n - zero) * scale for n in integer_range(site.op, self._of(site[2]).value))
        x = self._of(site[0])
        below, above = x.low < low, x.high > high
        if x.state:
            below, above = below and low == 0, False  # only what may be a Relu
        result = site("Clip", site[0], low if below else "", high if above else "")
        self._facts[result] = Facts(low=low, high=high, state=x.state)
        return result

    def _moved(self, site: RewriteSite) -> Iterable[Facts]:
        op, inputs = site.op, list(site.op.inputs)
        places = range(len(inputs)) if op.type == "Concat" else [0]
        data = [self._of(site[place]) for place in places]
        low, high = min(x.low for x in data), max(x.high for x in data)
        grid, *others = {x.grid for x in data}
        if op.type == "Pad" and site[2] and np.any(self._of(site[2]).value != 0):
            low, high = -np.inf, np.inf
        if grid is None or others:
            return itertools.repeat(Facts(low=low, high=high, state=all(x.state for x in data)))
        inputs[: len(data)] = [x.twin for x in data]
        if op.type == "Pad":
            inputs[2:3] = [site("DequantizeLinear", site[2] or 0, *grid)]
        twins = tuple(map(self.fresh, op.outputs))
        self.add(replace(op, inputs=tuple(inputs), outputs=twins))
        return [Facts(twin=twin, grid=grid) for twin in twins]
