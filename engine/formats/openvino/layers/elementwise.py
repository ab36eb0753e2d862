"""Layers that work element by element."""

import functools
from dataclasses import replace

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.translation import (
    MANY,
    TRANSLATIONS,
    Site,
    both,
    legacy,
    modern,
)
from voxloom.engine.formats.openvino.weights import dtype_of
from voxloom.engine.operators.call import Value, is_whole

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


def _combine(site: Site, kind: str, x: Value, y: Value) -> Value:
    if kind.startswith("logical"):
        x, y = site.cast(x, np.bool_), site.cast(y, np.bool_)
    result = site.op(_OPERATORS[kind], x, y)
    if kind == "squareddifference":
        return site.op("Mul", result, result)
    return site.op("Not", result) if kind == "notequal" else result


def _check_broadcast(site: Site) -> None:
    site.data.choice("auto_broadcast", ("numpy", "none", "explicit"), "numpy")


@modern(*_OPERATORS, inputs=2)
def _binary(site: Site) -> Value:
    _check_broadcast(site)
    x, y = site.inputs
    if site.layer.kind == "divide" and is_whole(x) and site.data.flag("m_pythondiv", True):
        x = site.op("Sub", x, site.op("Mod", x, y))  # so that the quotient is rounded down
    return _combine(site, site.layer.kind, x, y)


@legacy("Eltwise", inputs=MANY[1:])
def _eltwise(site: Site) -> Value:
    kind, terms = site.data.pick("operation", _ELTWISE, "sum"), site.inputs
    if factors := site.data.numbers("coeff", []):
        if kind != "add" or len(factors) != len(terms):
            raise ModelError("coeff must have one factor for each input, and only a sum takes it")
        terms = [scaled(site, x, factor) for x, factor in zip(terms, factors, strict=True)]
    return functools.reduce(lambda x, y: site.cast(_combine(site, kind, x, y), np.float32), terms)


def scaled(site: Site, x: Value, factor: float) -> Value:
    return x if factor == 1 else site.op("Mul", x, factor)


@modern("Mod", inputs=2)
def _remainder(site: Site) -> Value:
    _check_broadcast(site)
    return site.op("Mod", *site.inputs, fmod=1)


@modern("Select", inputs=3)
def _select(site: Site) -> Value:
    _check_broadcast(site)
    return site.op("Where", *site.inputs)


@modern("Convert")
def _convert(site: Site) -> Value:
    return site.cast(site[0], dtype_of(site.data.text("destination_type")))


@modern("Round")
def _round(site: Site) -> Value:
    mode = site.data.choice("mode", ("half_to_even", "half_away_from_zero"), "half_to_even")
    if mode == "half_to_even":
        return site.op("Round", site[0])
    size = site.op("Floor", site.op("Add", site.op("Abs", site[0]), 0.5))
    return site.op("Mul", size, site.op("Sign", site[0]))


@legacy("Power")
def _power(site: Site) -> Value:
    power, scale, shift = map(site.data.number, ("power", "scale", "shift"))
    x = scaled(site, site[0], scale)
    return site.op("Pow", site.op("Add", x, shift) if shift else x, power)


def per_channel(site: Site, name: str, shared: bool = False) -> Value:
    """A blob with a value for each index of axis 1 or, if it may be shared, with one for all."""
    shape, blob = site[0].shape, site.layer.blobs.get(name)
    if shared and blob and site.context.weights.read(blob).size == 1:
        return site.blob(name)
    return site.blob(name, *(shape[1:2] or shape), *[1] * (len(shape) - 2))


@legacy("ScaleShift")
def _scale_shift(site: Site) -> Value:
    shared = site.data.flag("broadcast")
    y = site.op("Mul", site[0], per_channel(site, "weights", shared))
    if "biases" not in site.layer.blobs:
        return y
    return site.op("Add", y, per_channel(site, "biases", shared))


@both("Clamp")
def _clamp(site: Site) -> Value:
    bounds = np.array([site.data.number("min"), site.data.number("max")])
    if is_whole(site[0]):
        bounds = np.clip([np.ceil(bounds[0]), np.floor(bounds[1])], -(2**62), 2**62).astype(int)
    return site.op("Clip", site[0], bounds[0, ...], bounds[1, ...])


@legacy("ReLU")
def _relu(site: Site) -> Value:
    slope = site.data.number("negative_slope", 0)
    return site.op("LeakyRelu", site[0], alpha=slope) if slope else site.op("Relu", site[0])


@legacy("ReLU6")
def _relu6(site: Site) -> Value:
    return site.op("Clip", site[0], 0.0, site.data.number("n", 6.0))


@legacy("PReLU")
def _legacy_prelu(site: Site) -> Value:
    return site.op("PRelu", site[0], per_channel(site, "weights", site.data.flag("channel_shared")))


@legacy("Activation")
def _activation(site: Site) -> Value | list[Value]:
    kind = site.data.choice("type", ("sigmoid", "tanh", "relu", "relu6", "prelu", "clamp", "elu"))
    return TRANSLATIONS[True, kind][0](replace(site, layer=replace(site.layer, type=kind)))


@modern("PReLU", inputs=2)
def _prelu(site: Site) -> Value:
    x, slope = site.inputs
    if slope.ndim == 1 and x.ndim > 2 and slope.shape[0] == x.shape[1]:
        slope = site.reshape(slope, [-1, *[1] * (x.ndim - 2)])
    return site.op("PRelu", x, slope)


# Functions whose parameters are inputs here and attributes in ONNX.
_PARAMETERS = {
    "hardsigmoid": ("HardSigmoid", "alpha", "beta"),
    "selu": ("Selu", "alpha", "gamma"),
    "swish": ("Swish", "alpha"),
}


@modern("HardSigmoid", "Selu", inputs=3)
@modern("Swish", inputs=(1, 2))
def _with_parameters(site: Site) -> Value:
    kind, *names = _PARAMETERS[site.layer.kind]
    values = [site.call.constant(n).item() for n in range(1, len(site.inputs))]
    return site.op(kind, site[0], **dict(zip(names, values, strict=False)))


@legacy("Quantize", inputs=5)
@both("FakeQuantize", inputs=5)
def _quantize(site: Site) -> Value:
    _check_broadcast(site)
    op, (x, low, high, out_low, out_high) = site.op, site.inputs
    steps = float(site.data.integer("levels") - 1)
    if steps < 1:
        raise ModelError("it must have at least 2 levels")
    step = op("Round", op("Mul", op("Div", op("Sub", x, low), op("Sub", high, low)), steps))
    y = op("Add", op("Mul", step, op("Div", op("Sub", out_high, out_low), steps)), out_low)
    y = op("Where", op("Greater", x, op("Max", low, high)), out_high, y)
    return op("Where", op("LessOrEqual", x, op("Min", low, high)), out_low, y)
