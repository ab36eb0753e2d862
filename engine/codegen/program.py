"""The native backend: a graph as machine code and tables, shared by all engines of a model."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from voxloom.engine.codegen import ir, jit, python
from voxloom.engine.codegen.arena import aligned
from voxloom.engine.codegen.costs import estimate
from voxloom.engine.codegen.driver import drive
from voxloom.engine.codegen.kernels import stamp
from voxloom.engine.codegen.kernels.host import raise_pending
from voxloom.engine.codegen.layout import Call, Kernel, Layout
from voxloom.engine.codegen.lowering import lower, lower_alone
from voxloom.engine.codegen.target import Target, host
from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.runtime.backend import Job


class Source:
    """A graph lowered for one stream, for a few and for many, and the IR that they need."""

    def __init__(self, graph: Graph, target: Target, batches: bool = True) -> None:
        if target.architecture not in ("x86_64", "aarch64"):
            raise ModelError(f"cannot compile for {target.architecture}: use backend='reference'")
        costs = estimate(graph, target)
        self.costs = costs if batches else costs._replace(break_even=2, overflow=0)
        _, break_even, _, overflow = self.costs
        apart = target.lanes + overflow if overflow else break_even - 1
        few = Layout(graph, target, 1, apart)
        calls = lower(few)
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
        driver = ir.Function("drive", target, 3)
        drive(driver)
        self.text = ir.module([driver, *self.functions.values()])


class Program:
    def __init__(self, graph: Graph, target: Target | None = None, batches: bool = True) -> None:
        self.target = target = target or host()
        source = Source(graph, target, batches)
        self._library = jit.Library(source.text, target)
        self._entry = python.built_in(self._library.address("drive"), self._library)
        self._addresses = {k: self._library.address(f.name) for k, f in source.functions.items()}
        self._scratch_size = max(layout.size for layout in source.layouts)
        self._idle: dict[int, Array] = {}  # scratch, by the thread whose core has it in the cache
        self._calls_back = len(graph.parts()) > 1

        self._steps, self._nodes = source.steps, len(graph.nodes)
        self._placed = [list(layout.plan.buffers) for layout in source.layouts]
        self.costs, self._stride = source.costs, source.layouts[0].stride
        self._linked = self._link(source.steps)

    def execute(self, job: Job, linked: "_Block | None" = None) -> bool:
        state, inputs, outputs, lost, slots, rows, cuts = job
        thread = threading.get_ident()
        scratch = self._idle.pop(thread, None)
        if scratch is None:
            scratch = self._other_scratch()
        words = (linked or self._linked).words
        failed = self._entry(
            words, scratch, lost, slots, rows, cuts, *state.arrays, *inputs, *outputs
        )
        self._idle[thread] = scratch
        if self._calls_back:
            raise_pending()
        return failed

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

    def _other_scratch(self) -> Array:
        try:
            return self._idle.popitem()[1]
        except KeyError:
            return aligned(self._scratch_size)

    def _link(self, steps: list[list[Call]]) -> "_Block":
        """What the driver reads: for each call, the addresses of its code and its arguments."""
        words: list[object] = []
        for step in steps:
            calls: list[object] = []
            for code, arguments, takes_all in step:
                address = self._addresses[code] if isinstance(code, Kernel) else code
                calls += [address, _Block(*arguments), takes_all]
            words += [_Block(*calls), 8 * len(calls)]
        missing = [0, 0] * (3 - len(steps))
        return _Block(self.costs.break_even, self.costs.overflow, self._stride, *words, *missing)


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
