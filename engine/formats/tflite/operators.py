"""The translation of each TFLite operator. Importing this fills `translation.TRANSLATIONS`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.tflite.translation import ACTIVATIONS, OperatorCall, moves, translates
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators.body import Body
from voxloom.engine.operators.call import Value, axis_of, move
from voxloom.engine.operators.control import check_rounds
from voxloom.engine.operators.macros import FAR

# Those that ONNX has too: under the same name, as LogSoftmax is LOG_SOFTMAX, or under another.
_SAME = (
    "ABS ADD CEIL COS DIV ELU EQUAL EXP FLOOR GREATER HARD_SWISH LEAKY_RELU LESS LOG "
    "LOG_SOFTMAX MUL NEG POW RANGE ROUND SIGN SIN SQRT SUB"
)
_TWINS = {name: name.title().replace("_", "") for name in _SAME.split()} | {
    "ADD_N": "Sum",
    "CUMSUM": "CumSum",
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
_MOVING_TWINS = {
    "BROADCAST_TO": "Expand",
    "CONCATENATION": "Concat",
    "EXPAND_DIMS": "Unsqueeze",
    "GATHER_ND": "GatherND",
    "SHAPE": "Shape",
    "TILE": "Tile",
}
# The attributes that twins take from options of the same names.
_ATTRIBUTES = {"Concat": ["axis"], "CumSum": ["exclusive", "reverse"], "LeakyRelu": ["alpha"]}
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
@moves(*_MOVING_TWINS)
def _twin(call: OperatorCall) -> Value:
    kind = _TWINS.get(call.type) or _MOVING_TWINS[call.type]
    attributes = {name: call.option(name.title()) for name in _ATTRIBUTES.get(kind, ())}
    return call.activated(call.emit(kind, *call.values, **attributes))


@translates(*ACTIVATIONS)
def _activate(call: OperatorCall) -> Value:
    return call.activated(call[0])


@translates("GELU")
def _gelu(call: OperatorCall) -> Value:
    return call.emit("Gelu", call[0], approximate="tanh" if call.option("Approximate") else "none")


@translates("RSQRT")
def _inverse_root(call: OperatorCall) -> Value:
    return call.emit("Reciprocal", call.emit("Sqrt", call[0]))


@translates("SQUARE", "SQUARED_DIFFERENCE")
def _square(call: OperatorCall) -> Value:
    x = call[0] if call.type == "SQUARE" else call.emit("Sub", call[0], call[1])
    return call.emit("Mul", x, x)


@translates("NOT_EQUAL")
def _unequal(call: OperatorCall) -> Value:
    return call.emit("Not", call.emit("Equal", call[0], call[1]))


@translates("FLOOR_MOD", "FLOOR_DIV")
def _floored(call: OperatorCall) -> Value:
    rest = call.emit("Mod", call[0], call[1])
    if call.type == "FLOOR_MOD":
        return rest
    quotient = call.emit("Div", call.emit("Sub", call[0], rest), call[1])
    return call.emit("CastLike", call.emit("Round", quotient), call[0])


@translates("SELECT")
def _select(call: OperatorCall) -> Value:
    missing = range(call[0].ndim, call[1].ndim)  # a vector chooses whole rows
    test = call.emit("Unsqueeze", call[0], missing) if missing else call[0]
    return call.emit("Where", test, call[1], call[2])


@translates("CAST")
def _cast(call: OperatorCall) -> Value:
    (result,) = call.operator.outputs
    if result.dtype is None:
        raise ModelError(f"it casts to {result.type}, which is not supported")
    return call.cast(call[0], result.dtype)


@translates(*_REDUCTIONS)
def _reduce(call: OperatorCall) -> Value:
    axes = sorted({axis_of(axis, call[0].ndim) for axis in call.integers(1)})
    kind, keep = _REDUCTIONS[call.type], call.option("KeepDims")
    return call.emit(kind, call[0], axes, keepdims=keep) if axes else call[0]


@translates("ARG_MAX", "ARG_MIN")
def _search(call: OperatorCall) -> Value:
    kind = "ArgMax" if call.type == "ARG_MAX" else "ArgMin"
    return call.emit(kind, call[0], axis=call.integers(1)[0], keepdims=0)


@translates("SOFTMAX")
def _softmax(call: OperatorCall) -> Value:
    beta = float(call.option("Beta"))
    return call.emit("Softmax", call[0] if beta == 1 else call.emit("Mul", call[0], beta))


@translates("L2_NORMALIZATION")
def _unit_length(call: OperatorCall) -> Value:
    return call.emit("Div", call[0], call.emit("Max", call.emit("ReduceL2", call[0], [-1]), 1e-6))


@translates("RFFT2D")
def _fourier(call: OperatorCall) -> Value:
    rows, points = call.integers(1)
    if rows != 1 or call[0].shape[-2] != 1:
        raise ModelError("only transforms along the last axis are supported")
    return call.emit("DFT", call.emit("Unsqueeze", call[0], [-1]), points, onesided=1)


@translates("REAL", "IMAG")
def _part(call: OperatorCall) -> Value:
    return call.emit("Gather", call[0], int(call.type == "IMAG"), axis=-1)


@translates("COMPLEX_ABS")
def _magnitude(call: OperatorCall) -> Value:
    return call.emit("ReduceL2", call[0], [-1], keepdims=0)


@translates("IF")
def _branch(call: OperatorCall) -> list[Value]:
    def run(body: Body, _: Sequence[Value]) -> list[Value]:  # ONNX's branches take no inputs
        return call.run(body, call.values[1:])

    yes, no = call.attribute("ThenSubgraphIndex"), call.attribute("ElseSubgraphIndex")
    inner = replace(call, run=run)
    return inner.emit_many("If", len(call.op.outputs), call[0], then_branch=yes, else_branch=no)


@translates("WHILE")
def _loop(call: OperatorCall) -> list[Value]:
    call.refuse_time()
    carried = call.values
    for rounds in itertools.count(1):
        (going,) = call.run(call.attribute("CondSubgraphIndex"), carried)
        if not isinstance(going, np.ndarray):
            raise ModelError("when it stops depends on the data; only a fixed count is supported")
        if not going.item():
            break
        check_rounds(rounds)
        carried = call.run(call.attribute("BodySubgraphIndex"), carried)
    return carried


# Operators that make constants or only move data.


@translates("FILL")
def _fill(call: OperatorCall) -> Value:
    return call.emit("Expand", call[1], call[0])


@translates("ZEROS_LIKE")
def _zeros(call: OperatorCall) -> Value:
    zero = np.zeros((), call.operator.outputs[0].dtype)
    return call.emit("Expand", zero, call.emit("Shape", call[0]))


@moves("RESHAPE")
def _reshape(call: OperatorCall) -> Value:
    given = call.has(1) and call[1].ndim == 1
    shape = call[1] if given else call.attribute("NewShape")
    return call.emit("Reshape", call[0], shape, allowzero=1)


@moves("SQUEEZE")
def _squeeze(call: OperatorCall) -> Value:
    return call.emit("Squeeze", call[0], call.option("SqueezeDims") or None)


@moves("TRANSPOSE")
def _transpose(call: OperatorCall) -> Value:
    order = [axis_of(n, call[0].ndim) for n in call.integers(1)]
    return call.emit("Transpose", call[0], perm=order)


@moves("PACK")
def _stack(call: OperatorCall) -> Value:
    axis = call.option("Axis")
    parts = [call.emit("Unsqueeze", x, [axis]) for x in call.values]
    return call.emit("Concat", *parts, axis=axis)


@moves("UNPACK")
def _unstack(call: OperatorCall) -> list[Value]:
    axis = call.option("Axis")
    parts = call.split(call[0], [1] * len(call.operator.outputs), axis)
    return [call.emit("Squeeze", x, [axis]) for x in parts]


@moves("SPLIT")
def _split_evenly(call: OperatorCall) -> list[Value]:
    (axis,), count = call.integers(0), len(call.operator.outputs)
    return call.split(call[1], [call[1].shape[axis] // count] * count, axis)


@moves("SPLIT_V")
def _split(call: OperatorCall) -> list[Value]:
    return call.split(call[0], call.integers(1), call.integers(2)[0])


@moves("SLICE")
def _slice(call: OperatorCall) -> Value:
    starts, sizes = call.integers(1), call.integers(2)
    ends = [FAR if size < 0 else start + size for start, size in zip(starts, sizes, strict=True)]
    return call.emit("Slice", call[0], starts, ends)


@moves("STRIDED_SLICE")
def _strided_slice(call: OperatorCall) -> Value:
    if call.option("Offset"):
        raise ModelError("ends that count from the starts are not supported")
    masks = (call.option(f"{x}Mask") for x in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis"))
    return call.strided_slice([{n for n in range(32) if bits >> n & 1} for bits in masks])


@moves("REVERSE_V2")
def _reverse(call: OperatorCall) -> Value:
    axes = call.integers(1)
    return call.emit("Slice", call[0], [-1] * len(axes), [-FAR] * len(axes), axes, [-1] * len(axes))


@moves("GATHER")
def _gather(call: OperatorCall) -> Value:
    if call.option("BatchDims"):
        raise ModelError("batch_dims is not supported")
    return call.emit("Gather", call[0], call[1], axis=call.option("Axis"))


@moves("DYNAMIC_UPDATE_SLICE")
def _update(call: OperatorCall) -> Value:
    x, part = call[0], call[1]
    starts = np.clip(call.integers(2), 0, np.subtract(x.shape, part.shape))
    return call.emit("ScatterND", x, np.moveaxis(np.indices(part.shape), 0, -1) + starts, part)


def _ends(call: OperatorCall, position: int) -> list[list[int]]:
    """Read the amounts of padding before each axis, and those after."""
    amounts = call.integers(position)
    return [amounts[::2], amounts[1::2]]


@moves("PAD", "PADV2", "MIRROR_PAD")
def _pad(call: OperatorCall) -> Value:
    before, after = _ends(call, 1)
    if call.option("Mode"):
        return call.pad_symmetric(call[0], before, after)
    mode = "reflect" if call.type == "MIRROR_PAD" else "constant"
    return call.emit("Pad", call[0], before + after, call.get(2), mode=mode)


# These two go round a dilated convolution. Between them, each phase is a batch of its own.


@moves("SPACE_TO_BATCH_ND")
def _to_batch(call: OperatorCall) -> Value:
    call.refuse_time()
    blocks, (before, after) = call.integers(1), _ends(call, 2)
    x = call.emit("Pad", call[0], before + after, None, range(1, len(blocks) + 1))
    for axis, block in reversed(list(enumerate(blocks, 1))):
        x = x.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :])
        x = move(x, np.moveaxis, axis + 1, 0)
        x = x.reshape(-1, *x.shape[2:])
    return x


@moves("BATCH_TO_SPACE_ND")
def _to_space(call: OperatorCall) -> Value:
    call.refuse_time()
    x, blocks, (before, after) = call[0], call.integers(1), _ends(call, 2)
    for axis, block in enumerate(blocks, 1):
        x = move(x.reshape(block, -1, *x.shape[1:]), np.moveaxis, 0, axis + 1)
        x = x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])
    return call.emit("Slice", x, before, [-n or FAR for n in after], range(1, len(blocks) + 1))


# Matrix products, convolutions, pooling and recurrences.


@translates("FULLY_CONNECTED")
def _dense(call: OperatorCall) -> Value:
    if call.option("WeightsFormat"):
        raise ModelError("shuffled weights are not supported")
    x, (_, taps) = call[0], call[1].shape
    if not call.option("KeepNumDims") and x.shape[1:] != (taps,):
        x = call.reshape(x, [-1, taps])
    y = call.emit("MatMul", x, call[1].transpose())
    return call.activated(call.emit("Add", y, call[2]) if call.has(2) else y)


@translates("BATCH_MATMUL")
def _product(call: OperatorCall) -> Value:
    x = call.transpose_matrices(call[0]) if call.option("AdjX") else call[0]
    y = call.transpose_matrices(call[1]) if call.option("AdjY") else call[1]
    return call.emit("MatMul", x, y)


def _slide(call: OperatorCall, kind: str, x: Value, *operands: Any, **attributes: Any) -> Value:
    """Apply ONNX's operator, which has the channels second, to a tensor that has them last."""
    attributes.setdefault("auto_pad", "VALID" if call.option("Padding") else "SAME_UPPER")
    attributes["strides"] = [call.option("StrideH"), call.option("StrideW")]
    attributes["dilations"] = [call.attribute(f"Dilation{x}Factor", 1) for x in "HW"]
    y = call.emit(kind, call.emit("Transpose", x, perm=[0, 3, 1, 2]), *operands, **attributes)
    return call.activated(call.emit("Transpose", y, perm=[0, 2, 3, 1]))


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolve(call: OperatorCall) -> Value:
    order = (0, 3, 1, 2) if call.type == "CONV_2D" else (3, 0, 1, 2)
    weights = call.constant(1).transpose(order)
    groups = call[0].shape[-1] // weights.shape[1]
    return _slide(call, "Conv", call[0], weights, call.get(2), group=groups)


