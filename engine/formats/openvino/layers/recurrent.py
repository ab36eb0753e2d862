"""Recurrent cells and sequences. A cell is a sequence of one frame."""

from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.markup import items
from voxloom.engine.formats.openvino.translation import LayerCall, legacy, modern
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators.call import Value
from voxloom.engine.operators.recurrent import CELLS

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
    _, *last = _run(call, x, states, None, "forward")
    return [call.emit("Squeeze", state, [1]) for state in last]


@legacy("LSTMSequence", inputs=(1, 3))
@legacy("GRUSequence", "RNNSequence", inputs=(1, 2))
def _legacy_sequence(call: LayerCall) -> list[Value]:
    order = call.data.pick("axis", {"0": [1, 0, 2], "1": [0, 1, 2]}, "1")
    states = [call.emit("Unsqueeze", state, [1]) for state in _states(call)]
    x = call.emit("Transpose", call[0], perm=order)
    y, *last = _run(call, x, states, None, call.data.pick("direction", _WAYS, "forward"))
    y = call.emit("Transpose", call.emit("Squeeze", y, [2]), perm=order)
    return [y, *(call.emit("Squeeze", state, [1]) for state in last)]


@modern("LSTMSequence", inputs=7)
@modern("GRUSequence", "RNNSequence", inputs=6)
def _sequence(call: LayerCall) -> list[Value]:
    direction = call.data.pick("direction", _WAYS | {"bidirectional": "bidirectional"})
    y, *last = _run(call, call[0], _states(call), call.inputs[-4], direction)
    return [call.emit("Transpose", y, perm=[0, 2, 1, 3]), *last]


def _run(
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
    """The input weights, recurrent weights and biases, as ONNX has them."""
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
