"""Building the graph of an nnet3 network, from its nodes and their plan."""

import graphlib
from collections.abc import Mapping

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.kaldi.nnet3.descriptors import Const, Descriptor, Read, Sum
from voxloom.engine.formats.kaldi.nnet3.file import parse
from voxloom.engine.formats.kaldi.nnet3.nodes import NetworkNode, resolve
from voxloom.engine.formats.kaldi.nnet3.schedule import IVECTOR, Plan, schedule
from voxloom.engine.formats.kaldi.reader import TokenReader, shown
from voxloom.engine.formats.options import Options, check_names
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.graph.timing import EVERY_STEP, Clock, Timeline

Columns = tuple[int, int]  # start and size


def read(reader: TokenReader, options: Options) -> Graph:
    """Read the network that follows `<Nnet3>`."""
    file = parse(reader)
    inputs = [name for name, line in file.lines.items() if line.kind == "input-node"]
    check_names("constants", options.constants, "input", inputs)
    check_names("outputs", options.outputs or (), "node", file.lines)
    ends = [name for name, line in file.lines.items() if line.kind == "output-node"]
    wanted = options.outputs or (["output"] if "output" in ends else ends)
    if not wanted:
        raise ModelError("the network has no output node")
    if fed := [name for name in wanted if name in inputs]:
        raise ModelError(f"outputs names {fed[0]!r}, which is an input")

    nodes = resolve(file, wanted)
    plan = schedule(nodes, wanted)
    step = _Step({name: nodes[name] for name in plan.delay}, plan)
    step.compute(options.constants)
    # A wanted node that others read further ahead is early, and has to wait.
    outputs = {name: step.delayed(name, plan.lookahead - plan.delay[name]) for name in wanted}
    return step.time.finish(outputs, Clock(plan.lookahead))


class _Step:
    def __init__(self, nodes: Mapping[str, NetworkNode], plan: Plan) -> None:
        self.nodes, self.plan = nodes, plan
        self.b = Builder()
        self.time = Timeline(self.b)
        self.values: dict[str, Tensor] = {}
        # For the columns of each node that are read late: the longest lag, and the past values.
        self.lags: dict[str, dict[Columns, int]] = {name: {} for name in nodes}
        self.past: dict[tuple[str, Columns], Tensor] = {}
        self.needs: dict[str, list[str]] = {name: [] for name in nodes}
        for name, node in nodes.items():
            for read in node.reads():
                lags, lag = self.lags[read.node], plan.lag(name, read)
                if lag:
                    lags[read.start, read.size] = max(lag, lags.get((read.start, read.size), 0))
                if not lag or not self._is_fed_back(read.node):
                    self.needs[name].append(read.node)

    def compute(self, constants: Mapping[str, Array]) -> None:
        try:
            order = list(graphlib.TopologicalSorter(self.needs).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"node {shown(error.args[1][0])} reads its own value") from None
        inputs = [name for name in order if self.nodes[name].is_input]
        inputs.sort(key=lambda name: (name != "input", name == IVECTOR))  # the features come first
        for name in [*inputs, *(name for name in order if name not in inputs)]:
            node = self.nodes[name]
            with blame(f"node {shown(name)}"), self.b.layer(name):
                if node.is_input:
                    self._feed(node, constants.get(name))
                else:
                    self._apply(node)

    def delayed(self, name: str, steps: int) -> Tensor:
        with self.b.layer(name):
            return self.time.delay(f"{name}/output", self.values[name], EVERY_STEP, Clock(steps))

    def _is_fed_back(self, name: str) -> bool:
        """Whether a node's past is plain memory, which can be read before the node is computed."""
        return not self.nodes[name].is_input and not self.plan.repeats(name)

    def _feed(self, node: NetworkNode, constant: Array | None) -> None:
        held = max(self.lags[node.name].values(), default=0)
        limits.check_size((held + 1, node.size))
        if constant is not None:
            if constant.ndim and constant.size != node.size:
                raise ModelError(f"it takes {node.size} values, but constants has {constant.size}")
            if not (np.abs(constant) <= limits.MAX_INPUT).all():
                raise ModelError("its constant is not finite, or is too large")
            frames = self.b.tensor(constant.ravel()).move(np.broadcast_to, (held + 1, node.size))
        elif self.plan.lookahead:
            frames = self.time.padded(node.name, self.b.input(node.name, [node.size]), held)
        else:
            x = self.b.input(node.name, [node.size])
            frames = self.time.window(node.name, x, EVERY_STEP, held, 0, "repeat")[0]
        self.values[node.name] = frames[-1]
        for start, size in self.lags[node.name]:
            self.past[node.name, (start, size)] = frames[:-1, start : start + size]

    def _apply(self, node: NetworkNode) -> None:
        limits.check_size([sum(part.size for part in node.parts)])
        x = self.b.concat([self._evaluate(node.name, p) for p in node.parts] or [np.zeros(0)])
        x = self.values[node.name] = node.component.apply(x).reshape(-1) if node.component else x
        for (start, size), held in self.lags[node.name].items():
            key, new = (node.name, (start, size)), x[start : start + size]
            if self._is_fed_back(node.name):
                self.b.write(self._label(*key), self.b.concat([self._past(*key)[1:], new[None]]))
            else:
                frames, _ = self.time.window(self._label(*key), new, EVERY_STEP, held, 0, "repeat")
                self.past[key] = frames[:-1]

    def _past(self, name: str, columns: Columns) -> Tensor:
        if (name, columns) not in self.past:
            shape = self.lags[name][columns], columns[1]
            limits.check_size(shape)
            self.past[name, columns] = self.b.memory(self._label(name, columns), np.zeros(shape))
        return self.past[name, columns]

    def _label(self, name: str, columns: Columns) -> str:
        start, size = columns
        return name if size == self.nodes[name].size else f"{name}[{start}:{start + size}]"

    def _evaluate(self, reader: str, part: Descriptor) -> Tensor:
        b, plan = self.b, self.plan
        if isinstance(part, Const):
            return b.tensor(np.full(part.size, part.value))
        if isinstance(part, Read):
            if lag := plan.lag(reader, part):
                x = self._past(part.node, (part.start, part.size))[-lag]
            else:
                x = self.values[part.node][part.start : part.start + part.size]
            return x if part.scale == 1 else x * part.scale
        x, other = self._evaluate(reader, part.first), self._evaluate(reader, part.second)
        if isinstance(part, Sum):
            return x + other
        delay = plan.delay[reader]
        first, short = plan.head.margin(part.first), plan.tail.margin(part.first)
        if first > plan.start[reader]:
            x = b.where(self.time.steps >= first + delay, x, other)
        if delay - short < plan.lookahead:  # the flush goes on for longer than it is defined
            x = b.where(self.time.drained > delay - short, other, x)
        return x
