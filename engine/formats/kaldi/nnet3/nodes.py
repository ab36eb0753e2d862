"""The nodes that some outputs need, each with its layer and all that it reads."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.kaldi.fallback import unsupported
from voxloom.engine.formats.kaldi.nnet3 import descriptors
from voxloom.engine.formats.kaldi.nnet3.components import Layer, layer_of, unknown_kinds
from voxloom.engine.formats.kaldi.nnet3.descriptors import Part, Read
from voxloom.engine.formats.kaldi.nnet3.file import File
from voxloom.engine.formats.kaldi.reader import shown
from voxloom.engine.formats.kaldi.record import MAX_SIZE

MAX_READS = 20_000


@dataclass
class Node:
    name: str
    size: int
    layer: Layer | None = None  # None for an input, and for an output, which only joins its parts
    parts: list[Part] = field(default_factory=list)  # none for an input

    @property
    def is_input(self) -> bool:
        return not self.layer and not self.parts

    def terms(self) -> Iterator[Part]:
        return (term for part in self.parts for term in descriptors.walk(part))

    def reads(self) -> list[Read]:
        return [term for term in self.terms() if isinstance(term, Read)]


def resolve(file: File, wanted: Sequence[str]) -> dict[str, Node]:
    """Unless in a recurrence, a node comes after those that it reads."""
    names = _needed(file, wanted)
    records = {
        name: file.lines[name].values["component"]
        for name in names
        if file.lines[name].kind == "component-node"
    }
    for name, component in records.items():
        if component not in file.records:
            raise ModelError(f"node {shown(name)}: there is no component {shown(component)}")
    unknown = {kind for name in records.values() for kind in unknown_kinds(file.records[name])}
    if unknown:
        raise unsupported(sorted(unknown))

    layers: dict[str, Layer] = {}  # nodes may share a component
    nodes: dict[str, Node] = {}
    for name in names:
        with blame(f"node {shown(name)}"):
            if file.lines[name].kind == "input-node":
                nodes[name] = Node(name, _number(file, name, "dim", 1))
            elif name in records:
                layer = layers.get(records[name]) or layer_of(file.records[records[name]], name)
                layers[records[name]], nodes[name] = layer, Node(name, layer.outputs, layer)
    readable, count = dict(nodes), 0
    for name in names:
        line = file.lines[name]
        with blame(f"node {shown(name)}"):
            if line.kind == "dim-range-node" and name in wanted:
                part = _read(file, readable, name)
                nodes[name] = Node(name, part.size, parts=[part])
            elif "input" in line.values and line.kind in ("component-node", "output-node"):
                parts = descriptors.parse(line.values["input"], lambda n: _read(file, readable, n))
                node = nodes.setdefault(name, Node(name, sum(part.size for part in parts)))
                terms = sum(1 for part in parts for _ in descriptors.walk(part))
                count += terms * (len(node.layer.offsets) if node.layer else 1)
                if count > MAX_READS:
                    raise ModelError(f"the network's descriptors pass {MAX_READS:,} terms")
                node.parts = _spread(parts, node.layer) if node.layer else parts
    return {name: nodes[name] for name in names if name in nodes}


def _needed(file: File, wanted: Sequence[str]) -> list[str]:
    """In the order in which a depth-first search leaves them."""
    order, seen, path = list[str](), set[str](), [("", iter(wanted))]
    while path:
        name = next((n for n in path[-1][1] if n in file.lines and n not in seen), None)
        if name is None:
            order.append(path.pop()[0])
        else:
            seen.add(name)
            values = file.lines[name].values
            with blame(f"node {shown(name)}"):
                text = values.get("input") or values.get("input-node", "")
                path.append((name, iter(descriptors.tokens(text))))
    return order[:-1]


def _read(file: File, nodes: dict[str, Node], name: str) -> Read:
    if name in nodes:
        return Read(name, nodes[name].size)
    line = file.lines.get(name)
    source = line.values["input-node"] if line and line.kind == "dim-range-node" else name
    if source not in nodes:
        raise ModelError(f"it reads {shown(source)}, which is no input or component node")
    start, size = _number(file, name, "dim-offset", 0), _number(file, name, "dim", 1)
    if start + size > nodes[source].size:
        raise ModelError(f"{shown(name)} reaches past the end of {shown(source)}")
    return replace(_read(file, nodes, source), start=start, size=size)


def _number(file: File, name: str, key: str, least: int) -> int:
    text = file.lines[name].values[key]
    if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= MAX_SIZE:
        raise ModelError(f"{key}={shown(text)} is not a whole number from {least} to {MAX_SIZE:,}")
    return int(text)


def _spread(parts: list[Part], layer: Layer) -> list[Part]:
    """The input at each of the layer's offsets."""
    given = sum(part.size for part in parts)
    if layer.offsets and given != layer.inputs:
        raise ModelError(f"it takes {layer.inputs} values, but is given {given}")
    if len(parts) > 1 and layer.optional:
        raise ModelError("optional time offsets on appended inputs are not supported")
    spread: list[Part] = []
    for offset in layer.offsets:
        moved = [descriptors.shifted(part, offset) for part in parts]
        spread += map(descriptors.if_defined, moved) if offset in layer.optional else moved
    return spread
