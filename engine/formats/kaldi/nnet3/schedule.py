"""When each node computes each frame.

Kaldi pads an utterance with copies of its edge frames, by the network's whole context, and
computes each node from the first frame for which it can. Running the left padding as steps would
add it to the latency. But until real frames arrive, a node with no recurrence behind it gives one
value again and again, so its first step can stand for all the earlier ones. Only a recurrence has
to start exactly where Kaldi's does, and adds latency if that is before the first step.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.kaldi.nnet3.descriptors import Const, Descriptor, Failover, Read
from voxloom.engine.formats.kaldi.nnet3.nodes import NetworkNode
from voxloom.engine.formats.kaldi.reader import shown
from voxloom.engine.formats.kaldi.record import MAX_OFFSET

IVECTOR = "ivector"  # Kaldi's tools know this input by name. It has a value at every time.
MAX_CONTEXT = 10 * MAX_OFFSET
_SWEEPS = 100  # Values settle in about one sweep for each recurrence along a path.
Frames = dict[str, float]


@dataclass(frozen=True)
class Edge:
    """Where Kaldi can compute each node, seen from the start (side 1) or the end (side -1)."""

    side: int
    margins: Frames  # how many of the utterance's frames it cannot compute; negative: padding's

    def margin(self, part: Descriptor) -> float:
        if isinstance(part, Read):
            return self.margins[part.node] - self.side * part.offset
        if isinstance(part, Const):
            return -math.inf
        both = self.margin(part.first), self.margin(part.second)
        return min(both) if isinstance(part, Failover) else max(both)


@dataclass(frozen=True)
class Plan:
    lookahead: int
    delay: dict[str, int]  # a node computes its frame t on step t + delay
    start: Frames  # no earlier frame of the node is used
    head: Edge
    tail: Edge

    def lag(self, reader: str, read: Read) -> int:
        """How many steps old the value is that a node reads."""
        return self.delay[reader] - read.offset - self.delay[read.node]

    def repeats(self, name: str) -> bool:
        """Whether the node's first step stands for earlier frames too."""
        return self.start[name] < -self.delay[name]


def schedule(nodes: Mapping[str, NetworkNode], outputs: Collection[str]) -> Plan:
    readers: dict[str, list[tuple[str, int]]] = {name: [] for name in nodes}
    for node in nodes.values():
        for read in node.reads():
            readers[read.node].append((node.name, read.offset))

    def from_readers(pick: Callable[..., float], none: float, frames: Frames, name: str) -> float:
        wanted = [frames[reader] + offset for reader, offset in readers[name] if reader in frames]
        return pick([*wanted, 0 if name in outputs else none])

    # How far past an output's frame each node is read.
    ahead = dict.fromkeys(reversed(list(nodes)), -math.inf)
    if name := _settle(ahead, lambda name: from_readers(max, -math.inf, ahead, name)):
        raise ModelError(
            f"the network is bidirectional: {shown(name)} feeds a recurrence that runs backwards, "
            "so it needs the whole utterance, and cannot run frame by frame"
        )
    nodes = {name: node for name, node in nodes.items() if ahead[name] > -math.inf}
    _check_pinned(nodes)
    head, tail = _edge(nodes, outputs, 1), _edge(nodes, outputs, -1)

    # A node that only reads what is optional can start anywhere, so its readers decide.
    def start_of(name: str) -> float:
        first = head.margins[name]
        return first if first > -math.inf else from_readers(min, math.inf, start, name)

    start = dict.fromkeys(reversed(list(nodes)), math.inf)
    if name := _settle(start, start_of):
        raise ModelError(f"the recurrence through {shown(name)} reads no input, so it has no start")

    waits = [ahead[name] for name, node in nodes.items() if node.is_input]
    waits += [ahead[name] - start[name] for name, node in nodes.items() if _may_fail_over(node)]
    lookahead = int(max([0, *waits]))
    # As late as possible, so that what has to wait is the input, which is narrow.
    delay = {name: 0 if n.is_input else lookahead - int(ahead[name]) for name, n in nodes.items()}
    if max(lookahead, *map(abs, delay.values())) > MAX_CONTEXT:
        raise ModelError(f"its context is longer than {MAX_CONTEXT:,} frames")
    return Plan(lookahead, delay, start, head, tail)


def _edge(nodes: Mapping[str, NetworkNode], outputs: Iterable[str], side: int) -> Edge:
    edge = Edge(side, dict.fromkeys(nodes, math.inf))

    def margin_of(name: str) -> float:
        if nodes[name].is_input and name != IVECTOR:
            return 0
        return max(map(edge.margin, nodes[name].parts), default=-math.inf)

    _settle(edge.margins, margin_of)
    for name, margin in edge.margins.items():
        if margin == math.inf:
            raise ModelError(f"node {shown(name)} depends on a recurrence that has no IfDefined")
    context = max(0, *(edge.margins[name] for name in outputs))
    return Edge(side, {name: margin - context for name, margin in edge.margins.items()})


def _may_fail_over(node: NetworkNode) -> bool:
    return any(isinstance(term, Failover) for term in node.terms())


def _check_pinned(nodes: Mapping[str, NetworkNode]) -> None:
    """Replacing the time changes nothing in what depends on the i-vector alone."""
    steady = {IVECTOR}
    for name, node in nodes.items():
        if not node.is_input and all(read.node in steady for read in node.reads()):
            steady.add(name)
    for name, node in nodes.items():
        for read in node.reads():
            if read.pinned and read.node not in steady:
                raise ModelError(
                    f"node {shown(name)}: {read.pinned} is supported on {IVECTOR!r} only, "
                    f"not on {shown(read.node)}"
                )


def _settle(frames: Frames, rule: Callable[[str], float]) -> str | None:
    """Apply the rule to every entry until none changes. Returns one that keeps changing."""
    for _ in range(_SWEEPS):
        changed = None
        for name, old in frames.items():
            frames[name] = rule(name)
            if frames[name] != old:
                changed = changed or name
        if changed is None:
            break
    return changed
