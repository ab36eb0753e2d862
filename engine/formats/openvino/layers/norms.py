"""Layers that combine elements along some axes: reductions and normalisations."""

from collections.abc import Sequence

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.layers.elementwise import per_channel
from voxloom.engine.formats.openvino.translation import LayerCall, both, legacy, modern
from voxloom.engine.operators.call import Value, axis_of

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
