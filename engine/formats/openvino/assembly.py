"""From a net to the body that the ONNX importer walks: each layer becomes a macro."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats import custom
from voxloom.engine.formats.openvino.layers.state import pair_variables
from voxloom.engine.formats.openvino.net import OPEN, Layer, Net, Port, every_layer
from voxloom.engine.formats.openvino.translation import TRANSLATIONS, Context, Site
from voxloom.engine.formats.openvino.weights import Weights
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators import body as onnx
from voxloom.engine.operators.call import Call, Macro, Value
from voxloom.engine.operators.streaming.values import Ending, is_plain


class Assembly:
    def __init__(self, weights: Weights) -> None:
        self._context = Context(weights, self._inner)
        self._bodies: dict[Net, onnx.Body] = {}

    def main(
        self,
        net: Net,
        inputs: Mapping[Port, onnx.Port],
        tensors: Mapping[str, Port],
        outputs: Sequence[str],
        means: Mapping[str, Array],
    ) -> onnx.Body:
        """A body in which `tensors` can be asked for by name."""
        ops, weights = [], {}
        for port, given in inputs.items():
            kind, reads = "Identity", [given.name]
            if given.name in means:
                kind, reads = "Sub", [given.name, f"the mean of {given.name}"]
                weights[reads[1]] = means[given.name]
            ops.append(onnx.Op(given.name, kind, tuple(reads), (_name(net, port),), {}))

        writers = pair_variables(net)
        layers = net.needed(tensors.values(), writers)
        ops += self._macros(net, layers, list(tensors.values()), writers)
        # No output reads what is written to a variable, but the step is not done without it.
        for name, port in tensors.items():
            behind = net.needed([port], writers) if writers else []
            reads = [_name(net, port), *(_written(writers[x]) for x in behind if x in writers)]
            ops.append(Macro(name, "Result", tuple(reads), (name,), {}, lambda call, _: [call[0]]))
        return onnx.Body(tuple(inputs.values()), tuple(outputs), weights, tuple(ops))

    def _inner(self, net: Net, outputs: Sequence[Port]) -> onnx.Body:
        if net not in self._bodies:
            if pair_variables(net):
                raise ModelError("variables inside a body are not supported")
            inputs = tuple(onnx.Port(_name(net, port)) for port in net.entries)
            ops = self._macros(net, net.needed(outputs), outputs, {})
            names = tuple(_name(net, port) for port in outputs)
            self._bodies[net] = onnx.Body(inputs, names, {}, tuple(ops))
        return self._bodies[net]

    def _macros(
        self, net: Net, layers: list[Layer], ends: Sequence[Port], writers: Mapping[Layer, Layer]
    ) -> list[onnx.Op]:
        readers = {writer: reader for reader, writer in writers.items()}
        used = {*ends, *(net.sources.get(port) for layer in layers for port in layer.inputs)}
        ops: list[onnx.Op] = []
        for layer in layers:
            if not layer.is_input:
                inputs = [_name(net, net.sources.get(port, port)) for port in layer.inputs]
                outputs = [_name(net, port) if port in used else "" for port in layer.outputs]
                if layer in readers:
                    inputs.append(_name(net, readers[layer].outputs[0]))
                    outputs.append(_written(layer))
                elif layer in writers:
                    outputs = [_name(net, layer.outputs[0])]
                expand = functools.partial(self._expand, layer)
                ops.append(Macro(layer.name, layer.type, (*inputs,), (*outputs,), {}, expand))
        return ops

    def _expand(self, layer: Layer, call: Call, lower: Callable[[Call], list[Any]]) -> list[Value]:
        site = Site(call, lower, layer, self._context)
        # The rounds of a loop share what is made of constants, such as widened weights.
        if layer.inputs and all(isinstance(x, np.ndarray) for x in call.inputs):
            return site.once("results", lambda *_: _translate(site), call.b, *call.inputs)
        return _translate(site)


def check_support(layers: Sequence[Layer]) -> None:
    """Refuse all unknown types at once."""
    first: dict[str, str] = {}
    for layer in every_layer(layers):
        known = layer.is_input or layer.is_result or (layer.legacy, layer.kind) in TRANSLATIONS
        if not known and layer.type not in first and not custom.is_registered(layer.type):
            first[layer.type] = layer.name
    if first:
        raise custom.unsupported("layer type", [f"{k} (layer {first[k]!r})" for k in sorted(first)])


def _name(net: Net, port: Port) -> str:
    """A name for the value at a port. Layers' own names may repeat."""
    layer = net.owners[port]
    return f"{layer.name} (id {layer.id}, {'in' if port in layer.inputs else 'out'} {port.id})"


def _written(writer: Layer) -> str:
    return f"{writer.name} (id {writer.id}, written)"


def _translate(site: Site) -> list[Value]:
    layer = site.layer
    translation, counts = TRANSLATIONS.get((layer.legacy, layer.kind), (_fallback, None))
    if counts is not None and len(layer.inputs) not in counts:
        raise ModelError(f"it cannot take {len(layer.inputs)} input(s)")
    if any(isinstance(x, Ending) for x in site.inputs):  # it has no shape, and only spreads
        return site.ops("Sum", len(layer.outputs), *site.inputs)
    result = translation(site)
    results = result if isinstance(result, list) else [result]
    for port, value in zip(layer.outputs, results, strict=False):
        # From version 10 on, a port without dims may have any rank.
        if (layer.legacy or port.dims) and is_plain(value) and not port.fits(value.shape):
            raise ModelError(
                f"its port {port.id} has dims {port.dims}, but its inputs and attributes "
                f"give {value.shape}"
            )
    return results


def _fallback(site: Site) -> list[Value]:
    site.refuse_time()
    layer = site.layer
    weights = {name: site.context.weights.read(blob) for name, blob in layer.blobs.items()}
    described = custom.CustomLayer(
        type=layer.type, name=layer.name, attributes=dict(layer.data), weights=weights
    )
    if all((layer.legacy or port.dims) and OPEN not in port.dims for port in layer.outputs):
        described = replace(described, shapes=tuple(port.dims for port in layer.outputs))
    return custom.lower(site.call.b, described, site.inputs, len(layer.outputs))
