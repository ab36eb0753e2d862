"""Layers as macros of ONNX ops: what a layer's translation is given, and what is done for all."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats import custom
from voxloom.engine.formats.openvino.markup import Attributes
from voxloom.engine.formats.openvino.net import OPEN, IrLayer, IrPort, Net, every_layer
from voxloom.engine.graph.cells import Array, Shape
from voxloom.engine.operators.body import Op
from voxloom.engine.operators.call import Call, Macro, Value, as_list, axis_of
from voxloom.engine.operators.macros import MacroCall
from voxloom.engine.operators.streaming.values import Ending, is_plain

T = TypeVar("T")
Translation: TypeAlias = "Callable[[LayerCall], Value | list[Value]]"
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
class LayerCall(MacroCall):
    """One layer, with the values of its inputs."""

    layer: IrLayer

    @property
    def data(self) -> Attributes:
        return self.layer.data

    @property
    def shape(self) -> Shape:
        """The shape of the first output, as the file declares it."""
        return self.layer.outputs[0].dims

    def axis(self, default: int = 0, name: str = "axis") -> int:
        return axis_of(self.data.integer(name, default), self[0].ndim)

    def blob(self, name: str, *shape: int) -> Array:
        """Read a legacy layer's weights, as float32."""
        if name not in self.layer.blobs:
            raise ModelError(f"its {name} are missing")
        values = self.layer.blobs[name].read()
        if values.size != math.prod(shape) or min(shape, default=1) < 1:
            raise ModelError(f"it has {values.size:,} {name}, but needs shape {shape}")
        floats: Array = self.once(name, lambda x: x.astype(np.float32, copy=False), values)
        return floats.reshape(shape)

    def biases(self, *shape: int) -> Array | None:
        return self.blob("biases", *shape) if "biases" in self.layer.blobs else None

    def once(self, key: str, function: Callable[..., T], *arrays: Any) -> T:
        """Remember `function(*arrays)`, so that the rounds of a loop share their weights."""
        last = self.layer.kept.get(key)
        if last is None or any(x is not y for x, y in zip(last[0], arrays, strict=True)):
            last = self.layer.kept[key] = arrays, function(*arrays)
        result: T = last[1]
        return result


def macros(
    net: Net, layers: list[IrLayer], ends: Sequence[IrPort], writers: Mapping[IrLayer, IrLayer]
) -> list[Op]:
    """Make a macro of each layer. `writers` has each variable's writer, by its reader."""
    readers = {writer: reader for reader, writer in writers.items()}
    used = {*ends, *(net.sources.get(port) for layer in layers for port in layer.inputs)}
    ops: list[Op] = []
    for layer in layers:
        if not layer.is_input:
            inputs = [net.key(net.sources.get(port, port)) for port in layer.inputs]
            outputs = [net.key(port) if port in used else "" for port in layer.outputs]
            if layer in readers:
                inputs.append(net.key(readers[layer].outputs[0]))
                outputs.append(write_key(layer))
            elif layer in writers:
                outputs = [net.key(layer.outputs[0])]
            expand = functools.partial(_expand, layer)
            ops.append(Macro(layer.name, layer.type, (*inputs,), (*outputs,), {}, expand))
    return ops


def write_key(writer: IrLayer) -> str:
    """Name the value that stands for a layer's write to its variable."""
    return f"{writer.name} (id {writer.id}, written)"


def check_support(layers: Sequence[IrLayer]) -> None:
    """Refuse all unknown types at once."""
    first: dict[str, str] = {}
    for layer in every_layer(layers):
        known = layer.is_input or layer.is_result or (layer.legacy, layer.kind) in TRANSLATIONS
        if not known and layer.type not in first and not custom.is_registered(layer.type):
            first[layer.type] = layer.name
    if first:
        raise custom.unsupported("layer type", [f"{k} (layer {first[k]!r})" for k in sorted(first)])


def _expand(layer: IrLayer, plain: Call) -> list[Value]:
    call = LayerCall.of(plain, layer)
    # The rounds of a loop share what is made of constants, such as widened weights.
    if layer.inputs and all(isinstance(x, np.ndarray) for x in call.inputs):
        return call.once("results", lambda *_: _translate(call), call.b, *call.inputs)
    return _translate(call)


def _translate(call: LayerCall) -> list[Value]:
    layer = call.layer
    translation, counts = TRANSLATIONS.get((layer.legacy, layer.kind), (_fallback, None))
    if counts is not None and len(layer.inputs) not in counts:
        raise ModelError(f"it cannot take {len(layer.inputs)} input(s)")
    if any(isinstance(x, Ending) for x in call.inputs):  # it has no shape, and only spreads
        return call.emit_many("Sum", len(layer.outputs), *call.inputs)
    results = as_list(translation(call))
    for port, value in zip(layer.outputs, results, strict=False):
        # From version 10 on, a port without dims may have any rank.
        if (layer.legacy or port.dims) and is_plain(value) and not port.fits(value.shape):
            raise ModelError(
                f"its port {port.id} has dims {port.dims}, but its inputs and attributes "
                f"give {value.shape}"
            )
    return results


def _fallback(call: LayerCall) -> list[Value]:
    call.refuse_time()
    layer = call.layer
    weights = {name: blob.read() for name, blob in layer.blobs.items()}
    described = custom.CustomLayer(
        type=layer.type, name=layer.name, attributes=dict(layer.data), weights=weights
    )
    if all((layer.legacy or port.dims) and OPEN not in port.dims for port in layer.outputs):
        described = replace(described, shapes=tuple(port.dims for port in layer.outputs))
    return custom.lower(call.b, described, call.inputs, len(layer.outputs))
