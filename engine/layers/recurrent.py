"""Recurrent cells, and running one along an axis inside a step.

Gates lie in the order of ONNX, and `reorder` brings other formats' weights to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.layers.activations import clip, sigmoid, tanh

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]  # each (batch, width); the first is also the cell's output


def reorder(gates: Array, given: str, wanted: str) -> Array:
    """Rearrange the blocks of the first axis: `reorder(weights, "fico", Lstm.GATES)`."""
    blocks = dict(zip(given, np.split(gates, len(given)), strict=True))
    return np.concatenate([blocks[gate] for gate in wanted])


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell:
    """Give it float32 arrays, so that all the steps of a sequence share them."""

    GATES: ClassVar[str]
    STATES: ClassVar[str] = "h"

    weights: Array  # (gates * width, inputs)
    recurrent: Array  # (gates * width, width)
    bias: Array | None = None
    limit: float | None = None  # clips what enters a gate's activation

    def __post_init__(self) -> None:
        rows = len(self.GATES) * self.width
        if self.recurrent.shape != (rows, self.width) or self.weights.shape[:-1] != (rows,):
            raise ModelError(
                f"weights of shapes {self.weights.shape} and {self.recurrent.shape} "
                f"do not make {len(self.GATES)} gate(s)"
            )

    @property
    def width(self) -> int:
        return int(self.recurrent.shape[-1])

    def project(self, x: Tensor) -> Tensor:
        """The inputs' share of the gates, which needs no state and so covers all frames at once."""
        return x.builder.affine(x, self.weights, self.bias)

    def step(self, projected: Tensor, state: State) -> State:
        raise NotImplementedError

    def _clipped(self, x: Tensor) -> Tensor:
        return x if self.limit is None else clip(x, -self.limit, self.limit)

    def _split(self, x: Tensor) -> list[Tensor]:
        return [x[..., start : start + self.width] for start in range(0, x.shape[-1], self.width)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Rnn(Cell):
    GATES = "h"

    activations: Sequence[Activation] = (tanh,)

    def step(self, projected: Tensor, state: State) -> State:
        total = projected + projected.builder.affine(state[0], self.recurrent)
        return (self.activations[0](self._clipped(total)),)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gru(Cell):
    GATES = "zrh"

    activations: Sequence[Activation] = (sigmoid, tanh)
    recurrent_bias: Array | None = None
    linear_before_reset: bool = False

    def step(self, projected: Tensor, state: State) -> State:
        (h,), (gate, squash), edge = state, self.activations, 2 * self.width

        def recur(x: Tensor, rows: slice) -> Tensor:
            bias = None if self.recurrent_bias is None else self.recurrent_bias[rows]
            return x.builder.affine(x, self.recurrent[rows], bias)

        fed = recur(h, slice(None if self.linear_before_reset else edge))
        update, reset = self._split(gate(self._clipped(projected[..., :edge] + fed[..., :edge])))
        if self.linear_before_reset:
            past = reset * fed[..., edge:]
        else:
            past = recur(reset * h, slice(edge, None))
        candidate = squash(self._clipped(projected[..., edge:] + past))
        return (candidate + update * (h - candidate),)


@dataclass(frozen=True, eq=False, kw_only=True)
class Lstm(Cell):
    GATES = "iofc"
    STATES = "hc"

    activations: Sequence[Activation] = (sigmoid, tanh, tanh)
    peepholes: Array | None = None  # (3, width), for the gates i, o and f
    coupled: bool = False  # the forget gate is one minus the input gate
    cell_limit: float | None = None  # clips the cell's state

    def step(self, projected: Tensor, state: State) -> State:
        (h, c), (gate, squash, emit) = state, self.activations
        sums = self._split(projected + h.builder.affine(h, self.recurrent))

        def opened(number: int, cell: Tensor) -> Tensor:
            total = sums[number]
            if self.peepholes is not None:
                total = total + cell * self.peepholes[number]
            return gate(self._clipped(total))

        admit = opened(0, c)
        keep = 1 - admit if self.coupled else opened(2, c)
        c = keep * c + admit * squash(self._clipped(sums[3]))
        c = c if self.cell_limit is None else clip(c, -self.cell_limit, self.cell_limit)
        return opened(1, c) * emit(c), c


def unroll(
    cell: Cell, x: Tensor, state: State, backward: bool = False, lengths: Tensor | None = None
) -> tuple[Tensor, State]:
    """Run over x `(frames, batch, inputs)`. Returns `(frames, batch, width)` and the last state.

    A sequence's frames past its entry in `lengths` give zeros and leave its state alone.
    """
    b, projected = x.builder, cell.project(x)
    order = slice(None, None, -1 if backward else 1)
    outputs = []
    for frame in range(x.shape[0])[order]:
        new = cell.step(projected[frame], state)
        if lengths is None:
            state = new
            outputs.append(new[0])
        else:
            live = lengths[:, None] > frame
            state = tuple(b.where(live, *pair) for pair in zip(new, state, strict=True))
            outputs.append(b.where(live, new[0], 0))
    return b.stack(outputs[order]), state
