import numpy as np
import pytest
import scipy.special

from support.graphs import assert_same_bits
from voxloom.engine import Engine, Model
from voxloom.engine.codegen import maths
from voxloom.engine.graph import formula
from voxloom.engine.graph.builder import Builder

WIDE = np.concatenate([-np.logspace(-30, 29, 2000), [0], np.logspace(-30, 29, 2000)])
NEAR = np.concatenate([np.linspace(-20, 20, 8001), WIDE[np.abs(WIDE) < 1]])

# operator: oracle, arguments, absolute tolerance
CASES = {
    "exp": (np.exp, np.concatenate([NEAR, np.linspace(-200, 88.7, 3000)]), 2e-38),
    "log": (np.log, np.concatenate([WIDE[WIDE > 0], np.linspace(0.5, 2, 3000)]), 0),
    "tanh": (np.tanh, np.concatenate([NEAR, WIDE]), 0),
    "sigmoid": (scipy.special.expit, np.concatenate([NEAR, WIDE]), 2e-38),
    "softplus": (lambda x: np.logaddexp(0, x), np.concatenate([NEAR, WIDE]), 2e-38),
    "erf": (scipy.special.erf, np.concatenate([NEAR, WIDE]), 2e-7),
    "sin": (np.sin, np.concatenate([NEAR, NEAR * 300]), 2e-7),
    "cos": (np.cos, np.concatenate([NEAR, NEAR * 300]), 2e-7),
    "atan": (np.arctan, np.concatenate([NEAR, WIDE]), 0),
    "sqrt": (np.sqrt, WIDE[WIDE >= 0], 0),
    "floor": (np.floor, np.concatenate([NEAR, WIDE]), 0),
    "round": (np.rint, np.concatenate([NEAR, WIDE]), 0),
}


def engine_of(function, size, slots=1):
    b = Builder()
    return Engine(Model(b.finish({"y": function(b, b.input("x", (size,)))})), slots)


@pytest.mark.parametrize("op", CASES)
def test_functions_are_accurate_and_alike_in_both_kernels(op):
    oracle, arguments, floor = CASES[op]
    x = arguments.astype(np.float32)
    engine = engine_of(lambda b, x: b.map(op, x), len(x), slots=32)
    one = engine.step({"x": x[None]}, [0])
    np.testing.assert_allclose(one["y"][0], oracle(x.astype(float)), rtol=4e-7, atol=floor)
    assert_same_bits({"y": engine.step({"x": np.tile(x, (32, 1))})["y"][31:]}, one)


@pytest.mark.parametrize("op", [*CASES, "abs", "neg"])
def test_no_function_hides_a_nan(op):
    engine = engine_of(lambda b, x: b.map("max", 0, b.map(op, x / x)), 1)
    engine.step({"x": np.zeros((1, 1))})
    assert engine.failed == {0}


def test_infinities_inside_a_step_behave():
    def limits(b, x):
        big = 1 / x
        values = [b.map("sigmoid", big), b.map("tanh", -big), b.map("exp", -big)]
        return b.concat([*values, b.map("max", -7, b.map("log", x)), b.map("exp", x + 99) > 3e38])

    y = engine_of(limits, 1).step({"x": np.zeros((1, 1))})["y"]
    assert y.tolist() == [[1, -1, 0, -7, 1]]


def test_every_operator_has_code():
    assert maths.OPERATORS.keys() == formula.OPERATORS.keys()
