"""Recurrences over time: each takes one turn a step, and its state becomes a memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Cells, element_of, node_of, sources
from voxloom.engine.graph.nodes import Memory
from voxloom.engine.operators.body import Op
from voxloom.engine.operators.call import Call, Value, axis_of, typed_like
from voxloom.engine.operators.control import scan_settings
from voxloom.engine.operators.recurrent import INITIAL, LENGTHS, PEEPHOLES, initial_states
from voxloom.engine.operators.streaming.delays import DelayLines
from voxloom.engine.operators.streaming.values import (
    Latest,
    NeedsLength,
    Series,
    framed,
    needs_future,
    symbolic,
    unsupported,
)


def make_memory(b: Builder, name: str, old: Tensor, new: Tensor, output: str = "") -> None:
    """Turn the input node of `old` into a memory that starts at zero."""
    memory = Memory(layer=name, name=name, initial=np.zeros(old.shape, np.float32), fed_by=output)
    b.nodes[sources(old.cells)[0]] = memory
    b.write(name, new)


class _Carry(NamedTuple):
    """A state that starts from the model's inputs."""

    op: Op
    old: Cells
    new: Cells
    written: Cells  # `new` on the steps that have a frame, and otherwise `old`


class Recurrences:
    def __init__(self, delays: DelayLines, lower: Callable[[Call], list[Any]]) -> None:
        self._delays, self._lower = delays, lower
        self._carries: list[_Carry] = []
        self._own_nodes: set[int] = set()
        self.finals: list[Cells] = []

    def cell(self, call: Call) -> list[Any]:
        """Lower an LSTM, GRU or RNN that has a series among its inputs."""
        x, batch_first = call.inputs[0], call.attribute("layout", 0)
        if not isinstance(x, Series) or x.axis == 2:
            raise unsupported("has time in its features or in its state alone")
        if x.axis != batch_first:
            return self._across(call, x, batch_first)
        if call.attribute("direction", "forward") != "forward":
            raise needs_future("runs backwards in time")
        lengths = call.get(LENGTHS)
        if lengths is not None and not (symbolic(lengths) and set(lengths.flat) == {x.length}):
            raise unsupported("is told the lengths of its sequences")
        initial = initial_states(call)
        inputs = [call.get(position) for position in range(PEEPHOLES + 1)]
        inputs[LENGTHS] = None

        def turn(state: Sequence[Value]) -> list[Value]:
            inputs[INITIAL : INITIAL + len(state)] = state
            y, *last = self._lower(framed(replace(call, inputs=inputs)))
            return [*last, y]

        *last, y = self._carry(call, x, dict(zip("hc", initial, strict=False)), turn)
        return [replace(x, frame=y), *last]

    def _across(self, call: Call, x: Series, batch_first: int) -> list[Any]:
        """Time is the batch axis, so the recurrence runs inside each frame."""
        for state in call.inputs[INITIAL : INITIAL + 2]:
            if state is not None and not (isinstance(state, Series) and state.axis == x.axis):
                raise unsupported("has an initial state of a fixed length along time")
        if call.has(LENGTHS):
            raise unsupported("is told the lengths of its sequences")
        y, *last = self._lower(framed(call))
        states = [replace(x, frame=state) for state in last]
        return [replace(x, frame=y, axis=0 if batch_first else 2), *states]

    def scan(self, call: Call) -> list[Any]:
        count = call.attribute("num_scan_inputs")
        initial, scanned = call.inputs[:-count], call.inputs[-count:]
        outputs = scan_settings(call, "output", len(call.op.outputs) - len(initial))
        for x, (axis, _) in zip(scanned, scan_settings(call, "input", count), strict=True):
            if not isinstance(x, Series) or x.axis != axis_of(axis, x.ndim):
                raise unsupported("scans a sequence along another axis than time")
            x.check_unmerged()
        if any(step < 0 for _, step in outputs + scan_settings(call, "input", count)):
            raise needs_future("runs backwards in time")

        def turn(state: Sequence[Value]) -> list[Value]:
            return self._lower(framed(replace(call, inputs=[*state, *scanned])))

        results = self._carry(call, scanned[0], {str(n): x for n, x in enumerate(initial)}, turn)
        return results[: len(initial)] + [
            replace(scanned[0], frame=y, axis=axis_of(axis, y.ndim))
            for y, (axis, _) in zip(results[len(initial) :], outputs, strict=True)
        ]

    def _carry(
        self,
        call: Call,
        x: Series,
        initial: Mapping[str, Any],
        turn: Callable[[Sequence[Value]], list[Value]],
    ) -> list[Any]:
        """`turn` maps the state to the next state and then any outputs, and so does this."""
        b, timeline, first = call.b, self._delays.timeline, len(call.b.nodes)
        x.check_unmerged()
        names, state = [], list[Any]()
        for key, start in initial.items():
            if isinstance(start, Series) or symbolic(start):
                raise NeedsLength
            name = "" if isinstance(start, Tensor) else timeline.unique(f"{call.op.name}/{key}")
            names.append(name)
            state.append(typed_like(start, b.memory(name, start)) if name else start)
        results = turn(state)
        finals = [Latest(new, x.length, x.clock) for new in results[: len(state)]]
        for name, old, final in zip(names, state, finals, strict=True):
            if final.shape != old.shape:
                raise ModelError(f"its state changes shape, from {old.shape} to {final.shape}")
            written = timeline.when(x.clock, self._delays.until_end(final, old), old)
            self.finals.append(b.tensor(final.frame).cells)
            if name:
                b.write(name, written)
            else:
                self._carries.append(_Carry(call.op, old.cells, self.finals[-1], written.cells))
        self._own_nodes.update(range(first, len(b.nodes)))
        return [*finals, *results[len(state) :]]

    def adopt(self, inputs: Mapping[str, Tensor]) -> dict[str, Cells]:
        """Make memories of the inputs that recurrences start from. Returns their next values.

        That is right only if one recurrence, and nothing else, reads each element.
        """
        b = self._delays.b
        names = {sources(x.cells)[0]: name for name, x in inputs.items()}
        new: dict[int, Cells] = {}
        written: dict[int, Cells] = {}
        for carry in self._carries:
            for node in sources(carry.old):
                if node not in names:
                    raise ModelError(f"{carry.op}: {unsupported('computes its initial state')}")
                cells, own = inputs[names[node]].cells.ravel(), node_of(carry.old) == node
                places = element_of(carry.old[own])
                fresh = new.setdefault(node, cells.copy())[places] == cells[places]
                if not fresh.all() or len(np.unique(places)) < len(places):
                    raise ModelError(f"{carry.op}: {unsupported('shares its initial state')}")
                new[node][places] = carry.new[own]
                written.setdefault(node, cells.copy())[places] = carry.written[own]
        for number, reader in enumerate(b.nodes):
            if new and number not in self._own_nodes and new.keys() & reader.parents:
                fault = unsupported("reads the initial state of a recurrence")
                raise ModelError(f"node {reader.layer!r}: {fault}")
        for node, cells in written.items():
            old = inputs[names[node]]
            make_memory(b, names[node], old, Tensor(b, cells.reshape(old.shape)))
        return {names[node]: cells for node, cells in new.items()}
