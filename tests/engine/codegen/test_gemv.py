"""The GEMV kernel fetches fewer weights than the others, and gives the same bits."""

import numpy as np
import pytest

from support import targets
from support.graphs import assert_close, assert_same_bits
from voxloom.engine import Engine, Model
from voxloom.engine.codegen import layout, program, variants
from voxloom.engine.codegen.kernels import gemv
from voxloom.engine.graph.builder import Builder

RNG = np.random.default_rng(0)
# The ends of the range that packs, their neighbours outside it, and floats that are far from it.
EDGES = [2**-15, np.nextafter(np.float32(2**-15), 0), np.nextafter(np.float32(2), 0), 2]
ODD = np.array([*EDGES, 0, 1e-40, 1e-20, 1e20], np.float32)


@pytest.fixture(params=targets.runnable(targets.SSE2, targets.AVX2, targets.AVX512), autouse=True)
def target(request, monkeypatch):
    monkeypatch.setattr(program, "host", lambda: request.param)
    monkeypatch.setattr(layout, "L2_CACHE", 0)
    return request.param


def dense(weights, bias=None):
    b = Builder()
    return Model(b.finish({"y": b.affine(b.input("x", weights.shape[1:]), weights, bias)}))


def is_packed(model, target):
    kernels = variants.lower_variant(model.schedule, target, variants.Variant.ONE).kernels
    (kernel,) = (kernel for kernel in kernels if kernel.write is gemv.gemv)
    return kernel.options[2]


def with_odd_values(outputs, taps, count):
    weights = RNG.normal(0, 0.2, (outputs, taps)).astype(np.float32)
    places = RNG.choice(weights.size, count, replace=False)
    weights.flat[places] = np.resize(np.concatenate([ODD, -ODD]), count)
    return weights


@pytest.mark.parametrize("outputs", [128, 200, 515])
def test_every_weight_comes_back_whole(outputs, target):
    weights = with_odd_values(outputs, 300, 96)
    model = dense(weights)
    assert is_packed(model, target) == (target.width >= 16)
    engine = Engine(model)
    columns = [engine.step({"x": unit[None]})["y"][0] for unit in np.eye(300, dtype=np.float32)]
    expected = np.where(np.abs(weights) < 1e-38, 0, weights)  # denormals count as zero
    assert np.array_equal(np.transpose(columns), expected)


@pytest.mark.parametrize("zeros", [0, 0.7, 1])
def test_inputs_that_are_zero_change_no_bit(zeros):
    weights = with_odd_values(257, 90, 32).clip(-3, 3)
    model = dense(weights, np.resize([-0.0, 0.5, 1e-40], 257))
    x = RNG.standard_normal((32, 90)).astype(np.float32)
    x *= np.where(RNG.random(x.shape) < zeros, RNG.choice([0, 1e-40], x.shape), 1)
    alone = Engine(model)
    made = {"y": np.concatenate([alone.step({"x": row[None]})["y"] for row in x])}
    assert_same_bits(made, Engine(model, 32).step({"x": x}))
    assert_same_bits({"y": made["y"][:13]}, Engine(model, 13).step({"x": x[:13]}))
    assert_close(made, Engine(model, 32, backend="reference").step({"x": x}))


def test_passes_of_every_size_give_the_same_bits():
    model = dense(RNG.standard_normal((131, 9)), RNG.standard_normal(131))  # an odd count of tiles
    engine, x = Engine(model, 32), RNG.standard_normal((32, 9))
    expected = engine.step({"x": x})["y"]
    for count in range(14, 1, -1):
        made = engine.step({"x": x[count : 2 * count]}, range(count))
        assert_same_bits(made, {"y": expected[count : 2 * count]})


def test_a_value_that_is_not_a_number_is_not_passed_over():
    b = Builder()
    engine = Engine(
        Model(b.finish({"y": b.affine(b.map("log", b.input("x", (2,))), np.ones((128, 2)))}))
    )
    engine.step({"x": [[1.0, -1.0]]})
    assert engine.failed == {0}


def test_pruned_weights_are_left_unpacked(target):
    assert not is_packed(dense(with_odd_values(128, 50, 3000)), target)
