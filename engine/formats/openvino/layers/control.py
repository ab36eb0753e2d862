"""Branches and loops. A step has no control flow, so they are folded or unrolled."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.openvino.layers.state import pair_variables
from voxloom.engine.formats.openvino.markup import Attributes
from voxloom.engine.formats.openvino.net import MAX_PORTS, IrLayer, IrPort, Net, position
from voxloom.engine.formats.openvino.translation import MANY, LayerCall, both, macros, modern
from voxloom.engine.operators.body import Body, ValueInfo
from voxloom.engine.operators.call import Value, axis_of
from voxloom.engine.operators.control import check_rounds


class PortLink(NamedTuple):
    """An entry of a port map."""

    outer: int  # the position of the layer's input or output
    inner: IrPort
    entry: Attributes

    @property
    def sliced(self) -> bool:
        return self.entry.integer("axis", -1) != -1


class InnerNet:
    """A layer's body, and how it is joined to the layer's ports."""

    def __init__(self, layer: IrLayer, prefix: str) -> None:
        if f"{prefix}body" not in layer.bodies:
            raise ModelError(f"its <{prefix}body> is missing")
        self.layer, self.net = layer, layer.bodies[f"{prefix}body"]
        self.purposes: dict[str, IrPort] = {}
        with blame(f"its <{prefix}port_map>"):
            self.inputs = self._links(f"{prefix}port_map", "input", layer.inputs)
            self.outputs = self._links(f"{prefix}port_map", "output", layer.outputs)
        self.outputs.sort(key=lambda link: link.outer)
        if [link.outer for link in self.outputs] != list(range(len(layer.outputs))):
            raise ModelError(f"its <{prefix}port_map> must name each output port once")
        self.back_edges: dict[IrPort, IrPort] = {}
        with blame("its <back_edges>"):
            for edge in map(Attributes.of, layer.element.iterfind("back_edges/edge")):
                target = _end(self.net, edge, "to-layer", "to-port", "input")
                self.back_edges[target] = _end(self.net, edge, "from-layer", "from-port", "output")
        self.ends = [*(link.inner for link in self.outputs), *self.back_edges.values()]
        if "execution_condition" in self.purposes:
            self.ends.append(self.purposes["execution_condition"])

    def _links(self, tag: str, side: str, ports: tuple[IrPort, ...]) -> list[PortLink]:
        links = []
        entries = [*map(Attributes.of, self.layer.element.iterfind(f"{tag}/{side}"))]
        if len(entries) > MAX_PORTS:
            raise ModelError(f"it has more than {MAX_PORTS:,} {side}s")
        # Early writers of If give outputs' positions in place of their ids.
        numbers = [entry.integer("external_port_id") for entry in entries]
        counted = self.layer.kind == "if" and side == "output" and 0 in numbers
        for entry, number in zip(entries, numbers, strict=True):
            inner = _end(self.net, entry, "internal_layer_id", "internal_port_id", side)
            if "purpose" in entry:
                self.purposes[entry["purpose"]] = inner
            if number >= 0:
                outer = number if counted else position(ports, number, side)
                links.append(PortLink(outer, inner, entry))
        return links

    @cached_property
    def body(self) -> Body:
        net = self.net
        if pair_variables(net):
            raise ModelError("variables inside a body are not supported")
        inputs = tuple(ValueInfo(net.key(port)) for port in net.entries)
        ops = macros(net, net.needed(self.ends), self.ends, {})
        return Body(inputs, tuple(map(net.key, self.ends)), {}, tuple(ops))

    def run(self, call: LayerCall, values: dict[IrPort, Value]) -> dict[IrPort, Value]:
        """Take one pass through the body, from the values at its entries to those at its ends."""
        for port in self.net.entries:
            place = f"port {port.id} of {self.net.owners[port]}"
            if port not in values:
                raise ModelError(f"nothing feeds {place}")
            if self.layer.legacy and not port.fits(values[port].shape):
                raise ModelError(f"{place} has dims {port.dims}, but gets {values[port].shape}")
        results = call.run(self.body, [values[port] for port in self.net.entries])
        return dict(zip(self.ends, results, strict=True))


def _inner(call: LayerCall, prefix: str = "") -> InnerNet:
    return call.once(f"{prefix}body", lambda: InnerNet(call.layer, prefix))


def _end(net: Net, place: Attributes, layer_key: str, port_key: str, side: str) -> IrPort:
    """Find where a value enters or leaves a body. From version 10 on, only the layer is named."""
    layer = net.layer(place.integer(layer_key))
    if side == "input" and layer.is_input:
        return layer.outputs[0]
    if side == "output" and layer.is_result:
        return net.sources[layer.inputs[0]]
    port = net.port(place, layer_key, port_key, side)
    if port in net.sources:
        raise ModelError(f"port {port.id} of {layer} already has an edge")
    return port


@modern("If", inputs=MANY)
def _branch(call: LayerCall) -> list[Value]:
    def taken(prefix: str) -> list[Value]:
        inner = _inner(call, prefix)
        results = inner.run(call, {link.inner: call[link.outer] for link in inner.inputs})
        return [results[link.inner] for link in inner.outputs]

    test = call[0]
    if isinstance(test, np.ndarray):
        return taken("then_" if test.item() else "else_")
    call.refuse_time()
    pairs = list(zip(taken("then_"), taken("else_"), strict=True))
    if any(yes.shape != no.shape for yes, no in pairs):
        raise ModelError("its branches differ in shape: fix its condition with constants=")
    return [call.emit("Where", call.reshape(test, []), *pair) for pair in pairs]


def _parts(call: LayerCall, link: PortLink) -> list[Value]:
    """Cut an input into what each round gets."""
    x, entry = call[link.outer], link.entry
    axis = axis_of(entry.integer("axis"), x.ndim)
    length, stride = x.shape[axis], entry.integer("stride", 1)
    size = entry.integer("part_size", abs(stride))
    bounds = entry.integer("start", 0), entry.integer("end", -1)
    low, high = (n + length + 1 if n < 0 else n for n in (bounds if stride > 0 else bounds[::-1]))
    if not stride or size != abs(stride) or length % size or (low, high) != (0, length):
        raise ModelError("it must go over the whole of an axis, in parts as long as its stride")
    check_rounds(length // size)
    parts = call.split(x, [size] * (length // size), axis)
    return parts if stride > 0 else parts[::-1]


@both("TensorIterator", inputs=MANY)
@modern("Loop", inputs=MANY[1:])
def _loop(call: LayerCall) -> list[Value]:
    call.refuse_time()
    inner = _inner(call)
    values = {link.inner: call[link.outer] for link in inner.inputs}
    parts = {link.inner: _parts(call, link) for link in inner.inputs if link.sliced}
    counts = {len(pieces) for pieces in parts.values()}
    if call.layer.kind == "loop":
        (most,), (going,) = call.integers(0), call.integers(1)
        counts |= set() if most < 0 else {most}
    elif len(counts) == 1:
        going = True
    else:
        raise ModelError(f"its sliced inputs must agree on a number of rounds: {sorted(counts)}")

    rounds: list[dict[IrPort, Value]] = []
    while going and len(rounds) != min(counts, default=None):
        check_rounds(len(rounds) + 1)
        values |= {port: pieces[len(rounds)] for port, pieces in parts.items()}
        if counter := inner.purposes.get("current_iteration"):
            values[counter] = np.full([1] * len(counter.dims), len(rounds))
        rounds.append(inner.run(call, values))
        values |= {target: rounds[-1][source] for target, source in inner.back_edges.items()}
        if condition := inner.purposes.get("execution_condition"):
            if not isinstance(test := rounds[-1][condition], np.ndarray):
                raise ModelError("when it stops depends on the data; it needs a fixed count")
            going = test.item()
    check_rounds(len(rounds))
    return [_gathered(call, link, [done[link.inner] for done in rounds]) for link in inner.outputs]


def _gathered(call: LayerCall, link: PortLink, pieces: list[Value]) -> Value:
    if not link.sliced:
        return pieces[-1]
    order = -1 if link.entry.integer("stride", 1) < 0 else 1
    return call.emit("Concat", *pieces[::order], axis=link.entry.integer("axis"))
