"""A step has kernel variants for one stream, a few, many, and a group or chain of one's frames."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from voxloom.engine.codegen.abi import Kernel
from voxloom.engine.codegen.costs import CHUNKS
from voxloom.engine.codegen.layout import OrderedWeights, StepLayout, WeightStore
from voxloom.engine.codegen.lowering import LoweredStep, lower
from voxloom.engine.codegen.records import RecordPlan
from voxloom.engine.codegen.target import Target
from voxloom.engine.passes import Schedule
from voxloom.engine.passes.grouping import PASSING, group_frames


class Variant(IntEnum):
    ONE, FEW, MANY, GROUPS, CHAIN = range(5)


class GroupShape(NamedTuple):
    lanes: int  # in whole vectors; each holds one frame of every phase
    phase: int = 0  # in which a group begins


class LoweredVariant(NamedTuple):
    steps: list[LoweredStep]  # for the whole graph and then each phase; a frame group has just one
    weights: list[OrderedWeights]  # those in orders that no earlier variant had

    @property
    def kernels(self) -> list[Kernel]:
        codes = (call.code for step in self.steps for call in step.calls)
        return list(dict.fromkeys(code for code in codes if isinstance(code, Kernel)))


def lower_variant(
    schedule: Schedule,
    target: Target,
    variant: Variant,
    few: int = 1,
    group: GroupShape | None = None,
    earlier: Iterable[OrderedWeights] = (),
) -> LoweredVariant:
    """Lower every graph of a schedule. `few` is the most streams that `Variant.FEW` takes."""
    weights, phases = WeightStore(earlier), schedule.phases or [schedule.whole]
    graphs, steps, unwanted = [schedule.whole, *schedule.phases], 1, None
    if variant is Variant.GROUPS:
        assert group
        graphs = [group_frames([*phases[group.phase :], *phases[: group.phase]], group.lanes)]
        steps, unwanted = group.lanes * len(phases), PASSING
    lanes = target.lanes if variant is Variant.MANY else 1
    streams = {Variant.FEW: few, Variant.CHAIN: CHUNKS}.get(variant, 1)
    chained = schedule.chained or variant is Variant.CHAIN
    records = (RecordPlan(graph, schedule.rings, steps, chained) for graph in graphs)
    layouts = (StepLayout(each, target, weights, lanes, streams) for each in records)
    return LoweredVariant([lower(layout, unwanted) for layout in layouts], weights.made)
