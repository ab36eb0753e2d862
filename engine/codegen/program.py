"""A program is the native backend: machine code and tables that all engines of a model share."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, groupby
from typing import Any

import numpy as np

from voxloom.engine import cache
from voxloom.engine.backend import Job, offsets
from voxloom.engine.codegen import abi, driver, ir, jit, python
from voxloom.engine.codegen.abi import Kernel, KernelCall
from voxloom.engine.codegen.arena import aligned
from voxloom.engine.codegen.costs import CHUNKS, estimate
from voxloom.engine.codegen.kernels import timer
from voxloom.engine.codegen.kernels.host import raise_pending
from voxloom.engine.codegen.target import Target, host
from voxloom.engine.codegen.variants import GroupShape, LoweredVariant, Variant, lower_variant
from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import STEPS
from voxloom.engine.passes import Schedule


class _Words:
    """This is an array of int64, each a number or the address of something that it keeps alive."""

    def __init__(self, *values: Any) -> None:
        self._values = values
        self.array = np.array([_word(value) for value in values], np.int64)


def _word(value: Any) -> Any:
    if isinstance(value, _Words):
        return value.array.ctypes.data
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return ctypes.cast(value, ctypes.c_void_p).value if callable(value) else value


class LinkedProgram:
    """This holds the driver's `PROGRAM` record, and scratch for the threads that run it."""

    def __init__(self, words: _Words, scratch_size: int) -> None:
        self._words, self.record, self._scratch_size = words, words.array, scratch_size
        self.idle: dict[int, Array] = {}  # by the thread whose core has it in the cache

    def other_scratch(self) -> Array:
        """Take the idle scratch of another thread, or else allocate more."""
        try:
            return self.idle.popitem()[1]
        except KeyError:
            return aligned(self._scratch_size)


