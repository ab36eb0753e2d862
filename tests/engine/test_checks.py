from dataclasses import replace

import numpy as np
import pytest

from voxloom.engine import ModelError
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.cells import cells_of
from voxloom.engine.graph.checks import check
from voxloom.engine.graph.formula import INT, Term


def small():
    b = Builder()
    x = b.input("x", (3,))
    with b.layer("dense"):
        y = b.affine(x, np.ones((2, 3)))
    return b, y


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"inputs": (cells_of(2, 3).reshape(1, 1, 3),)}, "comes later"),
        ({"inputs": (cells_of(1, 3).reshape(1, 1, 3) + 1,)}, "past the end"),
        ({"inputs": (np.full((1, 1, 3), -1),)}, "comes later"),
        ({"weights": np.ones((1, 2, 4), np.float32)}, "misshapen weights"),
        ({"bias": np.ones((1, 3), np.float32)}, "misshapen bias"),
        ({"activation": (Term("input", "float32", value=1),)}, "unknown input"),
        ({"activation": (Term("exp", "float32", (0,)),)}, "out of order"),
    ],
)
def test_a_bad_node_is_named(change, cause):
    b, y = small()
    graph = b.finish({"y": y})
    with pytest.raises(ModelError, match=f"node 'dense': .*{cause}"):
        check(replace(graph, nodes=(*graph.nodes[:2], replace(graph.nodes[2], **change))))


def test_a_memory_must_be_written_with_its_shape_and_type():
    b, y = small()
    count = b.memory("m", np.zeros(2), INT)
    for value, cause in (None, "never written"), (count[:1], "another shape"), (y, "another type"):
        if value is not None:
            b.write("m", value)
        with pytest.raises(ModelError, match=f"memory 'm': .*{cause}"):
            b.finish({"y": y})


def test_types_do_not_mix():
    b, y = small()
    with pytest.raises(TypeError, match="does not take float32, int32"):
        y + b.memory("m", np.zeros(2), INT)


def test_a_huge_tensor_is_refused_before_it_is_made():
    b = Builder()
    x = b.input("x", (1 << 20,))
    with pytest.raises(ModelError, match="too large"):
        x[:, None] * x
    with pytest.raises(ModelError, match="too large"):
        b.input("y", (1 << 40, 1 << 40))
