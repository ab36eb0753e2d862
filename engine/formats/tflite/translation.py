"""What an operator's translation is given, and what is done for all of them."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.tflite.file import Grid, OperatorInfo, TensorInfo
from voxloom.engine.operators.call import Call, Value, as_list, registrar
from voxloom.engine.operators.macros import MacroCall

Translation: TypeAlias = "Callable[[OperatorCall], Value | list[Value]]"

MOVES: dict[str, Translation] = {}  # of the operators whose results are elements of their inputs
TRANSLATIONS = ChainMap[str, Translation]({}, MOVES)
translates, moves = registrar(TRANSLATIONS), registrar(MOVES)

# Each is an ONNX operator and its bounds. Operators name the first four by number, from 1.
ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "RELU": ("Relu",),
    "RELU_N1_TO_1": ("Clip", -1.0, 1.0),
    "RELU6": ("Clip", 0.0, 6.0),
    "TANH": ("Tanh",),
    "RELU_0_TO_1": ("Clip", 0.0, 1.0),
}


@dataclass(frozen=True)
class OperatorCall(MacroCall):
    """One operator, with the values of its inputs."""

    operator: OperatorInfo

    def option(self, name: str) -> Any:
        """As in LiteRT, an operator without options has them all zero."""
        return self.attribute(name, 0)

    def activation(self) -> str | None:
        """Name the activation that the operator is, or else the one that is fused to it."""
        code: int = self.option("FusedActivationFunction")
        if not 0 <= code <= 4:
            raise ModelError(f"its activation, number {code}, is not supported")
        return self.type if self.type in ACTIVATIONS else [None, *ACTIVATIONS][code]

    def activated(self, x: Value) -> Value:
        if (name := self.activation()) is None:
            return x
        kind, *bounds = ACTIVATIONS[name]
        return self.emit(kind, x, *bounds)


def translate(operator: OperatorInfo, plain: Call) -> list[Value]:
    call = OperatorCall.of(plain, operator)
    if any(map(_is_complex, operator.inputs)) and call.type not in ("COMPLEX_ABS", "REAL", "IMAG"):
        return [_move_complex(call)]
    results = as_list(TRANSLATIONS[call.type](call))
    grids = {x.grid for x in operator.inputs if x and x.grid}
    for n, x in enumerate(operator.outputs[: len(results)]):
        if x.grid and not (call.type in MOVES and grids == {x.grid}):
            results[n] = _rounded(call, results[n], x.grid)
    return results


def _rounded(call: OperatorCall, x: Value, grid: Grid) -> Value:
    """Round and clip x to its grid. The converter drops any ReLU that the range implies."""
    steps = call.emit("Round", call.emit("Div", x, grid.step))
    return call.emit("Mul", call.emit("Clip", steps, float(grid.low), float(grid.high)), grid.step)


def _is_complex(x: TensorInfo | None) -> bool:
    return x is not None and x.type.startswith("COMPLEX")


def _move_complex(call: OperatorCall) -> Value:
    """A complex tensor is held with a last axis of two, so each part moves by itself."""
    others = call.operator.inputs[1:]
    if call.type not in MOVES or len(call.operator.outputs) > 1 or any(map(_is_complex, others)):
        raise ModelError("it is not supported on complex numbers")
    parts = []
    for number in 0, 1:
        inputs = [call.emit("Gather", call[0], number, axis=-1), *call.inputs[1:]]
        moved = TRANSLATIONS[call.type](replace(call, inputs=inputs))
        parts.append(call.emit("Unsqueeze", moved, [-1]))
    return call.emit("Concat", *parts, axis=-1)
