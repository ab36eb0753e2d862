"""Recurrent cells and sequences. A cell is a sequence of one frame."""

from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.markup import items
from voxloom.engine.formats.openvino.translation import Site, legacy, modern
from voxloom.engine.graph.cells import Array
from voxloom.engine.layers.recurrent import reorder
from voxloom.engine.operators.call import Value
from voxloom.engine.operators.recurrent import CELLS

_GATES = {"LSTM": "fico", "GRU": "zrh", "RNN": "h"}
_WAYS = {"forward": "forward", "backward": "reverse", "reverse": "reverse"}


def _kind(site: Site) -> str:
    return site.layer.kind.removesuffix("cell").removesuffix("sequence").upper()


def _states(site: Site) -> list[Value]:
    return site.inputs[1 : 1 + len(CELLS[_kind(site)].STATES)]


def _resets_late(site: Site) -> bool:
    return _kind(site) == "GRU" and site.data.flag("linear_before_reset")


@legacy("LSTMCell", inputs=3)
@legacy("GRUCell", "RNNCell", inputs=2)
@modern("LSTMCell", inputs=(6, 7))
@modern("GRUCell", "RNNCell", inputs=5)
def _cell(site: Site) -> list[Value]:
    x, *states = (site.op("Unsqueeze", value, [1]) for value in (site[0], *_states(site)))
    if site.has(6) and (site.call.constant(6).any() or site.data.flag("input_forget")):
        raise ModelError("peepholes and coupled gates are not supported")
    site.data.choice("weights_format", ["fico"], "fico")
    _, *last = _run(site, x, states, None, "forward")
    return [site.op("Squeeze", state, [1]) for state in last]


@legacy("LSTMSequence", inputs=(1, 3))
@legacy("GRUSequence", "RNNSequence", inputs=(1, 2))
def _legacy_sequence(site: Site) -> list[Value]:
    order = site.data.pick("axis", {"0": [1, 0, 2], "1": [0, 1, 2]}, "1")
    states = [site.op("Unsqueeze", state, [1]) for state in _states(site)]
    x = site.op("Transpose", site[0], perm=order)
    y, *last = _run(site, x, states, None, site.data.pick("direction", _WAYS, "forward"))
    y = site.op("Transpose", site.op("Squeeze", y, [2]), perm=order)
    return [y, *(site.op("Squeeze", state, [1]) for state in last)]


@modern("LSTMSequence", inputs=7)
@modern("GRUSequence", "RNNSequence", inputs=6)
def _sequence(site: Site) -> list[Value]:
    direction = site.data.pick("direction", _WAYS | {"bidirectional": "bidirectional"})
    y, *last = _run(site, site[0], _states(site), site.inputs[-4], direction)
    return [site.op("Transpose", y, perm=[0, 2, 1, 3]), *last]


def _run(
    site: Site, x: Value, states: list[Value], lengths: Value | None, direction: str
) -> list[Value]:
    """With x `(batch, frames, inputs)` and states `(batch, directions, width)`."""
    kind, data, ways = _kind(site), site.data, 1 + (direction == "bidirectional")
    settings: dict[str, Any] = {"direction": direction, "layout": 1}
    settings["clip"] = data.number("clip", 0) or None
    settings["linear_before_reset"] = _resets_late(site)
    if names := items(data.text("activations", "").lower()):
        if len(names) != len(CELLS[kind].activations) or {*names} - {"sigmoid", "tanh", "relu"}:
            raise ModelError(f"activations={data['activations']!r} is not supported")
        settings["activations"] = names * ways

    first = len(states) + 1 + (lengths is not None)
    given = [] if site.layer.legacy else [site.call.constant(first + n) for n in range(3)]
    weights = site.once("gates", lambda *_: _weights(site, given, ways, x.shape[-1]), *given)
    return site.ops(kind, 1 + len(CELLS[kind].STATES), x, *weights, lengths, *states, **settings)


def _weights(site: Site, given: list[Array], ways: int, inputs: int) -> list[Array]:
    """The input weights, recurrent weights and biases, as ONNX has them."""
    kind, width = _kind(site), site.data.integer("hidden_size")
    rows = len(_GATES[kind]) * width
    shapes = [(rows, inputs), (rows, width), (rows + width * _resets_late(site),)]
    if site.layer.legacy:
        joined = site.blob("weights", rows, inputs + width)
        given = [joined[:, :inputs], joined[:, inputs:], site.blob("biases", *shapes[2])]
    for array, shape in zip(given, shapes, strict=True):
        if array.shape != (ways, *shape) and (ways, array.shape) != (1, shape):
            raise ModelError(f"it has weights of shape {array.shape}, but needs {shape}")
    w, r, bias = (array.reshape(ways, *shape) for array, shape in zip(given, shapes, strict=True))

    def ordered(gates: Array) -> Array:
        return np.stack([reorder(way, _GATES[kind], CELLS[kind].GATES) for way in gates])

    # A GRU's fourth bias goes with the recurrent half of its candidate.
    late = np.pad(bias[:, rows:], [(0, 0), (2 * rows - bias.shape[1], 0)])
    return [ordered(w), ordered(r), np.concatenate([ordered(bias[:, :rows]), late], axis=1)]
