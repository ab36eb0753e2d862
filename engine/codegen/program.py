"""The native backend: a graph as machine code and tables, shared by all engines of a model."""

import ctypes
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from voxloom.engine import cache
from voxloom.engine.backend import Job, offsets
from voxloom.engine.codegen import driver, ir, jit, python
from voxloom.engine.codegen import variants as ways
from voxloom.engine.codegen.arena import aligned
from voxloom.engine.codegen.costs import estimate
from voxloom.engine.codegen.kernels import timer as stamp
from voxloom.engine.codegen.kernels.host import raise_pending
from voxloom.engine.codegen.layout import Kernel
from voxloom.engine.codegen.lowering import Step
from voxloom.engine.codegen.target import Target, host
from voxloom.engine.codegen.variants import Lowered, Way
from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import STEPS
from voxloom.engine.passes import Schedule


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
    """Each way of running is made when it is first needed. Calls under way go on without it."""

    def __init__(self, schedule: Schedule, target: Target | None = None) -> None:
        self.target = target = target or host()
        if target.architecture not in ("x86_64", "aarch64"):
            raise ModelError(f"cannot compile for {target.architecture}: use backend='reference'")
        self._schedule, self.rings, graph = schedule, schedule.rings, schedule.whole
        self.costs = estimate(graph, target)
        self._driver = _driver(target, bool(schedule.phases))
        self._entry = python.built_in(self._driver.address("entry"), self._driver)
        self._calls_back, self._stateless = len(graph.parts()) > 1, not graph.memories
        self._key = cache.is_large(graph) and not self._calls_back and cache.digest(schedule)
        self._libraries: list[jit.Library] = []
        self._addresses: dict[Kernel, int] = {}
        self._lock = threading.Lock()
        self.ways: dict[Way, Lowered] = {}
        self._add([Way.ONE])

    def prepare(self, streams: int) -> None:
        many = streams >= self.costs.break_even or self._stateless  # then each row is a stream
        if many and self.costs.across:
            self._add([Way.FEW, Way.MANY])
        elif many or streams > 1:
            self._add([Way.FEW])

    def add_groups(self) -> None:
        self._add([Way.GROUPS])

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

    def stamped(self) -> Callable[[Job], Counter[str | None]]:
        """Like `execute`, but gives the seconds that each layer took."""
        clocks: list[tuple[Step, Array]] = []

        def with_stamps(step: Step) -> Step:
            clocks.append((step, totals := np.zeros(len(step.calls) + 1, np.int64)))
            *before, last = (stamp.lower(totals[i : i + 1]) for i in range(len(totals)))
            pairs = [call for pair in zip(before, step.calls, strict=True) for call in pair]
            return step._replace(calls=[*pairs, last])

        with self._lock:
            self._compile([stamp.KERNEL])
            linked = self._link({way: [*map(with_stamps, x.steps)] for way, x in self.ways.items()})

        def execute(job: Job) -> Counter[str | None]:
            self.execute(job, linked)
            seconds: Any = Counter()
            for step, totals in clocks:
                for layer, taken in zip(step.layers, np.diff(totals).tolist(), strict=True):
                    seconds[layer] += taken / 1e9
                totals[:] = 0
            return seconds  # type: ignore[no-any-return]

        return execute

    def _add(self, wanted: list[Way]) -> None:
        with self._lock:
            if missing := [way for way in wanted if way not in self.ways]:
                made = self.ways | {way: self._lowered(way) for way in missing}
                self._compile(kernel for way in missing for kernel in made[way].kernels)
                self.linked = self._link({way: each.steps for way, each in made.items()})
                self.ways = made

    def _lowered(self, way: Way) -> Lowered:
        """A large model's tables and weights come from the cache, where processes share them."""
        earlier = [stored for each in self.ways.values() for stored in each.weights]
        apart = self.costs.apart(self.target.lanes)
        make = functools.partial(ways.lowered, self._schedule, self.target, way, apart, earlier)
        key = self._key, repr(self.target), way, apart  # a target's pickle changes as it is used
        return cache.kept(key, make) if self._key else make()

    def _compile(self, kernels: Iterable[Kernel]) -> None:
        if new := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._addresses]:
            functions = ways.functions(new, self.target)
            self._libraries.append(library := jit.Library(ir.module(functions), self.target))
            for kernel, function in zip(new, functions, strict=True):
                self._addresses[kernel] = library.address(function.name)

    def _link(self, steps: Mapping[Way, list[Step]]) -> Linked:
        """A record for the whole graph, which points to those of the phases."""
        schedule, costs, lanes = self._schedule, self.costs, self.target.lanes
        starts, state_size = offsets(schedule.whole)
        spare = max(step.size for own in steps.values() for step in own)
        most = lanes if Way.MANY in steps else costs.apart(lanes) if Way.FEW in steps else 1
        groups = self._calls(steps[Way.GROUPS][0]) if Way.GROUPS in steps else 0

        def words(number: int, phases: object) -> _Block:
            own = [steps.get(way, steps[Way.ONE])[number] for way in (Way.ONE, Way.FEW, Way.MANY)]
            fields = driver.PROGRAM.words(
                run=self._driver.address("run"),
                calls=_Block(*map(self._calls, own)),
                break_even=costs.break_even if Way.MANY in steps else most + 1,
                room=min(most, lanes),
                overflow=costs.overflow if Way.FEW in steps and not self._stateless else 0,
                stride=own[Way.FEW].stride,
                crowd=costs.crowd,
                state_size=state_size,
                stateless=self._stateless,
                groups=groups,
                spare=spare,
                phases=phases,
                period=len(schedule.phases) or 1,
                early=schedule.early,
                clock=starts.get(STEPS, 0),
            )
            return _Block(*fields)

        phases = _Block(*(words(1 + phase, 0) for phase in range(len(schedule.phases))))
        return Linked(words(0, phases), spare + state_size * bool(groups))

    def _calls(self, step: Step) -> "_Block":
        """For each call, the driver needs the addresses of its code and of its arguments."""
        words: list[object] = []
        for code, arguments, takes_all in step.calls:
            address = self._addresses[code] if isinstance(code, Kernel) else code
            words += [address, _Block(*arguments), takes_all]
        return _Block(8 * len(words), *words)


@functools.cache
def _driver(target: Target, phased: bool) -> jit.Library:
    return jit.Library(ir.module(driver.functions(target, phased)), target)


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
