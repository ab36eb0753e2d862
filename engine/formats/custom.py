"""Layers that users write in Python, for types that no importer knows."""

import functools
import itertools
import math
import os
import runpy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array, Shape

Function = TypeVar("Function", bound=Callable[..., Any])

ADVICE = (
    "To run such a layer in Python, give a function to voxloom.engine.register_layer(type); "
    "for a command, name the file that does so in VOXLOOM_LAYERS"
)

_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register_layer(layer_type: str) -> Callable[[Function], Function]:
    """A decorator: run `function(layer, *inputs)` for each layer of this unsupported type.

    Each input has shape `(rows, *shape)`, with a row for each stream or frame. The function
    returns such an array, or a sequence of them if the layer has several outputs.
    """
    if not isinstance(layer_type, str):
        raise TypeError('register_layer takes the type first, as in @register_layer("Swish")')

    def register(function: Function) -> Function:
        _FUNCTIONS[layer_type.casefold()] = function
        return function

    return register


def is_registered(layer_type: str) -> bool:
    for path in os.environ.get("VOXLOOM_LAYERS", "").split(os.pathsep):
        if path:
            _run_once(path)
    return layer_type.casefold() in _FUNCTIONS


def any_offered() -> bool:
    """Whether a layer might be registered, found without running the user's files."""
    return bool(_FUNCTIONS or os.environ.get("VOXLOOM_LAYERS"))


def unsupported(noun: str, kinds: Collection[str]) -> ModelError:
    """Importers refuse all the unknown types of a file at once."""
    return ModelError(f"unsupported {noun}{'s' * (len(kinds) > 1)}: {', '.join(kinds)}. {ADVICE}")


@functools.cache
def _run_once(path: str) -> None:
    if not Path(path).is_file():
        raise ModelError(f"VOXLOOM_LAYERS names {path!r}, which is not a file")
    try:
        runpy.run_path(path)
    except Exception as error:
        raise ModelError(f"{path}, named in VOXLOOM_LAYERS, raised {error!r}") from error


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomLayer:
    """What a model file says of one layer. It is plain data: the function is found by `type`."""

    type: str
    name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)  # values that JSON can hold
    weights: Mapping[str, Array] = field(default_factory=dict)
    constants: Mapping[int, Array] = field(default_factory=dict)  # inputs, by their position
    shapes: tuple[Shape, ...] = ()  # of one row of each output; () while they are being found

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.type})"

    def __call__(self, inputs: Sequence[Array]) -> Array:
        """The function of a `Host` node: all the outputs, side by side."""
        rows = len(inputs[0])
        with blame(self):
            results = self._results(inputs, rows, len(self.shapes))
        return np.concatenate([y.reshape(rows, -1) for y in results], axis=1)

    def check_registered(self) -> None:
        if not is_registered(self.type):
            raise ModelError(f"no function is registered for the type {self.type!r}. {ADVICE}")

    def _results(self, inputs: Sequence[Array], rows: int, count: int) -> list[Array]:
        if self.type.casefold() not in _FUNCTIONS:
            self.check_registered()
        operands = list(inputs)
        for position, value in sorted(self.constants.items()):
            operands.insert(position, np.broadcast_to(value, (rows, *value.shape)))
        try:
            given = _FUNCTIONS[self.type.casefold()](self, *operands)
        except Exception as error:
            raise ModelError(f"its function raised {error!r}") from error
        results = list(given) if isinstance(given, tuple | list) else [given]
        if len(results) != count:
            raise ModelError(f"its function returned {len(results)} array(s) for {count} output(s)")
        for number, y in enumerate(results):
            if not isinstance(y, np.ndarray) or y.dtype.kind not in "biuf":
                kind = f"an array of {y.dtype}" if isinstance(y, np.ndarray) else type(y).__name__
                raise ModelError(f"its function must return arrays of real numbers, not {kind}")
            shape = self.shapes[number] if self.shapes else y.shape[1:]
            if y.shape != (rows, *shape):
                raise ModelError(
                    f"its function returned shape {y.shape} for output {number}, but "
                    f"{(rows, *shape)} is needed: {rows} row(s), each of shape {shape}"
                )
        return [y.astype(np.float32, copy=False) for y in results]


def lower(
    b: Builder, layer: CustomLayer, inputs: Sequence[Tensor | Array], count: int
) -> list[Tensor | Array]:
    """The layer's `count` outputs. A trial on zeros checks the function, and finds any shapes."""
    if not count:
        raise ModelError("it has no output")
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    constants = {n: x for n, x in enumerate(inputs) if not isinstance(x, Tensor)}
    for shape in (*layer.shapes, *(x.shape for x in tensors)):
        limits.check_size(shape)
    layer = replace(layer, constants=constants)
    with np.errstate(all="ignore"):  # two rows, since one would hide a function that mixes them up
        trial = layer._results([np.zeros((2, *x.shape), np.float32) for x in tensors], 2, count)
    if not tensors:
        return [y[0, ...].copy() for y in trial]
    shapes = tuple(y.shape[1:] for y in trial)
    ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    limits.check_size(ends[-1:])
    flat = b.host(replace(layer, shapes=shapes), tensors, ends[-1])
    return [flat[ends[n] : ends[n + 1]].reshape(*shape) for n, shape in enumerate(shapes)]
