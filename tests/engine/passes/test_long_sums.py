import numpy as np
import pytest

from support.graphs import assert_same_bits, random_inputs
from voxloom.engine import Engine, Model
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.nodes import Reduce


@pytest.mark.parametrize("size", [256, 271])
def test_a_long_sum_is_split_and_is_the_same_alone_as_in_a_batch(size):
    b = Builder()
    model = Model(b.finish({"y": b.reduce("add", b.input("x", (size,)))}))
    assert [node.size for node in model.optimised.nodes if isinstance(node, Reduce)] == [16, 1]
    x = random_inputs(model, 40)["x"]
    together = Engine(model, 40).step({"x": x})["y"]
    np.testing.assert_allclose(together, x.sum(axis=1, dtype=float), atol=1e-4)
    assert_same_bits(Engine(model).step({"x": x[:1]}), {"y": together[:1]})
