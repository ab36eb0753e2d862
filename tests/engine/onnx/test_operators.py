"""Each operator, over its attributes, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

from support.onnx_models import END, Net, assert_close, assert_same_step, save, session
from voxloom.engine import Engine, load
from voxloom.engine.graph import limits

FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def positive(n, x):
    return n.Add(n.Abs(x), 0.5)


def whole(n, x):
    return n.Cast(n.Mul(x, 4.0), to=INT)


def truths(n, x):
    return n.Less(x, 0.5), n.Greater(x, -0.3)


def functions(n, x):
    names = "Abs Atan Ceil Cos Cosh Erf Exp Floor HardSwish Identity Mish Neg Relu Round Sigmoid "
    names += "Sign Sin Sinh Softplus Softsign Tanh Celu Elu HardSigmoid LeakyRelu Selu Dropout"
    for name in [*names.split(), "ThresholdedRelu"]:
        yield getattr(n, name)(x)
    for name in "Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "ThresholdedRelu":
        yield getattr(n, name)(x, alpha=0.7)
    for name in "Log", "Reciprocal", "Sqrt":
        yield getattr(n, name)(positive(n, x))
    yield from (n.Tan(n.Tanh(x)), n.Softplus(n.Mul(x, 100.0)), n.PRelu(x, n.normal(3, 1, 1)))
    yield from (n.Clip(x, -0.5, 0.2), n.Clip(x, "", 0.2), n.Clip(x, 0.1), n.Clip(x, 1.0, -1.0))


def arithmetic(n, x):
    for name in "Add", "Sub", "Mul", "Div", "Min", "Max":
        yield getattr(n, name)(x, n.normal(4, 1))
        yield getattr(n, name)(n.normal(5), positive(n, x))
    for name in "Sum", "Mean", "Min", "Max":
        yield getattr(n, name)(x, n.normal(5), n.Neg(x))
    for exponent in 0.0, 1.0, 2.0, 3.0, 6.0, -1.0, -2.0, [1.0, 2.0, 3.0, 0.0, -1.0]:
        yield n.Pow(x, exponent)
    for exponent in 0.5, -0.5, 1.5, 0.3, x:
        yield n.Pow(positive(n, x), exponent)
    yield from (n.Pow(n.Relu(x), 0.3), n.Pow(2.0, x), n.Mod(x, 0.75, fmod=1))


def integers_and_truths(n, x):
    k, (p, q) = whole(n, x), truths(n, x)
    yield from (k, n.Div(k, 3), n.Div(k, -2), n.Mod(k, 3), n.Mod(k, -3), n.Mod(k, 3, fmod=1))
    yield from (n.Div(n.Transpose(n.Add(k, 1)), 2), n.Div(n.Cast(k, to=FLOAT), 3.0))
    yield from (n.And(p, q), n.Or(p, q), n.Xor(p, q), n.Not(p), n.Cast(k, to=BOOL), n.IsNaN(x))
    yield from (n.Equal(k, 1), n.LessOrEqual(k, 1), n.GreaterOrEqual(k, 1), n.Where(p, x, 3.0))
    yield from (n.CastLike(x, k), n.Div(n.Where(p, k, 7), 2), n.Clip(k, -1, 2))
    yield n.Gather(n.normal(40, 3), k)
    yield n.Gather(x, n.Mod(n.Gather(k, 0, axis=1), 4), axis=2)
    yield n.OneHot(n.Clip(k, -5, 5), 6, [0.5, 2.0], axis=1)


def shape_arithmetic(n, x):
    shape = n.Shape(x)
    yield from (n.Div(n.Neg(shape), 2), n.Mod(n.Neg(shape), 3), n.Size(x), n.Shape(x, start=-2))
    yield from (n.Range(10, n.Gather(shape, 1), -3), n.Range(0.5, 2.0, 0.4), n.ReduceProd(shape))
    yield n.Sub(n.Add(shape, 2**40 + 1), 2**40)
    yield n.Expand(x, n.Where(n.Equal([2, -1, -1, -1, -1], -1), 1, 2))
    yield n.Add(x, n.ConstantOfShape(shape, value=helper.make_tensor("", FLOAT, [1], [1.5])))
    yield n.Mul(x, n.Constant(value_float=2.5))
    yield n.Reshape(x, n.Constant(value_ints=[-1, 5]))


def movement(n, x):
    yield from (n.Reshape(x, [0, -1, 2]), n.Transpose(x), n.Transpose(x, perm=[1, 3, 0, 2]))
    yield from (n.Flatten(x, axis=axis) for axis in (0, 1, -1, 4))
    yield from (n.Squeeze(n.Unsqueeze(x, [-1, 0, 2]), [2]), n.Squeeze(n.Unsqueeze(x, [1])))
    yield from (n.Tile(x, [1, 2, 1, 3]), n.Concat(x, n.normal(2, 3, 1, 5), x, axis=-2))
    yield from n.Split(x, [1, 4], axis=3, outputs=2)
    yield from n.Split(x, axis=-1, num_outputs=3, outputs=3)
    for bounds in (1, END, 2), (-1, -END, -1), (-100, 100, 1), (3, 0, -2), (-100, -END, -1):
        yield n.Slice(x, *([bound] for bound in bounds[:2]), [-1], [bounds[2]])
    yield n.Slice(x, [0, 1], [1, -1])
    for mode in "constant", "edge", "reflect":
        yield n.Pad(x, [0, 0, 2, 1, 0, 1, 0, 3], mode=mode)
    yield from (n.Pad(x, [1, -1, -2, 2], 1.5, [1, -1]), n.Trilu(x, 1), n.Trilu(x, upper=0))
    yield from (n.Gather(x, [[0, -1], [2, 2]], axis=2), n.Gather(x, 1))
    yield n.GatherElements(x, n.random.integers(-4, 4, (2, 2, 6, 5)), axis=2)
    yield from (n.GatherND(x, [[1, 2], [0, -1]]), n.GatherND(x, [[1], [2]], batch_dims=1))
    square = n.Reshape(x, [1, 20, 2, 3])
    yield from (n.DepthToSpace(square, blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield n.SpaceToDepth(n.Reshape(x, [1, 5, 4, 6]), blocksize=2)


def resizing(n, x):
    yield n.ReverseSequence(x, [3, 2], batch_axis=0, time_axis=1)
    places = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
    for mode, place in itertools.product(["nearest", "linear"], places):
        settings = {"mode": mode, "coordinate_transformation_mode": place}
        yield n.Resize(x, "", [1.0, 1.0, 2.0, 1.5], **settings)
        yield n.Resize(x, "", "", [2, 3, 1, 8], **settings)
    for rounding in "floor", "ceil", "round_prefer_ceil":
        yield n.Resize(x, "", [0.5], axes=[2], nearest_mode=rounding)


def scatter(n, x):
    yield n.ScatterND(x, [[1, 2], [0, -1]], n.normal(2, 4, 5))
    yield n.ScatterND(n.normal(3, 3, 4, 5), [[2], [0]], x)
    yield n.ScatterElements(
        n.normal(2, 3, 4, 7), np.broadcast_to([6, 0, -2, 1, 3], (2, 3, 4, 5)), x, axis=3
    )
    for how in "add", "mul", "min", "max":
        yield n.ScatterND(x, [[1, 2], [0, 0], [1, 2]], n.normal(3, 4, 5), reduction=how)


def reductions(n, x):
    for name in "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare":
        reduce = getattr(n, f"Reduce{name}")
        yield from (reduce(positive(n, x), [-1, 1], keepdims=0), reduce(positive(n, x), [2]))
    yield from (n.ReduceMean(x), n.ReduceSum(x, noop_with_empty_axes=1))
    yield from (n.GlobalAveragePool(x), n.GlobalMaxPool(x), n.ReduceMean(whole(n, x), [3]))
    for axis, last in itertools.product((0, -1), (0, 1)):
        yield n.ArgMax(n.Round(x), axis=axis, select_last_index=last, keepdims=last)
        yield n.ArgMin(n.Round(x), axis=axis, select_last_index=last)
        yield n.CumSum(x, axis, reverse=last, exclusive=-axis)


def norms(n, x):
    yield from (n.Softmax(n.Mul(x, 100.0)), n.Softmax(x, axis=1), n.LogSoftmax(x, axis=2))
    yield from (n.LpNormalization(x), n.LpNormalization(n.Relu(x), p=1, axis=0))
    yield n.LayerNormalization(x, n.normal(5))
    yield n.LayerNormalization(x, n.normal(4, 5), n.normal(4, 5), axis=2, epsilon=0.1)
    yield n.InstanceNormalization(x, n.normal(3), n.normal(3))
    yield n.BatchNormalization(x, *n.normal(3, 3), abs(n.normal(3)), epsilon=0.01)


def products(n, x):
    for shape in (5,), (5, 6), (3, 5, 2), (2, 1, 5, 2), (2, 1, 1, 5, 2):
        yield n.MatMul(x, n.normal(*shape))
    yield from (n.MatMul(n.normal(*shape), x) for shape in [(4,), (6, 4), (3, 2, 4)])
    yield n.MatMul(x, n.Transpose(x, perm=[0, 1, 3, 2]))
    flat = n.Reshape(x, [10, 12])
    yield from (n.Gemm(flat, n.normal(12, 3)), n.Gemm(flat, flat, n.normal(10, 1), transB=1))
    yield n.Gemm(flat, n.normal(3, 10), n.normal(3), transA=1, transB=1, alpha=0.5, beta=2.0)
    yield n.Gemm(flat, n.normal(12, 3), n.normal(3), beta=0.5)
    yield n.Einsum(x, n.normal(3, 5, 2), equation="btgi,tio->bgot")
    yield n.Einsum(x, x, n.normal(4), equation="...ik, ...jk, j -> ...i")
    yield from (n.Einsum(x, equation="dcba"), n.Einsum(x, equation="abcd->ca"))


def attribute_forms(n, x):
    yield from (n.Squeeze(n.Unsqueeze(x, axes=[0, -1]), axes=[0]), n.ReduceSum(x, axes=[1]))
    yield from (n.Softmax(x), n.LogSoftmax(x, axis=2), n.ReduceMax(x, axes=[0, -1], keepdims=0))
    yield from n.Split(x, split=[2, 1], axis=1, outputs=2)
    yield from n.Split(x, axis=2, outputs=2)


def newer_operators(n, x):
    yield from (n.Gelu(x), n.Gelu(x, approximate="tanh"), n.RMSNormalization(x, n.normal(5)))
    yield n.Pad(x, [0, 0, 0, 2, 0, 0, 1, 1], mode="wrap")
    yield n.GroupNormalization(n.Reshape(x, [2, 6, 10]), n.normal(6), n.normal(6), num_groups=2)
    yield n.DFT(n.Unsqueeze(x, [-1]), 8)


def fourier(n, x):
    real, pairs = n.Reshape(x, [2, 60, 1]), n.Reshape(x, [3, 4, 5, 2])
    yield from (n.DFT(real), n.DFT(real, onesided=1), n.DFT(real, 32, onesided=1), n.DFT(real, 64))
    yield from (n.DFT(pairs, axis=2), n.DFT(pairs, inverse=1), n.DFT(pairs, axis=2, inverse=1))
    yield n.DFT(pairs, axis=2, inverse=1, onesided=1)
    for window in n.HannWindow(16), n.HammingWindow(16, periodic=0), n.BlackmanWindow(16):
        yield n.STFT(real, 5, window)
    yield n.STFT(real, 7, "", 12, onesided=0)


GROUPS = [functions, arithmetic, integers_and_truths, shape_arithmetic, movement, scatter]
GROUPS += [reductions, norms, products, fourier, resizing]


@pytest.mark.parametrize(
    ("group", "opset"),
    [*((group, 18) for group in GROUPS), (attribute_forms, 11), (newer_operators, 23)],
)
def test_operators(tmp_path, group, opset):
    net = Net(opset)
    assert_same_step(net.save(tmp_path, list(group(net, net.input("x", (2, 3, 4, 5))))))


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_sliding_windows(tmp_path, kind, rank):
    net = Net(19, seed=rank)
    x, random, outputs = net.input("x", (2, 4, *(9, 7, 6)[:rank])), net.random, []
    for _ in range(24 // rank):
        kernel, strides = random.integers(1, 4, (2, rank))
        mode = random.choice(["NOTSET"] * 4 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
        settings = {"auto_pad": mode, "strides": strides, "kernel_shape": kernel}
        if mode == "NOTSET":
            settings["pads"] = random.integers(0, [*kernel, *kernel])
            settings["dilations"] = random.integers(1, 3, rank)
        elif "SAME" in mode:
            settings["strides"] = strides = np.minimum(strides, kernel)
        groups, weights = random.choice([1, 2, 4]), []
        if kind == "Conv":
            weights, settings["group"] = (
                [net.normal(8, 4 // groups, *kernel), net.normal(8)],
                groups,
            )
        elif kind == "ConvTranspose":
            weights, settings["group"] = [net.normal(4, 2, *kernel), net.normal(2 * groups)], groups
            settings["output_padding"] = random.integers(0, strides)
        elif mode == "NOTSET":
            settings["ceil_mode"] = random.integers(2)
        if kind == "AveragePool":
            settings["count_include_pad"] = random.integers(2)
        outputs.append(
            getattr(net, kind)(x, *weights, **{k: v.tolist() for k, v in settings.items()})
        )
    assert_same_step(net.save(tmp_path, outputs))


def test_transposed_convolution_with_an_output_shape(tmp_path):
    net = Net()
    x, weights = net.input("x", (1, 2, 5)), net.normal(2, 3, 3)
    outputs = [net.ConvTranspose(x, weights, strides=[2], output_shape=[n]) for n in range(9, 13)]
    assert_same_step(net.save(tmp_path, outputs))


VARIANTS = {
    "RNN": [
        {"activations": ["Relu"]},
        {"activations": ["Affine"], "activation_alpha": [0.5], "activation_beta": [0.1]},
    ],
    "GRU": [
        {"linear_before_reset": 1},
        {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]},
    ],
    "LSTM": [
        {"input_forget": 1},
        {
            "activations": ["HardSigmoid", "ScaledTanh", "Softsign"],
            "activation_alpha": [0.3, 1.5],
            "activation_beta": [0.4, 0.7],
        },
    ],
}


@pytest.mark.parametrize("kind", VARIANTS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrences(tmp_path, kind, direction):
    net, ways, count = Net(), 1 + (direction == "bidirectional"), 2 + (kind == "LSTM")
    x, outputs = net.input("x", (4, 2, 3)), []
    for variant in {}, {"clip": 0.4}, *VARIANTS[kind]:
        settings = {
            key: value * ways if isinstance(value, list) else value
            for key, value in variant.items()
        }
        inputs = [*net.recurrent_weights(kind, 3, 5, ways)]
        if variant:
            inputs += [np.array([2, 4], np.int32), *net.normal(count - 1, ways, 2, 5)]
            inputs += [net.normal(ways, 15)] * (kind == "LSTM")
        node = getattr(net, kind)
        outputs += node(
            x,
            *inputs[: None if variant else 2],
            hidden_size=5,
            direction=direction,
            outputs=count,
            **settings,
        )
    assert_same_step(net.save(tmp_path, outputs))


def test_batch_first_recurrence(tmp_path):
    """ONNX Runtime lacks this layout, so it runs the other one between transposes."""
    results, x = [], Net().normal(2, 4, 3)
    for layout in 0, 1:
        net = Net()
        weights, state = net.recurrent_weights("GRU", 3, 5, 2), net.normal(2, 2, 5)
        order = (0, 1, 2) if layout else (1, 0, 2)
        given = net.Transpose(net.input("x", x.shape), perm=order)
        settings = {"hidden_size": 5, "direction": "bidirectional", "layout": layout, "outputs": 2}
        path = net.save(tmp_path, net.GRU(given, *weights, "", state.transpose(order), **settings))
        if layout:
            results += Engine(load(path)).step({"x": x[None]}).values()
        else:
            results += session(path).run(None, {"x": x})
    assert_close(results[2][0], results[0].transpose(2, 0, 1, 3))
    assert_close(results[3][0], results[1].transpose(1, 0, 2))


@pytest.mark.parametrize("backward", [0, 1])
def test_scan(tmp_path, backward):
    net, body = Net(), Net()
    x = net.input("x", (3, 5))
    mixed = body.MatMul(body.input("state", [3]), net.constant(net.normal(3, 3)))
    state = body.Tanh(body.Add(mixed, body.input("frame", [3])))
    outputs = net.Scan(
        net.normal(3),
        x,
        body=body.graph([state, body.Neg(state)]),
        num_scan_inputs=1,
        scan_input_axes=[1],
        scan_input_directions=[backward],
        scan_output_axes=[-backward],
        scan_output_directions=[1 - backward],
        outputs=2,
    )
    assert_same_step(net.save(tmp_path, outputs))


@pytest.mark.parametrize("count", [4, 100])
def test_loop(tmp_path, count):
    net, body = Net(), Net()
    x, turn = net.input("x", (6, 3)), body.input("turn", [], INT)
    body.input("going", [], BOOL)
    state = body.Tanh(body.Add(body.input("state", [3]), body.Gather(x, turn)))
    graph = body.graph([body.Less(turn, 5), state, body.Neg(state)])
    assert_same_step(
        net.save(tmp_path, net.Loop(count, True, net.normal(3), body=graph, outputs=2))
    )


def test_branch_on_data(tmp_path):
    net, outputs = Net(), []
    x = net.input("x", (3,))
    for test in net.Less, net.Greater:
        yes, no = Net(), Net()
        branches = {"then_branch": yes.graph(yes.Exp(x)), "else_branch": no.graph(no.Neg(x))}
        outputs.append(net.If(test(net.ReduceSum(x), 0.0), **branches))
    assert_same_step(net.save(tmp_path, outputs))


def test_local_function_with_an_attribute(tmp_path):
    net, inner = Net(), helper.make_node("LeakyRelu", ["a"], ["b"])
    inner.attribute.add(name="alpha", ref_attr_name="slope", type=1)
    x = net.input("x", (8,))
    model = net.model([net.Leak(x, domain="own", slope=slope) for slope in (0.3, 2.0)])
    function = helper.make_function(
        "own", "Leak", ["a"], ["b"], [inner], model.opset_import, ["slope"]
    )
    model.functions.append(function)
    model.opset_import.add(domain="own", version=1)
    assert_same_step(save(tmp_path, model))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_weights_of_other_widths(tmp_path, dtype):
    net = Net()
    weights = net.Cast(net.normal(4, 3).astype(dtype), to=FLOAT)
    assert_same_step(net.save(tmp_path, net.MatMul(net.input("x", (2, 4)), weights)))


def test_an_index_out_of_range_fails_its_stream(tmp_path):
    net = Net()
    table = net.normal(4, 2)
    engine = Engine(load(net.save(tmp_path, net.Gather(table, net.input("x", [1], INT)))), slots=2)
    (rows,) = engine.step({"x": [[3.0], [4.0]]}).values()
    assert engine.failed == {1}
    assert_close(rows[0, 0], table[3])


def test_rows_are_picked_from_a_table_that_is_larger_than_any_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("voxloom.engine.operators.movement._LARGEST_TABLE", 500)
    monkeypatch.setattr(limits.check_size, "__defaults__", (1000,))
    table = (net := Net()).normal(30, 40)
    path = net.save(tmp_path, net.Gather(table, net.input("x", [2], INT)))
    engine = Engine(load(path), slots=2)
    (picked,) = engine.step({"x": np.float32([[3, -1], [3, 30]])}).values()
    assert np.array_equal(picked[0], table[[3, -1]])
    assert engine.failed == {1}
