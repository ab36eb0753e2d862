"""When each layer meets the filler of a flush. What it makes from then on is for nobody."""

import numpy as np

from voxloom.engine.graph import semantics, timekeeping
from voxloom.engine.graph.cells import Array, CellTable
from voxloom.engine.graph.nodes import Constant, Graph, Input, Map, Memory, Node

_LATE = 1 << 22  # steps: past every delay, and exact as a float


def lags(graph: Graph) -> dict[int, int]:
    """For each node that the filler reaches, the steps of the flush that come before it does.

    Cells are followed one by one, since a delay of several frames is a single memory.
    """
    if not graph.tail:
        return {}
    tests, lag = _tests(graph), CellTable(graph.sizes, np.float32)
    for number, node in enumerate(graph.nodes):
        lag.of(number)[:] = 0 if isinstance(node, Input) else np.inf

    def through(number: int, node: Node) -> Array:
        if isinstance(node, Memory):
            return lag[graph.writes[node.name]].ravel() + 1
        if not isinstance(node, Map):
            return np.asarray(min(lag[cells].min() for cells in node.inputs))
        if (test := tests.get(number)) is None:
            return np.asarray(np.min([lag[cells] for cells in node.inputs], axis=0))
        arms = (node.formula[line] for line in node.formula[-1].args[1:])
        yes, no = (lag[node.inputs[int(x.value)]] if x.op == "input" else np.inf for x in arms)
        waits = np.minimum(yes, no) + graph.stride - 1  # for its phase, at the longest
        return np.where(test.all(axis=0), yes, np.where(test.any(axis=0), waits, no))

    followed = [(i, x) for i, x in enumerate(graph.nodes) if x.inputs or isinstance(x, Memory)]
    for _ in range(graph.tail):  # each round goes through one more memory
        before = [lag.of(number).copy() for number, _ in followed]
        for number, node in followed:
            lag.of(number)[:] = through(number, node)
        if all((lag.of(i) == old).all() for (i, _), old in zip(followed, before, strict=True)):
            break
    least = {number: lag.of(number).min() for number, _ in followed}
    return {number: int(steps) for number, steps in least.items() if steps < graph.tail}


def _tests(graph: Graph) -> dict[int, Array]:
    """What each gate finds late in a flush: a row of truths for each phase of the stride."""
    counters, values = timekeeping.counters(graph), CellTable(graph.sizes, np.float64)
    found: dict[int, list[Array]] = {number: [] for number in timekeeping.gates(graph)}
    for phase in range(graph.stride):
        for number, node in enumerate(graph.nodes):
            if isinstance(node, Memory) and number in counters:
                values.of(number)[:] = _LATE + phase
            elif isinstance(node, Constant) or number in counters:
                given = [values[cells][None] for cells in node.inputs]
                values.of(number)[:] = semantics.evaluate(node, given)[0]
            if number in found:
                found[number].append(values[node.inputs[0]] != 0)
    return {number: np.array(rows) for number, rows in found.items()}
