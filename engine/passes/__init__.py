"""Rewrites that make a graph cheaper without changing what it computes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.graph.nodes import STEPS, Graph
from voxloom.engine.graph.rings import Rings, find_rings
from voxloom.engine.passes.chaining import suits_chains
from voxloom.engine.passes.channels import channels_last
from voxloom.engine.passes.dead_code import remove_dead_code
from voxloom.engine.passes.folding import fold_constants
from voxloom.engine.passes.fusion import fuse
from voxloom.engine.passes.grouping import can_unroll
from voxloom.engine.passes.long_sums import split_long_sums
from voxloom.engine.passes.phases import keep_needed, settle
from voxloom.engine.passes.siblings import join_siblings
from voxloom.engine.passes.softplus import use_softplus
from voxloom.engine.passes.spectra import use_fft
from voxloom.engine.passes.winograd import use_winograd

Pass = Callable[[Graph], Graph]

# Folding and fusion count a value's readers, and leave behind the nodes that they replace, so
# dead code goes before and after each.
SIMPLIFYING: tuple[Pass, ...] = (
    remove_dead_code,
    use_fft,
    remove_dead_code,
    fold_constants,
    remove_dead_code,
)
FUSING: tuple[Pass, ...] = (
    use_winograd,
    use_softplus,
    split_long_sums,
    remove_dead_code,
    fuse,
    remove_dead_code,
    join_siblings,
)


_MOST_PHASES = 16  # each has tables of its own
_LONG = 4096  # elements of state, below which gates cost less than a second graph


class Schedule(NamedTuple):
    """What is compiled: the graph that a stream runs on each of its steps."""

    whole: Graph  # is right on any step, and runs the first `early` of them
    rings: dict[str, Rings]
    early: int = 0
    phases: tuple[Graph, ...] = ()  # If there are any, step t runs number `t % len(phases)`.
    chained: bool = False  # A stream's consecutive rows share a batch: see `chaining`.

    @property
    def operations(self) -> int:
        """Of a later step, on average."""
        graphs = self.phases or [self.whole]
        return sum(node.operations for graph in graphs for node in graph.nodes) // len(graphs)


def schedule(graph: Graph) -> Schedule:
    simple = simplify(graph)
    whole, strided = _fused(simple), graph.stride > 1
    long = sum(node.size for node in graph.memories.values()) >= _LONG
    if STEPS in graph.memories and (strided or long) and graph.stride <= _MOST_PHASES:
        early, phases = settle(simple)
        rings = _shared([find_rings(each) for each in phases]) if phases else {}
        if phases and (strided or rings):
            needed = keep_needed(phases, rings) if strided else phases
            return _finished(whole, rings, early, *map(_fused, map(remove_dead_code, needed)))
    return _finished(whole, find_rings(whole))


def _finished(whole: Graph, rings: dict[str, Rings], early: int = 0, *phases: Graph) -> Schedule:
    usual = phases[-1] if phases else whole
    chained = whole.stride == 1 and not can_unroll(whole) and suits_chains(usual)
    return Schedule(whole, channels_last(usual, rings), early, phases, chained)


def _shared(found: list[dict[str, Rings]]) -> dict[str, Rings]:
    """The rings that turn on every step."""

    def alike(a: Rings, b: Rings | None) -> bool:
        return b is not None and a.spans == b.spans and np.array_equal(a.order, b.order)

    return {name: x for name, x in found[0].items() if all(alike(x, y.get(name)) for y in found)}


def simplify(graph: Graph) -> Graph:
    """The graph with less to do, and still one operation a node."""
    return functools.reduce(checked, SIMPLIFYING, graph)


def _fused(graph: Graph) -> Graph:
    return functools.reduce(checked, FUSING, graph)


def checked(graph: Graph, rewrite: Pass) -> Graph:
    """Run a pass, and name it if its graph is ill-formed or differs on the outside."""
    with blame(f"in the pass {rewrite.__name__}"):
        result = rewrite(graph)
        if _outside(result) != _outside(graph):
            raise ModelError("the inputs, outputs, memories or timing changed")
    return result


def _outside(graph: Graph) -> object:
    return (
        [(name, node.shape) for name, node in graph.inputs.items()],
        [(name, cells.shape) for name, cells in graph.outputs.items()],
        [(name, node.initial.shape, node.dtype) for name, node in graph.memories.items()],
        (graph.lookahead, graph.stride, graph.surplus),
    )
