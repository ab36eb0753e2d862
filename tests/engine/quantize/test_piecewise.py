import itertools

import numpy as np
import pytest

from voxloom.engine import Engine, Model, ModelError
from voxloom.engine.graph import piecewise
from voxloom.engine.graph.builder import Builder

X = np.concatenate([[-1e30, -100], np.linspace(-9, 9, 60_001), [100, 1e30]]).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, 1e-4),
        ({"segments": 32}, 0.0062),
        ({"segments": 1}, 0.73),
        ({"max_error": 0.01}, 0.01),
        ({"max_error": 2e-4}, 2e-4),
        ({"max_error": 0.5}, 0.5),
    ],
)
def test_a_design_is_close_continuous_monotonic_and_odd(options, error):
    b = Builder()
    table = piecewise.design(**options)
    model = Model(b.finish({"y": b.map("piecewise", b.input("x", X.shape), table=table)}))
    y = Engine(model).step({"x": X[None]})["y"][0]
    assert y.tolist() == Engine(model, backend="reference").step({"x": X[None]})["y"][0].tolist()
    assert np.abs(y - np.tanh(X)).max() <= error
    assert 0 <= np.diff(y).min() <= np.diff(y).max() < 1e-3
    assert y.tolist() == (-y[::-1]).tolist()
    assert (y[0], y[len(y) // 2], y[-1]) == (-1, 0, 1)


def test_fewer_segments_than_the_uniform_design_needs():
    for error in 0.01, 0.003, 0.001:
        fewest = len(piecewise.corners(error)[0]) - 1
        uniform = next(
            n
            for n in (2**k for k in itertools.count())
            if np.abs(piecewise.evaluate(X, piecewise.design(n)) - np.tanh(X)).max() <= error
        )
        # Approximation theory: the integral of sqrt(|f''|), over 4 sqrt(error), and the ends.
        assert fewest <= 1.7 / 4 / np.sqrt(error) + 2
        assert fewest <= uniform / 4


@pytest.mark.parametrize(
    "options", [{"segments": 3}, {"max_error": 0}, {"segments": 2, "max_error": 0.1}]
)
def test_impossible_designs_are_refused(options):
    with pytest.raises(ModelError, match="pwl_"):
        piecewise.design(**options)
