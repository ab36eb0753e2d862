"""Matrix products, convolutions, pooling and recurrences."""

from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.layers.arithmetic import scaled
from voxloom.engine.formats.openvino.markup import Attributes, items
from voxloom.engine.formats.openvino.translation import LayerCall, legacy, modern
from voxloom.engine.graph.cells import Array
from voxloom.engine.layers.convolution import SlidingWindow
from voxloom.engine.operators.call import Value
from voxloom.engine.operators.recurrent import CELLS

_PADDING = {"explicit": "NOTSET", "notset": "NOTSET", "valid": "VALID"}
_PADDING |= {"same_upper": "SAME_UPPER", "same_lower": "SAME_LOWER"}


@legacy("FullyConnected", "InnerProduct")
def _dense(call: LayerCall) -> Value:
    x, width = call.emit("Flatten", call[0], axis=1), call.data.integer("out-size")
    weights = call.blob("weights", width, x.shape[1])
    y = call.emit("Gemm", x, weights, call.biases(width), transB=1)
    return call.reshape(y, [*y.shape, *[1] * (len(call.shape) - 2)])


@modern("MatMul", inputs=2)
def _matmul(call: LayerCall) -> Value:
    def operand(x: Value, flag: str) -> Value:
        if x.ndim < 2 or not call.data.flag(flag):
            return x
        return call.once(flag, call.transpose_matrices, x)

    return call.emit("MatMul", operand(call[0], "transpose_a"), operand(call[1], "transpose_b"))


@legacy("Gemm", inputs=(2, 3))
def _gemm(call: LayerCall) -> Value:
    y = scaled(call, _matmul(call), call.data.number("alpha", 1))
    if not call.has(2):
        return y
    return call.emit("Add", y, scaled(call, call[2], call.data.number("beta", 1)))


def _listed(data: Attributes, rank: int) -> dict[str, Any]:
    """Read a window's attributes as ONNX has them, from the spelling with lists."""
    before = data.integers("pads_begin", []) or [0] * rank
    return {
        "strides": data.integers("strides", []) or [1] * rank,
        "dilations": data.integers("dilations", []) or [1] * rank,
        "pads": before + (data.integers("pads_end", []) or before),
        "auto_pad": data.pick("auto_pad", _PADDING, "explicit"),
    }


def _window(data: Attributes) -> dict[str, Any]:
    """Read a window's attributes and its kernel, from any of legacy files' three spellings."""
    if "kernel" in data:
        kernel = data.integers("kernel")
        return _listed(data, len(kernel)) | {"kernel_shape": kernel}

    def pair(stem: str, default: int, caffe: str) -> list[int]:
        names = [(f"{stem}-{axis}", f"{stem}_{side}", caffe) for axis, side in ("yh", "xw")]
        return [data.integer(data.spelling(*spellings), default) for spellings in names]

    kernel, before = pair("kernel", 0, "kernel_size"), pair("pad", 0, "pad")
    if min(kernel) < 1:
        raise ModelError("its kernel is missing, or not positive")
    return _listed(data, 2) | {
        "kernel_shape": kernel,
        "strides": [stride or 1 for stride in pair("stride", 1, "stride")],
        "dilations": pair("dilation", 1, "dilation"),
        "pads": [*before, data.integer("pad-b", before[0]), data.integer("pad-r", before[1])],
    }


