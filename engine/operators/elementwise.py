"""Operators that work element by element, with broadcasting."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.layers import activations as act
from voxloom.engine.operators.body import dtype_of
from voxloom.engine.operators.call import Call, Value, as_whole, is_whole, lowers


def _primitive(op: str) -> Callable[..., Tensor]:
    return lambda *operands: operands[0].builder.map(op, *operands)


_exp, _equal = _primitive("exp"), _primitive("equal")

# Functions of one tensor, with their attributes' defaults. Recurrent nodes name them too.
FUNCTIONS: dict[str, tuple[Callable[..., Tensor], dict[str, Any]]] = {
    **{
        name: (_primitive(name.lower()), {})
        for name in ("Atan", "Cos", "Erf", "Exp", "Log", "Round", "Sigmoid", "Sin", "Sqrt", "Tanh")
    },
    "Celu": (lambda x, alpha: act.elu(x / alpha, 1) * alpha, {"alpha": 1.0}),
    "Cosh": (lambda x: (_exp(x) + _exp(-x)) * 0.5, {}),
    "Elu": (act.elu, {"alpha": 1.0}),
    "Gelu": (lambda x, form: act.gelu(x, form == "tanh"), {"approximate": "none"}),
    "HardSigmoid": (act.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (lambda x: x * act.hard_sigmoid(x, 1 / 6, 0.5), {}),
    "LeakyRelu": (act.leaky_relu, {"alpha": 0.01}),
    "Mish": (lambda x: x * act.tanh(act.softplus(x)), {}),
    "Reciprocal": (lambda x: 1 / x, {}),
    "Relu": (act.relu, {}),
    "Selu": (
        lambda x, alpha, gamma: act.elu(x, alpha) * gamma,
        {"alpha": 1.6732632, "gamma": 1.050701},
    ),
    "Sinh": (lambda x: (_exp(x) - _exp(-x)) * 0.5, {}),
    "Softplus": (act.softplus, {}),
    "Softsign": (act.softsign, {}),
    "Swish": (lambda x, alpha: x * act.sigmoid(x * alpha), {"alpha": 1.0}),
    "Tan": (lambda x: _primitive("sin")(x) / _primitive("cos")(x), {}),
    "ThresholdedRelu": (act.thresholded_relu, {"alpha": 1.0}),
}


def _extreme(op: str) -> Callable[[Tensor, Tensor], Tensor]:
    def function(x: Tensor, y: Tensor) -> Tensor:
        # A NaN comes through only as the second operand, so a constant goes first.
        swap = x.builder.known(y.cells) is not None
        return x.builder.map(op, *((y, x) if swap else (x, y)))

    return function


# Operators that shape arithmetic uses: on constants, in their own type; and on tensors.
_ARITHMETIC: dict[str, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    "Abs": (np.abs, _primitive("abs")),
    "Add": (np.add, _primitive("add")),
    "Ceil": (np.ceil, act.ceil),
    "Floor": (np.floor, _primitive("floor")),
    "Mul": (np.multiply, _primitive("mul")),
    "Neg": (np.negative, _primitive("neg")),
    "Sign": (np.sign, act.sign),
    "Sub": (np.subtract, _primitive("sub")),
    "Where": (np.where, _primitive("where")),
}
_FOLDS: dict[str, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    "Max": (np.maximum, _extreme("max")),
    "Min": (np.minimum, _extreme("min")),
    "Sum": (np.add, _primitive("add")),
    "Mean": (np.add, _primitive("add")),
}
_TESTS: dict[str, tuple[Callable[..., Any], Callable[..., Tensor]]] = {
    "And": (np.logical_and, _primitive("mul")),
    "Equal": (np.equal, _equal),
    "Greater": (np.greater, lambda x, y: x > y),
    "GreaterOrEqual": (np.greater_equal, lambda x, y: x >= y),
    "IsNaN": (np.isnan, lambda x: 1 - _equal(x, x)),
    "Less": (np.less, lambda x, y: x < y),
    "LessOrEqual": (np.less_equal, lambda x, y: x <= y),
    "Not": (np.logical_not, lambda x: 1 - x),
    "Or": (np.logical_or, _primitive("max")),
    "Xor": (np.logical_xor, lambda x, y: 1 - _equal(x, y)),
}


def _apply(
    call: Call, values: list[Value], exact: Callable[..., Any], lowered: Callable[..., Tensor]
) -> Value:
    """Compute constants exactly, in their own type, and lower anything else."""
    if any(isinstance(value, Tensor) for value in values):
        return lowered(*map(call.b.tensor, values))
    if isinstance(exact, np.ufunc) and exact.nin != len(values):  # it would write to the last
        raise ModelError(f"it takes {exact.nin} input(s), not {len(values)}")
    limits.check_size(np.broadcast_shapes(*(x.shape for x in values)), limits.MAX_WEIGHTS)
    return np.asarray(exact(*values))


@lowers(*FUNCTIONS)
def _function(call: Call) -> Value:
    function, defaults = FUNCTIONS[call.type]
    return function(call.tensor(), *(call.attribute(*entry) for entry in defaults.items()))


@lowers(*_ARITHMETIC)
def _arithmetic(call: Call) -> Value:
    return _apply(call, call.values, *_ARITHMETIC[call.type])


@lowers(*_FOLDS)
def _fold(call: Call) -> Value:
    forms = _FOLDS[call.type]
    result = functools.reduce(lambda x, y: _apply(call, [x, y], *forms), call.values)
    return result / len(call.inputs) if call.type == "Mean" else result


@lowers(*_TESTS)
def _test(call: Call) -> Value:
    return as_whole(_apply(call, call.values, *_TESTS[call.type]))


@lowers("Div")
def _divide(call: Call) -> Value:
    if not is_whole(call[0]):
        return _apply(call, call.values, np.divide, _primitive("div"))
    return _apply(call, call.values, _quotient, lambda x, y: act.truncate(x / y))


def _quotient(x: Array, y: Array) -> Array:
    """Integers divide towards zero."""
    if not y.all():
        raise ModelError("it divides an integer by zero")
    return np.asarray((x - np.fmod(x, y)) // y)


@lowers("Mod")
def _remainder(call: Call) -> Value:
    fmod = call.attribute("fmod", 0)
    exact, rounded = (np.fmod, act.truncate) if fmod else (np.mod, _primitive("floor"))
    return _apply(call, call.values, exact, lambda x, y: x - rounded(x / y) * y)


@lowers("Pow")
def _power(call: Call) -> Value:
    def exact(x: Array, y: Array) -> Array:
        return np.asarray(np.power(x.astype(np.float64), y)).astype(x.dtype)

    return _apply(call, call.values, exact, functools.partial(act.power, call.b))


@lowers("PRelu")
def _prelu(call: Call) -> Value:
    return act.leaky_relu(call.tensor(), call[1])


@lowers("Clip")
def _clip(call: Call) -> Value:
    x = call[0]
    for position, bound in (1, "Max"), (2, "Min"):
        if call.has(position):
            x = _apply(call, [x, call[position]], *_FOLDS[bound])
    return x


@lowers("Identity")
def _identity(call: Call) -> Value:
    return call[0]


@lowers("Dropout")
def _dropout(call: Call) -> list[Value]:
    if call.has(2) and call.constant(2).any():
        raise ModelError("it is in training mode: export the model for inference")
    return [call[0], np.ones(call[0].shape, np.bool_)]


@lowers("Cast", "CastLike")
def _cast(call: Call) -> Value:
    x = call[0]
    if call.type == "Cast":
        dtype = dtype_of(call.attribute("to"))
    elif isinstance(like := call[1], Tensor):
        dtype = np.dtype(np.int64 if is_whole(like) else np.float32)
    else:
        dtype = like.dtype
    if dtype is None:
        raise ModelError("it casts to a type that is not supported")
    if not isinstance(x, Tensor):
        return x.astype(dtype, copy=False)
    if dtype.kind == "f":
        return Tensor(call.b, x.cells)
    if dtype.kind == "b":
        return as_whole(1 - _equal(x, 0))
    return x if is_whole(x) else as_whole(act.truncate(x))
