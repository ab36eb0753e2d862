"""A window that slides over a network, made into a stream that computes each row once.

As the window moves on, a convolutional network repeats most of its last step's work, a little
further back. The cells show which work that is, whatever the layers and the format were.

An element's *age* is the number of steps since the newest frame that it depends on. Two elements
of a node are *alike* if their operands are alike and all older by the same number of steps. Then
one is the other, delayed. So only the youngest of its kind, the *leader*, is computed, and the
rest are read from a line of its past values. Work that is like no other is done on every step:
that beside the window's padding, for example, or after a mean over the whole window.
"""

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import ZERO, Array, Cells, CellTable, Shape, cells_of, element_of
from voxloom.engine.graph.nodes import Affine, Constant, Graph, Input, Map, Node, Reduce
from voxloom.engine.graph.semantics import trace
from voxloom.engine.passes.dead_code import remove_dead_code
from voxloom.engine.passes.rewrite import first_equal, rewrite

_AGELESS = 1 << 40  # the age of what depends on no frame


def slide(graph: Graph, name: str, axis: int, step: int, before: Array) -> Graph:
    """The graph whose input `name` takes only the rows that are new, along a first axis.

    The rows of the window lie along `axis`, oldest first, and a frame is `step` of them. `before`
    is the frame that is taken to have come on every step before the first.
    """
    graph = remove_dead_code(graph)
    window = graph.inputs[name]
    places, ages, frame = _arrivals(window, axis, step, before.size)
    kinds = _Kinds(graph, window, places, ages)
    depths = _depths(graph, kinds)

    inputs = {key: np.zeros((1, node.size)) for key, node in graph.inputs.items()}
    inputs[name] = before.ravel()[None, places]
    start = trace(graph, inputs, {key: node.initial for key, node in graph.memories.items()})

    def visit(b: Builder, number: int, node: Node) -> Cells:
        now = b.input(name, frame).cells.ravel()[places] if node is window else b.add(node)
        own, depth = cells_of(number, node.size), depths.of(number)
        leader, delay = element_of(kinds.leader[own]), kinds.delay(own)
        cells = np.where(delay, ZERO, now[leader])
        if depth.any():
            # kept[d, e]: leader e is wanted from d + 1 steps ago, or on its way to a later step.
            kept = np.arange(depth.max())[:, None] < depth
            line = f"window/{number}"
            initial = np.broadcast_to(start[own], kept.shape)[kept]
            past = np.full(kept.shape, ZERO)
            past[kept] = b.memory(line, initial, node.dtype).cells
            b.write(line, Tensor(b, np.vstack([now, past[:-1]])[kept]))
            held = (delay > 0) & (delay <= depth[leader])
            cells[held] = past[delay[held] - 1, leader[held]]
        return cells

    return remove_dead_code(rewrite(graph, visit))


def _arrivals(window: Input, axis: int, step: int, size: int) -> tuple[Array, Array, Shape]:
    """For each element of the window, its place in its frame and its age; and a frame's shape."""
    shape = window.shape
    if not 0 <= axis < len(shape):
        raise ModelError(f"input {window.name!r} has shape {shape}, and so no axis {axis}")
    row = shape[:axis] + shape[axis + 1 :]
    width = window.size // shape[axis]
    if size != step * width or step > shape[axis]:
        raise ModelError(
            f"input {window.name!r} of shape {shape} has {shape[axis]} rows of {width} along axis "
            f"{axis}, so it cannot move by {step} for each frame of {size} values"
        )
    from_end = np.arange(-window.size, 0).reshape(-1, *row)
    frames, places = np.divmod(np.moveaxis(from_end, 0, axis).ravel(), size)
    return places, -1 - frames, (step, *row)


class _Kinds:
    """Every element's age and leader."""

    def __init__(self, graph: Graph, window: Input, places: Array, ages: Array) -> None:
        self.leader, self._age = CellTable(graph.sizes, np.int64), CellTable(graph.sizes, np.int64)
        for number, node in enumerate(graph.nodes):
            keys, age = (places[:, None], ages) if node is window else self._described(node)
            outputs = cells_of(number, node.size).reshape(len(keys), -1)
            by_age = np.argsort(age, kind="stable")
            self.leader[outputs[by_age]] = outputs[by_age[first_equal(keys[by_age])]]
            self._age[outputs] = age[:, None]

    def delay(self, cells: Cells) -> Array:
        """How many steps ago their leaders had these cells' values."""
        return np.asarray(self._age[cells] - self._age[self.leader[cells]])

    def _described(self, node: Node) -> tuple[Array, Array]:
        """For each row of a node, a key that is equal for those that are alike, and its age."""
        if isinstance(node, Constant):
            return node.values[:, None], np.full(node.size, _AGELESS)
        if not isinstance(node, Affine | Map | Reduce):
            return np.arange(node.size)[:, None], np.zeros(node.size, np.int64)
        x = _operands(node)
        ages = self._age[x]
        age = ages.min(axis=1)
        keys = [self.leader[x], np.where(ages == _AGELESS, 0, ages - age[:, None])]
        if isinstance(node, Affine):  # each group has its own weights
            keys.append(np.arange(len(x))[:, None] // node.shape[1])
        return np.hstack(keys), age


def _operands(node: Node) -> Cells:
    """A row of cells for each element, or for the outputs of an affine that share their taps."""
    if isinstance(node, Affine | Reduce):
        return node.inputs[0].reshape(-1, node.inputs[0].shape[-1])
    if isinstance(node, Map):
        return np.stack(node.inputs, axis=1)
    return np.concatenate([cells.ravel() for cells in node.inputs])[None]


def _depths(graph: Graph, kinds: _Kinds) -> CellTable:
    """For each leader, how many of its past values the results need."""
    depths, computed = CellTable(graph.sizes, np.int64), CellTable(graph.sizes, np.bool_)

    def need(cells: Cells) -> None:
        leaders, delays = kinds.leader[cells], kinds.delay(cells)
        computed[leaders] = True
        for delay in np.unique(delays):
            these = leaders[delays == delay]
            depths[these] = np.maximum(depths[these], delay)

    for cells in graph.results:
        need(cells)
    for number, node in reversed(list(enumerate(graph.nodes))):
        if node.inputs:
            x = _operands(node)
            need(x[computed.of(number).reshape(len(x), -1).any(axis=1)])
    return depths
