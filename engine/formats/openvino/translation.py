"""What a layer's translation is given, and the tables of translations.

A translation says a layer in ONNX's operators, which are lowered as it goes. So it can look at
shapes and constants, and both formats share one lowering of each operation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.onnx.call import Call, Value, axis_of
from voxloom.engine.formats.onnx.file import Body, Op
from voxloom.engine.formats.onnx.streaming.lengths import array_of
from voxloom.engine.formats.onnx.streaming.values import is_plain, unsupported
from voxloom.engine.formats.openvino.markup import Attributes
from voxloom.engine.formats.openvino.net import Layer, Net, Port
from voxloom.engine.formats.openvino.weights import Weights
from voxloom.engine.graph.cells import Array, Shape

OPSET = 23  # of the ONNX operators that translations use

T = TypeVar("T")
Translation: TypeAlias = "Callable[[Site], Value | list[Value]]"
F = TypeVar("F", bound=Translation)

# By (legacy, lower-case type): each translation, and the numbers of inputs that it takes.
TRANSLATIONS: dict[tuple[bool, str], tuple[Translation, Sequence[int]]] = {}
MANY = range(1, 1 << 31)


class _Registrar:
    """A decorator that enters a translation for legacy files (True), later ones, or both."""

    def __init__(self, *generations: bool) -> None:
        self._generations = generations

    def __call__(self, *types: str, inputs: int | Sequence[int] = 1) -> Callable[[F], F]:
        def register(translation: F) -> F:
            counts = [inputs] if isinstance(inputs, int) else inputs
            keys = [(old, kind.lower()) for old in self._generations for kind in types]
            TRANSLATIONS.update(dict.fromkeys(keys, (translation, counts)))
            return translation

        return register


legacy, modern, both = _Registrar(True), _Registrar(False), _Registrar(True, False)


@dataclass(frozen=True)
class Context:
    """What all the layers of a file share."""

    weights: Weights
    body: Callable[[Net, Sequence[Port]], Body]  # from a net's entries to these ports
    kept: dict[tuple[Layer, str], tuple[Sequence[Any], Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """One layer, with the values of its inputs."""

    layer: Layer
    context: Context
    call: Call
    lower: Callable[[Call], list[Any]]

    @property
    def data(self) -> Attributes:
        return self.layer.data

    @property
    def inputs(self) -> list[Value]:
        return list(self.call.inputs[: len(self.layer.inputs)])

    @property
    def shape(self) -> Shape:
        """That of the first output, as the file declares it."""
        return self.layer.outputs[0].dims

    def __getitem__(self, position: int) -> Value:
        return self.call[position]

    def has(self, position: int) -> bool:
        return position < len(self.layer.inputs)

    def integers(self, position: int) -> list[int]:
        """A constant input. Legacy files keep even shapes as floats."""
        values = self.call.constant(position).ravel().tolist()
        return [int(n) if isinstance(n, float) else n for n in values]

    def axis(self, name: str, default: int) -> int:
        return axis_of(self.data.integer(name, default), self[0].ndim)

    def blob(self, name: str, *shape: int) -> Array:
        """A legacy layer's weights, as float32."""
        if name not in self.layer.blobs:
            raise ModelError(f"its {name} are missing")
        values = self.context.weights.read(self.layer.blobs[name])
        if values.size != math.prod(shape) or min(shape, default=1) < 1:
            raise ModelError(f"it has {values.size:,} {name}, but needs shape {shape}")
        floats: Array = self.once(name, lambda x: x.astype(np.float32, copy=False), values)
        return floats.reshape(shape)

    def biases(self, *shape: int) -> Array | None:
        return self.blob("biases", *shape) if "biases" in self.layer.blobs else None

    def once(self, key: str, function: Callable[..., T], *arrays: Any) -> T:
        """`function(*arrays)`, remembered so that the rounds of a loop share their weights."""
        last = self.context.kept.get((self.layer, key))
        if last is None or any(x is not y for x, y in zip(last[0], arrays, strict=True)):
            last = self.context.kept[self.layer, key] = arrays, function(*arrays)
        result: T = last[1]
        return result

    def ops(self, kind: str, count: int, /, *operands: Any, **attributes: Any) -> list[Value]:
        """The `count` results of an ONNX operator. Operands may be numbers and lists."""
        names = {id(x): name for x, name in zip(self.call.inputs, self.call.op.inputs, strict=True)}
        inputs = tuple(names.get(id(x), "") for x in operands)
        op = Op(self.layer.name, kind, inputs, (self.layer.name,) * count, attributes)
        return self.lower(replace(self.call, op=op, inputs=[*map(_operand, operands)]))[:count]

    def op(self, kind: str, /, *operands: Any, **attributes: Any) -> Value:
        return self.ops(kind, 1, *operands, **attributes)[0]

    def cast(self, x: Value, dtype: Any) -> Value:
        return self.op("CastLike", x, np.zeros((), dtype))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.op("Reshape", x, list(shape), allowzero=1)

    def refuse_time(self) -> None:
        if not all(map(is_plain, self.call.inputs)):
            raise unsupported("works on the sequence")


def _operand(x: Any) -> Any:
    if isinstance(x, list | tuple | range):
        return array_of(x)
    if isinstance(x, float):
        return np.array(x, np.float32)
    return np.array(x) if isinstance(x, int) else x
