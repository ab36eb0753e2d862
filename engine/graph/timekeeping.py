"""Reading back the time that `timing` builds into a graph.

A *counter* is a node that depends on the step's number alone, and a *gate* is a `where` whose test
is a counter.
"""

import numpy as np

from voxloom.engine.graph import semantics
from voxloom.engine.graph.cells import Array, CellTable, sources
from voxloom.engine.graph.formula import FLOAT, Term
from voxloom.engine.graph.nodes import DRAINED, STEPS, Constant, Graph, Input, Map, Memory, Node
from voxloom.engine.graph.timing import WRAP

_MOST_STEPS = 1 << 18
_LATE = 1 << 22  # steps: past every delay, and exact as a float


def counters(graph: Graph) -> set[int]:
    """The nodes that depend on the step's number alone."""
    found, constants = set[int](), set[int]()
    for number, node in enumerate(graph.nodes):
        counts = isinstance(node, Memory) and node.name.endswith((STEPS, DRAINED))
        if isinstance(node, Constant):
            constants.add(number)
        elif counts or (node.inputs and node.parents - constants <= found):
            found.add(number)
    return found


def gates(graph: Graph) -> set[int]:
    """The nodes that choose between values by the step's number, in a graph that is not fused."""
    timed = counters(graph)
    return {
        number
        for number, node in enumerate(graph.nodes)
        if isinstance(node, Map)
        and node.operators == ["where"]
        and node.formula[node.formula[-1].args[0]] == Term("input", FLOAT)
        and timed.issuperset(sources(node.inputs[0]))
    }


def early_tests(graph: Graph) -> dict[int, Array]:
    """What each gate on the model's values finds on the first steps, if only counts decide it.

    There are a whole number of strides of steps, and twice as many as any test counts up to.
    """
    clock: dict[int, Node] = {}
    for number, node in enumerate(graph.nodes):
        counts = isinstance(node, Memory) and node.name.endswith(STEPS)
        if node.size == 1 and (counts or (isinstance(node, Map) and node.parents <= clock.keys())):
            clock[number] = node
    memories = {n: node for n, node in clock.items() if isinstance(node, Memory)}
    written = {n: sources(graph.writes[node.name])[0] for n, node in memories.items()}
    terms = [term for node in clock.values() if isinstance(node, Map) for term in node.formula]
    reach = sum(abs(x.value) for x in terms if x.op == "number" and abs(x.value) != WRAP)
    steps = 2 * graph.stride * (min(reach, _MOST_STEPS) + 2)
    if steps > _MOST_STEPS or not clock.keys() >= set(written.values()):
        return {}

    # All steps are worked out at once. Each round gets the counts of one more inlined graph right.
    values = {n: np.full(int(steps), float(node.initial.item())) for n, node in memories.items()}
    for _ in range(len(memories) + 1):
        for number, node in clock.items():
            if node.inputs:
                operands = [values[sources(cells)[0]][:, None] for cells in node.inputs]
                values[number] = semantics.evaluate(node, operands)[:, 0]
        rises = {n: values[written[n]] - values[n] for n in memories}
        counted = {n: values[n][0] + rise.cumsum() - rise for n, rise in rises.items()}
        if all((counted[n] == values[n]).all() for n in memories):
            tested = {n: sources(graph.nodes[n].inputs[0]) for n in gates(graph) - clock.keys()}
            return {
                n: values[x[0]] != 0 for n, x in tested.items() if x[1:] == [] and x[0] in clock
            }
        values |= counted
    return {}


def flush_lags(graph: Graph) -> dict[int, int]:
    """For each node that the filler of a flush reaches, the steps that come before it does.

    What the node makes from then on is not used. Cells are followed one by one, since a delay
    of several frames is a single memory.
    """
    if not graph.tail:
        return {}
    tests, lag = _late_tests(graph), CellTable(graph.sizes, np.float32)
    for number, node in enumerate(graph.nodes):
        lag.of(number)[:] = 0 if isinstance(node, Input) else np.inf

    def through(number: int, node: Node) -> Array:
        if isinstance(node, Memory):
            return lag[graph.writes[node.name]].ravel() + 1
        if not isinstance(node, Map):
            return np.asarray(min(lag[cells].min() for cells in node.inputs))
        if (test := tests.get(number)) is None:
            return np.asarray(np.min([lag[cells] for cells in node.inputs], axis=0))
        yes, no = (np.inf if isinstance(x, Term) else lag[x] for x in node.operands[1:])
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


def _late_tests(graph: Graph) -> dict[int, Array]:
    """What each gate finds late in a flush: a row of truths for each phase of the stride."""
    timed, values = counters(graph), CellTable(graph.sizes, np.float64)
    found: dict[int, list[Array]] = {number: [] for number in gates(graph)}
    for phase in range(graph.stride):
        for number, node in enumerate(graph.nodes):
            if isinstance(node, Memory) and number in timed:
                values.of(number)[:] = _LATE + phase
            elif isinstance(node, Constant) or number in timed:
                given = [values[cells][None] for cells in node.inputs]
                values.of(number)[:] = semantics.evaluate(node, given)[0]
            if number in found:
                found[number].append(values[node.inputs[0]] != 0)
    return {number: np.array(rows) for number, rows in found.items()}
