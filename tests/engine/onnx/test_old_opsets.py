"""Opsets 7 to 10, against ONNX Runtime and the standard's own schemas."""

import contextlib

import numpy as np
import onnx
import pytest

from support.onnx_models import END, Net, assert_close, assert_same_step, save, session, streamed
from voxloom.engine import ModelError, load
from voxloom.engine.formats.onnx.rewriter import EXPANSIONS
from voxloom.engine.operators.call import LOWERINGS

OPSETS = range(7, 11)


def cut(n, x, start, end, axis):
    if n.opset < 10:
        return n.Slice(x, starts=[start], ends=[end], axes=[axis])
    return n.Slice(x, [start], [end], [axis])


def resized(n, x, scales, mode):
    if n.opset < 9:
        return n.Upsample(x, scales=scales, mode=mode)
    return (n.Upsample if n.opset == 9 else n.Resize)(x, scales, mode=mode)


def scanned(n, x, axis, width, **attributes):
    """A leaky sum along x's first axis after any batch: its final state, and each frame's."""
    body = Net(n.opset)
    total = body.Add(body.Mul(body.input("total", [width]), 0.5), body.input("frame", [width]))
    given = {"body": body.graph([total, body.Tanh(total)]), "num_scan_inputs": 1, "outputs": 2}
    if n.opset == 8:
        return n.Scan("", n.normal(1, width), x, **given, **attributes)
    return n.Scan(n.normal(width), n.Squeeze(x, axes=[axis]), **given)


def changed(n, x):
    """Each operator whose inputs or attributes have changed since, from x of shape (2, 3, 4, 5)."""
    yield from (n.Clip(x, min=-0.5, max=0.2), n.Clip(x, max=0.0), n.Clip(x, min=0.0), n.Clip(x))
    yield n.Pad(x, pads=[0, 1, 0, 2, 0, 0, -1, 1], value=1.5)
    for mode in "constant", "reflect", "edge":
        yield n.Pad(x, pads=[0, 0, 1, 2, 0, 0, 3, 0], mode=mode)
    yield from (cut(n, x, 1, END, 3), cut(n, x, -3, -1, 2))
    yield n.Slice(x, starts=[1, 0], ends=[9, 2]) if n.opset < 10 else n.Slice(x, [1, 0], [9, 2])
    shrinking = [[1.0, 1.0, 0.6, 0.7]] * (n.opset == 10)
    for scales in [1.0, 1.0, 2.0, 3.0], [1.0, 1.0, 1.5, 1.7], *shrinking:
        yield from (resized(n, x, scales, mode) for mode in ("nearest", "linear"))
    statistics = [np.abs(n.normal(3, 4, 5)) for _ in range(4)]
    yield n.BatchNormalization(x, *(each[:, 0, 0] for each in statistics))
    if n.opset < 9:
        yield n.BatchNormalization(x, *statistics, spatial=0)
    else:
        yield n.Scatter(
            x, n.random.permutation(5)[:2].reshape(1, 1, 1, 2), n.normal(1, 1, 1, 2), axis=3
        )
    if n.opset > 7:
        yield from scanned(n, n.Reshape(x, [1, 24, 5]), 0, 5)
        yield from scanned(n, n.Reshape(x, [1, 24, 5]), 0, 5, directions=[1])
    yield n.DepthToSpace(n.Reshape(x, [1, 8, 3, 5]), blocksize=2)
    yield n.Constant(value=onnx.numpy_helper.from_array(n.normal(3)))
    yield n.MaxPool(x, kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 0, 1])
    yield n.AveragePool(x, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_LOWER")


def reworded(n, x):
    """Those that changed after opset 11, or in their description alone."""
    yield from (n.Softmax(x), n.LogSoftmax(x, axis=2), n.Dropout(x, ratio=0.3), n.ArgMax(x, axis=2))
    yield from (n.ReduceSum(x, axes=[1, 3], keepdims=0), n.ReduceMean(x), n.Unsqueeze(x, axes=[1]))
    yield from n.Split(x, axis=3, split=[1, 4], outputs=2)
    yield n.Gemm(n.Flatten(x, axis=3), n.normal(2, 5), n.normal(2), transB=1)
    weights = n.normal(3, 2, 3, 2)
    for settings in (
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"output_shape": [8, 9]},
    ):
        yield n.ConvTranspose(x, weights, strides=[2, 2], **settings)
    for kind in "RNN", "GRU", "LSTM":
        weights = n.recurrent_weights(kind, 5, 3)
        yield getattr(n, kind)(n.Reshape(x, [24, 1, 5]), *weights, hidden_size=3)
    if n.opset > 8:
        yield n.OneHot(n.Cast(n.Mul(x, 3.0), to=onnx.TensorProto.INT64), [4], [0.5, 2.0])


