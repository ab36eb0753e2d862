import numpy as np
import pytest
from scipy.signal import correlate

from support.graphs import assert_close, assert_same_bits, random_inputs
from voxloom.engine import Engine, Model
from voxloom.engine.graph.builder import Builder
from voxloom.engine.layers.convolution import SlidingWindow, convolve
from voxloom.engine.passes.winograd import use_winograd

CHANNELS = 48


def convolution(space, kernel, stride=1, padding=0, channels=CHANNELS):
    rng, b, axes = np.random.default_rng(0), Builder(), len(kernel)
    weights = (rng.standard_normal((CHANNELS, channels, *kernel)) / 12).astype(np.float32)
    bias = rng.standard_normal(CHANNELS).astype(np.float32)
    window = SlidingWindow(
        kernel, (stride,) * axes, (1,) * axes, (padding,) * axes, (padding,) * axes
    )
    y = convolve(b.input("x", (1, channels, *space)), weights, bias, window)
    return b.finish({"y": y}), weights, bias


def products(graph):
    return sum(node.operations for node in graph.nodes if hasattr(node, "weights"))


@pytest.mark.parametrize(
    ("space", "kernel", "padding"), [((4,), (3,), 1), ((10,), (3,), 0), ((3, 6), (2, 3), 0)]
)
def test_three_taps_take_fewer_products_and_equal_scipy(space, kernel, padding):
    graph, weights, bias = convolution(space, kernel, padding=padding)
    assert products(use_winograd(graph)) <= 0.8 * products(graph)
    model = Model(graph)
    frames = random_inputs(model, 20)
    made = Engine(model, 20).step(frames)
    x = np.pad(frames["x"][3, 0].astype(float), [(0, 0)] + [(padding, padding)] * len(space))
    expected = [correlate(x, w, "valid")[0] + c for w, c in zip(weights, bias, strict=True)]
    assert_close({"y": made["y"][3, 0]}, {"y": expected}, 1e-5)
    alone = Engine(model).step({"x": frames["x"][3:4]})
    assert_same_bits(alone, {"y": made["y"][3:4]})


@pytest.mark.parametrize(
    "options",
    [
        {"space": (9,), "kernel": (3,), "stride": 2},
        {"space": (9,), "kernel": (3,)},
        {"space": (9,), "kernel": (2,)},
        {"space": (8,), "kernel": (3,), "channels": 8},
        {"space": (2,), "kernel": (3,), "padding": 1},
    ],
    ids=["strided", "odd", "two taps", "narrow", "much padding"],
)
def test_other_convolutions_stay(options):
    graph, *_ = convolution(**options)
    assert use_winograd(graph) is graph
