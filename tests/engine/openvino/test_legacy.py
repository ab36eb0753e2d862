"""Legacy layers that no runtime of today reads, against their definitions in NumPy."""

from xml.etree.ElementTree import SubElement, fromstring

import numpy as np
import pytest

from support.ir import Ir, assert_same_stream, noise, step
from support.onnx_models import assert_close
from voxloom.engine import Engine, ModelError, load

X, Y = noise(1, 4, 5, 6), noise(1, 4, 5, 6, seed=1)
W4, ints = noise(4), np.int32
CHANNELS = W4[:, None, None]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def windows(x, size, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, size, (2, 3))


# Each: the type, further inputs (constants), attributes and blobs, and the results.
CASES = [
    ("Copy", [], {}, X),
    ("relu", [], {"negative_slope": 0.1}, np.where(X < 0, 0.1 * X, X)),
    ("Clamp", [], {"min": -0.5, "max": 1}, X.clip(-0.5, 1)),
    ("TanH", [], {}, np.tanh(X)),
    ("Sigmoid", [], {}, sigmoid(X)),
    ("Activation", [], {"type": "TanH", "holder": "activation_data"}, np.tanh(X)),
    ("Activation", [], {"type": "clamp", "min": 0, "max": 1}, X.clip(0, 1)),
    (
        "PReLU",
        [],
        {"channel_shared": 1, "blobs": {"weights": W4[:1]}},
        np.where(X < 0, X * W4[0], X),
    ),
    ("Power", [], {"power": 2, "scale": 3, "shift": 1, "holder": "power_data"}, (3 * X + 1) ** 2),
    ("Scaleshift", [], {"blobs": {"weights": W4}}, X * CHANNELS),
    ("ScaleShift", [], {"blobs": {"weights": W4.astype("f2")}}, X * CHANNELS.astype("f2")),
    (
        "ScaleShift",
        [],
        {"broadcast": 1, "blobs": {"weights": W4[:1], "biases": W4}},
        X * W4[0] + CHANNELS,
    ),
    *(
        (
            "InnerProduct",
            [],
            {"out-size": 2, "holder": "fc_data", "blobs": {"weights": w}},
            X.reshape(1, -1) @ w.T,
        )
        for w in (
            np.arange(240).reshape(2, -1).astype(kind)
            for kind in ("i1", "u1", "i2", "u2", "i4", "i8")
        )
    ),
    ("Eltwise", [Y, Y], {"coeff": "1,-2,0.5", "holder": "elementwise_data"}, X - 1.5 * Y),
    *(
        ("Eltwise", [Y], {"operation": name}, function(X, Y))
        for name, function in {
            "": np.add,
            "prod": np.multiply,
            "max": np.maximum,
            "min": np.minimum,
            "sub": np.subtract,
            "div": np.divide,
            "floor_mod": np.mod,
            "squared_diff": lambda x, y: (x - y) ** 2,
            "equal": np.equal,
            "not_equal": np.not_equal,
            "less": np.less,
            "less_equal": np.less_equal,
            "greater": np.greater,
            "greater_equal": np.greater_equal,
        }.items()
    ),
    *(
        ("Eltwise", [Y.clip(0)], {"operation": name}, getattr(np, name)(X, Y.clip(0)))
        for name in ("logical_and", "logical_or", "logical_xor")
    ),
    ("Eltwise", [ints([3])], {"operation": "pow"}, X**3),
    (
        "Gemm",
        [Y, Y[..., :5]],
        {"alpha": 2, "beta": 3, "transpose_b": "True"},
        2 * X @ Y.swapaxes(2, 3) + 3 * Y[..., :5],
    ),
    ("SoftMax", [], {}, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    ("LogSoftmax", [], {}, X - np.log(np.exp(X).sum(-1, keepdims=True))),
    ("MVN", [], {"across_channels": 1, "normalize_variance": 0, "eps": 1}, X - X.mean()),
    ("Slice", [], {"axis": 3}, [X[..., :1], X[..., 1:]]),
    ("Concat", [Y], {}, np.concatenate([X, Y], 1)),
    ("Reshape", [np.float16([0, -1])], {}, X.reshape(1, -1)),
    ("Flatten", [], {"axis": 2}, X.reshape(1, 4, -1)),
    ("Squeeze", [ints([0])], {}, X[0]),
    ("Unsqueeze", [ints([0])], {}, X[None]),
    *(
        (
            "Pad",
            [],
            {"pads_begin": "0,0,1,2", "pads_end": "0,1,0,3", "pad_mode": mode},
            np.pad(X, [(0, 0), (0, 1), (1, 0), (2, 3)], mode),
        )
        for mode in ("constant", "edge", "reflect", "symmetric")
    ),
    ("Gather", [np.float32([2, 0])], {"axis": 1}, X[:, [2, 0]]),
    (
        "StridedSlice",
        [ints([0, 1, 3, 1]), ints([1, 3, 4, 2]), ints([1, 1, 2, 1])],
        {"begin_mask": "1,1,0,1", "end_mask": "1,1,1,0"},
        X[:, 1:3, :4:2, 1:],
    ),
    ("Crop", [Y[..., :2]], {"axis": 3, "offset": 1}, X[..., 1:3]),
    ("ReverseSequence", [ints([3])], {}, X[:, [2, 1, 0, 3]]),
    ("Expand", [ints([2, 4, 5, 6])], {}, np.concatenate([X, X])),
    (
        "Pooling",
        [],
        {"kernel_size": 3, "stride": 2, "pad": 1, "holder": "pooling_data"},
        windows(np.pad(X, [(0, 0)] * 3 + [(0, 1)], constant_values=-9), (3, 3), -9)[
            :, :, ::2, ::2
        ].max((4, 5)),
    ),
    (
        "Pooling",
        [],
        {"kernel-y": 3, "kernel-x": 2, "stride-x": 0, "pad-x": 1, "pad-y": 1, "pool-method": "avg"},
        windows(X, (3, 2), 0).mean((4, 5)),
    ),
    (
        "Convolution",
        [],
        {
            "kernel": "3,3",
            "output": 4,
            "group": 4,
            "auto_pad": "same_upper",
            "blobs": {"weights": noise(4, 3, 3), "biases": W4},
        },
        np.einsum("nchwij,cij->nchw", windows(X, (3, 3), 0), noise(4, 3, 3)) + CHANNELS,
    ),
    (
        "Norm",
        [],
        {"alpha": 2, "beta": 0.75, "region": "same", "local_size": 3, "holder": "norm_data"},
        X / (1 + 2 * windows(X * X, (3, 3), 0).mean((4, 5))) ** 0.75,
    ),
]


@pytest.mark.parametrize(
    ("kind", "constants", "data", "expected"), CASES, ids=[c[0] for c in CASES]
)
def test_layer(tmp_path, kind, constants, data, expected):
    ir, expected = Ir(), expected if isinstance(expected, list) else [expected]
    inputs = [ir.input("x", *X.shape), *map(ir.const, constants)]
    ir.add(kind, inputs, *(y.shape for y in expected), **data)
    outputs = step(load(ir.save(tmp_path)), {"x": X}, "reference")
    for ours, y in zip(outputs.values(), expected, strict=True):
        assert_close(ours, y)


def test_range_and_the_old_form_of_crop(tmp_path):
    ir = Ir(2)
    counts = ir.add("Range", [ir.const(ints([n])) for n in (1, 7, 2)], (3,))
    cut = ir.add("Crop", [ir.input("x", *X.shape)], (1, 2, 5, 3), holder="crop-data")
    for axis, offset, dim in ("112", "323"):
        SubElement(ir.layers[-1][0], "crop", axis=axis, offset=offset, dim=dim)
    ir.add("Eltwise", [cut, counts], cut[2], name="y")
    assert_close(step(load(ir.save(tmp_path)), {"x": X})["y"], X[:, 1:3, :, 2:5] + [1, 3, 5])


@pytest.mark.parametrize(("axis", "direction"), [(0, "Forward"), (1, "Backward")])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_sequence_without_initial_states(tmp_path, kind, axis, direction):
    gates, x = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind], noise(5, 2, 4)
    weights, biases = noise(3 * gates, 7), noise(3 * gates)
    h = c = np.zeros((2, 3))
    expected = np.zeros((5, 2, 3))
    for frame in range(5)[:: 1 if direction == "Forward" else -1]:
        sums = np.split((np.hstack([x[frame], h]) @ weights.T + biases).clip(-1, 1), gates, 1)
        if kind == "LSTM":
            c = sigmoid(sums[0]) * c + sigmoid(sums[1]) * np.tanh(sums[2])
            h = sigmoid(sums[3]) * np.tanh(c)
        elif kind == "GRU":
            z, r = sigmoid(sums[0]), sigmoid(sums[1])
            candidate = np.hstack([x[frame], r * h]) @ weights[6:].T + biases[6:]
            h = (1 - z) * np.tanh(candidate.clip(-1, 1)) + z * h
        else:
            h = np.tanh(sums[0])
        expected[frame] = h

    ir, x, expected = Ir(), x.swapaxes(0, axis), expected.swapaxes(0, axis)
    data = {"hidden_size": 3, "clip": 1, "axis": axis, "direction": direction}
    blobs = {"weights": weights, "biases": biases}
    ir.add(f"{kind}Sequence", [ir.input("x", *x.shape)], expected.shape, blobs=blobs, **data)
    (y,) = step(load(ir.save(tmp_path)), {"x": x}).values()
    assert_close(y, expected)


