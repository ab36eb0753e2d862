import numpy as np
import pytest

from support.graphs import assert_close, assert_same_bits, random_graph, random_inputs
from voxloom.engine import Engine, Model, passes
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.nodes import weight_bytes
from voxloom.engine.passes.siblings import join_siblings

STEPS = 5


def recurrences(count):
    """So many small recurrences inside a frame, each with weights and a memory of its own."""
    rng, b = np.random.default_rng(0), Builder()
    x, ends = b.input("x", (STEPS, 6)), []
    for i in range(count):
        h, weights = b.memory(f"h{i}", np.zeros(6)), rng.uniform(-1, 1, (6, 6)).astype("f")
        for t in range(STEPS)[:: (-1) ** i]:
            h = b.map("tanh", b.affine(h, weights, rng.random(6)) + x[t]) * h + 0.5
        b.write(f"h{i}", h)
        ends.append(h)
    return b.finish({"y": b.stack(ends)})


def test_recurrences_side_by_side_become_one_and_keep_every_bit(monkeypatch):
    joined, frames = Model(recurrences(4)), random_inputs(Model(recurrences(4)), 7)
    made = Engine(joined).run(frames)
    monkeypatch.setattr(passes, "FUSING", passes.FUSING[:-1])
    apart = Model(recurrences(4))
    assert_same_bits(made, Engine(apart).run(frames))
    assert len(joined.optimised.nodes) < len(apart.optimised.nodes) / 2
    assert weight_bytes(joined.optimised.nodes) == weight_bytes(apart.optimised.nodes)


def test_a_chain_has_no_siblings():
    graph = Model(recurrences(1)).optimised
    assert join_siblings(graph) is graph


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_mean_the_same(seed):
    graph = random_graph(seed, 60)
    frames = random_inputs(Model(graph), 4)
    before, after = (
        Engine(Model(each), backend="reference").run(frames)
        for each in (graph, passes.checked(graph, join_siblings))
    )
    assert_close(after, before, 1e-6)
