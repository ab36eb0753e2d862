from dataclasses import replace

import numpy as np
import pytest

from support.graphs import assert_close, assert_same_bits, random_graph, random_inputs
from voxloom.engine import Engine, Model, ModelError
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.nodes import Affine, Map
from voxloom.engine.passes import FUSING, SIMPLIFYING, checked, fold_constants, schedule

WEIGHTS = np.arange(12).reshape(4, 3) / 10


def results(graph):
    model = Model(graph)
    return Engine(model, backend="reference").run(random_inputs(model, 4))


def optimised(make, shape=(3,)):
    b = Builder()
    graph = b.finish(make(b, b.input("x", shape)))
    better = schedule(graph).whole
    assert_close(results(better), results(graph))
    return [node for node in better.nodes if isinstance(node, Affine | Map)]


@pytest.mark.parametrize("seed", range(200, 260))
def test_each_pass_keeps_the_results(seed):
    graph = random_graph(seed, operations=40)
    before = results(graph)
    for rewrite in *SIMPLIFYING, *FUSING:
        graph = checked(graph, rewrite)
        after = results(graph)
        (assert_close if rewrite is fold_constants else assert_same_bits)(after, before)
        before = after


def test_constants_are_computed_while_building():
    b = Builder()
    y = b.affine(b.map("exp", b.tensor(np.zeros(3))), WEIGHTS)
    np.testing.assert_allclose(b.known(y.cells), WEIGHTS.sum(axis=1), rtol=1e-6)


def test_a_normalisation_and_an_activation_join_their_affine():
    def make(b, x):
        return {"y": b.map("tanh", (b.affine(x, WEIGHTS) - np.arange(4)) / 3 * np.arange(4) + 0)}

    (node,) = optimised(make)
    assert node.activation[-1].op == "tanh"


@pytest.mark.parametrize("use", ["output", "operand", "memory"])
def test_an_affine_keeps_raw_sums_that_something_needs(use):
    def make(b, x):
        sums = b.affine(x, WEIGHTS)
        y = b.map("tanh", sums + 1)
        if use == "memory":
            y = y * b.memory("m", np.ones(4))
            b.write("m", sums)
        return {"y": y * sums} if use == "operand" else {"y": y, use: sums[: use == "output"]}

    affine = optimised(make)[0]
    assert affine.activation is None
    assert not affine.bias.any()


def test_a_shift_that_differs_by_row_is_not_folded():
    affine, _ = optimised(lambda b, x: {"y": b.affine(x, WEIGHTS) + np.eye(2, 4)}, (2, 3))
    assert not affine.bias.any()


def test_a_chain_becomes_one_formula():
    (node,) = optimised(lambda b, x: {"y": b.map("sqrt", x[::-1] * x[::-1] + x * x)})
    assert len(node.inputs) == 2


def test_unused_rows_outputs_and_padding_go():
    def make(b, x):
        b.map("exp", x)
        return {"y": b.affine(x.move(np.pad, ((0, 0), (1, 0))), WEIGHTS)[4, 1:]}

    (node,) = optimised(make, (5, 2))
    assert (node.inputs[0].shape, node.weights.shape) == ((1, 1, 2), (1, 3, 2))


def test_a_faulty_pass_is_named():
    def forgetful(graph):
        return replace(graph, outputs={"last": graph.outputs["last"]})

    with pytest.raises(ModelError, match="in the pass forgetful"):
        checked(random_graph(0), forgetful)
