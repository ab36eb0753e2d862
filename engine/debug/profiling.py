"""Where a step's time goes."""

import time
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from voxloom.engine.backend import State
from voxloom.engine.graph.nodes import STEPS
from voxloom.engine.passes import Schedule
from voxloom.engine.runtime import arguments

if TYPE_CHECKING:
    from voxloom.engine.codegen.program import Program

STORES = "(outputs and state)"


class LayerCost(NamedTuple):
    """For one frame of one stream. Fused layers count under the name of one of them."""

    layer: str
    operations: int
    seconds: float


def profile(
    schedule: Schedule, program: "Program", streams: int, seconds: float
) -> list[LayerCost]:
    """Step `streams` streams on noise for about `seconds`. Each time is a median over the steps."""
    graph, rng = schedule.whole, np.random.default_rng(0)
    slots = np.arange(arguments.positive("streams", streams))
    program.prepare(streams)
    state = State(graph, program.rings, streams)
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
    graphs = schedule.phases or [graph]
    operations = Counter({node.layer: 0 for node in graph.nodes if node.layer} | {STORES: 0})
    for node in (node for each in graphs for node in each.nodes):
        operations[node.layer] += node.operations
    if schedule.phases:
        state.memories[STEPS][slots] = schedule.early
    stamped = program.stamped()

    def sample() -> list[float]:
        taken = Counter[str | None]()
        for _ in graphs:
            state.failed[:] = False  # or noise that breaks the model would end the steps
            taken.update(stamped(job))
        return [taken[None if layer == STORES else layer] for layer in operations]

    samples, deadline = [sample()], time.monotonic() + seconds
    while time.monotonic() < deadline and len(samples) < 1000:
        samples.append(sample())
    times = np.median(samples, axis=0) / streams / len(graphs)
    costs = zip(operations.items(), times.tolist(), strict=True)
    return [LayerCost(name, count // len(graphs), taken) for (name, count), taken in costs if name]