class Program:
    """Each kernel variant is made when it is first needed. Calls under way go on without it."""

    def __init__(self, schedule: Schedule) -> None:
        self.target = target = host()
        if target.architecture not in ("x86_64", "aarch64"):
            raise ModelError(f"cannot compile for {target.architecture}: use backend='reference'")
        self.schedule, self.rings, graph = schedule, schedule.rings, schedule.whole
        self.costs = estimate(schedule, target)
        self._max_few, self._group = self.costs.max_separate, GroupShape(target.lanes)
        self._driver = _driver(target, bool(schedule.phases))
        self._entry = python.built_in(self._driver.address("entry"), self._driver)
        self._calls_back, self._stateless = len(graph.parts()) > 1, not graph.memories
        self._key = cache.is_large(graph) and not self._calls_back and cache.digest(schedule)
        self._libraries: list[jit.Library] = []
        self._addresses: dict[Kernel, int] = {}
        self._lock = threading.RLock()
        self.variants: dict[Variant, LoweredVariant] = {}
        self._add(Variant.FEW if schedule.chained else Variant.ONE)

    def prepare(self, streams: int) -> None:
        many = streams >= self.costs.break_even or self._stateless  # then each row is a stream
        if many and self.costs.interleaves:
            self._add(Variant.FEW, Variant.MANY)
        elif many or streams > 1:
            self._add(Variant.FEW)

    def prepare_chains(self) -> None:
        """Make ready for a lone stream whose packets hold a few frames, if that pays."""
        if self.costs.chains:
            self._add(Variant.CHAIN)

    @property
    def has_chains(self) -> bool:
        return Variant.CHAIN in self.variants

    def add_groups(self, shape: GroupShape) -> None:
        """A program keeps the first shape that it is given."""
        with self._lock:
            if Variant.GROUPS not in self.variants:
                self._group = shape
                self._add(Variant.GROUPS)

    def execute(self, job: Job, linked: LinkedProgram | None = None) -> bool:
        state, inputs, outputs, slots, firsts, counts, done = job
        arrays = slots, firsts, counts, done, state.records, *inputs, *outputs
        return self.call(self._entry, arrays, linked)

    def call(
        self, entry: Callable[..., bool], given: Iterable[Any], linked: LinkedProgram | None = None
    ) -> bool:
        """Call compiled code that drives this program, with the program and scratch first."""
        linked, thread = linked or self._linked, threading.get_ident()
        scratch = linked.idle.pop(thread, None)
        if scratch is None:
            scratch = linked.other_scratch()
        result = entry(linked.record, scratch, *given)
        linked.idle[thread] = scratch
        if self._calls_back:
            raise_pending()
        return result

    def with_timers(self, totals: timer.Totals) -> LinkedProgram:
        """Link a copy for `execute` that adds each layer's nanoseconds to its total."""
        with self._lock:
            self._compile([timer.KERNEL])
            return self._link(self.variants, functools.partial(timer.around, totals))

    def _add(self, *wanted: Variant) -> None:
        with self._lock:
            if new := {x: self._lower(x) for x in wanted if x not in self.variants}:
                self._compile(kernel for each in new.values() for kernel in each.kernels)
                self._linked = self._link(self.variants | new)
                self.variants = self.variants | new

    def _lower(self, variant: Variant) -> LoweredVariant:
        """A large model's tables and weights come from the cache, where processes share them."""
        schedule, target, few = self.schedule, self.target, self._max_few
        group = self._group if variant is Variant.GROUPS else None
        earlier = [weights for each in self.variants.values() for weights in each.weights]
        make = functools.partial(lower_variant, schedule, target, variant, few, group, earlier)
        key = self._key, repr(target), variant, few, group  # a target's pickle changes with use
        return cache.kept(key, make) if self._key else make()

    def _compile(self, kernels: Iterable[Kernel]) -> None:
        if new := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._addresses]:
            functions = abi.emit(new, self.target)
            self._libraries.append(library := jit.Library(ir.module(functions), self.target))
            for kernel, function in zip(new, functions, strict=True):
                self._addresses[kernel] = library.address(function.name)

    def _link(
        self,
        variants: Mapping[Variant, LoweredVariant],
        rewrite: Callable[[list[KernelCall]], Iterable[KernelCall]] = iter,
    ) -> LinkedProgram:
        """Make the `PROGRAM` record of the whole graph, which points to those of the phases."""
        schedule, costs, lanes = self.schedule, self.costs, self.target.lanes
        starts, state_size = offsets(schedule.whole)
        scratch_size = max(step.size for each in variants.values() for step in each.steps)
        one, few, many, groups, chains = map(variants.get, Variant)
        most = lanes if many else self._max_few if few else 1
        group_calls = self._call_list(rewrite(groups.steps[0].calls), False) if groups else 0

        def record(graph: int, phases: object, **changes: object) -> _Words:
            """Graph 0 is the whole graph, and the phases follow it."""
            steps = [
                (each or next(iter(variants.values()))).steps[graph] for each in (one, few, many)
            ]
            lists = (self._call_list(rewrite(x.calls), x.streams > 1) for x in steps)
            fields = driver.PROGRAM.words(
                chain=0,
                run=self._driver.address("run"),
                calls=_Words(*lists),
                break_even=costs.break_even if many else most + 1,
                capacity=min(most, costs.capacity),
                overflow=costs.overflow if few and not self._stateless else 0,
                stride=steps[Variant.FEW].stride,
                groups_below=costs.groups_below,
                state_size=state_size,
                row_by_row=self._stateless or schedule.chained,
                groups=group_calls,
                group_lanes=self._group.lanes,
                group_phase=self._group.phase,
                backup=scratch_size,
                phases=phases,
                period=len(schedule.phases) or 1,
                early=schedule.early,
                clock=starts.get(STEPS, 0),
            )
            return _Words(*map(changes.get, driver.PROGRAM.names, fields))

        phases = _Words(*(record(1 + phase, 0) for phase in range(len(schedule.phases))))
        chained: object = 0
        if one and chains:
            calls = (self._call_list(rewrite(x.steps[0].calls), x is chains) for x in (one, chains))
            batch = {"break_even": CHUNKS + 1, "capacity": CHUNKS, "overflow": 0, "groups": 0}
            stride = chains.steps[0].stride
            chained = record(0, 0, calls=_Words(*calls), stride=stride, row_by_row=1, **batch)
        whole = record(0, phases, chain=chained)
        return LinkedProgram(whole, scratch_size + (state_size if groups else 0))

    def _call_list(self, calls: Iterable[KernelCall], separate: bool) -> _Words:
        """Unless there may be several `separate` streams, all the calls are one run."""

        def sized(*words: object) -> list[object]:
            return [8 * (1 + len(words)), *words]

        def words(call: KernelCall) -> list[object]:
            code = call.code
            return sized(
                self._addresses[code] if isinstance(code, Kernel) else code, *call.arguments
            )

        runs = groupby(calls, lambda call: call.batched and separate)
        listed = (sized(batched, *chain(*map(words, run))) for batched, run in runs)
        return _Words(*sized(*chain(*listed)))


@functools.cache
def _driver(target: Target, phased: bool) -> jit.Library:
    return jit.Library(ir.module(driver.functions(target, phased)), target)
