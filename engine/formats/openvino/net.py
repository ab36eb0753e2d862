"""An IR file's layers and edges, checked. Old and new versions take one form here."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.openvino.markup import Attributes, integer
from voxloom.engine.formats.openvino.weights import Blob, WeightsFile
from voxloom.engine.graph.cells import Shape

LEGACY, MODERN = range(1, 8), range(10, 12)
MAX_RANK = 16
MAX_PORTS = 1024  # inputs, or outputs, of a layer or of the model
OPEN = -1  # the length of an axis that the file leaves open

# Where a legacy layer keeps its attributes, if not in `data`, `<type>_data` or `<type>`.
_HOLDERS = {
    **dict.fromkeys(["fullyconnected", "innerproduct"], ("fc", "fc_data", "data")),
    **dict.fromkeys(["norm", "lrn"], ("lrn", "norm", "norm_data", "data")),
    "crop": ("crop", "crop-data", "data"),
    "batchnormalization": ("batch_norm", "batch_norm_data", "data"),
    "eltwise": ("elementwise", "elementwise_data", "data"),
}


@dataclass(frozen=True, eq=False)
class IrPort:
    id: int
    dims: Shape
    precision: str
    names: tuple[str, ...] = ()  # of the tensor, from version 10 on

    def fits(self, shape: Shape) -> bool:
        return len(shape) == len(self.dims) and all(
            dim == n or OPEN in (dim, n) for dim, n in zip(self.dims, shape, strict=True)
        )


@dataclass(frozen=True, eq=False)
class IrLayer:
    id: int
    name: str
    type: str
    legacy: bool
    element: Element
    holder: Element | None  # the child that has the attributes
    data: Attributes
    inputs: tuple[IrPort, ...]
    outputs: tuple[IrPort, ...]
    blobs: dict[str, Blob]
    bodies: dict[str, Net] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)  # for `LayerCall.once`

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.type})"

    @property
    def kind(self) -> str:
        """The type, as the tables of translations have it. An extension's matches none."""
        standard = self.legacy or self.element.get("version", "opset1").startswith("opset")
        return self.type.lower() if standard else ""

    @property
    def is_input(self) -> bool:
        return self.kind == ("input" if self.legacy else "parameter")

    @property
    def is_result(self) -> bool:
        return not self.legacy and self.kind == "result"

    def tensor_name(self, port: IrPort) -> str:
        """Return what OpenVINO calls the tensor at one of the layer's ports."""
        if port.names:
            return self.name if self.name in port.names else port.names[0]
        side = self.inputs if port in self.inputs else self.outputs
        return self.name if len(side) == 1 else f"{self.name}.{side.index(port)}"


@dataclass(frozen=True, eq=False)
class Net:
    """The whole network, a loop's body or a branch."""

    layers: dict[int, IrLayer]  # by id
    sources: dict[IrPort, IrPort]  # the output that feeds each input port with an edge
    owners: dict[IrPort, IrLayer]

    @cached_property
    def entries(self) -> list[IrPort]:
        """Where values come in: at input layers, and at ports with no edge."""
        return [
            port
            for layer in self.layers.values()
            for port in (layer.outputs if layer.is_input else layer.inputs)
            if port not in self.sources
        ]

    def needed(
        self, ports: Iterable[IrPort], links: dict[IrLayer, IrLayer] | None = None
    ) -> list[IrLayer]:
        """List the layers behind these ports in order. One in `links` brings another after it."""
        before: dict[IrLayer, list[IrLayer]] = {}
        links = links or {}
        pending = [self.owners[port] for port in ports]
        for layer in pending:
            if layer not in before:
                fed = (self.sources[port] for port in layer.inputs if port in self.sources)
                before[layer] = [self.owners[port] for port in fed]
                pending += before[layer]
                pending += [links[layer]] if layer in links else []
        for first, second in links.items():
            if second in before:
                before[second].append(first)
        try:
            return list(graphlib.TopologicalSorter(before).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"{error.args[1][0]}: it reads its own output, in a cycle") from None

    def port(self, place: Attributes, layer_key: str, port_key: str, side: str) -> IrPort:
        """Find the port that an edge or a port map names."""
        layer = self.layer(place.integer(layer_key))
        with blame(layer):
            ports = layer.inputs if side == "input" else layer.outputs
            return ports[position(ports, place.integer(port_key), side)]

    def key(self, port: IrPort) -> str:
        """Name the value at a port in a body. Layers' own names may repeat."""
        layer = self.owners[port]
        return f"{layer.name} (id {layer.id}, {'in' if port in layer.inputs else 'out'} {port.id})"

    def layer(self, number: int) -> IrLayer:
        if number not in self.layers:
            raise ModelError(f"there is no layer with id {number}")
        return self.layers[number]


def position(ports: tuple[IrPort, ...], number: int, side: str) -> int:
    for place, port in enumerate(ports):
        if port.id == number:
            return place
    raise ModelError(f"it has no {side} port {number}")


def every_layer(layers: Iterable[IrLayer]) -> Iterator[IrLayer]:
    """Yield these layers, and all those in their bodies."""
    for layer in layers:
        yield layer
        for body in layer.bodies.values():
            yield from every_layer(body.layers.values())


