"""What a layer's translation is given, and the tables of translations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.markup import Attributes
from voxloom.engine.formats.openvino.net import Layer, Net, Port
from voxloom.engine.formats.openvino.weights import Weights
from voxloom.engine.graph.cells import Array, Shape
from voxloom.engine.operators.body import Body
from voxloom.engine.operators.call import Value, axis_of
from voxloom.engine.operators.macros import Expansion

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
class Site(Expansion):
    """One layer, with the values of its inputs."""

    layer: Layer
    context: Context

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

    def has(self, position: int) -> bool:
        return position < len(self.layer.inputs)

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
