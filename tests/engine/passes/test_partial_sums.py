import numpy as np
import pytest

from support.onnx_models import Net
from voxloom.engine import Engine, Model, load
from voxloom.engine.passes.partial_sums import keep_partial_sums


def state_before_and_after(folder, net, outputs):
    """The sizes of the state. The results must agree."""
    model = load(net.save(folder, outputs), time={"x": 2})
    models = model, Model(keep_partial_sums(model.graph))
    frames = {"x": net.normal(12, *model.inputs["x"])}
    before, after = (Engine(each, backend="reference").run(frames) for each in models)
    for name, expected in before.items():
        np.testing.assert_allclose(after[name], expected, atol=1e-5)
    return [sum(np.prod(shape) for shape in each.states.values()) for each in models]


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_that_narrows_keeps_its_outputs(tmp_path, seed):
    net = Net(seed=seed)
    span, across, groups = map(int, net.random.integers([2, 1, 1], [6, 4, 3]))
    x, weights = net.input("x", [1, 8, "T", 5]), net.normal(2, 8 // groups, span, across)
    y = net.Conv(x, weights, net.normal(2), pads=[span - 1, across - 1, 0, 0], group=groups)
    assert state_before_and_after(tmp_path, net, y) == [(span - 1) * n * 5 for n in (8, 2)]


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (8, {"pads": [2, 0, 0, 0]}),
        (2, {"pads": [1, 0, 1, 0]}),
        (2, {"pads": [4, 0, 0, 0], "dilations": [2, 1]}),
        (2, {"pads": [2, 0, 0, 0], "strides": [2, 1]}),
    ],
)
def test_other_convolutions_keep_their_results(tmp_path, channels, options):
    net = Net()
    y = net.Conv(net.input("x", [1, 8, "T", 5]), net.normal(channels, 8, 3, 1), **options)
    before, after = state_before_and_after(tmp_path, net, y)
    assert after <= before
