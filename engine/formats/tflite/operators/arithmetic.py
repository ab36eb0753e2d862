"""Operators that work element by element or along axes, and branches and loops."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.tflite.translation import ACTIVATIONS, Site, translates
from voxloom.engine.operators.body import Body
from voxloom.engine.operators.call import Value, axis_of
from voxloom.engine.operators.control import check_rounds

# Those that ONNX has too: under the same name, as LogSoftmax is LOG_SOFTMAX, or under another.
_SAME = (
    "ABS ADD CEIL COS DIV ELU EQUAL EXP FLOOR GREATER HARD_SWISH LESS LOG LOG_SOFTMAX MUL NEG POW "
    "RANGE ROUND SIGN SIN SQRT SUB"
)
_TWINS = {name: name.title().replace("_", "") for name in _SAME.split()} | {
    "ADD_N": "Sum",
    "DEQUANTIZE": "Identity",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "PRELU": "PRelu",
    "QUANTIZE": "Identity",
    "SELECT_V2": "Where",
}
_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}


@translates(*_TWINS)
def _twin(site: Site) -> Value:
    return site.activated(site.op(_TWINS[site.type], *site.call.values))


@translates(*ACTIVATIONS)
def _activate(site: Site) -> Value:
    return site.activated(site[0])


@translates("LEAKY_RELU")
def _leaky_relu(site: Site) -> Value:
    return site.op("LeakyRelu", site[0], alpha=site.option("Alpha"))


@translates("GELU")
def _gelu(site: Site) -> Value:
    return site.op("Gelu", site[0], approximate="tanh" if site.option("Approximate") else "none")


@translates("RSQRT")
def _inverse_root(site: Site) -> Value:
    return site.op("Reciprocal", site.op("Sqrt", site[0]))


@translates("SQUARE", "SQUARED_DIFFERENCE")
def _square(site: Site) -> Value:
    x = site[0] if site.type == "SQUARE" else site.op("Sub", site[0], site[1])
    return site.op("Mul", x, x)


@translates("NOT_EQUAL")
def _unequal(site: Site) -> Value:
    return site.op("Not", site.op("Equal", site[0], site[1]))


@translates("FLOOR_MOD", "FLOOR_DIV")
def _floored(site: Site) -> Value:
    rest = site.op("Mod", site[0], site[1])
    if site.type == "FLOOR_MOD":
        return rest
    quotient = site.op("Div", site.op("Sub", site[0], rest), site[1])
    return site.op("CastLike", site.op("Round", quotient), site[0])


@translates("SELECT")
def _select(site: Site) -> Value:
    missing = range(site[0].ndim, site[1].ndim)  # a vector chooses whole rows
    test = site.op("Unsqueeze", site[0], missing) if missing else site[0]
    return site.op("Where", test, site[1], site[2])


@translates("CAST")
def _cast(site: Site) -> Value:
    (result,) = site.operator.outputs
    if result.dtype is None:
        raise ModelError(f"it casts to {result.type}, which is not supported")
    return site.cast(site[0], result.dtype)


@translates(*_REDUCTIONS)
def _reduce(site: Site) -> Value:
    axes = sorted({axis_of(axis, site[0].ndim) for axis in site.integers(1)})
    kind, keep = _REDUCTIONS[site.type], site.option("KeepDims")
    return site.op(kind, site[0], axes, keepdims=keep) if axes else site[0]


@translates("ARG_MAX", "ARG_MIN")
def _search(site: Site) -> Value:
    kind = "ArgMax" if site.type == "ARG_MAX" else "ArgMin"
    return site.op(kind, site[0], axis=site.integers(1)[0], keepdims=0)


@translates("CUMSUM")
def _running_sum(site: Site) -> Value:
    how = {"exclusive": site.option("Exclusive"), "reverse": site.option("Reverse")}
    return site.op("CumSum", site[0], site[1], **how)


@translates("SOFTMAX")
def _softmax(site: Site) -> Value:
    beta = float(site.option("Beta"))
    return site.op("Softmax", site[0] if beta == 1 else site.op("Mul", site[0], beta))


@translates("L2_NORMALIZATION")
def _unit_length(site: Site) -> Value:
    return site.op("Div", site[0], site.op("Max", site.op("ReduceL2", site[0], [-1]), 1e-6))


@translates("RFFT2D")
def _fourier(site: Site) -> Value:
    rows, points = site.integers(1)
    if rows != 1 or site[0].shape[-2] != 1:
        raise ModelError("only transforms along the last axis are supported")
    return site.op("DFT", site.op("Unsqueeze", site[0], [-1]), points, onesided=1)


@translates("REAL", "IMAG")
def _part(site: Site) -> Value:
    return site.op("Gather", site[0], int(site.type == "IMAG"), axis=-1)


@translates("COMPLEX_ABS")
def _magnitude(site: Site) -> Value:
    return site.op("ReduceL2", site[0], [-1], keepdims=0)


@translates("IF")
def _branch(site: Site) -> list[Value]:
    call = site.call

    def run(body: Body, _: Sequence[Value]) -> list[Value]:  # ONNX's branches take no inputs
        return call.run(body, call.values[1:])

    yes, no = call.attribute("ThenSubgraphIndex"), call.attribute("ElseSubgraphIndex")
    inner = replace(site, call=replace(call, run=run))
    return inner.ops("If", len(call.op.outputs), site[0], then_branch=yes, else_branch=no)


@translates("WHILE")
def _loop(site: Site) -> list[Value]:
    site.refuse_time()
    call, carried = site.call, site.call.values
    for rounds in itertools.count(1):
        (going,) = call.run(call.attribute("CondSubgraphIndex"), carried)
        if not isinstance(going, np.ndarray):
            raise ModelError("when it stops depends on the data; only a fixed count is supported")
        if not going.item():
            break
        check_rounds(rounds)
        carried = call.run(call.attribute("BodySubgraphIndex"), carried)
    return carried