def built(group, opset):
    net = Net(opset)
    return net.model(list(group(net, net.input("x", (2, 3, 4, 5)))))


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("group", [changed, reworded])
def test_operators(tmp_path, group, opset):
    assert_same_step(save(tmp_path, built(group, opset)), "reference")


def test_every_operator_whose_schema_changed_is_tested():
    def form(kind, opset):
        schema = onnx.defs.get_schema(kind, opset)
        defaults = {name: str(x.default_value) for name, x in schema.attributes.items()}
        return len(schema.inputs), defaults

    for opset in OPSETS:
        known = [kind for kind in {*LOWERINGS, *EXPANSIONS} if onnx.defs.has(kind, opset)]
        differing = {kind for kind in known if form(kind, opset) != form(kind, 11)}
        assert {"Clip"} < differing <= {node.op_type for node in built(changed, opset).graph.node}


@pytest.mark.parametrize("opset", OPSETS)
def test_a_whole_sequence_streams(tmp_path, opset):
    n = Net(opset)
    y = n.Pad(n.input("x", (1, 4, "time")), pads=[0, 0, 2, 0, 0, 1], value=0.5)
    y = cut(n, n.Clip(n.Conv(y, n.normal(3, 4, 3)), min=-1.0), 0, -1, 2)
    y = resized(n, n.Transpose(y, perm=[0, 2, 1]), [1.0, 1.0, 2.0], "nearest")
    path = n.save(tmp_path, scanned(n, y, 0, 6)[1] if opset > 7 else y)
    x = n.normal(1, 4, 12)
    (ours,) = streamed(load(path, time={"x": 2}), {"x": x.T.reshape(12, 1, 4, 1)}).values()
    assert_close(ours.reshape(12, 6), session(path).run(None, {"x": x})[0].reshape(12, 6))


def test_weights_that_are_listed_as_inputs_are_not_asked_for(tmp_path):
    """Files had to list them before version 4 of the format, which came with opset 9."""
    net = Net(8)
    weights = net.input(net.constant(net.normal(3, 2)), (3, 2))
    model = net.model(net.MatMul(net.input("x", (1, 3)), weights))
    model.ir_version = 3
    assert_same_step(save(tmp_path, model), "reference")


def test_refusals(tmp_path):
    net = Net(6)
    with pytest.raises(ModelError, match=r"model\.onnx: opset 6 is too old.* 7 or later"):
        load(net.save(tmp_path, net.Relu(net.input("x", (2,)))))
    model = built(changed, 8)
    next(node for node in model.graph.node if node.op_type == "Scan").input[0] = "x"
    with pytest.raises(ModelError, match=r"model\.onnx: .*Scan.*lengths of sequences"):
        load(save(tmp_path, model))


def test_a_damaged_node_is_run_or_refused(tmp_path):
    loads = 0
    for seed in range(40):
        model, random = built(changed, OPSETS[seed % 4]), np.random.default_rng(seed)
        node = model.graph.node[random.integers(len(model.graph.node))]
        if seed % 3 and node.attribute:
            attribute = node.attribute[random.integers(len(node.attribute))]
            odd = [7, "x", [0.5], [-9, 9], ["x"], Net().graph([])][random.integers(6)]
            attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, odd))
        else:
            del node.input[random.integers(len(node.input) + 1) :]
        with contextlib.suppress(ModelError):
            loads += bool(load(save(tmp_path, model)))
    assert 0 < loads < 40