@translates("TRANSPOSE_CONV")
def _convolve_transposed(call: OperatorCall) -> Value:
    weights = call.constant(1).transpose(3, 0, 1, 2)
    fit = {"output_shape": call.integers(0)[1:3], "auto_pad": "SAME_UPPER"}
    return _slide(call, "ConvTranspose", call[2], weights, call.get(3), **fit)


@translates("MAX_POOL_2D", "AVERAGE_POOL_2D")
def _pool(call: OperatorCall) -> Value:
    kind = "MaxPool" if call.type == "MAX_POOL_2D" else "AveragePool"
    kernel = [call.option("FilterHeight"), call.option("FilterWidth")]
    return _slide(call, kind, call[0], kernel_shape=kernel)


@translates("SVDF")
def _svdf(call: OperatorCall) -> list[Value]:
    """Filter the features, and then that filter's last results, which are the state."""
    call.refuse_time()
    b, taps = call.b, call.constant(2)
    new = b.affine(call.tensor(), call.constant(1))
    history = b.concat([call[4].reshape(-1, *taps.shape)[..., 1:], new[..., None]], -1)
    terms = (history * taps).reshape(new.shape[0], -1, call.option("Rank") * taps.shape[1])
    y = b.reduce("add", terms)
    return [call.activated(y + call[3] if call.has(3) else y), history.reshape(*call[4].shape)]


