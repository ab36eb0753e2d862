"""A rough model of what a step costs. It affects speed, never results."""

from typing import NamedTuple

from voxloom.engine.codegen.target import Target
from voxloom.engine.graph.nodes import Affine, Graph, IntegerAffine, Memory, Product, weight_bytes

_CALL = 30  # cycles for a node, however small
_COPIED = 1 << 15  # elements; most of a larger memory stays in its record
SECOND_CACHE = 1 << 20
# Weights this large are not worth one more order of them, which would save about a tenth of a step.
_VAST = 128 << 20


class Costs(NamedTuple):
    cycles: float  # of one stream's step
    break_even: int  # So many streams do better across the lanes than apart,
    crowd: int  # and so many do better together than each in frame groups.
    overflow: int  # With up to so many more than the lanes, all do better apart in one batch.
    across: bool  # Whether streams ever go across the lanes.

    def apart(self, lanes: int) -> int:
        """The most streams that a batch holds apart."""
        return lanes + self.overflow if self.overflow else self.break_even - 1


def estimate(graph: Graph, target: Target) -> Costs:
    weights = weight_bytes(graph.nodes)
    fetching = weights / (32 if weights < SECOND_CACHE else 9)

    apart = across = 0.0  # for each stream
    for node in graph.nodes:
        if isinstance(node, Affine):
            per_cell = node.per_cell if isinstance(node, IntegerAffine) else 1
            products = node.operations / 2 / per_cell
            across += (products / 2 + 3 * node.size) / target.width
            vectors_a_cycle = 1.8 if node.shape[1] == 1 else 1.3
            apart += products / vectors_a_cycle / min(node.shape[2], target.width)
            apart += node.size / 4
        elif isinstance(node, Product):  # which takes the streams one by one in any case
            each = (node.operations / 3 + node.inputs[1].size) / target.width
            across += each + 2 * node.size + node.inputs[0].size
            apart += each
        elif not isinstance(node, Memory) or node.size <= _COPIED:
            across += (2 * node.operations + 6 * node.size) / target.width
            apart += (2 * node.operations + 6 * node.size) / target.width
        apart += _CALL
    batch = max(across * target.lanes, fetching)
    counts = range(2, target.lanes)
    worth = next((n for n in counts if batch < max(fetching, n * apart)), target.lanes)
    crowd = min(worth, 4) if fetching > 2 * apart else worth
    near = weights >= _VAST or target.lanes * apart < batch + fetching / 2
    overflow = target.lanes // 2 if near else 0
    return Costs(fetching + apart, worth, crowd, overflow, across=weights < _VAST)
