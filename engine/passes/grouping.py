"""Frame groups: a graph that takes several frames of one stream in a step.

The step is unrolled in time. A node that is on no cycle through a memory has copies that are
independent, and they become one node with the frames across the lanes. Only true recurrences
still run frame by frame; delay lines dissolve, since they only move cells. Every element is
computed as before, so no bit changes.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor, constant_values
from voxloom.engine.graph.cells import ZERO, Cells, CellTable, cells_of, node_of, sources
from voxloom.engine.graph.formula import FLOAT, INT, Term
from voxloom.engine.graph.nodes import (
    Affine,
    Constant,
    DynamicAffine,
    Graph,
    Input,
    IntegerAffine,
    Map,
    Memory,
    Node,
    Reduce,
)
from voxloom.engine.passes.rewrite import components, first_equal

PASSING = "@passing"  # an output: the states between frames, so that they are checked too
_MOST_CELLS = 1 << 20


def can_unroll(graph: Graph) -> bool:
    return sum(graph.sizes) + sum(cells.size for _, cells in graph.reads()) <= _MOST_CELLS


def group_frames(phases: Sequence[Graph], frames: int) -> Graph:
    """The graph that runs through all the phases `frames` times in one step.

    Inputs and outputs get a first axis, with a row for each of the old steps. Memories stay.
    """
    graph = _in_sequence(phases) if len(phases) > 1 else phases[0]
    count, sizes = len(graph.nodes), graph.sizes
    inputs, outputs, writes = _unrolled(graph, frames)
    b, new = Builder(), CellTable(sizes * frames, np.int64)
    merged: set[int] = set()  # the nodes whose frames lie across the lanes

    def copies(number: int) -> Cells:
        return np.stack([cells_of(t * count + number, sizes[number]) for t in range(frames)])

    def add_copy(number: int, t: int) -> None:
        own = tuple(new[cells[t]] for cells in inputs[number])
        new.of(t * count + number)[:] = b.add(replace(graph.nodes[number], inputs=own))

    parents = [{source % count for cells in own for source in sources(cells)} for own in inputs]
    for numbers, recurrent in components(parents):
        if recurrent:
            # Values with frames across the lanes are turned round once, not gathered every frame.
            read = {n % count for number in numbers for x in inputs[number] for n in sources(x)}
            before = {number: new[copies(number)] for number in sorted(read & merged)}
            for number, cells in before.items():
                new[copies(number)] = _copy(b, cells, graph.nodes[number])
            for t in range(frames):
                for number in numbers:
                    add_copy(number, t)
            for number, cells in before.items():
                new[copies(number)] = cells
            continue
        (number,) = numbers
        node = graph.nodes[number]
        if isinstance(node, Constant | Memory):
            new.of(number)[:] = b.add(node) if number else ZERO
        elif isinstance(node, Input):
            steps = frames * len(phases)
            cells = b.add(replace(node, shape=(steps, node.size // len(phases)), across=steps))
            new[copies(number)] = cells.reshape(-1, steps).T.reshape(frames, -1)
            merged.add(number)
        elif isinstance(node, DynamicAffine):  # Its kernel takes rows one by one, so frames too.
            (groups, _, taps), x = node.inputs[0].shape, new[inputs[number][0]].swapaxes(0, 1)
            cells = b.add(replace(node, inputs=(x.reshape(groups, -1, taps),)))
            new[copies(number)] = (
                cells.reshape(groups, frames, -1).swapaxes(0, 1).reshape(frames, -1)
            )
        elif isinstance(node, Affine | Map | Reduce):
            new[copies(number)] = _merged(b, node, [new[x] for x in inputs[number]], frames)
            merged.add(number)
        else:
            for t in range(frames):
                add_copy(number, t)

    passing = [new[outputs.pop(PASSING, np.zeros(1, np.int64))].ravel()]
    results = {
        name: Tensor(b, new[cells]).reshape(frames * len(phases), *phases[0].outputs[name].shape)
        for name, cells in outputs.items()
    }
    for name, cells in writes.items():
        b.write(name, Tensor(b, new[cells[-1]]))
        if graph.memories[name].dtype == FLOAT:
            passing.append(new[cells[:-1]].ravel())
    # What came from an input or an earlier state has been checked already.
    computed = np.array([not isinstance(node, Input | Memory) for node in b.nodes])
    distinct = np.unique(np.concatenate(passing))
    return b.finish({**results, PASSING: Tensor(b, distinct[computed[node_of(distinct)]])})


def _in_sequence(phases: Sequence[Graph]) -> Graph:
    """One step of each graph as a single step."""
    b, first = Builder(), phases[0]
    inputs = {name: b.input(name, (len(phases), x.size)).cells for name, x in first.inputs.items()}
    held = {name: b.add(node) for name, node in first.memories.items()}
    outputs, passing = [], [np.zeros(1, np.int64)]
    for phase, graph in enumerate(phases):
        new = CellTable(graph.sizes, np.int64)
        for number, node in enumerate(graph.nodes[1:], 1):
            if isinstance(node, Input):
                new.of(number)[:] = inputs[node.name][phase]
            elif isinstance(node, Memory):
                new.of(number)[:] = held[node.name].ravel()
                if phase and node.dtype == FLOAT:
                    passing.append(new.of(number))
            else:
                new.of(number)[:] = b.add(node.rewired(new))
        held = {name: new[cells] for name, cells in graph.writes.items()}
        outputs.append({name: Tensor(b, new[cells]) for name, cells in graph.outputs.items()})
    for name, cells in held.items():
        b.write(name, Tensor(b, cells))
    stacked = {name: b.stack([each[name] for each in outputs]) for name in first.outputs}
    return b.finish({**stacked, PASSING: Tensor(b, np.concatenate(passing))})


def _unrolled(
    graph: Graph, frames: int
) -> tuple[list[list[Cells]], dict[str, Cells], dict[str, Cells]]:
    """Each node's inputs, the outputs and the writes, with a first axis of time.

    Node n of frame t is node `t * len(nodes) + n` here. Only frame 0 has memories and constants.
    """
    origin = CellTable(graph.sizes, np.int64)
    reads: list[list[Cells]] = []
    written: dict[str, Cells] = {}
    for t in range(frames):
        for number, node in enumerate(graph.nodes):
            if t and isinstance(node, Memory):
                origin.of(number)[:] = written[node.name].ravel()
            elif not (t and isinstance(node, Constant)):
                origin.of(number)[:] = cells_of(t * len(graph.nodes) + number, node.size)
        written = {name: origin[cells] for name, cells in graph.writes.items()}
        reads.append([origin[cells] for _, cells in graph.reads()])
    stacked = (np.stack(cells) for cells in zip(*reads, strict=True))
    inputs = [[next(stacked) for _ in node.inputs] for node in graph.nodes]
    outputs = {name: next(stacked) for name in graph.outputs}
    return inputs, outputs, {name: next(stacked) for name in graph.writes}


def _merged(b: Builder, node: Node, inputs: list[Cells], frames: int) -> Cells:
    """All the copies of a node as one. Its inputs and its result are `(frames, ...)`."""
    laned = [_contiguous(b, np.moveaxis(cells, 0, -1), node) for cells in inputs]
    if isinstance(node, Map):
        merged: Node = replace(node, inputs=tuple(cells.ravel() for cells in laned))
    else:
        (x,) = laned
        rows = x.swapaxes(-1, -2).reshape(*x.shape[:-3], -1, x.shape[-2])
        merged = replace(node, inputs=(rows,))
        if isinstance(merged, Affine):
            merged = replace(merged, across=frames)
    return b.add(merged).reshape(-1, frames).T


def _contiguous(b: Builder, x: Cells, reader: Node) -> Cells:
    """x, with a copy in place of each vector along its last axis that is not one run in memory."""
    if isinstance(reader, Map) and constant_values(b.nodes, x) is not None:
        return x
    vectors = x.reshape(-1, x.shape[-1]).copy()
    padding = (vectors == ZERO).all(axis=1) & isinstance(reader, Affine | Map)
    # A memory may be kept as a ring, so its cells do not show how its elements lie.
    held = np.array([isinstance(node, Memory) for node in b.nodes])[node_of(vectors[:, 0])]
    scattered = ~padding & (held | (np.diff(vectors) != 1).any(axis=1))
    if padding.any() and isinstance(reader, IntegerAffine) and reader.per_cell == 4:
        vectors[padding] = b.tensor(np.zeros(x.shape[-1]), INT).cells  # it reads its padding too
    if scattered.any():
        own = vectors[scattered]
        distinct, places = np.unique(first_equal(own), return_inverse=True)
        vectors[scattered] = _copy(b, own[distinct], reader)[places]
    return vectors.reshape(x.shape)


def _copy(b: Builder, cells: Cells, beside: Node) -> Cells:
    dtype = b.nodes[int(node_of(cells).max())].dtype
    copy = Map(
        layer=beside.layer, dtype=dtype, inputs=(cells.ravel(),), formula=(Term("input", dtype),)
    )
    return b.add(copy).reshape(cells.shape)
