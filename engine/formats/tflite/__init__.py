"""The importer of TFLite (LiteRT) files. Each operator becomes a macro of ONNX ops."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from voxloom.engine.errors import ModelError
from voxloom.engine.formats import lowering
from voxloom.engine.formats.lowering.walk import MAX_DEPTH
from voxloom.engine.formats.options import Options
from voxloom.engine.formats.tflite import operators  # noqa: F401
from voxloom.engine.formats.tflite.file import OperatorInfo, Subgraph, TensorInfo, parse
from voxloom.engine.formats.tflite.translation import TRANSLATIONS, translate
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators.body import Body, Op, ParsedModel, ValueInfo
from voxloom.engine.operators.call import Call, Macro, Value, typed_like
from voxloom.engine.operators.macros import output_op
from voxloom.engine.quantize import dynamic
from voxloom.engine.runtime.runnable import Runnable

_RESOURCES = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")


def read(path: Path, options: Options) -> Runnable:
    file = parse(path)
    main, inputs = _BodyBuilder(file.subgraphs, {}), []
    for name, x in file.inputs.items():
        inputs.append(ValueInfo(name, x.dtype, tuple(n if n > 0 else "" for n in x.shape)))
        quantise = functools.partial(translate, OperatorInfo("QUANTIZE", [None], [x], {}))
        main.ops.append(Macro(name, "QUANTIZE", (name,), (x.key,), {}, quantise))
    main.add(file.subgraphs[0], 0)
    written = main.add_memories(bool(options.time))

    known = {x.name: x for x in file.subgraphs[0].tensors} | file.outputs
    for name in file.outputs | lowering.check_asked(options, "output or inner tensor", known):
        if known[name].dtype is None:
            raise ModelError(f"output {name!r} is not a tensor of real numbers")
        main.ops.append(output_op(name, [known[name].key, *written]))
    graph = lowering.build(ParsedModel(main.body(inputs, file.outputs)), options)
    hybrids = {_name(x) for each in file.subgraphs for x in each.operators if _is_hybrid(x)}
    graph, report = dynamic.as_stored(graph, () if options.in_float else hybrids)
    return Runnable(graph, quantization=report)


def _name(operator: OperatorInfo) -> str:
    first = operator.outputs[0]
    return first.name.partition(";")[0] or first.key  # the converter joins those that it fuses


def _is_hybrid(operator: OperatorInfo) -> bool:
    """Whether it takes floats and 8-bit weights, so that LiteRT rounds the floats as it runs."""
    types = [x.type for x in operator.inputs if x]
    return bool(operator.outputs) and types[:1] == ["FLOAT32"] and "INT8" in types


@dataclass
class _Resource:
    """A variable, which operators change in place. In a body, each of its values has a name."""

    name: str
    old: str  # what the step before left
    latest: str
    initial: str = ""


class _BodyBuilder:
    """Collects the ops of the main graph, a branch or a loop."""

    def __init__(self, subgraphs: list[Subgraph], bodies: dict[int, Body]) -> None:
        """`bodies` holds the subgraphs that are finished, and all builders of a file share it."""
        self._subgraphs, self._bodies = subgraphs, bodies
        self._weights: dict[str, Array] = {}
        self._variables: dict[str, _Resource] = {}
        self.ops: list[Op] = []

    def body(self, inputs: Iterable[ValueInfo], outputs: Iterable[str]) -> Body:
        return Body(tuple(inputs), tuple(outputs), self._weights, tuple(self.ops))

    def add(self, graph: Subgraph, depth: int) -> None:
        self._weights |= {x.key: x.values for x in graph.tensors if x.values is not None}
        handles: dict[TensorInfo | None, _Resource] = {}
        for operator in graph.operators:
            match operator:
                case _ if operator.type not in _RESOURCES:
                    self.ops.append(self._op(operator, depth))
                case ("CALL_ONCE", _, _, {"InitSubgraphIndex": number}) if not (handles or depth):
                    self.add(self._subgraph(number, depth), depth + 1)
                    for each in self._variables.values():
                        each.initial, each.latest = each.latest, each.old
                case "VAR_HANDLE", _, [handle], {"Container": container, "SharedName": name}:
                    handles[handle] = self._variable("/".join(filter(None, [container, name])))
                case "READ_VARIABLE", [handle], [value], _ if handle in handles:
                    reads = (handles[handle].latest,)
                    self.ops.append(Op(value.name, "Identity", reads, (value.key,), {}))
                case "ASSIGN_VARIABLE", [handle, TensorInfo() as value], _, _ if handle in handles:
                    handles[handle].latest = value.key
                case _:
                    raise ModelError(f"one of its {operator.type} operators is damaged")

    def add_memories(self, timed: bool) -> list[str]:
        """Make a memory of each variable that a step changes. Return the names of the writes."""
        ops, written = self.ops, []
        read = {name for op in ops for name in op.reads}
        for x in self._variables.values():
            if x.old not in read:
                continue
            if x.initial in ("", x.old):
                raise ModelError(f"variable {x.name!r} is read before it has a value")
            # With time=, the walk itself carries a recurrent operator's state from frame to frame.
            if x.latest == x.old or (timed and x.initial == x.name):
                start = Op(x.name, "Identity", (x.initial,), (x.old,), {})
            elif timed:
                fault = f"{x.name!r} is kept between steps"
                raise ModelError(f"time= is for whole sequences, but {fault}")
            else:
                start = Macro(x.name, "variable", (x.initial,), (x.old,), {}, _read)
                written.append(f"{x.name} (written)")
                ops.append(Macro(x.name, "variable", (x.latest, x.old), (written[-1],), {}, _write))
            ops.insert(next(n for n, op in enumerate(ops) if x.old in op.reads), start)
        return written

    def _variable(self, name: str) -> _Resource:
        name = name.lstrip("@")  # which marks the runtime's own memories
        return self._variables.setdefault(name, _Resource(name, f"{name} (old)", f"{name} (old)"))

    def _subgraph(self, number: int, depth: int) -> Subgraph:
        if not 0 < number < len(self._subgraphs) or depth > MAX_DEPTH:
            raise ModelError(f"subgraph {number} is missing, or calls itself")
        return self._subgraphs[number]

    def _inner(self, number: int, depth: int) -> Body:
        if number not in self._bodies:
            inner = _BodyBuilder(self._subgraphs, self._bodies)
            inner.add(graph := self._subgraph(number, depth), depth)
            if inner._variables:
                raise ModelError("variables inside a branch or a loop are not supported")
            inputs = (ValueInfo(x.key) for x in graph.inputs)
            self._bodies[number] = inner.body(inputs, (x.key for x in graph.outputs))
        return self._bodies[number]

    def _op(self, operator: OperatorInfo, depth: int) -> Op:
        if not operator.outputs:
            raise ModelError(f"one of its {operator.type} operators has no output")
        first, name = operator.outputs[0], _name(operator)
        inputs = [x.key if x else "" for x in operator.inputs]
        outputs = [x.key for x in operator.outputs]
        if operator.type not in TRANSLATIONS:
            return Op(name, f"tflite.{operator.type}", (*inputs,), (*outputs,), operator.options)
        for position, x in enumerate(operator.inputs):
            if x and x.variable:  # its new value is one more output
                variable = self._variable(x.key)
                variable.initial, inputs[position] = x.key, variable.latest
                variable.latest = f"{x.key} after {first.key}"
                outputs.append(variable.latest)
        links = {key: n for key, n in operator.options.items() if key.endswith("SubgraphIndex")}
        attributes = operator.options | {key: self._inner(n, depth + 1) for key, n in links.items()}
        expand = functools.partial(translate, operator)
        return Macro(name, operator.type, (*inputs,), (*outputs,), attributes, expand)


def _read(call: Call) -> list[Value]:
    return [typed_like(call[0], call.b.memory(call.op.name, call.constant(0)))]


def _write(call: Call) -> list[Value]:
    new, old = call.tensor(), call[1]
    if new.shape != old.shape:
        raise ModelError(f"it is read with shape {old.shape}, but written with {new.shape}")
    call.b.write(call.op.name, new)
    return [new]
