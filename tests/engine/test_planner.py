import itertools

import numpy as np
import pytest

from support.graphs import random_graph
from voxloom.engine.codegen import planner
from voxloom.engine.codegen.records import RecordPlan
from voxloom.engine.graph.builder import Builder, constant_values
from voxloom.engine.graph.cells import sources
from voxloom.engine.graph.nodes import Map
from voxloom.engine.passes import schedule


def plan(graph, alignment=1):
    return planner.plan(RecordPlan(graph, {}, 1), alignment)


def readers_of(graph):
    found = {}
    for reader, cells in graph.reads():
        by_map = reader < len(graph.nodes) and isinstance(graph.nodes[reader], Map)
        if not (by_map and constant_values(graph.nodes, cells) is not None):
            for source in sources(cells):
                found.setdefault(source, set()).add(reader)
    return found


@pytest.mark.parametrize("seed", range(40))
def test_live_buffers_never_overlap(seed):
    graph = random_graph(seed, operations=40)
    graph = schedule(graph).whole if seed % 2 else graph
    alignment = 64 if seed % 4 < 2 else 1
    records = RecordPlan(graph, {}, 1)
    made, readers = plan(graph, alignment), readers_of(records.graph)
    assert readers.keys() <= made.buffers.keys()
    for number, buffer in made.buffers.items():
        assert buffer.offset % alignment == 0
        assert (
            records.loaded.get(number, graph.nodes[number]).size * 4
            <= buffer.size
            <= made.size - buffer.offset
        )
    for (early, a), (late, b) in itertools.combinations(made.buffers.items(), 2):
        overlap = a.offset < b.offset + b.size and b.offset < a.offset + a.size
        if overlap and max(readers.get(early, [early])) >= late:
            assert (b.replaces, readers[early], b.offset) == (early, {late}, a.offset)


def test_views_take_no_memory():
    b = Builder()
    x = b.input("x", (4, 6))
    y = b.concat([x[:, 3:], x[::-1, :3]], axis=1).transpose().reshape(2, 12)
    assert plan(b.finish({"y": y})).size == 24 * 4


def test_dead_buffers_are_reused_in_a_long_chain():
    b = Builder()
    x = b.input("x", (10,))
    for _ in range(3000):  # also deeper than recursion could go
        x = b.affine(x, np.eye(10))
    assert plan(schedule(b.finish({"y": x})).whole).size == 2 * 10 * 4


def test_only_a_value_with_one_reader_is_overwritten_in_place():
    b = Builder()
    x = b.input("x", (10,))
    shared = b.map("tanh", x)
    graph = b.finish({"y": b.map("exp", shared), "also": shared})
    assert [buffer.replaces for buffer in plan(graph).buffers.values()] == [None, 1, None]
