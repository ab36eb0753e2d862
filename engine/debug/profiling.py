"""Profiling measures where a step's time goes."""

import time
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from voxloom.engine.backend import State
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import STEPS
from voxloom.engine.passes import Schedule
from voxloom.engine.runtime import arguments

if TYPE_CHECKING:
    from voxloom.engine.codegen.program import Program

STORES = "(outputs and state)"


class LayerCost(NamedTuple):
    """This is the cost of one frame of one stream. Fused layers count under one of their names."""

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
    if schedule.phases:
        state.memories[STEPS][slots] = schedule.early
    inputs = [rng.random((streams, node.size), np.float32) for node in graph.inputs.values()]
    outputs = [np.empty((streams, cells.size), np.float32) for cells in graph.outputs.values()]
    job = state, inputs, outputs, slots, slots, np.ones_like(slots), np.empty_like(slots)

    graphs = schedule.phases or [graph]
    operations = Counter({node.layer: 0 for node in graph.nodes if node.layer} | {STORES: 0})
    for node in (node for each in graphs for node in each.nodes):
        operations[node.layer] += node.operations
    nanoseconds = defaultdict[str | None, Array](lambda: np.zeros(1, np.int64))
    timed = program.with_timers(nanoseconds)

    def sample() -> list[int]:
        for total in nanoseconds.values():
            total[:] = 0
        for _ in graphs:
            state.failed[:] = False  # or noise that breaks the model would end the steps
            program.execute(job, timed)
        return [nanoseconds[None if layer == STORES else layer].item() for layer in operations]

    samples, deadline = [sample()], time.monotonic() + seconds
    while time.monotonic() < deadline and len(samples) < 1000:
        samples.append(sample())
    times = np.median(samples, axis=0) / 1e9 / streams / len(graphs)
    costs = zip(operations.items(), times.tolist(), strict=True)
    return [LayerCost(name, count // len(graphs), taken) for (name, count), taken in costs if name]
