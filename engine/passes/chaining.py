"""Chains: consecutive chunks of one stream go through a batch as if they were streams.

A chunk depends on the one before only through memories. So each memory is loaded, used and stored
in a short *section* of the step, which the chunks take in turn. The rest, which holds the weights,
they take together. Unlike a frame group, this needs no second graph.
"""

from typing import NamedTuple

from voxloom.engine.graph.cells import sources
from voxloom.engine.graph.nodes import Affine, Gather, Graph, Memory, Product, weight_bytes
from voxloom.engine.passes.rewrite import components

_RECURRENT_SHARE = 1 / 8  # of the weights, at most: streams take the sections in turn too


class Section(NamedTuple):
    """These nodes run, and then these memories are stored."""

    nodes: list[int]
    memories: list[int]


def sections(graph: Graph) -> list[Section]:
    """Order the nodes so that as few as can be lie between each memory's load and its store."""
    nodes, parents = graph.nodes, [node.parents for node in graph.nodes]
    memories = {number for number, node in enumerate(nodes) if isinstance(node, Memory)}
    for number, node in enumerate(nodes):
        if isinstance(node, Memory):
            parents[number].update(sources(graph.writes[node.name]))
        elif isinstance(node, Product | Gather):  # It may read the record, with no load.
            for memory in memories.intersection(sources(node.inputs[1])):
                parents[memory].add(number)
    return [Section(own, sorted(memories.intersection(own))) for own, _ in components(parents)]


def suits_chains(graph: Graph) -> bool:
    """Say whether a step is a chunk, whose frames share weights, few of which recur."""
    affines = [node for node in graph.nodes if isinstance(node, Affine)]
    products = sum(node.operations for node in affines) // 2
    shared = products >= 2 * sum(node.weights.size for node in affines)
    if not (shared and graph.memories and len(graph.parts()) == 1):
        return False
    return recurrent_share(graph) <= _RECURRENT_SHARE


def recurrent_share(graph: Graph) -> float:
    """Give the share of the weights that the steps of a chain must take in turn."""
    recurrent = (graph.nodes[n] for each in sections(graph) if each.memories for n in each.nodes)
    return weight_bytes(recurrent) / max(weight_bytes(graph.nodes), 1)
