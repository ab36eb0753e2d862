"""The native backend: a graph as machine code and tables, shared by all engines of a model."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from voxloom.engine.codegen import driver, ir, jit, python
from voxloom.engine.codegen.arena import aligned
from voxloom.engine.codegen.costs import estimate
from voxloom.engine.codegen.kernels import stamp
from voxloom.engine.codegen.kernels.host import raise_pending
from voxloom.engine.codegen.layout import Call, Kernel, Layout
from voxloom.engine.codegen.lowering import lower, lower_alone
from voxloom.engine.codegen.target import Target, host
from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.passes.grouping import PASSING
from voxloom.engine.runtime.backend import Job, offsets


class Lowered:
    """A graph lowered for one stream, for a few and for many, and the IR that they need."""

    def __init__(self, graph: Graph, target: Target, batches: bool = True) -> None:
        if target.architecture not in ("x86_64", "aarch64"):
            raise ModelError(f"cannot compile for {target.architecture}: use backend='reference'")
        costs = estimate(graph, target)
        self.costs = costs if batches else costs._replace(break_even=2, overflow=0)
        _, break_even, _, overflow = self.costs
        apart = target.lanes + overflow if overflow else break_even - 1
        few = Layout(graph, target, 1, apart)
        calls = lower(few, None if batches else PASSING)
        if batches:
            many = Layout(graph, target, target.lanes)
            self.layouts = [few, few, many]  # one for each step
            self.steps = [lower_alone(few, calls), calls, lower(many)]
        else:
            self.layouts, self.steps = [few], [calls]
        self.functions: dict[Kernel, ir.Function] = {}
        for kernel in stamp.KERNEL, *(call.code for step in self.steps for call in step):
            if isinstance(kernel, Kernel) and kernel not in self.functions:
                function = ir.Function(f"{kernel.write.__name__}.{len(self.functions)}", target, 3)
                kernel.write(function, *kernel.options)
                self.functions[kernel] = function
        self.text = ir.module([*driver.functions(target), *self.functions.values()])


class Linked:
    """What the driver reads of a program, and scratch for the threads that run it."""

    def __init__(self, block: "_Block", scratch_size: int) -> None:
        self.block, self.words, self.scratch_size = block, block.words, scratch_size
        self.idle: dict[int, Array] = {}  # by the thread whose core has it in the cache

    def other_scratch(self) -> Array:
        try:
            return self.idle.popitem()[1]
        except KeyError:
            return aligned(self.scratch_size)


class Program:
    def __init__(self, graph: Graph, target: Target | None = None, batches: bool = True) -> None:
        self.target = target = target or host()
        lowered = Lowered(graph, target, batches)
        self._library = jit.Library(lowered.text, target)
        self._entry = python.built_in(self._library.address("entry"), self._library)
        self._addresses = {k: self._library.address(f.name) for k, f in lowered.functions.items()}
        self._scratch_size = max(layout.size for layout in lowered.layouts)
        self._calls_back = len(graph.parts()) > 1
        self._state_size, self._stateless = offsets(graph)[1], not graph.memories

        self._steps, self._nodes = lowered.steps, len(graph.nodes)
        self._placed = [list(layout.plan.buffers) for layout in lowered.layouts]
        self.costs, self._stride = lowered.costs, lowered.layouts[0].stride
        self.groups: Program | None = None
        self.linked = self._link(self._steps)

    def execute(self, job: Job, linked: Linked | None = None) -> bool:
        state, inputs, outputs, slots, firsts, counts, done = job
        arrays = slots, firsts, counts, done, state.records, *inputs, *outputs
        return self.call(self._entry, arrays, linked)

    def call(
        self, entry: Callable[..., bool], arguments: tuple[Any, ...], linked: Linked | None = None
    ) -> bool:
        """Call compiled code that drives this program, with the program and scratch first."""
        linked, thread = linked or self.linked, threading.get_ident()
        scratch = linked.idle.pop(thread, None)
        if scratch is None:
            scratch = linked.other_scratch()
        result = entry(linked.words, scratch, *arguments)
        linked.idle[thread] = scratch
        if self._calls_back:
            raise_pending()
        return result

    def add_groups(self, grouped: Graph) -> None:
        """Give the driver this graph's form for frame groups. Calls under way go on without it."""
        self.groups = Program(grouped, self.target, batches=False)
        self.linked = self._link(self._steps)

    def stamped(self) -> Callable[[Job], Array]:
        """Like `execute`, but gives the seconds that each node took, and then the stores."""
        totals = [np.zeros(len(placed) + 2, np.int64) for placed in self._placed]
        steps = []
        for step, total in zip(self._steps, totals, strict=True):
            *before, last = (stamp.lower(total[i : i + 1]) for i in range(len(total)))
            pairs = [call for pair in zip(before, step, strict=False) for call in pair]
            steps.append([*pairs, *step[len(before) :], last])
        linked = self._link(steps)

        def execute(job: Job) -> Array:
            self.execute(job, linked)
            seconds = np.zeros(self._nodes + 1)
            for placed, total in zip(self._placed, totals, strict=True):
                seconds[[*placed, -1]] += np.diff(total) / 1e9
                total[:] = 0
            return seconds

        return execute

    def _link(self, steps: list[list[Call]]) -> Linked:
        """For each call, the driver needs the addresses of its code and of its arguments."""
        tables: list[object] = []
        for step in steps:
            calls: list[object] = []
            for code, arguments, takes_all in step:
                address = self._addresses[code] if isinstance(code, Kernel) else code
                calls += [address, _Block(*arguments), takes_all]
            tables += [_Block(*calls), 8 * len(calls)]
        groups = self.groups.linked if self.groups else None
        spare = max(self._scratch_size, groups.scratch_size if groups else 0)
        words = driver.PROGRAM.words(
            run=self._library.address("run"),
            calls=_Block(*tables),
            break_even=self.costs.break_even,
            overflow=0 if self._stateless else self.costs.overflow,
            stride=self._stride,
            crowd=self.costs.crowd,
            state_size=self._state_size,
            stateless=self._stateless,
            groups=groups.block if groups else 0,
            spare=spare,
        )
        return Linked(_Block(*words), spare + self._state_size * bool(groups))


class _Block:
    """An array of int64, each a number or the address of something that it keeps alive."""

    def __init__(self, *values: Any) -> None:
        self._values = values
        self.words = np.array([self._word(value) for value in values], np.int64)
        self.address = self.words.ctypes.data

    @staticmethod
    def _word(value: Any) -> Any:
        if isinstance(value, _Block):
            return value.address
        if isinstance(value, np.ndarray):
            return value.ctypes.data
        return ctypes.cast(value, ctypes.c_void_p).value if callable(value) else value