class NetReader(NamedTuple):
    version: int
    precision: str
    batch: Shape  # what version 1 leaves out before every shape
    weights: WeightsFile

    @classmethod
    def of(cls, root: Element, weights: WeightsFile) -> NetReader:
        if root.find("layers") is None:
            raise ModelError(f"not OpenVINO IR: its root, <{root.tag}>, has no <layers>")
        given = Attributes.of(root)
        with blame(f"<{root.tag}>"):
            version = given.integer("version")
            batch = (given.integer("batch", 1),) if version == 1 else ()
        if version not in (*LEGACY, *MODERN):
            raise ModelError(f"IR version {version} is not supported; 1 to 7, 10 and 11 are")
        return cls(version, given.text("precision", "FP32"), batch, weights)

    def net(self, element: Element) -> Net:
        net = Net({}, {}, {})
        for child in element.iterfind("layers/layer"):
            with blame(f"layer {child.get('name', '')!r} ({child.get('type', '?')})"):
                layer = self._layer(child)
                if net.layers.setdefault(layer.id, layer) is not layer:
                    raise ModelError(f"its id, {layer.id}, is also that of {net.layers[layer.id]}")
            net.owners.update(dict.fromkeys([*layer.inputs, *layer.outputs], layer))
        for edge in map(Attributes.of, element.iterfind("edges/edge")):
            with blame(f"the edge from id {edge.get('from-layer')} to id {edge.get('to-layer')}"):
                source = net.port(edge, "from-layer", "from-port", "output")
                target = net.port(edge, "to-layer", "to-port", "input")
            self._connect(net, source, target)
        for port in net.entries:
            if self.version in MODERN and not net.owners[port].is_input:
                raise ModelError(f"{net.owners[port]}: no edge leads to its port {port.id}")
        net.needed(net.owners)  # refuses a cycle, wherever it is
        return net

    def _connect(self, net: Net, source: IrPort, target: IrPort) -> None:
        place = f"{net.owners[target]}: its port {target.id}"
        if target in net.sources:
            raise ModelError(f"{place} has two edges")
        # From version 10 on, a port without dims may have any rank.
        unranked = self.version in MODERN and not (source.dims and target.dims)
        if not unranked and not target.fits(source.dims):
            raise ModelError(
                f"{place} has dims {target.dims}, but {net.owners[source]} gives it {source.dims}"
            )
        net.sources[target] = source

    def _layer(self, element: Element) -> IrLayer:
        given, legacy = Attributes.of(element), self.version in LEGACY
        kind, precision = given.text("type").strip(), given.text("precision", self.precision)
        tags = _HOLDERS.get(kind.lower(), ("data", f"{kind.lower()}_data", kind.lower()))
        children = {child.tag: child for child in reversed(element)}
        holder = next((children[tag] for tag in tags if tag in children), None)
        inputs, outputs = (self._ports(element, side, precision) for side in ("input", "output"))
        data = Attributes.of(holder)
        if "precision" not in given and outputs:
            precision = outputs[0].precision
        blobs = self._blobs(element, precision)
        if not legacy and kind.lower() == "const" and not blobs:
            blobs["custom"] = self.weights.locate(data, data.text("element_type"))
        number, name = given.integer("id"), given.text("name")
        layer = IrLayer(number, name, kind, legacy, element, holder, data, inputs, outputs, blobs)
        if layer.is_input and (inputs or len(outputs) != 1):
            raise ModelError("it must have one output port, and no input port")
        if layer.is_result and len(inputs) != 1:
            raise ModelError("it must have one input port")
        for tag in children.keys() & {"body", "then_body", "else_body"}:
            layer.bodies[tag] = self.net(children[tag])
        return layer

    def _ports(self, element: Element, side: str, precision: str) -> tuple[IrPort, ...]:
        ports = []
        for child in element.iterfind(f"{side}/port"):
            given = Attributes.of(child)
            with blame(f"its {side} port {given.get('id', '')}".strip()):
                number = given.integer("id")
                dims = self.dims(child)
            names = tensor_names(given.text("names", ""))
            ports.append(IrPort(number, dims, given.text("precision", precision), names))
        if len(ports) > MAX_PORTS:
            raise ModelError(f"it has more than {MAX_PORTS:,} {side} ports")
        if len({port.id for port in ports}) < len(ports):
            raise ModelError(f"two of its {side} ports have the same id")
        return tuple(sorted(ports, key=lambda port: port.id))

    def dims(self, element: Element) -> Shape:
        texts = [dim.text or "" for dim in element.iterfind("dim")]
        if len(texts) > MAX_RANK:
            raise ModelError(f"it has more than {MAX_RANK} dims")
        try:
            dims = (*self.batch, *map(integer, texts))
        except ValueError:
            raise ModelError(f"its dims must be whole numbers, not {str(texts)[:80]}") from None
        if any(dim < (1 if self.version in LEGACY else OPEN) for dim in dims):
            raise ModelError(f"its dims must be positive, not {dims}")
        return dims

    def _blobs(self, element: Element, precision: str) -> dict[str, Blob]:
        loose = [child for child in element if child.tag in ("weights", "biases")]
        blobs = {}
        for child in [*loose, *element.iterfind("blobs/*")]:
            given = Attributes.of(child)
            blob = self.weights.locate(given, given.text("precision", precision))
            if blob.size:
                blobs[child.tag] = blob
        return blobs


def tensor_names(text: str) -> tuple[str, ...]:
    """Split a list of names. A comma inside a name has a backslash before it."""
    return tuple(name.replace("\\,", ",") for name in re.split(r"(?<!\\),", text) if name)
