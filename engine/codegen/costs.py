"""A rough model of what a step costs chooses among the kernel variants. It changes no result."""

from typing import NamedTuple

from voxloom.engine.codegen.target import Target
from voxloom.engine.graph.nodes import (
    Affine,
    DynamicAffine,
    IntegerAffine,
    Memory,
    Product,
    weight_bytes,
)
from voxloom.engine.passes import Schedule
from voxloom.engine.passes.chaining import recurrent_share

L2_CACHE = 1 << 20
_CALL = 30  # cycles for a node, however small
_COPIED = 1 << 15  # elements; most of a larger memory stays in its record
# Weights this large are not worth one more order of them, which would save about a tenth of a step.
_HUGE_WEIGHTS = 128 << 20
CHUNKS = 12  # in a batch: enough to hide the fetching of weights, and few enough for the cache
_CHAINED = 1 / 3  # of the weights may recur, if a chain of frames is to save much fetching


class StepCosts(NamedTuple):
    cycles: float  # of one stream's step
    break_even: int  # This many streams or more are faster interleaved than separate.
    groups_below: int  # Fewer streams than this are faster one by one, in frame groups.
    overflow: int  # A batch of separate streams may be so many over capacity, to save a batch.
    interleaves: bool  # If this is false, streams are always separate.
    capacity: int  # the streams in a full batch
    chains: bool = False  # A lone stream's frames are faster in one batch, as weights are far.

    @property
    def max_separate(self) -> int:
        return self.capacity + self.overflow if self.overflow else self.break_even - 1


def estimate(schedule: Schedule, target: Target) -> StepCosts:
    graph = schedule.whole
    weights = weight_bytes(graph.nodes)
    fetching = weights / (32 if weights < L2_CACHE else 9)

    separate = interleaved = 0.0  # cycles for each stream
    for node in graph.nodes:
        if isinstance(node, DynamicAffine):
            each = (node.operations / 16 + 2 * node.size + 4 * node.inputs[0].size) / target.width
            interleaved += each
            separate += each
        elif isinstance(node, Affine):
            per_cell = node.per_cell if isinstance(node, IntegerAffine) else 1
            products = node.operations / 2 / per_cell
            interleaved += (products / 2 + 3 * node.size) / target.width
            vectors_a_cycle = 1.8 if node.shape[1] == 1 else 1.3
            separate += products / vectors_a_cycle / min(node.shape[2], target.width)
            separate += node.size / 4
        elif isinstance(node, Product):  # It takes the streams one by one in either layout.
            each = (node.operations / 3 + node.inputs[1].size) / target.width
            interleaved += each + 2 * node.size + node.inputs[0].size
            separate += each
        elif not isinstance(node, Memory) or node.size <= _COPIED:
            interleaved += (2 * node.operations + 6 * node.size) / target.width
            separate += (2 * node.operations + 6 * node.size) / target.width
        separate += _CALL
    if schedule.chained:
        return StepCosts(fetching + separate, CHUNKS, 0, CHUNKS // 2, False, CHUNKS)
    batch = max(interleaved * target.lanes, fetching)
    counts = range(2, target.lanes)
    break_even = next((n for n in counts if batch < max(fetching, n * separate)), target.lanes)
    groups_below = min(break_even, 4) if fetching > 2 * separate else break_even
    interleaves = weights < _HUGE_WEIGHTS
    gains_little = not interleaves or target.lanes * separate < batch + fetching / 2
    overflow = target.lanes // 2 if gains_little else 0
    plain = bool(graph.memories) and len(graph.parts()) == 1 and not schedule.phases
    chains = plain and L2_CACHE < weights < _HUGE_WEIGHTS and recurrent_share(graph) <= _CHAINED
    return StepCosts(
        fetching + separate, break_even, groups_below, overflow, interleaves, target.lanes, chains
    )
