"""The ways in which a step can run, each lowered for every graph of a schedule."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from voxloom.engine.codegen import ir
from voxloom.engine.codegen.layout import Kernel, Layout, Stored, Weights
from voxloom.engine.codegen.lowering import Step, lower
from voxloom.engine.codegen.records import Records
from voxloom.engine.codegen.target import Target
from voxloom.engine.passes import Schedule
from voxloom.engine.passes.grouping import PASSING, group_frames


class Way(IntEnum):
    ONE, FEW, MANY, GROUPS = range(4)


class Lowered(NamedTuple):
    steps: list[Step]  # for the whole graph and then each phase; or one, for a frame group
    weights: list[Stored]  # that no earlier way had in these orders

    @property
    def kernels(self) -> list[Kernel]:
        codes = (call.code for step in self.steps for call in step.calls)
        return list(dict.fromkeys(code for code in codes if isinstance(code, Kernel)))


def lowered(
    schedule: Schedule, target: Target, way: Way, apart: int = 1, earlier: Iterable[Stored] = ()
) -> Lowered:
    """`apart` is the most streams that count as a few."""
    weights, phases = Weights(earlier), schedule.phases or [schedule.whole]
    if way is Way.GROUPS:
        graphs, steps = [group_frames(phases, target.lanes)], target.lanes * len(phases)
    else:
        graphs, steps = [schedule.whole, *schedule.phases], 1
    lanes = target.lanes if way is Way.MANY else 1
    streams = apart if way is Way.FEW else 1
    records = (Records(graph, schedule.rings, steps) for graph in graphs)
    layouts = (Layout(each, target, weights, lanes, streams) for each in records)
    unwanted = PASSING if way is Way.GROUPS else None
    return Lowered([lower(layout, unwanted) for layout in layouts], weights.made)


def functions(kernels: Iterable[Kernel], target: Target) -> list[ir.Function]:
    written = []
    for number, kernel in enumerate(kernels):
        written.append(ir.Function(f"{kernel.write.__name__}.{number}", target, 3))
        kernel.write(written[-1], *kernel.options)
    return written
