"""The model's inputs and outputs, and the names by which inner tensors are asked for."""

import re
from xml.etree.ElementTree import Element

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.openvino.markup import items
from voxloom.engine.formats.openvino.net import (
    MAX_PORTS,
    OPEN,
    IrLayer,
    IrPort,
    Net,
    NetReader,
    tensor_names,
)
from voxloom.engine.formats.openvino.weights import dtype_of
from voxloom.engine.operators.body import ValueInfo


def inputs_of(root: Element, reader: NetReader, net: Net) -> dict[IrPort, ValueInfo]:
    inputs: dict[IrPort, ValueInfo] = {}
    for port in net.entries:
        layer = net.owners[port]
        with blame(layer):
            inputs[port] = _input(layer, port)
    if reader.version == 1 and (element := root.find("input")) is not None and inputs:
        unfed = [port for port in inputs if net.sources.keys().isdisjoint(net.owners[port].inputs)]
        first = min(unfed, key=lambda port: net.owners[port].id, default=next(iter(inputs)))
        with blame("<input>"):
            if (dims := reader.dims(element)) != first.dims:
                raise ModelError(f"it has dims {dims}, but {net.owners[first]} takes {first.dims}")
        inputs[first] = inputs[first]._replace(name=element.get("name", "input"))
    _unique([(given.name, port) for port, given in inputs.items()], "inputs")
    return inputs


def _input(layer: IrLayer, port: IrPort) -> ValueInfo:
    name = layer.tensor_name(port)
    if layer.legacy:
        return ValueInfo(name, np.dtype(np.float32), port.dims)
    dtype = dtype_of(layer.data.text("element_type", port.precision))
    text = layer.data.text("shape", ",".join(map(str, port.dims))).strip(" []")
    if text == "...":
        return ValueInfo(name, dtype, None)
    if not all(re.fullmatch(r"\?|-1|\d{1,18}|\d*\.\.\d*", dim) for dim in items(text)):
        raise ModelError(f"shape={text[:40]!r} must be lengths or ranges with commas between")
    shape = tuple(int(dim) if dim.isdecimal() else OPEN for dim in items(text))
    if not port.fits(shape):
        raise ModelError(f"its shape is {shape}, but its port has dims {port.dims}")
    return ValueInfo(name, dtype, tuple("" if dim == OPEN else dim for dim in shape))


def outputs_of(net: Net) -> dict[str, IrPort]:
    """Find what Result layers take or, in legacy files, whatever no layer reads."""
    read, found = set(net.sources.values()), []
    for layer in net.layers.values():
        if layer.is_result:
            port = net.sources[layer.inputs[0]]
            names = tensor_names(layer.element.get("output_names", ""))
            own = layer.name.removesuffix("/sink_port_0")
            if own not in (names or port.names):
                own = names[0] if names else net.owners[port].tensor_name(port)
            found.append((own, port))
        elif layer.legacy and not layer.is_input:
            found += [(layer.tensor_name(port), port) for port in layer.outputs if port not in read]
    if not found:
        raise ModelError("the model has no output")
    return _unique(found, "outputs")


def tensors_of(net: Net) -> dict[str, set[IrPort]]:
    """List the ports that each name may mean: a tensor's name, a layer's, or `layer:position`."""
    by_layer: dict[str, set[IrPort]] = {}
    by_tensor: dict[str, set[IrPort]] = {}
    for layer in net.layers.values():
        for number, port in enumerate(layer.outputs):
            names = [f"{layer.name}:{number}", *([] if number else [layer.name])]
            names += [f"{layer.name}.{number}"] if len(layer.outputs) > 1 else []
            for table, keys in (by_layer, names), (by_tensor, list(port.names)):
                for name in keys:
                    table.setdefault(name, set()).add(port)
    return by_layer | by_tensor


def _unique(named: list[tuple[str, IrPort]], kind: str) -> dict[str, IrPort]:
    if len(named) > MAX_PORTS:
        raise ModelError(f"the model has more than {MAX_PORTS:,} {kind}")
    table: dict[str, IrPort] = {}
    for name, port in named:
        if table.setdefault(name, port) is not port:
            raise ModelError(f"two of the model's {kind} are named {name!r}")
    return table
