"""LSTM, GRU and RNN nodes, unrolled inside the step."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.layers.activations import clip, sigmoid, tanh
from voxloom.engine.operators.call import Call, Value, lowers
from voxloom.engine.operators.elementwise import FUNCTIONS

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]  # each (batch, width); the first is also the cell's output

BIASES, LENGTHS, INITIAL, PEEPHOLES = 3, 4, 5, 7  # positions of inputs

_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS = {name.lower(): entry for name, entry in FUNCTIONS.items()} | {
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: tanh(x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
}


class Cell:
    """One direction of a recurrent node, with its weights."""

    GATES: ClassVar[str]  # in the order of the weights' rows
    STATES: ClassVar[str] = "h"
    ACTIVATIONS: ClassVar[Sequence[Activation]]  # unless the node names others

    def __init__(self, call: Call, way: int) -> None:
        self.call, self.b, self.way = call, call.b, way
        self.weights, self.recurrent = call.constant(1)[way], call.constant(2)[way]
        self.width = self.recurrent.shape[-1]
        rows = len(self.GATES) * self.width
        if self.recurrent.shape != (rows, self.width) or self.weights.shape[:-1] != (rows,):
            raise ModelError(
                f"weights of shapes {self.weights.shape} and {self.recurrent.shape} "
                f"do not make {len(self.GATES)} gate(s)"
            )
        biases = call.constant(BIASES)[way] if call.has(BIASES) else np.zeros(2 * rows)
        self.biases = biases.reshape(2, -1)  # those of the input, and those of the state
        self.linear_before_reset = call.type == "GRU" and call.attribute("linear_before_reset", 0)
        named, count = _activations(call), len(self.ACTIVATIONS)
        self.activations = named[way * count : (way + 1) * count] if named else self.ACTIVATIONS

    def run(
        self, x: Tensor, state: State, backward: bool, lengths: Tensor | None
    ) -> tuple[Tensor, State]:
        """Run over x `(frames, batch, inputs)`. Return `(frames, batch, width)` and the last state.

        A sequence's frames past its entry in `lengths` give zeros and leave its state alone.
        """
        b, order = self.b, slice(None, None, -1 if backward else 1)
        bias = self.biases[0] if self.linear_before_reset else self.biases.sum(0)
        projected = b.affine(x, self.weights, bias)  # needs no state, so it covers all frames
        outputs = []
        for frame in range(x.shape[0])[order]:
            new = self.step(projected[frame], state)
            if lengths is None:
                state = new
                outputs.append(new[0])
            else:
                live = lengths[:, None] > frame
                state = tuple(b.where(live, *pair) for pair in zip(new, state, strict=True))
                outputs.append(b.where(live, new[0], 0))
        return b.stack(outputs[order]), state

    def step(self, projected: Tensor, state: State) -> State:
        raise NotImplementedError

    def _clipped(self, x: Tensor, attribute: str = "clip") -> Tensor:
        limit = self.call.attribute(attribute, None)
        return x if limit is None else clip(x, -limit, limit)

    def _split(self, x: Tensor) -> list[Tensor]:
        return [x[..., start : start + self.width] for start in range(0, x.shape[-1], self.width)]


class Rnn(Cell):
    GATES, ACTIVATIONS = "h", (tanh,)

    def step(self, projected: Tensor, state: State) -> State:
        total = projected + self.b.affine(state[0], self.recurrent)
        return (self.activations[0](self._clipped(total)),)


class Gru(Cell):
    GATES, ACTIVATIONS = "zrh", (sigmoid, tanh)

    def step(self, projected: Tensor, state: State) -> State:
        (h,), (gate, squash), edge = state, self.activations, 2 * self.width
        if self.linear_before_reset:
            fed = self.b.affine(h, self.recurrent, self.biases[1])
        else:
            fed = self.b.affine(h, self.recurrent[:edge])
        update, reset = self._split(gate(self._clipped(projected[..., :edge] + fed[..., :edge])))
        if self.linear_before_reset:
            past = reset * fed[..., edge:]
        else:
            past = self.b.affine(reset * h, self.recurrent[edge:])
        candidate = squash(self._clipped(projected[..., edge:] + past))
        return (candidate + update * (h - candidate),)


class Lstm(Cell):
    GATES, STATES, ACTIVATIONS = "iofc", "hc", (sigmoid, tanh, tanh)

    def step(self, projected: Tensor, state: State) -> State:
        (h, c), (gate, squash, emit) = state, self.activations
        sums = self._split(projected + self.b.affine(h, self.recurrent))

        def opened(number: int, cell: Tensor) -> Tensor:
            total = sums[number]
            if (peepholes := self.call.optional(PEEPHOLES)) is not None:
                total = total + cell * peepholes[self.way].reshape(3, -1)[number]
            return gate(self._clipped(total))

        admit = opened(0, c)
        keep = 1 - admit if self.call.attribute("input_forget", 0) else opened(2, c)
        c = keep * c + admit * squash(self._clipped(sums[3]))
        c = self._clipped(c, "cell_clip")  # which only TFLite has
        return opened(1, c) * emit(c), c


CELLS: dict[str, type[Cell]] = {"RNN": Rnn, "GRU": Gru, "LSTM": Lstm}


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
        CELLS[call.type](call, way).run(x, tuple(each[way] for each in initial), backward, lengths)
        for way, backward in enumerate(directions)
    ]
    y = b.stack([outputs for outputs, _ in runs], 1)
    last = [laid_out(b.stack(states)) for states in zip(*(state for _, state in runs), strict=True)]
    return [y.transpose(2, 0, 1, 3) if batch_first else y, *last]


def initial_states(call: Call) -> list[Value]:
    """Return the node's initial states in its own layout, with zeros for any that it leaves out."""
    ways, width = call[2].shape[0], call[2].shape[-1]
    batch_first = call.attribute("layout", 0)
    shape = (call[0].shape[0], ways, width) if batch_first else (ways, call[0].shape[1], width)
    positions = range(INITIAL, INITIAL + len(CELLS[call.type].STATES))
    states = [call[n] if call.has(n) else np.broadcast_to(np.float32(0), shape) for n in positions]
    for state in states:
        if state.shape != shape:
            raise ModelError(f"its initial state has shape {state.shape}, but needs {shape}")
    return states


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
