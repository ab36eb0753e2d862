"""Operators that combine the elements along some axes: reductions and normalisations."""

from collections.abc import Callable

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.layers import norms
from voxloom.engine.layers.activations import truncate
from voxloom.engine.operators.call import Call, Value, as_whole, axis_of, is_whole, lowers, move

Axes = tuple[int, ...]


def _by(op: str) -> Callable[[Tensor, Axes], Tensor]:
    return lambda x, axes: x.builder.reduce(op, x, axes, keepdims=True)


_sum = _by("add")
_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "GlobalAveragePool": norms.mean,
    "GlobalMaxPool": _by("max"),
    "ReduceL1": lambda x, axes: _sum(x.builder.map("abs", x), axes),
    "ReduceL2": lambda x, axes: x.builder.map("sqrt", _sum(x * x, axes)),
    "ReduceLogSum": lambda x, axes: x.builder.map("log", _sum(x, axes)),
    "ReduceLogSumExp": norms.log_sum_exp,
    "ReduceMax": _by("max"),
    "ReduceMean": norms.mean,
    "ReduceMin": _by("min"),
    "ReduceProd": _by("mul"),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}
_EXACT: dict[str, np.ufunc] = {
    "ReduceMax": np.maximum,
    "ReduceMin": np.minimum,
    "ReduceProd": np.multiply,
    "ReduceSum": np.add,
}
_SOFTMAXES = {"Softmax": norms.softmax, "LogSoftmax": norms.log_softmax}
_LAYER_NORMS = ("LayerNormalization", "RMSNormalization")
_CHANNEL_NORMS = ("InstanceNormalization", "GroupNormalization")
_SEARCHES = {"ArgMax": "max", "ArgMin": "min"}


def spanned(call: Call) -> Axes:
    """Return the axes along which one of this module's operators combines elements."""
    kind, rank = call.type, call[0].ndim
    if kind.startswith("Reduce"):
        axes = tuple(axis_of(axis, rank) for axis in call.setting("axes", 1, ()))
        return axes or tuple(range(0 if call.attribute("noop_with_empty_axes", 0) else rank))
    if kind in _SOFTMAXES and call.opset < 13:
        return tuple(range(call.axis(1), rank))
    if kind in _LAYER_NORMS:
        return tuple(range(call.axis(-1), rank))
    if kind.startswith("Global") or kind in _CHANNEL_NORMS:
        return tuple(range(1 if kind == "GroupNormalization" else 2, rank))
    if kind == "CumSum":
        return (axis_of(call.constant(1).item(), rank),)
    return (call.axis(0 if kind in _SEARCHES else -1),)


def _kept(call: Call, x: Value) -> Value:
    return x if call.attribute("keepdims", 1) else move(x, np.squeeze, spanned(call))


@lowers(*_REDUCTIONS)
def _reduce(call: Call) -> Value:
    x, kind, axes = call[0], call.type, spanned(call)
    if isinstance(x, np.ndarray) and kind in _EXACT:
        return _kept(call, np.asarray(_EXACT[kind].reduce(x, axes, keepdims=True), x.dtype))
    result = _REDUCTIONS[kind](call.tensor(), axes)
    return _kept(call, truncate(result) if is_whole(x) and kind not in _EXACT else result)


@lowers(*_SEARCHES)
def _search(call: Call) -> Value:
    b, x, (axis,) = call.b, call.tensor(), spanned(call)
    best = b.map("equal", x, _by(_SEARCHES[call.type])(x, (axis,)))
    places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    op, nowhere = ("max", -1) if call.attribute("select_last_index", 0) else ("min", places.size)
    return as_whole(_kept(call, _by(op)(b.where(best, places, nowhere), (axis,))))


@lowers("CumSum")
def _running_sum(call: Call) -> Value:
    (axis,) = spanned(call)
    order = slice(None, None, -1 if call.attribute("reverse", 0) else 1)
    x = call.tensor().move(np.moveaxis, axis, 0)[order]
    if call.attribute("exclusive", 0):
        x = call.b.concat([np.zeros((1, *x.shape[1:])), x[:-1]])
    reach = 1
    while reach < x.shape[0]:  # doubling, so a long axis takes few nodes
        x = call.b.concat([x[:reach], x[reach:] + x[:-reach]])
        reach *= 2
    return x[order].move(np.moveaxis, 0, axis)


@lowers(*_SOFTMAXES)
def _softmax(call: Call) -> Value:
    return _SOFTMAXES[call.type](call.tensor(), spanned(call))


@lowers("LpNormalization")
def _unit_length(call: Call) -> Value:
    x, order = call.tensor(), call.attribute("p", 2)
    length = _REDUCTIONS[f"ReduceL{order}"](x, spanned(call))
    return call.b.where(call.b.map("equal", length, 0), 0, x / length)


@lowers(*_LAYER_NORMS)
def _layer_norm(call: Call) -> list[Value]:
    x, axes, statistics = call.tensor(), spanned(call), list[Value]()
    if call.type == "LayerNormalization":
        statistics.append(norms.mean(x, axes))
        x = x - statistics[0]
    statistics.append(norms.inverse_rms(x, axes, call.attribute("epsilon", 1e-5)))
    y = x * statistics[-1] * call[1]
    return [y + call[2] if call.has(2) else y, *statistics[: len(call.op.outputs[1:])]]


@lowers(*_CHANNEL_NORMS)
def _channel_norm(call: Call) -> Value:
    x = call.tensor()
    batch, channels = x.shape[:2]
    groups = x.reshape(batch, call.attribute("num_groups", channels), -1)
    centred = groups - norms.mean(groups)
    y = centred * norms.inverse_rms(centred, -1, call.attribute("epsilon", 1e-5))
    # Opset 18 has a scale for each group, and the others one for each channel.
    y = y.reshape(batch, call[1].size, -1) * call[1][:, None] + call[2][:, None]
    return y.reshape(*x.shape)


@lowers("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    if call.attribute("training_mode", 0):
        raise ModelError("it is in training mode: export the model for inference")
    x = call.tensor()
    shape = (x.shape[1], *[1] * (x.ndim - 2)) if call.attribute("spatial", 1) else x.shape[1:]
    scale, shift, mean, variance = (
        call.constant(position).astype(np.float64).reshape(shape) for position in range(1, 5)
    )
    scale = scale / np.sqrt(variance + call.attribute("epsilon", 1e-5))
    return call.b.map("add", x * scale, shift - mean * scale)
