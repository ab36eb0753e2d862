"""Quantised weights count as the floats that they mean, and quantised results are rounded."""

import numpy as np
import pytest

from support.tflite_models import Graph, error, results, weights

WINDOW = {"padding": 0, "strideH": 1, "strideW": 1}
LAYERS = {
    "FULLY_CONNECTED": ((6, 4), 0, {"options": "FullyConnected"}),
    "CONV_2D": ((6, 3, 2, 4), 0, {"options": "Conv2D", **WINDOW}),
    "DEPTHWISE_CONV_2D": ((1, 3, 2, 4), 3, {"options": "DepthwiseConv2D", **WINDOW}),
}


def stored(kind, per_channel):
    """A layer's integer weights, their scales, and the floats that they mean."""
    shape, axis, _ = LAYERS[kind]
    whole = np.round(weights(*shape) * 127).astype(np.int8)
    scales = np.linspace(0.002, 0.008, shape[axis] if per_channel else 1, dtype=np.float32)
    return whole, scales, whole * scales.reshape(-1, *[1] * (len(shape) - axis - 1))


@pytest.mark.parametrize(
    ("kind", "per_channel"),
    [*((kind, True) for kind in LAYERS), ("FULLY_CONNECTED", False), ("CONV_2D", False)],
)
def test_dynamic_range(kind, per_channel, tmp_path):
    (shape, axis, options), (whole, scales, real) = LAYERS[kind], stored(kind, per_channel)

    def saved(values, **scaling):
        g = Graph()
        inputs = g.input([1, 5, 3, 4]), g.constant(values, **scaling), weights(shape[axis])
        return g.gives(g.op(kind, *inputs, **options)).save(tmp_path)

    _, exact = results(saved(real))
    ours, theirs = results(saved(whole, scale=scales, axis=axis))
    assert np.abs(ours - exact).max() < 1e-5
    assert np.abs(ours - theirs).max() < 0.05  # LiteRT rounds the input too


@pytest.mark.parametrize(
    ("dtype", "scale", "zero"),
    [("float16", None, 0), ("int8", 0.01, 5), ("uint8", 0.01, 131), ("int16", 0.01, 0)],
)
def test_weights_behind_a_dequantize(dtype, scale, zero, tmp_path):
    g = Graph()
    values = g.constant((weights(3, 4) * 100 + zero).astype(dtype), scale=scale, zero=zero)
    y = g.op("MUL", g.input([4]), g.op("DEQUANTIZE", values, to=[g.tensor([3, 4])]))
    assert error(g.gives(y).save(tmp_path)) < 1e-6


@pytest.mark.parametrize("kind", LAYERS)
def test_integers_throughout(kind, tmp_path):
    """The range starts at zero, so it stands for a ReLU that the file does not name."""
    (shape, axis, options), (whole, scales, _) = LAYERS[kind], stored(kind, True)
    g, step = Graph(), 0.007
    x = g.input([1, 5, 3, 4], "int8", scale=0.012, zero=-9)
    bias = np.round(weights(shape[axis]) * 3000).astype(np.int32)
    constants = g.constant(whole, scale=scales, axis=axis), g.constant(bias, scale=scales * 0.012)
    y = g.op(kind, x, *constants, to=[g.tensor(dtype="int8", scale=step, zero=-128)], **options)
    y = g.op("QUANTIZE", y, to=[g.tensor(dtype="uint8", scale=step)])
    ours, theirs = results(g.gives(y).save(tmp_path), 20)
    steps = np.round(np.abs(ours - theirs) / step)
    assert (ours.min(), ours.max()) == (0, pytest.approx(255 * step))
    assert steps.max() <= 1
    assert steps.mean() < 0.01
