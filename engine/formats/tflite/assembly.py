"""From a file to the body that the ONNX importer walks: each operator becomes a macro."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.lowering.walk import MAX_DEPTH
from voxloom.engine.formats.options import Options, check_names
from voxloom.engine.formats.tflite.file import Buffer, File, Operator, Subgraph
from voxloom.engine.formats.tflite.operators import TRANSLATIONS
from voxloom.engine.formats.tflite.translation import translate
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators.body import Body, Op, Port
from voxloom.engine.operators.call import Call, Macro, Value, as_whole

_RESOURCES = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")


@dataclass
class _Variable:
    """Operators change it in place. In a body, each of its values has a name of its own."""

    name: str
    old: str  # what the step before left
    latest: str
    initial: str = ""


@dataclass
class _Draft:
    """A body in the making."""

    ops: list[Op] = field(default_factory=list)
    weights: dict[str, Array] = field(default_factory=dict)
    variables: dict[str, _Variable] = field(default_factory=dict)

    def variable(self, name: str) -> _Variable:
        name = name.lstrip("@")  # which marks the runtime's own memories
        return self.variables.setdefault(name, _Variable(name, f"{name} (old)", f"{name} (old)"))

    def body(self, inputs: Iterable[Port], outputs: Iterable[str]) -> Body:
        return Body(tuple(inputs), tuple(outputs), self.weights, tuple(self.ops))


class Assembly:
    def __init__(self, file: File) -> None:
        self._file = file
        self._bodies: dict[int, Body] = {}

    def main(self, options: Options) -> Body:
        file, draft = self._file, _Draft()
        for name, x in file.inputs.items():
            entry = Operator("QUANTIZE", [None], [x], {})
            draft.ops.append(_macro(name, entry, [name], [x.key], {}))
        self._add(draft, file.subgraphs[0], 0)
        written = _remember(draft, bool(options.time))

        known = {x.name: x for x in file.subgraphs[0].tensors} | file.outputs
        asked = {"outputs": options.outputs or (), "states": (options.states or {}).values()}
        for option, names in asked.items():
            check_names(option, names, "output or inner tensor", known)
        # No output reads what is written to a variable, but the step is not done without it.
        for name in dict.fromkeys([*file.outputs, *asked["outputs"], *asked["states"]]):
            if known[name].dtype is None:
                raise ModelError(f"output {name!r} is not a tensor of real numbers")
            reads = known[name].key, *written
            draft.ops.append(Macro(name, "output", reads, (name,), {}, lambda call, _: [call[0]]))
        ports = [
            Port(name, x.dtype, tuple(n if n > 0 else "" for n in x.shape))
            for name, x in file.inputs.items()
        ]
        return draft.body(ports, file.outputs)

    def _subgraph(self, number: int, depth: int) -> Subgraph:
        if not 0 < number < len(self._file.subgraphs) or depth > MAX_DEPTH:
            raise ModelError(f"subgraph {number} is missing, or calls itself")
        return self._file.subgraphs[number]

    def _inner(self, number: int, depth: int) -> Body:
        if number not in self._bodies:
            graph, draft = self._subgraph(number, depth), _Draft()
            self._add(draft, graph, depth)
            if draft.variables:
                raise ModelError("variables inside a branch or a loop are not supported")
            ports = (Port(x.key) for x in graph.inputs)
            self._bodies[number] = draft.body(ports, (x.key for x in graph.outputs))
        return self._bodies[number]

    def _add(self, draft: _Draft, graph: Subgraph, depth: int) -> None:
        draft.weights |= {x.key: x.values for x in graph.tensors if x.values is not None}
        handles: dict[Buffer | None, _Variable] = {}
        for operator in graph.operators:
            if operator.type not in _RESOURCES:
                draft.ops.append(self._op(draft, operator, depth))
                continue
            match operator:
                case ("CALL_ONCE", _, _, {"InitSubgraphIndex": number}) if not (handles or depth):
                    self._add(draft, self._subgraph(number, depth), depth + 1)
                    for each in draft.variables.values():
                        each.initial, each.latest = each.latest, each.old
                case "VAR_HANDLE", _, [handle], {"Container": container, "SharedName": name}:
                    handles[handle] = draft.variable("/".join(filter(None, [container, name])))
                case "READ_VARIABLE", [handle], [value], _ if handle in handles:
                    reads = (handles[handle].latest,)
                    draft.ops.append(Op(value.name, "Identity", reads, (value.key,), {}))
                case "ASSIGN_VARIABLE", [handle, Buffer() as value], _, _ if handle in handles:
                    handles[handle].latest = value.key
                case _:
                    raise ModelError(f"one of its {operator.type} operators is damaged")

    def _op(self, draft: _Draft, operator: Operator, depth: int) -> Op:
        if not operator.outputs:
            raise ModelError(f"one of its {operator.type} operators has no output")
        first = operator.outputs[0]
        name = first.name.partition(";")[0] or first.key  # the converter joins those that it fuses
        inputs = [x.key if x else "" for x in operator.inputs]
        outputs = [x.key for x in operator.outputs]
        if operator.type not in TRANSLATIONS:
            return Op(name, f"tflite.{operator.type}", (*inputs,), (*outputs,), operator.options)
        for position, x in enumerate(operator.inputs):
            if x and x.variable:  # its new value is one more output
                variable = draft.variable(x.key)
                variable.initial, inputs[position] = x.key, variable.latest
                variable.latest = f"{x.key} after {first.key}"
                outputs.append(variable.latest)
        links = {key: n for key, n in operator.options.items() if key.endswith("SubgraphIndex")}
        bodies = {key: self._inner(number, depth + 1) for key, number in links.items()}
        return _macro(name, operator, inputs, outputs, bodies)


def _macro(
    name: str, operator: Operator, inputs: Sequence[str], outputs: Sequence[str], bodies: Any
) -> Macro:
    expand = functools.partial(translate, operator)
    return Macro(name, operator.type, (*inputs,), (*outputs,), operator.options | bodies, expand)


def _remember(draft: _Draft, timed: bool) -> list[str]:
    """Make a memory of each variable that a step changes. Returns what stands for the writing."""
    read, written = {name for op in draft.ops for name in op.reads}, []
    for x in draft.variables.values():
        if x.old not in read:
            continue
        if x.initial in ("", x.old):
            raise ModelError(f"variable {x.name!r} is read before it has a value")
        # With time=, the walk itself carries a recurrent operator's state from frame to frame.
        if x.latest == x.old or (timed and x.initial == x.name):
            start = Op(x.name, "Identity", (x.initial,), (x.old,), {})
        elif timed:
            raise ModelError(f"time= is for whole sequences, but {x.name!r} is kept between steps")
        else:
            start = Macro(x.name, "variable", (x.initial,), (x.old,), {}, _read)
            written.append(f"{x.name} (written)")
            draft.ops.append(
                Macro(x.name, "variable", (x.latest, x.old), (written[-1],), {}, _write)
            )
        draft.ops.insert(next(n for n, op in enumerate(draft.ops) if x.old in op.reads), start)
    return written


def _read(call: Call, lower: Callable[[Call], list[Any]]) -> list[Value]:
    initial = call.constant(0)
    memory = call.b.memory(call.op.name, initial)
    return [memory if initial.dtype == np.float32 else as_whole(memory)]


def _write(call: Call, lower: Callable[[Call], list[Any]]) -> list[Value]:
    new, old = call.tensor(), call[1]
    if new.shape != old.shape:
        raise ModelError(f"it is read with shape {old.shape}, but written with {new.shape}")
    call.b.write(call.op.name, new)
    return [new]
