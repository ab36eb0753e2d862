"""Where a step's time goes."""

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from voxloom.engine.graph.nodes import Graph
from voxloom.engine.runtime import arguments
from voxloom.engine.runtime.backend import State

if TYPE_CHECKING:
    from voxloom.engine.codegen.program import Program

STORES = "(outputs and state)"


class LayerCost(NamedTuple):
    """For one frame of one stream. Fused layers count under the name of one of them."""

    layer: str
    operations: int
    seconds: float


def profile(graph: Graph, program: "Program", streams: int, seconds: float) -> list[LayerCost]:
    """Step `streams` streams on noise for about `seconds`. Each time is a median over the steps."""
    rng = np.random.default_rng(0)
    slots = np.arange(arguments.positive("streams", streams))
    state = State(graph, streams)
    state.reset(slots)
    job = (
        state,
        [rng.random((streams, node.size), np.float32) for node in graph.inputs.values()],
        [np.empty((streams, cells.size), np.float32) for cells in graph.outputs.values()],
        slots,
        slots,
        np.ones_like(slots),
        np.empty_like(slots),
    )
    stamped = program.stamped()
    samples, deadline = [stamped(job)], time.monotonic() + seconds
    while time.monotonic() < deadline and len(samples) < 1000:
        state.failed[:] = False  # or noise that breaks the model would end the steps
        samples.append(stamped(job))
    *times, storing = np.median(samples, axis=0) / streams

    costs: dict[str, LayerCost] = {}
    for node, taken in zip(graph.nodes, times, strict=True):
        _, operations, so_far = costs.get(node.layer, ("", 0, 0.0))
        costs[node.layer] = LayerCost(node.layer, operations + node.operations, so_far + taken)
    return [*(cost for name, cost in costs.items() if name), LayerCost(STORES, 0, storing)]
