"""Rewrites that make a graph cheaper without changing what it computes."""

from voxloom.engine.graph import Graph


def optimise(graph: Graph) -> Graph:
    return graph
