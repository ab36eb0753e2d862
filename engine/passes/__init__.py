"""Rewrites that make a graph cheaper without changing what it computes."""

from collections.abc import Callable

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import Graph
from voxloom.engine.passes.dead_code import remove_dead_code
from voxloom.engine.passes.folding import fold_constants
from voxloom.engine.passes.fusion import fuse

Pass = Callable[[Graph], Graph]

# Folding and fusion count a value's readers, and leave behind the nodes that they replace, so
# dead code goes before and after each.
PASSES: tuple[Pass, ...] = (
    remove_dead_code,
    fold_constants,
    remove_dead_code,
    fuse,
    remove_dead_code,
)


def optimise(graph: Graph) -> Graph:
    for rewrite in PASSES:
        graph = checked(rewrite, graph)
    return graph


def checked(rewrite: Pass, graph: Graph) -> Graph:
    """Run a pass, and name it if its graph is ill-formed or differs on the outside."""
    try:
        result = rewrite(graph)
        if _outside(result) != _outside(graph):
            raise ModelError("the inputs, outputs, memories or timing changed")
    except ModelError as error:
        raise ModelError(f"in the pass {rewrite.__name__}: {error}") from error
    return result


def _outside(graph: Graph) -> object:
    return (
        [(name, node.shape) for name, node in graph.inputs.items()],
        [(name, cells.shape) for name, cells in graph.outputs.items()],
        [(name, node.initial.shape, node.dtype) for name, node in graph.memories.items()],
        (graph.lookahead, graph.stride),
    )
