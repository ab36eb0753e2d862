"""The graph: one step of one stream, as a list of nodes in the order that they run.

A node computes one flat vector. Shape belongs to the arrays of cells through which later nodes
read it (see `cells`), so no node only moves data.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from voxloom.engine.graph.cells import Array, Cells, CellTable, Shape, sources
from voxloom.engine.graph.formula import FLOAT, Formula, Term

# Memories that the runtime knows by name. A graph has them only if it needs them (see `timing`).
STEPS = "@steps"  # steps taken since the reset
DRAINED = "@drained"  # 0 until the input ends; then 1, 2, ... on the steps of the flush
SATURATIONS = "@saturations/"  # then a layer's name: a count, and no part of a stream's state

SHORT_SUM_CAP = 128  # of `short_sums`: times any unsigned byte, it still fits int16


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    layer: str = ""  # what the source model calls the layer that this node is part of
    inputs: tuple[Cells, ...] = ()
    dtype: str = FLOAT

    @property
    def size(self) -> int:
        """The number of elements in the result."""
        raise NotImplementedError

    @property
    def operations(self) -> int:
        """Arithmetic operations for one stream; a multiply-add is two."""
        return 0

    @property
    def parents(self) -> set[int]:
        """The numbers of the nodes that it reads."""
        return {source for cells in self.inputs for source in sources(cells)}

    def rewired(self, new: CellTable) -> Self:
        """The node for another graph, in which each cell that it reads has become `new[cell]`."""
        return replace(self, inputs=tuple(new[x] for x in self.inputs)) if self.inputs else self


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Node):
    values: Array  # (size,)

    @property
    def size(self) -> int:
        return self.values.size


@dataclass(frozen=True, eq=False, kw_only=True)
class Input(Node):
    name: str
    shape: Shape
    across: int = 1  # In a frame group, its first axis: those rows come to lie side by side.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Memory(Node):
    """What the previous step wrote under this name."""

    name: str
    initial: Array  # its value after a reset, which also gives its shape
    fed_by: str = ""  # the source model's output that it takes, where it was a pair of ports

    @property
    def size(self) -> int:
        return self.initial.size


@dataclass(frozen=True, eq=False, kw_only=True)
class Affine(Node):
    """`y[g, r, o] = activation(bias[g, o] + sum over k of x[g, r, k] * weights[g, o, k])`.

    Dense layers, every kind of convolution and the stages of an FFT differ only in the cells of x.
    """

    weights: Array
    bias: Array
    activation: Formula | None = None
    across: int = 1  # In a frame group, so many rows lie side by side, in x and in y.

    @property
    def shape(self) -> Shape:
        return (*self.inputs[0].shape[:2], self.weights.shape[1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def weights_id(self) -> tuple[object, ...]:
        """Equal for nodes that share their weights, as the steps of a recurrence do."""
        return self.weights.ctypes.data, self.weights.shape, self.weights.strides

    @property
    def operations(self) -> int:
        return 2 * int(self.inputs[0].astype(bool).sum()) * self.shape[2]


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerAffine(Affine):
    """An affine whose sums are exact, in int32: `y = activation(sum * scales + bias)`.

    Each cell of x holds two int16 or four int8, so the weights have that many times its taps.
    """

    scales: Array

    @property
    def per_cell(self) -> int:
        return int(self.weights.shape[2] // self.inputs[0].shape[2])

    @property
    def operations(self) -> int:
        return self.per_cell * super().operations


@dataclass(frozen=True, eq=False, kw_only=True)
class DynamicAffine(Affine):
    """An affine of int8 weights, which stand for `weights * scales`, with exact sums.

    It takes floats, and rounds each row of them to 8 bits over that row's own range.
    """

    scales: Array

    # A row's range is this many steps. That is under 255, so rounding both ends still fits a byte.
    STEPS: ClassVar[float] = 255 - 1 / 64
    LEAST_RANGE: ClassVar[float] = 2.0**-64


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Node):
    """`y[g, r, o] = sum over k of inputs[0][g, r, k] * inputs[1][g, o, k]`, as in attention."""

    @property
    def shape(self) -> Shape:
        return (*self.inputs[0].shape[:2], self.inputs[1].shape[1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operations(self) -> int:
        return 2 * self.inputs[0].size * self.shape[2]


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Node):
    """`y[i, j] = inputs[1][inputs[0][i], j]`, or NaN where there is no such row."""

    @property
    def size(self) -> int:
        return self.inputs[0].size * len(self.inputs[1].T)


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Node):
    """`y[i] = formula(inputs[0][i], inputs[1][i], ...)`."""

    formula: Formula

    @property
    def size(self) -> int:
        return self.inputs[0].size

    @property
    def operations(self) -> int:
        return self.size * len(self.operators)

    @property
    def operators(self) -> list[str]:
        return [term.op for term in self.formula if term.args]

    @property
    def operands(self) -> list[Cells | Term]:
        """What its last operator takes: the cells of an input, or else the term."""
        terms = [self.formula[line] for line in self.formula[-1].args]
        return [self.inputs[int(term.value)] if term.op == "input" else term for term in terms]


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Node):
    """`y[r] = x[r, 0] op x[r, 1] op ...`, from left to right."""

    op: str

    @property
    def size(self) -> int:
        return len(self.inputs[0])

    @property
    def operations(self) -> int:
        return self.inputs[0].size


@dataclass(frozen=True, eq=False, kw_only=True)
class Host(Node):
    """A Python function from `(rows, *shape)` arrays to one `(rows, width)` array."""

    function: Callable[[Sequence[Array]], Array]
    width: int

    @property
    def size(self) -> int:
        return self.width


def short_sums(weights: Array) -> Array:
    """Give each row's largest sum of weights of one sign that a kernel may add up in 16 bits.

    Those are four: the same half of two neighbouring cells of four taps.
    """
    fours = weights.astype(np.float32).reshape(*weights.shape[:2], -1, 2, 2, 2)
    a, b, c, d = (fours[..., cell, :, tap] for cell in (0, 1) for tap in (0, 1))
    return np.asarray((abs(a) + abs(b) + abs(c) + abs(d) + abs(a + b + c + d)).max(axis=(2, 3)) / 2)


def weight_bytes(nodes: Iterable[Node]) -> int:
    return sum({x.weights_id: x.weights.nbytes for x in nodes if isinstance(x, Affine)}.values())


@dataclass(frozen=True, eq=False)
class Graph:
    """Step t gives the output of input frame t - lookahead, if that is a multiple of `stride`.

    Outputs go on for `surplus` frames after the input's last. Below 0 they stop short of it, as
    those of a convolution with no padding do.
    """

    nodes: tuple[Node, ...]
    outputs: dict[str, Cells]
    writes: dict[str, Cells]  # each memory's next value, stored when the step ends
    lookahead: int = 0
    stride: int = 1
    surplus: int = 0

    @property
    def tail(self) -> int:
        """The steps of a flush."""
        return self.lookahead + self.surplus

    @property
    def inputs(self) -> dict[str, Input]:
        return {node.name: node for node in self.nodes if isinstance(node, Input)}

    @property
    def memories(self) -> dict[str, Memory]:
        return {node.name: node for node in self.nodes if isinstance(node, Memory)}

    @property
    def sizes(self) -> list[int]:
        return [node.size for node in self.nodes]

    @property
    def results(self) -> list[Cells]:
        """Everything that leaves the step."""
        return [*self.outputs.values(), *self.writes.values()]

    def reads(self) -> Iterator[tuple[int, Cells]]:
        """Each array of cells that is read, and when: by node n, or after the last node."""
        for number, node in enumerate(self.nodes):
            for cells in node.inputs:
                yield number, cells
        for cells in self.results:
            yield len(self.nodes), cells

    def parts(self) -> list[range]:
        """The runs of nodes that are compiled. Host calls lie between them."""
        cuts = [number for number, node in enumerate(self.nodes) if isinstance(node, Host)]
        starts = [0, *(cut + 1 for cut in cuts)]
        return [range(*span) for span in zip(starts, [*cuts, len(self.nodes)], strict=True)]
