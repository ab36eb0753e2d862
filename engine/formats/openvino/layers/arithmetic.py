"""Layers that work element by element or along axes: activations, reductions and norms."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.translation import (
    MANY,
    TRANSLATIONS,
    LayerCall,
    both,
    legacy,
    modern,
)
from voxloom.engine.formats.openvino.weights import dtype_of
from voxloom.engine.operators.call import Value, axis_of, is_whole

# Each operation's name as a layer type, in a legacy Eltwise, and in ONNX.
_BINARY = [
    ("add", "sum", "Add"),
    ("subtract", "sub", "Sub"),
    ("multiply", "mul", "Mul"),
    ("multiply", "prod", "Mul"),
    ("divide", "div", "Div"),
    ("power", "pow", "Pow"),
    ("maximum", "max", "Max"),
    ("minimum", "min", "Min"),
    ("floormod", "floor_mod", "Mod"),
    ("squareddifference", "squared_diff", "Sub"),
    ("equal", "equal", "Equal"),
    ("notequal", "not_equal", "Equal"),
    ("less", "less", "Less"),
    ("lessequal", "less_equal", "LessOrEqual"),
    ("greater", "greater", "Greater"),
    ("greaterequal", "greater_equal", "GreaterOrEqual"),
    ("logicaland", "logical_and", "And"),
    ("logicalor", "logical_or", "Or"),
    ("logicalxor", "logical_xor", "Xor"),
]
_OPERATORS = {kind: operator for kind, _, operator in _BINARY}
_ELTWISE = {operation: kind for kind, operation, _ in _BINARY}


def _combine(call: LayerCall, kind: str, x: Value, y: Value) -> Value:
    if kind.startswith("logical"):
        x, y = call.cast(x, np.bool_), call.cast(y, np.bool_)
    result = call.emit(_OPERATORS[kind], x, y)
    if kind == "squareddifference":
        return call.emit("Mul", result, result)
    return call.emit("Not", result) if kind == "notequal" else result


def _check_broadcast(call: LayerCall) -> None:
    call.data.choice("auto_broadcast", ("numpy", "none", "explicit"), "numpy")


@modern(*_OPERATORS, inputs=2)
def _binary(call: LayerCall) -> Value:
    _check_broadcast(call)
    x, y = call.inputs
    if call.layer.kind == "divide" and is_whole(x) and call.data.flag("m_pythondiv", True):
        x = call.emit("Sub", x, call.emit("Mod", x, y))  # so that the quotient is rounded down
    return _combine(call, call.layer.kind, x, y)


@legacy("Eltwise", inputs=MANY[1:])
def _eltwise(call: LayerCall) -> Value:
    kind, terms = call.data.pick("operation", _ELTWISE, "sum"), call.values
    if factors := call.data.numbers("coeff", []):
        if kind != "add" or len(factors) != len(terms):
            raise ModelError("coeff must have one factor for each input, and only a sum takes it")
        terms = [scaled(call, x, factor) for x, factor in zip(terms, factors, strict=True)]
    return functools.reduce(lambda x, y: call.cast(_combine(call, kind, x, y), np.float32), terms)


def scaled(call: LayerCall, x: Value, factor: float) -> Value:
    return x if factor == 1 else call.emit("Mul", x, factor)


@modern("Mod", inputs=2)
def _remainder(call: LayerCall) -> Value:
    _check_broadcast(call)
    return call.emit("Mod", *call.inputs, fmod=1)


@modern("Select", inputs=3)
def _select(call: LayerCall) -> Value:
    _check_broadcast(call)
    return call.emit("Where", *call.inputs)


@modern("Convert")
def _convert(call: LayerCall) -> Value:
    return call.cast(call[0], dtype_of(call.data.text("destination_type")))


@modern("Round")
def _round(call: LayerCall) -> Value:
    mode = call.data.choice("mode", ("half_to_even", "half_away_from_zero"), "half_to_even")
    if mode == "half_to_even":
        return call.emit("Round", call[0])
    size = call.emit("Floor", call.emit("Add", call.emit("Abs", call[0]), 0.5))
    return call.emit("Mul", size, call.emit("Sign", call[0]))


@legacy("Power")
def _power(call: LayerCall) -> Value:
    power, scale, shift = map(call.data.number, ("power", "scale", "shift"))
    x = scaled(call, call[0], scale)
    return call.emit("Pow", call.emit("Add", x, shift) if shift else x, power)


def per_channel(call: LayerCall, name: str, shared: bool = False) -> Value:
    """Read a blob with a value for each index of axis 1 or, if it may be shared, one for all."""
    shape, blob = call[0].shape, call.layer.blobs.get(name)
    if shared and blob and blob.read().size == 1:
        return call.blob(name)
    return call.blob(name, *(shape[1:2] or shape), *[1] * (len(shape) - 2))


@legacy("ScaleShift")
def _scale_shift(call: LayerCall) -> Value:
    shared = call.data.flag("broadcast")
    y = call.emit("Mul", call[0], per_channel(call, "weights", shared))
    if "biases" not in call.layer.blobs:
        return y
    return call.emit("Add", y, per_channel(call, "biases", shared))


@both("Clamp")
def _clamp(call: LayerCall) -> Value:
    bounds = np.array([call.data.number("min"), call.data.number("max")])
    if is_whole(call[0]):
        bounds = np.clip([np.ceil(bounds[0]), np.floor(bounds[1])], -(2**62), 2**62).astype(int)
    return call.emit("Clip", call[0], bounds[0, ...], bounds[1, ...])


@legacy("ReLU")
def _relu(call: LayerCall) -> Value:
    slope = call.data.number("negative_slope", 0)
    return call.emit("LeakyRelu", call[0], alpha=slope) if slope else call.emit("Relu", call[0])


@legacy("ReLU6")
def _relu6(call: LayerCall) -> Value:
    return call.emit("Clip", call[0], 0.0, call.data.number("n", 6.0))


@legacy("PReLU")
def _legacy_prelu(call: LayerCall) -> Value:
    slopes = per_channel(call, "weights", call.data.flag("channel_shared"))
    return call.emit("PRelu", call[0], slopes)


@legacy("Activation")
def _activation(call: LayerCall) -> Value | list[Value]:
    kind = call.data.choice("type", ("sigmoid", "tanh", "relu", "relu6", "prelu", "clamp", "elu"))
    return TRANSLATIONS[True, kind][0](replace(call, layer=replace(call.layer, type=kind)))


@modern("PReLU", inputs=2)
def _prelu(call: LayerCall) -> Value:
    x, slope = call.inputs
    if slope.ndim == 1 and x.ndim > 2 and slope.shape[0] == x.shape[1]:
        slope = call.reshape(slope, [-1, *[1] * (x.ndim - 2)])
    return call.emit("PRelu", x, slope)


# Functions whose parameters are inputs here and attributes in ONNX.
_PARAMETERS = {
    "hardsigmoid": ("HardSigmoid", "alpha", "beta"),
    "selu": ("Selu", "alpha", "gamma"),
    "swish": ("Swish", "alpha"),
}


@modern("HardSigmoid", "Selu", inputs=3)
@modern("Swish", inputs=(1, 2))
def _with_parameters(call: LayerCall) -> Value:
    kind, *names = _PARAMETERS[call.layer.kind]
    values = [call.constant(n).item() for n in range(1, len(call.inputs))]
    return call.emit(kind, call[0], **dict(zip(names, values, strict=False)))


@legacy("Quantize", inputs=5)
@both("FakeQuantize", inputs=5)
def _quantize(call: LayerCall) -> Value:
    _check_broadcast(call)
    emit, (x, low, high, out_low, out_high) = call.emit, call.inputs
    steps = float(call.data.integer("levels") - 1)
    if steps < 1:
        raise ModelError("it must have at least 2 levels")
    step = emit(
        "Round", emit("Mul", emit("Div", emit("Sub", x, low), emit("Sub", high, low)), steps)
    )
    y = emit("Add", emit("Mul", step, emit("Div", emit("Sub", out_high, out_low), steps)), out_low)
    y = emit("Where", emit("Greater", x, emit("Max", low, high)), out_high, y)
    return emit("Where", emit("LessOrEqual", x, emit("Min", low, high)), out_low, y)


_REDUCTIONS = {
    **{f"reduce{op.lower()}": f"Reduce{op}" for op in ("L1", "L2", "Max", "Mean", "Min", "Prod")},
    **{"reducesum": "ReduceSum", "reducelogicaland": "ReduceMin", "reducelogicalor": "ReduceMax"},
}


def _reduced(call: LayerCall, kind: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    return call.emit(kind, x, axes, keepdims=keep, noop_with_empty_axes=1)


@modern(*_REDUCTIONS, inputs=2)
def _reduce(call: LayerCall) -> Value:
    kind = _REDUCTIONS[call.layer.kind]
    return _reduced(call, kind, call[0], call.integers(1), call.data.flag("keep_dims"))


@modern("CumSum", inputs=(1, 2))
def _running_sum(call: LayerCall) -> Value:
    flags = {name: call.data.flag(name) for name in ("exclusive", "reverse")}
    return call.emit("CumSum", call[0], call[1] if call.has(1) else 0, **flags)


@legacy("BatchNormalization")
def _legacy_batch_norm(call: LayerCall) -> Value:
    variance, mean = per_channel(call, "weights"), per_channel(call, "biases")
    spread = call.emit("Sqrt", call.emit("Add", variance, call.data.number("epsilon")))
    return call.emit("Div", call.emit("Sub", call[0], mean), spread)


@modern("BatchNormInference", inputs=5)
def _batch_norm(call: LayerCall) -> Value:
    inputs = call.values
    if call[0].ndim == 1:  # the first opset has the data third
        inputs.insert(0, inputs.pop(2))
    return call.emit("BatchNormalization", *inputs, epsilon=call.data.number("epsilon"))


@legacy("MVN")
@modern("MVN", inputs=(1, 2))
def _standardise(call: LayerCall) -> Value:
    emit, data, x = call.emit, call.data, call[0]
    if call.has(1):
        axes = call.integers(1)
    else:
        spanned = range(1 if data.flag("across_channels") else 2, x.ndim)
        axes = data.integers("reduction_axes", []) or list(spanned)
    if not axes:
        raise ModelError(f"an input of shape {x.shape} has no axes for it to span")
    x = emit("Sub", x, _reduced(call, "ReduceMean", x, axes))
    if not data.flag("normalize_variance", True):
        return x
    variance = _reduced(call, "ReduceMean", emit("Mul", x, x), axes)
    if data.choice("eps_mode", ("inside_sqrt", "outside_sqrt"), "inside_sqrt") == "inside_sqrt":
        return emit("Div", x, emit("Sqrt", emit("Add", variance, data.number("eps"))))
    return emit("Div", x, emit("Add", emit("Sqrt", variance), data.number("eps")))


@both("GRN")
def _unit_channels(call: LayerCall) -> Value:
    return _unit_length(call, [1], "Add", call.data.number("bias", 0.0))


@modern("NormalizeL2", inputs=2)
def _normalise(call: LayerCall) -> Value:
    guard = call.data.pick("eps_mode", {"add": "Add", "max": "Max"})
    return _unit_length(call, call.integers(1), guard, call.data.number("eps"))


def _unit_length(call: LayerCall, axes: list[int], guard: str, epsilon: float) -> Value:
    total = _reduced(call, "ReduceSumSquare", call[0], axes)
    return call.emit("Div", call[0], call.emit("Sqrt", call.emit(guard, total, epsilon)))


@legacy("Norm", "LRN")
@modern("LRN", inputs=2)
def _local_response(call: LayerCall) -> Value:
    emit, data, x = call.emit, call.data, call[0]
    size = data.integer(data.spelling("local-size", "local_size", "size"))
    if call.layer.legacy:
        axes = [1] if data.text("region").strip().lower() == "across" else list(range(2, x.ndim))
    else:
        axes = [axis_of(axis, x.ndim) for axis in call.integers(1)]
    if size % 2 == 0:
        raise ModelError("a window of even size is not supported")
    # The mean square of each window, by pooling over all axes with a kernel of 1 on the others.
    kernel = np.where(np.isin(range(x.ndim), axes), size, 1).tolist()
    squares = emit("Unsqueeze", emit("Mul", x, x), [0, 1])
    pads = [n // 2 for n in kernel] * 2
    mean = emit("AveragePool", squares, kernel_shape=kernel, pads=pads, count_include_pad=1)
    level = emit("Mul", emit("Squeeze", mean, [0, 1]), data.number("alpha"))
    level = emit("Add", level, data.number(data.spelling("k", "bias"), 1.0))
    return emit("Div", x, emit("Pow", level, data.number("beta")))
