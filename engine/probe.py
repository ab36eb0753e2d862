"""Reading values from inside a graph while it runs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from voxloom.engine.cells import Array, Cells, cells_of
from voxloom.engine.formula import FLOAT
from voxloom.engine.graph import Affine, Graph, Host, Map, Reduce
from voxloom.engine.model import Model
from voxloom.engine.runtime import Engine

_BLOCK = 1 << 22  # values read at a time


class Probe:
    """A graph, with other cells as its outputs on every step."""

    def __init__(self, graph: Graph, cells: Mapping[str, Cells], backend: str = "native") -> None:
        probed = replace(graph, outputs=dict(cells), lookahead=0, stride=1)
        self._engine = Engine(Model(probed), backend=backend)
        self._frames = max(_BLOCK // sum(x.size for x in cells.values()), 1)

    def run(self, utterance: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        """The values over an utterance, some frames at a time. They are NaN if it fails."""
        self._engine.reset()
        for first in range(0, len(next(iter(utterance.values()))), self._frames):
            yield self._engine.run(
                {k: x[first : first + self._frames] for k, x in utterance.items()}
            )


def layer_errors(
    graph: Graph, truth: Graph, backend: str, utterances: list[dict[str, Array]]
) -> dict[str, tuple[float, float]]:
    """How far each layer of `graph`, compiled, is from its namesake in `truth` on `backend`.

    Gives the largest error (relative, above 1), and the RMS error over the truth's RMS.
    """
    ours, theirs = _layers(graph), _layers(truth)
    names = [name for name in theirs if name in ours and ours[name].size == theirs[name].size]
    if not names:
        return {}
    tried = Probe(graph, {name: ours[name] for name in names})
    true = Probe(truth, {name: theirs[name] for name in names}, backend)
    largest, noise, signal = np.zeros((3, len(names)))
    for utterance in utterances:
        for got, wanted in zip(tried.run(utterance), true.run(utterance), strict=True):
            for i, name in enumerate(names):
                largest[i] = max(largest[i], largest_error(got[name], wanted[name]))
                noise[i] += np.square(got[name] - wanted[name], dtype=float).sum()
                signal[i] += np.square(wanted[name], dtype=float).sum()
    relative = np.sqrt(noise / np.maximum(signal, 1e-30))
    return dict(zip(names, zip(largest.tolist(), relative.tolist(), strict=True), strict=True))


def largest_error(ours: Array, truth: Array) -> float:
    """Absolute up to 1, and relative above. Infinite for a NaN."""
    differences = np.abs(ours.reshape(truth.shape) - truth) / np.maximum(np.abs(truth), 1)
    return float(np.nan_to_num(differences.max(initial=0), nan=np.inf, posinf=np.inf))


def _layers(graph: Graph) -> dict[str, Cells]:
    """The result of each layer's last node, in the order in which the layers end."""
    found: dict[str, Cells] = {}
    for number, node in enumerate(graph.nodes):
        if isinstance(node, Affine | Map | Reduce | Host) and node.dtype == FLOAT and node.layer:
            found.pop(node.layer, None)
            # Masks and logarithms may be infinite inside a model, but not in an output.
            if not (isinstance(node, Map) and node.formula[-1].op in ("log", "where")):
                found[node.layer] = cells_of(number, node.size)
    return found
