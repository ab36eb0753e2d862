"""Quantising a model whose layers meet an utterance's last frames only in the flush."""

import numpy as np
import pytest

from voxloom.engine import Engine, Model
from voxloom.engine.debug.probe import layer_errors
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.timing import Clock, Timeline


def late_model(first=lambda b, x: x):
    """An affine on each frame, and another on products of frames that it gets three steps late."""
    time = Timeline(b := Builder())
    with b.layer("early"):
        x = b.affine(first(b, b.input("x", (32,))), np.eye(32))
        frames, clock = time.window("wait", x, Clock(), 0, 3, "repeat")
    with b.layer("late"):
        y = b.affine(frames[0] * frames[1], np.eye(32))
    return Model(time.finish({"y": y}, clock))


def whole(engine, x):
    return np.concatenate([engine.run({"x": x})["y"], engine.flush()["y"]])


@pytest.mark.parametrize("frames", [2, 30])
def test_the_last_frames_calibrate_every_layer(frames):
    x = np.ones((frames, 32))
    x[-2:] = 9
    model = late_model()
    engine = Engine(model.quantize("int16", [{"x": x}]))
    assert engine.model.quantization.layers["late"].range == 81
    np.testing.assert_allclose(whole(engine, x), whole(Engine(model), x), rtol=1e-3)
    assert engine.saturations() == {}


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("first", [lambda b, x: x - 100, lambda b, x: b.map("log", x)])
def test_the_zeros_of_a_flush_neither_saturate_nor_fail(first, backend):
    x = np.random.default_rng(0).normal(100, 1, (20, 32))
    engine = Engine(late_model(first).quantize("int16", [{"x": x}]), backend=backend)
    assert np.isfinite(whole(engine, x)).all()
    assert engine.saturations() == {}


def test_what_saturates_in_the_flush_is_counted():
    x = np.ones((9, 32))
    engine = Engine(late_model().quantize("int16", [{"x": x}]))
    x[-1, 0] = 3  # squared, it is past twice the peak
    engine.run({"x": x})
    assert engine.saturations() == {}
    engine.flush()
    assert engine.saturations() == {"late": 1}


def test_layers_are_compared_to_the_last_frame():
    model, x = late_model(), np.ones((9, 32), np.float32)
    fixed = model.quantize("int16", [{"x": x}])
    x[-1, 0] = 3
    errors = layer_errors(fixed.graph, model.graph, "native", [{"x": x}], 1e-3)
    assert errors["early"].largest < 1e-3 < errors["late"].largest


def test_a_layer_that_ends_in_a_window_is_compared_too():
    model, x = late_model(), np.full((9, 32), 0.3, np.float32)
    errors = layer_errors(
        model.quantize("int8", [{"x": x}]).graph, model.graph, "native", [{"x": x}], 0
    )
    assert list(errors) == ["early", "late"]
    assert errors["early"].departs_at == 0


def delayed_model(frames, edge, stride):
    """A layer behind a plain delay, in a model whose flush goes on long after that has emptied."""
    time, clock = Timeline(b := Builder()), Clock(0, stride)
    with b.layer("delayed"):
        x = time.window("delay", b.input("x", (32,)) - 100, clock, frames, 0, edge)[0][0]
        y = b.affine(x, np.eye(32))
    y, clock = time.window("wait", y, Clock(frames * stride, stride), 0, 4, "zero")
    return Model(time.finish({"y": y}, clock))


@pytest.mark.parametrize(
    ("frames", "edge", "stride"), [(1, "zero", 1), (3, "zero", 1), (3, "repeat", 1), (2, "zero", 3)]
)
def test_behind_a_delay_the_last_frame_is_counted_and_the_filler_is_not(frames, edge, stride):
    usual = np.random.default_rng(0).normal(100, 1, (24, 32))
    engine = Engine(delayed_model(frames, edge, stride).quantize("int16", [{"x": usual}]))
    for length in range(12, 12 + stride):
        x = usual[:length].copy()
        engine.reset()
        whole(engine, x)
        between = engine.saturations().get("delayed", 0)  # on the steps between two frames
        assert between <= 32 * (stride - 1)

        x[(length - 1) // stride * stride, 0] = 200
        engine.reset()
        whole(engine, x)
        assert 1 <= engine.saturations()["delayed"] - between <= stride