def accumulator(version):
    """`total` = x + what it was before, and `y` = twice what it was before."""
    ir = Ir(version)
    x = ir.input("x", 1, 3)
    if ir.modern:
        old = ir.add("ReadValue", [ir.const(np.zeros((1, 3), "f"))], (1, 3), variable_id="sum")
        ir.add("Assign", [ir.add("Add", [x, old], (1, 3), name="total")], (1, 3), variable_id="sum")
        ir.add("Result", [ir.add("Add", [old, old], (1, 3), name="y")])
    else:
        old = ir.add("memory", [], (1, 3), id="sum", index=1, size=2)
        total = ir.add("Eltwise", [x, old], (1, 3), name="total")
        ir.add("Memory", [total], id="sum", index=0, size=2)
        ir.add("Power", [old], (1, 3), name="y", power=1, scale=2, shift=0)
    return ir


@pytest.mark.parametrize("version", [2, 3, 4, 5, 6, 7, 10, 11])
def test_a_writer_runs_though_no_output_needs_it(tmp_path, version):
    model, x = load(accumulator(version).save(tmp_path)), noise(6, 1, 3)
    assert (model.outputs, model.states) == ({"y": (1, 3)}, {"sum": (1, 3)})
    engine = Engine(model)
    for _ in range(2):
        assert_close(engine.run({"x": x})["y"], 2 * (x.cumsum(0) - x))
        engine.reset()


