"""LSTM, GRU and RNN nodes, unrolled inside the step."""

from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.layers.activations import tanh
from voxloom.engine.layers.recurrent import Activation, Cell, Gru, Lstm, Rnn, unroll
from voxloom.engine.operators.call import Call, Value, lowers
from voxloom.engine.operators.elementwise import FUNCTIONS

LENGTHS, INITIAL = 4, 5  # positions of inputs; an LSTM's initial cell state follows

CELLS: dict[str, type[Rnn | Gru | Lstm]] = {"RNN": Rnn, "GRU": Gru, "LSTM": Lstm}
_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS = {name.lower(): entry for name, entry in FUNCTIONS.items()} | {
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: tanh(x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
}


@lowers(*CELLS)
def _recur(call: Call) -> list[Value]:
    b, batch_first = call.b, call.attribute("layout", 0)
    directions = _BACKWARD[call.attribute("direction", "forward")]
    if call[0].ndim != 3 or len(call.constant(1)) != len(directions):
        raise ModelError(f"weights of shape {call[1].shape} do not fit an input of {call[0].shape}")

    def laid_out(x: Tensor) -> Tensor:
        return x.transpose(1, 0, 2) if batch_first else x

    x = laid_out(call.tensor())
    initial = [laid_out(b.tensor(state)) for state in initial_states(call)]
    full = not call.has(LENGTHS) or np.array_equal(call.inputs[LENGTHS], [x.shape[0]] * x.shape[1])
    lengths = None if full else call.tensor(LENGTHS)
    runs = [
        unroll(_cell(call, way), x, tuple(state[way] for state in initial), backward, lengths)
        for way, backward in enumerate(directions)
    ]
    y = b.stack([outputs for outputs, _ in runs], 1)
    last = [laid_out(b.stack(states)) for states in zip(*(state for _, state in runs), strict=True)]
    return [y.transpose(2, 0, 1, 3) if batch_first else y, *last]


def initial_states(call: Call) -> list[Value]:
    """In the node's own layout, with zeros for those that it leaves out."""
    ways, width = call[2].shape[0], call[2].shape[-1]
    batch_first = call.attribute("layout", 0)
    shape = (call[0].shape[0], ways, width) if batch_first else (ways, call[0].shape[1], width)
    positions = range(INITIAL, INITIAL + len(CELLS[call.op.type].STATES))
    states = [call[n] if call.has(n) else np.broadcast_to(np.float32(0), shape) for n in positions]
    for state in states:
        if state.shape != shape:
            raise ModelError(f"its initial state has shape {state.shape}, but needs {shape}")
    return states


def _cell(call: Call, way: int) -> Cell:
    kind = CELLS[call.op.type]
    weights, recurrent = call.constant(1)[way], call.constant(2)[way]
    biases = call.constant(3)[way].reshape(2, -1) if call.has(3) else np.zeros((2, len(weights)))
    settings: dict[str, Any] = {"bias": biases.sum(0), "limit": call.attribute("clip", None)}
    if named := _activations(call):
        count = len(kind.activations)
        settings["activations"] = named[way * count : (way + 1) * count]
    if kind is Gru and call.attribute("linear_before_reset", 0):
        settings |= {"bias": biases[0], "recurrent_bias": biases[1], "linear_before_reset": True}
    if kind is Lstm:
        settings["coupled"] = bool(call.attribute("input_forget", 0))
        settings["cell_limit"] = call.attribute("cell_clip", None)  # for TFLite; ONNX has none
        settings["peepholes"] = call.constant(7)[way].reshape(3, -1) if call.has(7) else None
    return kind(weights=weights, recurrent=recurrent, **settings)


def _activations(call: Call) -> list[Activation]:
    """Each function takes the next alpha and beta only if it has such a parameter."""
    given = {key: iter(call.attribute(f"activation_{key}", ())) for key in ("alpha", "beta")}

    def bound(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        values = [next(given.get(key, iter(())), value) for key, value in defaults.items()]
        return lambda x: function(x, *values)

    return [bound(name) for name in call.attribute("activations", ())]