# Where an LSTM's inputs start. Each group has the gates i, f, c and o; peepholes lack c.
_WEIGHTS, _RECURRENT, _PEEPHOLES, _BIASES, _PROJECTION, _STATES, _NORMS = 1, 5, 9, 12, 16, 18, 20


@translates("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(call: OperatorCall) -> list[Value]:
    single, activation = call.type == "LSTM", call.activation()
    for feature, present in {
        "a projection": call.has(_PROJECTION),
        "layer normalisation": call.has(_NORMS + 1),
        "the basic kernel": call.option("KernelType"),
        "diagonal recurrent weights": call.option("DiagonalRecurrentTensors"),
        "an activation other than tanh or ReLU": activation not in ("TANH", "RELU"),
    }.items():
        if present:
            raise ModelError(f"an LSTM with {feature} is not supported")

    def gates(first: int, *order: int) -> Array:
        """Join the gates in ONNX's order. A missing input gate is the negated forget gate."""
        admit = call.constant(first) if call.has(first) else -call.constant(first + 1)
        return np.concatenate([admit, *(call.constant(first + n) for n in order)])[None]

    weights, recurrent, bias = (gates(n, 3, 1, 2) for n in (_WEIGHTS, _RECURRENT, _BIASES))
    peepholes = gates(_PEEPHOLES, 2, 1) if call.has(_PEEPHOLES + 1) else None
    layout = int(not single and not call.option("TimeMajor"))  # also the axis of time
    x = call.emit("Unsqueeze", call[0], [0]) if single else call[0]
    check_rounds(x.shape[layout])
    shape = [x.shape[1 - layout], recurrent.shape[-1]]
    states = call[_STATES], call[_STATES + 1]
    h, c = (call.emit("Unsqueeze", call.reshape(state, shape), [layout]) for state in states)
    operands = x, weights, recurrent, np.hstack([bias, 0 * bias]), None, h, c, peepholes
    settings = {"layout": layout, "cell_clip": call.option("CellClip") or None}
    activations = ["sigmoid", activation, activation]
    y, *last = call.emit_many("LSTM", 3, *operands, activations=activations, **settings)
    y = call.emit("Squeeze", y, [0, 1] if single else [1 + layout])
    return [y, *(call.reshape(new, old.shape) for new, old in zip(last, states, strict=True))]