@pytest.mark.parametrize("start", ["constant", "input"])
def test_version_10_variable_starts_from_its_input(tmp_path, start):
    ir = Ir(10)
    x = ir.input("x", 1, 3)
    first = x if start == "input" else ir.const(noise(1, 3))
    old = ir.add("ReadValue", [first], (1, 3), variable_id="v")
    new = ir.add("Tanh", [ir.add("Add", [x, old], (1, 3))], (1, 3))
    ir.add("Assign", [new], (1, 3), variable_id="v")
    ir.add("Result", [new])
    for layer in ir.layers:  # as OpenVINO insists
        layer.remove(layer.find("blobs"))
    for port in ir.root.iterfind("layers/layer/output/port"):
        port.set("precision", "FP32")
    path = ir.save(tmp_path)
    assert_same_stream(path, load(path), {"x": noise(4, 1, 3)})


def test_version_3_with_lists_and_statistics(tmp_path):
    ir, weights = Ir(3), noise(2, 4, 1, 2)
    data = {"kernel": "1,2", "strides": "2,2", "pads_begin": "0,0", "pads_end": "0,0", "output": 2}
    x = ir.input("x", *X.shape)
    ir.add("Convolution", [x], (1, 2, 3, 3), name="conv", blobs={"weights": weights}, **data)
    entry = "<layer><name>conv</name><min>-1.5, -2</min><max>3, 4e0</max></layer>"
    ir.root.append(fromstring(f"<statistics>{entry}</statistics>"))
    model = load(ir.save(tmp_path))
    expected = np.einsum("nchwj,ocj->nohw", X[:, :, ::2].reshape(1, 4, 3, 3, 2), weights[:, :, 0])
    assert_close(step(model, {"x": X})["conv"], expected)
    assert {name: np.array(ends).tolist() for name, ends in model.ranges.items()} == {
        "conv": [[-1.5, -2], [3, 4]]
    }
    assert {node.layer for node in model.graph.nodes[1:]} == {"x", "conv"}


def test_mean_images(tmp_path):
    ir = Ir(2)
    ir.input("other", 1, 3)
    ir.add("Copy", [ir.input("x", *X.shape)], X.shape, name="y")
    group = SubElement(ir.root, "pre-process", {"mean-precision": "FP16"})
    for image in Y[0].astype("f2"):
        SubElement(SubElement(group, "channel"), "mean", ir.place(image))
    model = load(ir.save(tmp_path), outputs=["y"])
    assert_close(step(model, {"x": X})["y"], X - Y.astype("f2"))
    group.remove(group[-1])
    with pytest.raises(ModelError, match="means for 3 of 'x''s 4 channels"):
        load(ir.save(tmp_path))


def test_ports_without_edges_are_inputs_in_the_order_of_their_ids(tmp_path):
    ir = Ir()
    ir.add("Eltwise", [(0, 0, (1, 3))] * 2, (1, 3), name="less", operation="sub")
    ir.edges.clear()
    ports = ir.layers[0].find("input")
    ports[0].set("id", "9")
    x, y = noise(2, 1, 3)
    assert_close(step(load(ir.save(tmp_path)), {"less.0": x, "less.1": y})["less"], x - y)


def test_outputs_picks_inner_layers_and_skips_what_follows(tmp_path):
    ir = Ir()
    halves = ir.add("Split", [ir.input("x", *X.shape)], (1, 1, 5, 6), (1, 3, 5, 6), name="split")
    ir.add("Mystery", halves, (1, 2))
    path = ir.save(tmp_path)
    outputs = step(load(path, outputs=["split:1", "split", "split.1", "x"]), {"x": X})
    for ours, expected in zip(outputs.values(), [X[:, 1:], X[:, :1], X[:, 1:], X], strict=True):
        assert_close(ours, expected)
    with pytest.raises(ModelError, match=r"names 'spilt'.*'split'"):
        load(path, outputs=["spilt"])


def test_ports_become_states_when_named(tmp_path):
    ir = Ir()
    ir.add("Eltwise", [ir.input("x", 1, 3), ir.input("h", 1, 3)], (1, 3), name="sum")
    model, x = load(ir.save(tmp_path), states={"h": "sum"}), noise(4, 1, 3)
    assert_close(Engine(model).run({"x": x})["sum"], x.cumsum(0))
