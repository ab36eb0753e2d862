"""This reads values from inside a graph while it runs, and compares layers by them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from voxloom.engine.graph import timekeeping
from voxloom.engine.graph.cells import Array, Cells, cells_of
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.graph.nodes import DRAINED, SATURATIONS, Graph, Map
from voxloom.engine.runtime.engine import Engine
from voxloom.engine.runtime.runnable import Runnable

_BLOCK = 1 << 22  # values read at a time
_ENDED = "@ended"  # DRAINED by another name, since an engine takes no frames once that is set


class Probe:
    """A probe runs a graph with the given cells as its outputs, on every step."""

    def __init__(self, graph: Graph, cells: Mapping[str, Cells], backend: str = "native") -> None:
        probed = replace(graph, outputs=dict(cells), lookahead=0, stride=1, surplus=0)
        self.tail = graph.tail
        if drained := graph.memories.get(DRAINED):
            nodes = (replace(drained, name=_ENDED) if n is drained else n for n in graph.nodes)
            writes = {_ENDED if name == DRAINED else name: x for name, x in graph.writes.items()}
            probed = replace(probed, nodes=tuple(nodes), writes=writes)
        self._engine = Engine(Runnable(probed), backend=backend)
        self._frames = max(_BLOCK // sum(x.size for x in cells.values()), 1)

    def run(self, utterance: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        """Give the values over an utterance and its flush, in blocks. A failure gives NaN."""
        self._engine.reset()
        yield from self._blocks(utterance)
        if self.tail:  # The last frame is the filler, since zeros may lie far outside the data.
            self._engine.set_state(0, {_ENDED: np.ones(())})
            yield from self._blocks({k: x[-1:].repeat(self.tail, 0) for k, x in utterance.items()})

    def _blocks(self, utterance: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        for first in range(0, len(next(iter(utterance.values()))), self._frames):
            block = slice(first, first + self._frames)
            yield self._engine.run({name: x[block] for name, x in utterance.items()})


@dataclass
class LayerError:
    """This adds up a layer's errors, each of which is absolute up to 1 and relative above."""

    largest: float = 0
    departs_at: float = math.inf  # the first frame with an error past the tolerance
    _noise: float = 0
    _signal: float = 0
    _frames: int = 0

    @property
    def rms(self) -> float:
        """Give the RMS of the error as a share of the RMS of the truth."""
        return math.sqrt(self._noise / max(self._signal, 1e-30))

    def add(self, ours: Array, truth: Array, tolerance: float) -> None:
        errors = _errors(ours, truth).max(axis=1)
        past = np.flatnonzero((errors > tolerance) | np.isinf(errors))
        self.departs_at = min([self.departs_at, *(self._frames + past[:1])])
        self.largest = max(self.largest, float(errors.max()))
        self._noise += float(np.square(ours - truth, dtype=float).sum())
        self._signal += float(np.square(truth, dtype=float).sum())
        self._frames += len(truth)


def layer_errors(
    graph: Graph, truth: Graph, backend: str, utterances: list[dict[str, Array]], tolerance: float
) -> dict[str, LayerError]:
    """Compare each layer of `graph`, compiled, with its namesake in `truth` on `backend`."""
    ours, theirs = _layers(graph), _layers(truth)
    names = [name for name in theirs if name in ours and ours[name].size == theirs[name].size]
    errors = {name: LayerError() for name in names}
    if names:
        tried = Probe(graph, {name: ours[name] for name in names})
        true = Probe(truth, {name: theirs[name] for name in names}, backend)
        for utterance in utterances:
            for got, wanted in zip(tried.run(utterance), true.run(utterance), strict=True):
                for name, error in errors.items():
                    error.add(got[name], wanted[name], tolerance)
    return errors


def largest_error(ours: Array, truth: Array) -> float:
    """An error is absolute up to 1, relative above that, and infinite for a NaN."""
    return float(_errors(ours.reshape(truth.shape), truth).max(initial=0))


def _errors(ours: Array, truth: Array) -> Array:
    differences = np.abs(ours - truth) / np.maximum(np.abs(truth), 1)
    return np.where(np.isnan(differences), np.inf, differences)


def _layers(graph: Graph) -> dict[str, Cells]:
    """Give the result of each layer's last node, in the order in which the layers end."""
    found: dict[str, Cells] = {}
    timing = timekeeping.counters(graph) | timekeeping.gates(graph)
    for number, node in enumerate(graph.nodes):
        if number in timing or SATURATIONS in node.layer:
            continue
        if node.inputs and node.dtype == FLOAT and node.layer:
            found.pop(node.layer, None)
            # Masks and logarithms may be infinite inside a model, but not in an output.
            if not (isinstance(node, Map) and node.formula[-1].op in ("log", "where")):
                found[node.layer] = cells_of(number, node.size)
    return found
