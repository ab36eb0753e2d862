"""A sliding window, streamed, against ONNX Runtime on every whole window."""

import numpy as np
import pytest

from support.onnx_models import Net, assert_close, save, session
from voxloom.engine import Engine, Model, ModelError, load
from voxloom.engine.graph.builder import Builder
from voxloom.engine.passes.sliding import slide


def random_network(seed):
    """Layers of any reach, stride and padding, on (1, 2, rows, 6) with time along axis 2."""
    net = Net(seed=seed)
    pick = lambda *choices: choices[net.random.integers(len(choices))]  # noqa: E731
    x = net.input("x", [1, 2, 48, 6])
    for _ in range(3):
        pad, reach = pick(0, 0, 1), pick(1, 2, 3)
        weights = net.normal(2, 2 // (groups := pick(1, 2)), reach, 3)
        options = {"strides": [pick(1, 1, 2), 1], "dilations": [pick(1, 2), 1], "group": groups}
        x = net.Tanh(net.Conv(x, weights, net.normal(2), pads=[pad, 1, pad, 1], **options))
        match pick("max", "mean", "norm", "residual", "global", "position"):
            case "max":
                x = net.MaxPool(x, kernel_shape=[2, 1], strides=[2, 1], pads=[1, 0, 0, 0])
            case "mean":
                x = net.AveragePool(x, kernel_shape=[3, 1], pads=[1, 0, 1, 0])
            case "norm":
                x = net.BatchNormalization(x, *net.normal(3, 2), net.normal(2) ** 2 + 1)
            case "residual":
                x = net.Add(x, net.Conv(x, net.normal(2, 2, 3, 1), pads=[2, 0, 0, 0]))
            case "global":
                x = net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x)))
            case "position":
                x = net.Add(x, net.CumSum(net.Add(net.Mul(x, 0.0), 0.01), 2))
    return net.model(x)


@pytest.mark.parametrize("seed", range(24))
def test_every_step_equals_the_whole_window_from_the_start(seed, tmp_path):
    path, rng = save(tmp_path, random_network(seed)), np.random.default_rng(seed)
    step = (1, 2, 3, 4, 8, 48)[seed % 6]
    before, frames = (rng.normal(size=(n, step, 1, 2, 6)).astype("f") for n in (1, 12 + 48 // step))
    model = Model(slide(load(path).graph, "x", 2, step, before))
    (ours,) = Engine(model, backend="reference" if seed else "native").run({"x": frames}).values()

    rows = np.concatenate([*before.repeat(48, axis=0), *frames]).transpose(1, 2, 0, 3)
    ends, whole = 48 * step + step * np.arange(1, len(frames) + 1), session(path)
    assert_close(ours, np.stack([whole.run(None, {"x": rows[:, :, n - 48 : n]})[0] for n in ends]))


@pytest.mark.parametrize(("step", "rows"), [(4, (4, 2, 1)), (2, (2, 1, 1)), (1, (1, 1, 1))])
def test_each_row_is_computed_once_even_if_a_stride_spans_several_steps(step, rows, tmp_path):
    net = Net()
    x = net.input("x", [1, 5, 40])
    for stride in 1, 2, 2:
        x = net.Conv(x, net.normal(5, 5, 3), strides=[stride])
    graph = slide(load(save(tmp_path, net.model(x))).graph, "x", 2, step, np.zeros(5 * step))
    assert [node.operations for node in graph.nodes if node.operations] == [150 * n for n in rows]


def test_other_inputs_and_memories_are_never_taken_from_the_past():
    b = Builder()
    x, gain, total = b.input("x", (3,)), b.input("gain", ()), b.memory("total", np.ones(()))
    b.write("total", total + gain)
    graph = slide(b.finish({"y": x * x * gain + total}), "x", 0, 1, np.array([5.0]))
    y = Engine(Model(graph), backend="reference").run({"x": [[1.0], [2.0]], "gain": [2.0, 3.0]})
    assert y["y"].tolist() == [[51, 51, 3], [78, 6, 15]]


@pytest.mark.parametrize(
    ("axis", "step", "size", "message"),
    [(2, 1, 4, "no axis 2"), (0, 1, 8, "8 rows of 4 .* frame of 8"), (0, 9, 36, "frame of 36")],
)
def test_a_frame_that_does_not_fit_is_refused(axis, step, size, message):
    b = Builder()
    with pytest.raises(ModelError, match=message):
        slide(b.finish({"y": -b.input("x", (8, 4))}), "x", axis, step, np.zeros(size))
