"""Joins small nodes that do the same work on different values, and do not wait for each other.

The directions and groups of a recurrence inside a frame are such siblings. Alone, each is too
short to fill a vector or to hide the time that its operations take. No bit changes.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from voxloom.engine.graph.builder import Builder, constant_values
from voxloom.engine.graph.cells import Array, CellTable
from voxloom.engine.graph.nodes import Affine, Graph, Input, Map, Memory, Node
from voxloom.engine.passes.rewrite import finish

_SMALL, _FEW_WEIGHTS = 48, 1024  # elements of a result, and of an affine's weights


def join_siblings(graph: Graph) -> Graph:
    nodes, depths, stateful = graph.nodes, list[int](), list[bool]()
    parents = [node.parents for node in nodes]
    families = defaultdict[Hashable, list[int]](list)
    for number, node in enumerate(nodes):
        depths.append(1 + max((depths[parent] for parent in parents[number]), default=0))
        # What needs no memory stays apart from what does, so that frame groups can batch it.
        stateful.append(isinstance(node, Memory) or any(stateful[p] for p in parents[number]))
        families[depths[-1], stateful[-1], _work(graph, node) or number].append(number)
    if len(families) == len(nodes) or len(graph.parts()) > 1:
        return graph
    family_of = {number: family for family in families.values() for number in family}
    ports = [number for number, node in enumerate(nodes) if isinstance(node, Input | Memory)]
    for earlier, later in pairwise(ports):  # their order shows from outside
        parents[later].add(earlier)

    # The order stays as it was, but for what a sibling needs. One depth has no cycle within it.
    b, new, done = Builder(), CellTable(graph.sizes, np.int64), {0}
    stacked: dict[Hashable, Array] = {}  # so that shared weights stay shared
    waiting = list(range(len(nodes)))[::-1]
    while waiting:
        family = family_of[waiting[-1]]
        if family[0] in done:
            waiting.pop()
        elif needed := {parent for number in family for parent in parents[number]} - done:
            waiting += sorted(needed, reverse=True)
        else:
            members = [nodes[number] for number in family]
            operands = zip(*(node.inputs for node in members), strict=True)
            node = replace(members[0], inputs=tuple(new[np.concatenate(x)] for x in operands))
            if isinstance(node, Affine) and len(family) > 1:
                node = _with_weights(node, members, stacked)
            made = np.split(b.add(node), np.cumsum([each.size for each in members])[:-1])
            for number, cells in zip(family, made, strict=True):
                new.of(number)[:] = cells
            done.update(family)
    return finish(b, graph, new)


def _work(graph: Graph, node: Node) -> Hashable:
    """What siblings have in common, or None for a node that has none."""
    if node.size > _SMALL:
        return None
    if type(node) is Affine and node.weights.size <= _FEW_WEIGHTS:
        return node.inputs[0].shape, node.weights.shape, node.activation
    if isinstance(node, Map):
        tabled = tuple(constant_values(graph.nodes, cells) is None for cells in node.inputs)
        return node.size, repr(node.formula), tabled  # as text, since 0.0 == -0.0
    return None


def _with_weights(node: Affine, members: list[Node], stacked: dict[Hashable, Array]) -> Affine:
    affines = [each for each in members if isinstance(each, Affine)]
    if (key := tuple(each.weights_id for each in affines)) not in stacked:
        stacked[key] = np.concatenate([each.weights for each in affines])
    return replace(node, weights=stacked[key], bias=np.concatenate([x.bias for x in affines]))
