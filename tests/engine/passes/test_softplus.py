import numpy as np
import pytest

from support.graphs import assert_close, random_inputs
from voxloom.engine import Engine, Model
from voxloom.engine.graph.builder import Builder


@pytest.mark.parametrize(("number", "found"), [(1, True), (2, False)])
def test_softplus_is_found_through_views_and_its_parts_stay_for_other_readers(number, found):
    b = Builder()
    raised = b.map("exp", b.input("x", (6, 183)))
    y = b.map("log", (number + raised.transpose()[::-1, 1:])[3:])
    model = Model(b.finish({"y": y, "raised": raised}))
    operators = {op for node in model.optimised.nodes for op in getattr(node, "operators", ())}
    assert ("softplus" in operators, "log" not in operators) == (found, found)
    inputs = {"x": np.float32(5) * random_inputs(model, 1)["x"]}
    assert_close(Engine(model).step(inputs), Engine(model, backend="reference").step(inputs))
