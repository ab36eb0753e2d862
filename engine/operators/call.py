"""What an operator's lowering is given, and the table of lowerings."""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators.body import Body, Op

Value: TypeAlias = Tensor | Array  # an array is a constant, with the arithmetic of its own type
Lowering: TypeAlias = "Callable[[Call], Value | list[Value]]"
F = TypeVar("F")

LOWERINGS: dict[str, Lowering] = {}
_REQUIRED: Any = object()


class Whole(Tensor):
    """Integers or truth values that are known only at run time, held as float32."""


def is_whole(value: object) -> bool:
    return isinstance(value, Whole) or (isinstance(value, np.ndarray) and value.dtype.kind != "f")


def as_whole(value: Value) -> Value:
    return Whole(value.builder, value.cells) if isinstance(value, Tensor) else value


def typed_like(model: object, value: Value) -> Value:
    """Mark `value` as integers if `model` holds integers."""
    return as_whole(value) if is_whole(model) else value


def as_list(result: Any) -> list[Any]:
    """A lowering with one output returns it bare."""
    return result if isinstance(result, list) else [result]


def registrar(table: MutableMapping[str, F]) -> Callable[..., Callable[[F], F]]:
    """A decorator that enters a function in the table, under each operator named."""

    def register(types: Sequence[str], function: F) -> F:
        table.update(dict.fromkeys(types, function))
        return function

    return lambda *types: functools.partial(register, types)


lowers = registrar(LOWERINGS)


def move(x: Value, function: Callable[..., Any], *args: Any, **options: Any) -> Value:
    """Apply a NumPy function that only moves data, to a tensor or to a constant."""
    if isinstance(x, Tensor):
        return x.move(function, *args, **options)
    return np.asarray(function(x, *args, **options))


def axis_of(axis: int, rank: int) -> int:
    """Check an axis, and count it from the front."""
    if not -rank <= axis < rank:
        raise ModelError(f"there is no axis {axis} in a tensor of {rank} axes")
    return axis % rank


@dataclass(frozen=True, eq=False)
class Macro(Op):
    """Another format's layer. `expand` makes its results by handing ONNX ops to `Call.lower`."""

    expand: Callable[[Call], list[Any]]

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.type})"


@dataclass(frozen=True)
class Call:
    """One op, with the values of its inputs."""

    b: Builder
    op: Op
    opset: int
    inputs: Sequence[Any]  # None for one that is left out
    run: Callable[[Body, Sequence[Value]], list[Value]]  # lowers one of the op's bodies
    lower: Callable[[Call], list[Any]]  # lowers another op, in the same walk

    @property
    def type(self) -> str:
        return self.op.type

    def get(self, position: int) -> Any:
        """Return the value of an input, or None if it is left out."""
        return self.inputs[position] if position < len(self.inputs) else None

    def has(self, position: int) -> bool:
        return self.get(position) is not None

    def __getitem__(self, position: int) -> Value:
        if not self.has(position):
            raise ModelError(f"its input {position} is missing")
        value: Value = self.inputs[position]
        return value

    @property
    def values(self) -> list[Value]:
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def tensor(self, position: int = 0) -> Tensor:
        return self.b.tensor(self[position])

    def constant(self, position: int) -> Array:
        value = self[position]
        if not isinstance(value, np.ndarray):
            raise ModelError(
                f"its input {self.op.inputs[position]!r} must be known when the model is loaded; "
                "if it comes from an input of the model, fix that with constants="
            )
        return value

    def optional(self, position: int) -> Array | None:
        return self.constant(position) if self.has(position) else None

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self.op.attributes.get(name)
        if value is None and default is _REQUIRED:
            raise ModelError(f"its attribute {name!r} is missing")
        return default if value is None else value

    def setting(self, name: str, position: int, default: Any = _REQUIRED) -> Any:
        """Read a list of integers that is an attribute in some opsets and an input in others."""
        if self.has(position):
            return self.constant(position).ravel().tolist()
        return self.attribute(name, default)

    def axis(self, default: int = _REQUIRED) -> int:
        """Read the attribute "axis", as an axis of the first input."""
        return axis_of(self.attribute("axis", default), self[0].ndim)

    def together(self, values: Sequence[Value], function: Callable[..., Array]) -> Value:
        """Move the data of several values into one."""
        if not any(isinstance(value, Tensor) for value in values):
            return np.asarray(function(*values))
        return Tensor(self.b, np.asarray(function(*(self.b.tensor(x).cells for x in values))))
