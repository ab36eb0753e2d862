"""The nodes that some outputs need, each with its component and all that it reads."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.custom import unsupported
from voxloom.engine.formats.kaldi.nnet3 import descriptors
from voxloom.engine.formats.kaldi.nnet3.components import Component, component_of, unknown_kinds
from voxloom.engine.formats.kaldi.nnet3.descriptors import Descriptor, Read
from voxloom.engine.formats.kaldi.nnet3.file import File
from voxloom.engine.formats.kaldi.reader import shown
from voxloom.engine.formats.kaldi.record import MAX_SIZE

MAX_READS = 20_000


@dataclass
class NetworkNode:
    name: str
    size: int
    component: Component | None = None  # An input has none, and an output only joins its parts.
    parts: list[Descriptor] = field(default_factory=list)  # none for an input

    @property
    def is_input(self) -> bool:
        return not self.component and not self.parts

    def terms(self) -> Iterator[Descriptor]:
        return (term for part in self.parts for term in descriptors.walk(part))

    def reads(self) -> list[Read]:
        return [term for term in self.terms() if isinstance(term, Read)]


def resolve(file: File, wanted: Sequence[str]) -> dict[str, NetworkNode]:
    """The nodes that `wanted` need. Unless in a recurrence, each comes after those it reads."""
    names = _needed(file, wanted)
    nodes = {name: NetworkNode(name, x.outputs, x) for name, x in _components(file, names).items()}
    for name in names:
        if file.lines[name].kind == "input-node":
            with blame(f"node {shown(name)}"):
                nodes[name] = NetworkNode(name, _number(file, name, "dim", 1))
    readable, count = dict(nodes), 0
    for name in names:
        line = file.lines[name]
        with blame(f"node {shown(name)}"):
            if line.kind == "dim-range-node" and name in wanted:
                part = _read(file, readable, name)
                nodes[name] = NetworkNode(name, part.size, parts=[part])
            elif "input" in line.values and line.kind in ("component-node", "output-node"):
                parts = descriptors.parse(line.values["input"], lambda n: _read(file, readable, n))
                node = nodes.setdefault(name, NetworkNode(name, sum(part.size for part in parts)))
                terms = sum(1 for part in parts for _ in descriptors.walk(part))
                count += terms * (len(node.component.offsets) if node.component else 1)
                if count > MAX_READS:
                    raise ModelError(f"the network's descriptors pass {MAX_READS:,} terms")
                node.parts = _spread(parts, node.component) if node.component else parts
    return {name: nodes[name] for name in names if name in nodes}


def _components(file: File, names: Sequence[str]) -> dict[str, Component]:
    """The component of each of these nodes that has one."""
    uses = {
        name: file.lines[name].values["component"]
        for name in names
        if file.lines[name].kind == "component-node"
    }
    for name, used in uses.items():
        if used not in file.records:
            raise ModelError(f"node {shown(name)}: there is no component {shown(used)}")
    if unknown := {kind for used in uses.values() for kind in unknown_kinds(file.records[used])}:
        raise unsupported("component", sorted(unknown))
    made: dict[str, Component] = {}  # nodes may share one
    for name, used in uses.items():
        with blame(f"node {shown(name)}"):
            made[used] = made.get(used) or component_of(file.records[used], name)
    return {name: made[used] for name, used in uses.items()}


def _needed(file: File, wanted: Sequence[str]) -> list[str]:
    """The names that `wanted` depend on, in the order in which a depth-first search leaves them."""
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


def _read(file: File, nodes: dict[str, NetworkNode], name: str) -> Read:
    if name in nodes:
        return Read(name, nodes[name].size)
    line = file.lines.get(name)
    source = line.values["input-node"] if line and line.kind == "dim-range-node" else name
    if source not in nodes:
        raise ModelError(f"it reads {shown(source)}, which is no input or component node")
    start, size = _number(file, name, "dim-offset", 0), _number(file, name, "dim", 1)
    if start + size > nodes[source].size:
        raise ModelError(f"{shown(name)} reaches past the end of {shown(source)}")
    return Read(source, size, start)


def _number(file: File, name: str, key: str, least: int) -> int:
    text = file.lines[name].values[key]
    if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= MAX_SIZE:
        raise ModelError(f"{key}={shown(text)} is not a whole number from {least} to {MAX_SIZE:,}")
    return int(text)


def _spread(parts: list[Descriptor], component: Component) -> list[Descriptor]:
    """The input at each of the component's offsets."""
    given = sum(part.size for part in parts)
    if component.offsets and given != component.inputs:
        raise ModelError(f"it takes {component.inputs} values, but is given {given}")
    if len(parts) > 1 and component.optional:
        raise ModelError("optional time offsets on appended inputs are not supported")
    spread: list[Descriptor] = []
    for offset in component.offsets:
        moved = [descriptors.shifted(part, offset) for part in parts]
        spread += map(descriptors.if_defined, moved) if offset in component.optional else moved
    return spread
