"""Rewrites that make a graph cheaper without changing what it computes."""

import functools
from collections.abc import Callable

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.passes.dead_code import remove_dead_code
from voxloom.engine.passes.folding import fold_constants
from voxloom.engine.passes.fusion import fuse
from voxloom.engine.passes.spectra import use_fft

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
FUSING: tuple[Pass, ...] = (fuse, remove_dead_code)


def simplify(graph: Graph) -> Graph:
    """The graph with less to do, and still one operation a node."""
    return functools.reduce(checked, SIMPLIFYING, graph)


def optimise(graph: Graph) -> Graph:
    return functools.reduce(checked, FUSING, simplify(graph))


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
