"""Streaming graphs against the same sums done on the whole sequence."""

import numpy as np
import pytest

from voxloom.engine import Engine, Model
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.nodes import STEPS
from voxloom.engine.graph.timing import Clock, Timeline


def stage(left, right, edge, stride):
    """A weighted window, a subsampling, and a running sum that must not see invalid frames."""
    b = Builder()
    time = Timeline(b)
    frames, clock = time.window("w", b.input("x", (2,)) + 1, Clock(), left, right, edge)
    clock = Clock(clock.delay, stride)
    total = b.memory("total", np.zeros(2))
    y = total + b.affine(frames.transpose(), np.arange(1, left + right + 2)[None] / 4)[:, 0]
    b.write("total", time.when(clock, y, total))
    return time.finish({"x": y}, clock)


def whole(x, left, right, edge, stride):
    if not len(x):
        return x
    padded = np.pad(x + 1, ((left, right), (0, 0)), "edge" if edge == "repeat" else "constant")
    windows = np.lib.stride_tricks.sliding_window_view(padded, left + right + 1, axis=0)
    return (windows @ np.arange(1, left + right + 2) / 4)[::stride].cumsum(axis=0)


@pytest.mark.parametrize("seed", range(16))
def test_chained_windows_and_strides_equal_the_whole_sequence(seed):
    rng = np.random.default_rng(seed)
    stages = [
        (*map(int, rng.integers(0, 4, 2)), rng.choice(["zero", "repeat"]), int(rng.integers(1, 4)))
        for _ in range(3)
    ]
    b = Builder()
    time = Timeline(b)
    values, clock = {"x": b.input("x", (2,))}, Clock()
    for settings in stages:
        values, clock = time.inline("stage", stage(*settings), values, clock)
    engine = Engine(Model(time.finish(values, clock)), 2, backend=["native", "reference"][seed % 2])

    for length in 0, 1, 2, 7, 30, 31, 32:
        expected = x = rng.random((length, 2))
        for settings in stages:
            expected = whole(expected, *settings)
        engine.reset()
        cut = rng.integers(length + 1)
        rows = [engine.run({"x": x[:cut]}, 0)]
        engine.set_state(1, engine.query_state(0))
        rows += [engine.run({"x": x[cut:]}, 1), engine.flush(1), engine.flush(1)]
        np.testing.assert_allclose(np.concatenate([row["x"] for row in rows]), expected, 1e-5)


@pytest.mark.parametrize("later", [Clock(4, 2), Clock(3, 2), Clock(5, 4)])
def test_a_delayed_value_keeps_time_with_a_later_clock(later):
    b = Builder()
    time = Timeline(b)
    x = time.delay("line", b.input("x", (1,)), Clock(0, 2), later)
    engine = Engine(Model(time.finish({"y": x}, later)))
    rows = [engine.run({"x": np.arange(11.0)[:, None]})["y"], engine.flush()["y"]]
    assert np.concatenate(rows).ravel().tolist() == list(range(0, 11, later.stride))


def test_a_flushed_slot_must_be_reset():
    engine = Engine(Model(stage(1, 1, "zero", 1)))
    engine.flush()
    with pytest.raises(ValueError, match="slot 0 was flushed: reset it"):
        engine.step({"x": np.ones((1, 2))})


def test_the_phase_survives_the_top_of_the_step_count():
    engine = Engine(Model(stage(0, 0, "zero", 3)))
    engine.set_state(0, {STEPS: (1 << 30) - 4})  # a multiple of 3
    made = [len(engine.run({"x": np.ones((1, 2))})["x"]) for _ in range(12)]
    assert made == [1, 0, 0] * 4
    assert engine.query_state(0)[STEPS] < 1 << 30
