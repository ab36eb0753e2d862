"""Building a graph, with tensors that behave like NumPy's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits, semantics
from voxloom.engine.graph.cells import (
    ZERO,
    Array,
    Cells,
    Shape,
    cells_of,
    element_of,
    node_of,
    sources,
)
from voxloom.engine.graph.checks import check
from voxloom.engine.graph.formula import FLOAT, Term, result_type
from voxloom.engine.graph.nodes import (
    Affine,
    Constant,
    Gather,
    Graph,
    Host,
    Input,
    Map,
    Memory,
    Node,
    Product,
    Reduce,
)

Operand: TypeAlias = "Tensor | Array | float"


def _binary(op: str, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return self.builder.map(op, *((other, self) if swapped else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of one stream in one step. Arithmetic adds nodes; indexing only picks cells."""

    builder: Builder
    cells: Cells
    dtype: str = FLOAT

    __array_ufunc__ = None  # so that `array * tensor` comes to __rmul__
    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)

    def __neg__(self) -> Tensor:
        return self.builder.map("neg", self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value until the graph runs")

    @property
    def shape(self) -> Shape:
        return self.cells.shape

    @property
    def ndim(self) -> int:
        return self.cells.ndim

    @property
    def size(self) -> int:
        return self.cells.size

    def move(self, function: Callable[..., Any], *args: Any, **options: Any) -> Tensor:
        """Apply a NumPy function that only moves data: `x.move(np.pad, 2, mode="reflect")`."""
        return Tensor(self.builder, np.asarray(function(self.cells, *args, **options)), self.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        return self.move(lambda cells: cells[index])

    def reshape(self, *shape: int) -> Tensor:
        return self.move(np.reshape, shape)

    def transpose(self, *axes: int) -> Tensor:
        return self.move(np.transpose, axes or None)


class Builder:
    """Collects nodes. A node whose inputs are all constants is computed on the spot."""

    def __init__(self) -> None:
        self.nodes: list[Node] = [Constant(values=np.zeros(1, FLOAT))]
        self._writes: dict[str, Cells] = {}
        self._layer = ""
        self._cells = 0

    @contextmanager
    def layer(self, name: str) -> Iterator[None]:
        """Mark the nodes added inside as parts of this layer of the source model."""
        outer, self._layer = self._layer, name
        try:
            yield
        finally:
            self._layer = outer

    def add(self, node: Node) -> Cells:
        """Append a node and return its cells."""
        self._cells += node.size + sum(cells.size for cells in node.inputs)
        if self._cells > limits.MAX_CELLS or len(self.nodes) >= limits.MAX_NODES:
            raise ModelError(
                f"the model is too large: a step is limited to {limits.MAX_NODES:,} operations "
                f"that read and write {limits.MAX_CELLS:,} elements"
            )
        if not node.size:
            return np.zeros(0, np.int64)
        if node.inputs and not isinstance(node, Host):
            values = [self.known(cells) for cells in node.inputs]
            known = [value[None].astype(np.float64) for value in values if value is not None]
            if len(known) == len(values):
                result = semantics.evaluate(node, known)[0].astype(node.dtype)
                node = Constant(layer=node.layer, dtype=node.dtype, values=result)
        self.nodes.append(node)
        return cells_of(len(self.nodes) - 1, node.size)

    def known(self, cells: Cells) -> Array | None:
        """The values of these cells, if they are all constants."""
        return constant_values(self.nodes, cells)

    def input(self, name: str, shape: Sequence[int]) -> Tensor:
        limits.check_size(shape)
        return self._result(Input(layer=name, name=name, shape=tuple(map(int, shape))), shape)

    def memory(self, name: str, initial: Array, dtype: str = FLOAT) -> Tensor:
        """What the previous step wrote under `name`, or `initial` after a reset."""
        limits.check_size(initial.shape)
        node = Memory(layer=name, name=name, dtype=dtype, initial=np.array(initial, dtype))
        return self._result(node, initial.shape)

    def write(self, name: str, value: Tensor) -> None:
        """Set what memory `name` holds in the next step. This step still reads the old value."""
        self._writes[name] = value.cells

    def tensor(self, value: Operand, dtype: str = FLOAT) -> Tensor:
        """`value` itself, or a constant that holds it."""
        if isinstance(value, Tensor):
            return value
        limits.check_size(np.shape(value))
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(dtype)
        if dtype == FLOAT and not array.any():
            return Tensor(self, np.full(array.shape, ZERO))
        node = Constant(layer=self._layer, dtype=dtype, values=array.ravel())
        return self._result(node, array.shape)

    def concat(self, parts: Sequence[Operand], axis: int = 0) -> Tensor:
        tensors = [self.tensor(part) for part in parts]
        limits.check_size([sum(x.size for x in tensors)])
        return Tensor(self, np.concatenate([x.cells for x in tensors], axis), tensors[0].dtype)

    def stack(self, parts: Sequence[Operand], axis: int = 0) -> Tensor:
        return self.concat([self.tensor(part).move(np.expand_dims, axis) for part in parts], axis)

    def map(self, op: str, *operands: Operand, table: bytes = b"") -> Tensor:
        """An operator of `formula.OPERATORS`, element by element, with broadcasting."""
        typed = operands[1:] if op == "where" else operands
        plain = next((x.dtype for x in typed if isinstance(x, Tensor)), FLOAT)
        tensors = [self.tensor(x, plain) for x in operands]
        dtype = result_type(op, [x.dtype for x in tensors])
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
        limits.check_size(shape)

        # Visit the elements in the order in which the largest operand lies in memory.
        known = [self.known(x.cells) for x in tensors]
        lead = max(range(len(tensors)), key=lambda i: (known[i] is None, tensors[i].size))
        flat = [np.broadcast_to(x.cells, shape).ravel() for x in tensors]
        order = np.argsort(flat[lead], kind="stable")

        terms, inputs = list[Term](), list[Cells]()
        for i, (x, values) in enumerate(zip(tensors, known, strict=True)):
            if i != lead and values is not None and values.size and values.min() == values.max():
                terms.append(Term("number", x.dtype, value=values.flat[0].item()))
            else:
                terms.append(Term("input", x.dtype, value=len(inputs)))
                inputs.append(flat[i][order])
        formula = (*terms, Term(op, dtype, tuple(range(len(terms))), table=table))
        cells = np.empty_like(order, np.int64)
        cells[order] = self.add(
            Map(layer=self._layer, dtype=dtype, inputs=tuple(inputs), formula=formula)
        )
        return Tensor(self, cells.reshape(shape), dtype)

    def where(self, test: Tensor, yes: Operand, no: Operand) -> Tensor:
        return self.map("where", test, yes, no)

    def reduce(
        self, op: str, x: Tensor, axes: int | Sequence[int] = -1, keepdims: bool = False
    ) -> Tensor:
        """Combine along `axes` with "add", "mul", "min" or "max"."""
        over = [axes] if isinstance(axes, int) else list(axes)
        kept = x.ndim - len(over)
        cells = np.moveaxis(x.cells, over, range(kept, x.ndim))
        if not x.size:
            raise ModelError(f"cannot reduce an empty tensor of shape {x.shape}")
        shape = cells.shape[:kept]
        matrix = cells.reshape(np.prod(shape, dtype=int), -1)
        if matrix.shape[1] == 1:
            result = Tensor(self, matrix.reshape(shape))
        else:
            result = self._result(Reduce(layer=self._layer, inputs=(matrix,), op=op), shape)
        return result.move(np.expand_dims, tuple(over)) if keepdims else result

    def affine(self, x: Tensor, weights: Array, bias: Array | None = None) -> Tensor:
        """`x @ weights.T + bias`, from x `(..., K)` and weights `(O, K)` to `(..., O)`.

        With weights `(G, O, K)` and bias `(G, O)`, each of x's G leading entries has its own.
        Nodes that are given one float32 array share it, so convert weights once, not in a loop.
        """
        weights = np.asarray(weights, FLOAT)
        grouped = weights if weights.ndim == 3 else weights[None]
        groups, outputs, taps = grouped.shape
        leading = x.shape[: weights.ndim - 2]
        if not x.size or (*leading, *x.shape[-1:]) != (*weights.shape[:-2], taps):
            raise ModelError(f"weights of shape {weights.shape} do not fit an input of {x.shape}")
        limits.check_size(x.shape)
        limits.check_size((*x.shape[:-1], outputs))
        if not np.isfinite(weights).all():
            raise ModelError("its weights hold NaN or infinity")
        node = Affine(
            layer=self._layer,
            inputs=(x.cells.reshape(groups, -1, taps),),
            weights=grouped,
            bias=np.broadcast_to(0 if bias is None else bias, (groups, outputs)).astype(FLOAT),
        )
        return self._result(node, (*x.shape[:-1], outputs))

    def product(self, x: Tensor, y: Tensor) -> Tensor:
        """`x @ y.T` for each of G pairs, from `(G, R, K)` and `(G, O, K)` to `(G, R, O)`."""
        node = Product(layer=self._layer, inputs=(x.cells, y.cells))
        limits.check_size(node.shape)
        return self._result(node, node.shape)

    def gather(self, rows: Tensor, indices: Tensor) -> Tensor:
        """`rows[indices]`. An index that is not one of theirs gives NaN, which fails its stream."""
        limits.check_size(shape := (*indices.shape, *rows.shape[1:]))
        if not rows.size:
            raise ModelError(f"cannot pick from an empty tensor of shape {rows.shape}")
        cells = indices.cells.ravel(), rows.cells.reshape(rows.shape[0], -1)
        return self._result(Gather(layer=self._layer, inputs=cells), shape)

    def host(
        self, function: Callable[[Sequence[Array]], Array], inputs: Sequence[Tensor], width: int
    ) -> Tensor:
        """Call Python in the middle of the step (see `nodes.Host`)."""
        cells = tuple(x.cells for x in inputs)
        node = Host(layer=self._layer, inputs=cells, function=function, width=width)
        return self._result(node, (width,))

    def finish(
        self, outputs: Mapping[str, Tensor], lookahead: int = 0, stride: int = 1, surplus: int = 0
    ) -> Graph:
        """The checked graph. One that looks ahead or skips frames is finished by `Timeline`."""
        cells = {name: x.cells for name, x in outputs.items()}
        graph = Graph(tuple(self.nodes), cells, dict(self._writes), lookahead, stride, surplus)
        check(graph)
        return graph

    def _result(self, node: Node, shape: Sequence[int]) -> Tensor:
        return Tensor(self, self.add(node).reshape(shape), node.dtype)


def constant_values(nodes: Sequence[Node], cells: Cells) -> Array | None:
    """The values of these cells, if they all belong to constants."""
    if not cells.size:
        return np.zeros(cells.shape, FLOAT)
    first = nodes[node_of(int(cells.flat[0]))]
    if not isinstance(first, Constant):
        return None
    values = np.empty(cells.shape, first.dtype)
    for number in sources(cells):
        node = nodes[number]
        if not isinstance(node, Constant):
            return None
        own = node_of(cells) == number
        values[own] = node.values[element_of(cells[own])]
    return values
