"""Layers that are one ONNX operator, with the same inputs and their attributes spelled anew."""

from collections.abc import Callable

from voxloom.engine.formats.openvino.translation import (
    MANY,
    LayerCall,
    Translation,
    both,
    legacy,
    modern,
)


def _as(operator: str, **attributes: Callable[[LayerCall], object]) -> Translation:
    return lambda call: call.emit(
        operator, *call.inputs, **{name: read(call) for name, read in attributes.items()}
    )


def _integer(name: str, *default: int) -> Callable[[LayerCall], int]:
    return lambda call: call.data.integer(name, *default)


def _number(name: str) -> Callable[[LayerCall], float]:
    return lambda call: call.data.number(name)


def _axis(default: int) -> Callable[[LayerCall], int]:
    return lambda call: call.axis(default)


def _gelu_form(call: LayerCall) -> str:
    return call.data.pick("approximation_mode", {"erf": "none", "tanh": "tanh"}, "erf")


_ALIKE = "Abs Atan Cos Cosh Erf Exp Floor Identity IsNaN Log Mish Relu Sigmoid Sign Sin Sinh"
for _name in f"{_ALIKE} Softplus Softsign Sqrt Tan Tanh".split():
    modern(_name)(_as(_name))

modern("Ceiling")(_as("Ceil"))
modern("ConvertLike", inputs=2)(_as("CastLike"))
modern("GatherElements", inputs=2)(_as("GatherElements", axis=_integer("axis")))
modern("GatherND", inputs=2)(_as("GatherND", batch_dims=_integer("batch_dims", 0)))
modern("Gelu")(_as("Gelu", approximate=_gelu_form))
modern("GroupNormalization", inputs=3)(
    _as("GroupNormalization", num_groups=_integer("num_groups"), epsilon=_number("epsilon"))
)
modern("HSigmoid")(_as("HardSigmoid", alpha=lambda _: 1 / 6))
modern("HSwish")(_as("HardSwish"))
modern("LogicalNot")(_as("Not"))
modern("LogSoftmax")(_as("LogSoftmax", axis=_axis(1)))
modern("Negative")(_as("Neg"))
modern("ShapeOf")(_as("Shape"))
modern("Unsqueeze", inputs=2)(_as("Unsqueeze"))

legacy("Copy")(_as("Identity"))
legacy("LogSoftmax")(_as("LogSoftmax", axis=_axis(-1)))
legacy("Sigmoid")(_as("Sigmoid"))
legacy("TanH")(_as("Tanh"))

both("Concat", inputs=MANY)(_as("Concat", axis=_axis(1)))
both("Elu")(_as("Elu", alpha=_number("alpha")))
both("SoftMax")(_as("Softmax", axis=_axis(1)))