@legacy("Convolution", "Deconvolution")
def _legacy_convolution(call: LayerCall) -> Value:
    window, groups = _window(call.data), call.data.integer("group", 1)
    channels, width = call[0].shape[1], call.data.integer("output")
    if groups < 1 or channels % groups or width % groups:
        raise ModelError(f"{groups} group(s) do not divide {channels} and {width} channels")
    if call.layer.kind == "convolution":
        kind, shape = "Conv", (width, channels // groups)
    else:
        kind, shape = "ConvTranspose", (channels, width // groups)
    weights = call.blob("weights", *shape, *window["kernel_shape"])
    return call.emit(kind, call[0], weights, call.biases(width), group=groups, **window)


@modern("Convolution", "GroupConvolution", inputs=2)
@modern("ConvolutionBackpropData", "GroupConvolutionBackpropData", inputs=(2, 3))
def _convolution(call: LayerCall) -> Value:
    x, weights = call[0], call.constant(1)
    window = _listed(call.data, x.ndim - 2)
    if call.layer.kind.startswith("group"):
        window["group"], weights = len(weights), weights.reshape(-1, *weights.shape[2:])
    if not call.layer.kind.endswith("backpropdata"):
        return call.emit("Conv", x, weights, **window)
    window["output_padding"] = call.data.integers("output_padding", []) or None
    if "SAME" in window["auto_pad"]:
        if call.has(2):
            window["output_shape"] = call.integers(2)
            # An odd amount is cut at the other end than in ONNX.
            window["auto_pad"] = "SAME_LOWER" if "UPPER" in window["auto_pad"] else "SAME_UPPER"
        else:  # with no shape to reach, nothing is cut
            window["auto_pad"] = "VALID"
    elif call.has(2):
        raise ModelError("an output shape is supported only with auto_pad=same_upper or same_lower")
    return call.emit("ConvTranspose", x, weights, **window)


@legacy("Pooling")
@modern("MaxPool", "AvgPool")
def _pool(call: LayerCall) -> Value:
    data, old = call.data, call.layer.legacy
    if not old:
        greatest = call.layer.kind == "maxpool"
    elif "kernel" in data or "kernel-x" in data:
        greatest = data.choice("pool-method", ("max", "avg"), "max") == "max"
    else:
        greatest = data.text("pool", "caffe.PoolingParameter.MAX") == "caffe.PoolingParameter.MAX"
    window = _window(data)
    rounding = data.spelling("rounding_type", "rounding-type")
    up = data.choice(rounding, ("floor", "ceil", "ceil_torch"), "ceil" if old else "floor")
    fixed = "SAME" in window["auto_pad"] or (old and window["auto_pad"] == "VALID")
    window["ceil_mode"] = up != "floor" and not fixed
    window["count_include_pad"] = not data.flag(data.spelling("exclude-pad", "exclude_pad"))
    if window["ceil_mode"] and window["count_include_pad"] and not (old or greatest):
        _count_overhang(call, window)
    return call.emit("MaxPool" if greatest else "AveragePool", call[0], **window)


def _count_overhang(call: LayerCall, window: dict[str, Any]) -> None:
    """From version 10 on, a last, partial window is divided by the size of a whole one."""
    call.refuse_time()
    rank, pads = len(window["kernel_shape"]), window["pads"]
    ends = pads[:rank], pads[rank:]
    plain = SlidingWindow(window["kernel_shape"], window["strides"], window["dilations"], *ends)
    window["pads"] = [*plain.before, *plain.rounded_up(call[0].shape[2:]).after]
    window["ceil_mode"], window["auto_pad"] = False, "NOTSET"


# Recurrent layers. A cell is a sequence of one frame.

_GATES = {"LSTM": "fico", "GRU": "zrh", "RNN": "h"}
_WAYS = {"forward": "forward", "backward": "reverse", "reverse": "reverse"}


def _kind(call: LayerCall) -> str:
    return call.layer.kind.removesuffix("cell").removesuffix("sequence").upper()


def _states(call: LayerCall) -> list[Value]:
    return call.values[1 : 1 + len(CELLS[_kind(call)].STATES)]


def _resets_late(call: LayerCall) -> bool:
    return _kind(call) == "GRU" and call.data.flag("linear_before_reset")


@legacy("LSTMCell", inputs=3)
@legacy("GRUCell", "RNNCell", inputs=2)
@modern("LSTMCell", inputs=(6, 7))
@modern("GRUCell", "RNNCell", inputs=5)
def _cell(call: LayerCall) -> list[Value]:
    x, *states = (call.emit("Unsqueeze", value, [1]) for value in (call[0], *_states(call)))
    if call.has(6) and (call.constant(6).any() or call.data.flag("input_forget")):
        raise ModelError("peepholes and coupled gates are not supported")
    call.data.choice("weights_format", ["fico"], "fico")
    _, *last = _recur(call, x, states, None, "forward")
    return [call.emit("Squeeze", state, [1]) for state in last]


@legacy("LSTMSequence", inputs=(1, 3))
@legacy("GRUSequence", "RNNSequence", inputs=(1, 2))
def _legacy_sequence(call: LayerCall) -> list[Value]:
    order = call.data.pick("axis", {"0": [1, 0, 2], "1": [0, 1, 2]}, "1")
    states = [call.emit("Unsqueeze", state, [1]) for state in _states(call)]
    x = call.emit("Transpose", call[0], perm=order)
    y, *last = _recur(call, x, states, None, call.data.pick("direction", _WAYS, "forward"))
    y = call.emit("Transpose", call.emit("Squeeze", y, [2]), perm=order)
    return [y, *(call.emit("Squeeze", state, [1]) for state in last)]


@modern("LSTMSequence", inputs=7)
@modern("GRUSequence", "RNNSequence", inputs=6)
def _sequence(call: LayerCall) -> list[Value]:
    direction = call.data.pick("direction", _WAYS | {"bidirectional": "bidirectional"})
    y, *last = _recur(call, call[0], _states(call), call.inputs[-4], direction)
    return [call.emit("Transpose", y, perm=[0, 2, 1, 3]), *last]


def _recur(
    call: LayerCall, x: Value, states: list[Value], lengths: Value | None, direction: str
) -> list[Value]:
    """Run a cell over x `(batch, frames, inputs)`, from states `(batch, directions, width)`."""
    kind, data, ways = _kind(call), call.data, 1 + (direction == "bidirectional")
    settings: dict[str, Any] = {"direction": direction, "layout": 1}
    settings["clip"] = data.number("clip", 0) or None
    settings["linear_before_reset"] = _resets_late(call)
    if names := items(data.text("activations", "").lower()):
        if len(names) != len(CELLS[kind].ACTIVATIONS) or {*names} - {"sigmoid", "tanh", "relu"}:
            raise ModelError(f"activations={data['activations']!r} is not supported")
        settings["activations"] = names * ways

    first = len(states) + 1 + (lengths is not None)
    given = [] if call.layer.legacy else [call.constant(first + n) for n in range(3)]
    weights = call.once("gates", lambda *_: _weights(call, given, ways, x.shape[-1]), *given)
    return call.emit_many(
        kind, 1 + len(CELLS[kind].STATES), x, *weights, lengths, *states, **settings
    )


def _weights(call: LayerCall, given: list[Array], ways: int, inputs: int) -> list[Array]:
    """Return the input weights, recurrent weights and biases, as ONNX has them."""
    kind, width = _kind(call), call.data.integer("hidden_size")
    rows = len(_GATES[kind]) * width
    shapes = [(rows, inputs), (rows, width), (rows + width * _resets_late(call),)]
    if call.layer.legacy:
        joined = call.blob("weights", rows, inputs + width)
        given = [joined[:, :inputs], joined[:, inputs:], call.blob("biases", *shapes[2])]
    for array, shape in zip(given, shapes, strict=True):
        if array.shape != (ways, *shape) and (ways, array.shape) != (1, shape):
            raise ModelError(f"it has weights of shape {array.shape}, but needs {shape}")
    w, r, bias = (array.reshape(ways, *shape) for array, shape in zip(given, shapes, strict=True))

    def ordered(gates: Array) -> Array:
        blocks = dict(zip(_GATES[kind], np.split(gates, len(_GATES[kind]), axis=1), strict=True))
        return np.concatenate([blocks[gate] for gate in CELLS[kind].GATES], axis=1)

    # A GRU's fourth bias goes with the recurrent half of its candidate.
    late = np.pad(bias[:, rows:], [(0, 0), (2 * rows - bias.shape[1], 0)])
    return [ordered(w), ordered(r), np.concatenate([ordered(bias[:, :rows]), late], axis=1)]
