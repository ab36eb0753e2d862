"""What an operator's translation is given, and what is done for all of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.tflite.file import Buffer, Grid, Operator
from voxloom.engine.operators.call import Call, Value
from voxloom.engine.operators.macros import Expansion

Translation: TypeAlias = "Callable[[Site], Value | list[Value]]"

TRANSLATIONS: dict[str, Translation] = {}
MOVES: set[str] = set()  # the operators whose results are elements of their inputs

# Each is an ONNX operator and its bounds. Operators name the first four by number, from 1.
ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "RELU": ("Relu",),
    "RELU_N1_TO_1": ("Clip", -1.0, 1.0),
    "RELU6": ("Clip", 0.0, 6.0),
    "TANH": ("Tanh",),
    "RELU_0_TO_1": ("Clip", 0.0, 1.0),
}


def translates(*types: str, moves: bool = False) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(types, translation))
        MOVES.update(types if moves else ())
        return translation

    return register


@dataclass(frozen=True)
class Site(Expansion):
    """One operator, with the values of its inputs."""

    operator: Operator

    @property
    def type(self) -> str:
        return self.operator.type

    def option(self, name: str) -> Any:
        """As in LiteRT, an operator without options has them all zero."""
        return self.call.attribute(name, 0)

    def optional(self, position: int) -> Value | None:
        return self[position] if self.call.has(position) else None

    def activation(self) -> str | None:
        """The operator's own type, or the one that is fused to it."""
        code: int = self.option("FusedActivationFunction")
        if not 0 <= code <= 4:
            raise ModelError(f"its activation, number {code}, is not supported")
        return self.type if self.type in ACTIVATIONS else [None, *ACTIVATIONS][code]

    def activated(self, x: Value) -> Value:
        if (name := self.activation()) is None:
            return x
        kind, *bounds = ACTIVATIONS[name]
        return self.op(kind, x, *bounds)


def translate(operator: Operator, call: Call, lower: Callable[[Call], list[Any]]) -> list[Value]:
    site = Site(call, lower, operator)
    if any(map(_is_complex, operator.inputs)) and site.type not in ("COMPLEX_ABS", "REAL", "IMAG"):
        return [_move_complex(site)]
    result = TRANSLATIONS[site.type](site)
    results = result if isinstance(result, list) else [result]
    grids = {x.grid for x in operator.inputs if x and x.grid}
    for n, x in enumerate(operator.outputs[: len(results)]):
        if x.grid and not (site.type in MOVES and grids == {x.grid}):
            results[n] = _rounded(site, results[n], x.grid)
    return results


def _rounded(site: Site, x: Value, grid: Grid) -> Value:
    """A quantised model counts on this: the converter drops a ReLU that the range implies."""
    steps = site.op("Round", site.op("Div", x, grid.step))
    return site.op("Mul", site.op("Clip", steps, float(grid.low), float(grid.high)), grid.step)


def _is_complex(x: Buffer | None) -> bool:
    return x is not None and x.type.startswith("COMPLEX")


def _move_complex(site: Site) -> Value:
    """A complex tensor is held with a last axis of two, so each part moves by itself."""
    others = site.operator.inputs[1:]
    if site.type not in MOVES or len(site.operator.outputs) > 1 or any(map(_is_complex, others)):
        raise ModelError("it is not supported on complex numbers")
    parts = []
    for number in 0, 1:
        inputs = [site.op("Gather", site[0], number, axis=-1), *site.call.inputs[1:]]
        moved = TRANSLATIONS[site.type](replace(site, call=replace(site.call, inputs=inputs)))
        parts.append(site.op("Unsqueeze", moved, [-1]))
    return site.op("Concat", *parts, axis=-1)
