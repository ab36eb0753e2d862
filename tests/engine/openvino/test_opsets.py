"""Operations of IR 11, one at a time: written by OpenVINO, and compared with it."""

import numpy as np
import pytest

from support.data import package
from support.ir import assert_same_stream, noise, step
from voxloom.engine import ModelError, load

ov, ops = package("openvino"), package("openvino.opset15")
SHAPE = (2, 4, 5, 6)
F = np.float32


def const(*shape, seed=1):
    return ops.constant(noise(*shape, seed=seed))


def number(x):
    return ops.convert(x, "f32")


def rows(x):
    return ops.reshape(x, [8, 5, 6], False)


def window(**more):
    return {"strides": [2, 1], "pads_begin": [1, 0], "pads_end": [0, 2], "dilations": [1, 2]} | more


def pool(**more):
    return {"strides": [2, 2], "pads_begin": [1, 0], "pads_end": [0, 1]} | more


def masks(text):
    return [[int(bit) for bit in mask] for mask in text.split()]


def sequence(kind, x, direction, lengths=(5,) * 8, **more):
    ways, gates = 1 + (direction == "bidirectional"), {"lstm": 4, "gru": 3, "rnn": 1}[kind]
    states = [const(8, ways, 3, seed=n) for n in range(1 + (kind == "lstm"))]
    biases = const(ways, 3 * (gates + more.get("linear_before_reset", 0)))
    weights = const(ways, 3 * gates, 6), const(ways, 3 * gates, 3), biases
    make = getattr(ops, f"{kind}_sequence")
    return make(rows(x), *states, np.int32(lengths), *weights, 3, direction, **more)


def cell(kind, x, **more):
    gates = {"lstm": 4, "gru": 3, "rnn": 1}[kind]
    states = [const(40, 3, seed=n) for n in range(1 + (kind == "lstm"))]
    biases = const(3 * (gates + more.get("linear_before_reset", 0)))
    weights = const(3 * gates, 6), const(3 * gates, 3), biases
    return getattr(ops, f"{kind}_cell")(
        ops.reshape(x, [40, 6], False), *states, *weights, 3, **more
    )


def iterate(x, backward=False, trips=None):
    """A recurrence along axis 2, as a TensorIterator or, with a count of trips, a Loop."""
    part, state, turn = (
        ops.parameter([2, 4, 1, 6]),
        ops.parameter([2, 4, 1, 6]),
        ops.parameter([], np.int64),
    )
    weights = ops.convert(ops.constant(noise(6, 6).astype("f2")), "f32")
    new = ops.tanh(part + ops.matmul(state, weights, False, True))
    if trips is None:
        node = ops.tensor_iterator()
        node.set_body(ov.Model([new], [part, state]))
    else:
        new = new + number(turn)
        node = ops.loop(ops.constant(trips, np.int64), ops.constant(True))
        node.set_function(ov.Model([new, ops.constant(True)], [part, state, turn]))
        node.set_special_body_ports([2, 1])
    span = (-1, -1, 1, 0, 2) if backward else (0, 1, 1, -1, 2)
    node.set_sliced_input(part, x.output(0), *span)
    node.set_merged_input(state, const(2, 4, 1, 6).output(0), new.output(0))
    node.get_concatenated_slices(new.output(0), *span)
    node.get_iter_value(new.output(0), -1)
    return node


def branch(x):
    node = ops.if_op(ops.greater(ops.reduce_sum(x, [0, 1, 2, 3]), F(0)).output(0))
    inner = ops.parameter(SHAPE), ops.parameter(SHAPE)
    results = ops.result(ops.tanh(inner[0])), ops.result(ops.relu(inner[1]))
    node.set_then_body(ov.Model([results[0]], [inner[0]]))
    node.set_else_body(ov.Model([results[1]], [inner[1]]))
    node.set_input(x.output(0), *inner)
    node.set_output(*results)
    return node


UNARY = "abs atan ceiling cos cosh erf exp floor hsigmoid hswish mish negative relu sigmoid sign"
BINARY = "add subtract multiply divide maximum minimum floor_mod mod squared_difference"
TESTS = "equal not_equal less less_equal greater greater_equal"
REDUCTIONS = "l1 l2 max mean min prod sum"


def each(names, make):
    return lambda x: [make(getattr(ops, name), x) for name in names.split()]


CASES = {
    "unary": each(f"{UNARY} sin sinh softplus softsign swish tanh", lambda op, x: op(x)),
    "binary": each(BINARY, lambda op, x: op(x, const(5, 1))),
    "tests": each(TESTS, lambda op, x: number(op(ops.floor(x), F(0)))),
    "logic": each(
        "logical_and logical_or logical_xor",
        lambda op, x: number(op(ops.less(x, F(1)), ops.logical_not(ops.less(x, F(0))))),
    ),
    "reductions": each(
        " ".join(f"reduce_{name}" for name in REDUCTIONS.split()), lambda op, x: op(x, [1, -1])
    ),
    "positive": lambda x: [op(ops.exp(x)) for op in (ops.log, ops.sqrt)],
    "power": lambda x: ops.power(ops.abs(x), const(6)),
    "parameters": lambda x: [
        *(ops.elu(x, 0.7), ops.selu(x, F([1.2]), F([0.8])), ops.swish(x, F(2))),
        *(ops.hard_sigmoid(x, F(0.3), F(0.4)), ops.clamp(x, -0.5, 0.25)),
        *(ops.gelu(x, "tanh"), ops.gelu(x, "erf")),
    ],
    "round": lambda x: [
        ops.round(ops.floor(x * F([4])) / F([2]), mode)
        for mode in ("half_to_even", "half_away_from_zero")
    ],
    "prelu": lambda x: [ops.prelu(x, const(*shape)) for shape in ([4], [6], [1], [4, 1, 6])],
    "select": lambda x: ops.select(ops.less(x, F(0)), const(6), x),
    "quantize": lambda x: ops.fake_quantize(x, F(-1), F(1.5), const(1, 4, 1, 1), F(3), 7),
    "integer weights": lambda x: x * number(ops.constant(np.arange(-3, 3, dtype="i1"))),
    "bf16 weights": lambda x: x * number(ops.constant(F([0.5, -2, 3, 4, 5, 6]), ov.Type.bf16)),
    "shapes": lambda x: ops.reshape(
        x, ops.shape_of(x) / np.int64([2, 2, 1, 1]) * np.int64([1, 4, 1, 1]), False
    ),
    "reshapes": lambda x: ops.squeeze(ops.unsqueeze(ops.reshape(x, [0, -1], True), [0, 2]), [2]),
    "transpose": lambda x: [ops.transpose(x, order) for order in ([0, 3, 1, 2], np.int64([]))],
    "splits": lambda x: [
        *ops.split(x, -1, 3).outputs(),
        *ops.variadic_split(x, 2, [1, -1, 2]).outputs(),
    ],
    "slices": lambda x: [
        ops.slice(x, [1, -1], [9, 0], [2, -2], [2, 3]),
        ops.strided_slice(x, [1, 0, -2], [2, 3, 1], [1, 2, -1], [0, 1, 0], [0, 0, 1]),
        ops.strided_slice(x, [0, 0, 1], [0, 0, 4], [1, 1, 2], *masks("000 000 100 000 010")),
        ops.strided_slice(x, [-1, 0, 2], [0, 2, 3], [1] * 3, *masks("000 000 000 101")),
    ],
    "tile": lambda x: [ops.tile(x, repeats) for repeats in ([2, 1], [2, 1, 1, 2, 1])],
    "broadcast": lambda x: [
        ops.broadcast(x, [3, *SHAPE]),
        ops.broadcast(x, [2, 1, 1, 1, 1], broadcast_spec="BIDIRECTIONAL"),
        ops.broadcast(x, [2, 4, 3, 5, 6], [0, 1, 3, 4], "EXPLICIT"),
    ],
    "pad": lambda x: [
        ops.pad(x, [0, 0, 2, -1], [0, 1, 1, 2], "constant", F(3)),
        *(ops.pad(x, [0, 0, 2, 0], [0, 1, 1, 2], m) for m in ("edge", "reflect", "symmetric")),
    ],
    "gather": lambda x: [
        ops.gather(x, [[1, -1], [0, 2]], 2),
        ops.gather_nd(x, np.int64([[1, 2], [0, 3]])),
        ops.gather_elements(x, np.ones((2, 4, 2, 6), "i8"), 2),
    ],
    "scatter": lambda x: [
        ops.scatter_nd_update(x, np.int64([[1, 2]]), const(1, 5, 6), "sum"),
        ops.scatter_elements_update(x, np.ones((1, 1, 1, 6), "i8"), const(1, 1, 1, 6), 2),
    ],
    "blocks": lambda x: [
        ops.shuffle_channels(x, 3, 2),
        *(
            ops.depth_to_space(ops.tile(x, [2, 1, 1]), m, 2)
            for m in ("blocks_first", "depth_first")
        ),
        ops.space_to_depth(ops.tile(x, [2, 1]), "blocks_first", 2),
    ],
    "reverse": lambda x: ops.reverse_sequence(x, np.int32([3, 5]), 0, 2),
    "range": lambda x: x + ops.range(1, 13, 2, "f32"),
    "cum_sum": lambda x: ops.cum_sum(x, 2, True, True),
    "softmax": lambda x: [ops.softmax(x, -2), ops.log_softmax(x, 1)],
    "norms": lambda x: [
        *(ops.mvn(x, [1, 3], True, 0.1, mode) for mode in ("inside_sqrt", "outside_sqrt")),
        ops.mvn(x, [3], False, 0.1, "inside_sqrt"),
        *(ops.normalize_l2(x, [1], 2.0, mode) for mode in ("add", "max")),
        ops.grn(x, 0.5),
        ops.group_normalization(x, const(4), const(4, seed=2), 2, 0.1),
        ops.batch_norm_inference(x, const(4), const(4, seed=2), const(4), F([1, 2, 3, 4]), 0.1),
    ],
    "lrn": lambda x: [ops.lrn(x, axes, 0.5, 0.75, 2.0, 3) for axes in ([1], [2, 3])],
    "matmul": lambda x: [
        *(ops.matmul(x, const(3, 6), False, True), ops.matmul(x, x, True, False)),
        *(ops.matmul(const(3, 5), x, False, False), ops.matmul(x, const(6), False, True)),
    ],
    "convolution": lambda x: [
        *(
            ops.convolution(x, const(3, 4, 2, 2), **window(auto_pad=mode))
            for mode in ("explicit", "same_upper", "same_lower", "valid")
        ),
        ops.group_convolution(x, const(2, 3, 2, 2, 2), **window()),
    ],
    "transposed convolution": lambda x: [
        ops.convolution_backprop_data(x, const(4, 3, 3, 2), **window(output_padding=[1, 0])),
        ops.group_convolution_backprop_data(x, const(2, 2, 3, 3, 2), **window()),
        ops.convolution_backprop_data(x, const(4, 3, 3, 2), [2, 1], auto_pad="same_upper"),
        *(
            ops.convolution_backprop_data(x, const(4, 3, 3, 2), [2, 1], [10, 6], auto_pad=mode)
            for mode in ("same_upper", "same_lower")
        ),
    ],
    "max pool": lambda x: [
        ops.max_pool(x, dilations=[1, 1], kernel_shape=[3, 2], **pool(**more)).output(0)
        for more in ({}, {"rounding_type": "ceil_torch"}, {"auto_pad": "same_lower"})
    ],
    "average pool": lambda x: [
        ops.avg_pool(x, kernel_shape=[3, 3], exclude_pad=exclude, **pool(**more))
        for exclude in (False, True)
        for more in (
            {},
            {"rounding_type": "ceil"},
            {"rounding_type": "ceil_torch"},
            {"auto_pad": "same_upper"},
        )
    ],
    "lstm cell": lambda x: cell("lstm", x),
    "clipped lstm cell": lambda x: cell("lstm", x, clip=0.7),
    "gru cell": lambda x: [cell("gru", x), cell("gru", x, linear_before_reset=True)],
    "rnn cell": lambda x: cell(
        "rnn", x, activations=["relu"], activations_alpha=[], activations_beta=[]
    ),
    "lstm": lambda x: sequence("lstm", x, "bidirectional"),
    "gru": lambda x: sequence("gru", x, "reverse", linear_before_reset=True),
    "rnn with lengths": lambda x: sequence("rnn", x, "forward", [5, 1, 3, 2] * 2),
    "iterator": iterate,
    "backward iterator": lambda x: iterate(x, backward=True),
    "loop": lambda x: iterate(x, trips=5),
    "if": branch,
}


def write(folder, case):
    x = ops.parameter(SHAPE, name="x")
    made = case(x)
    outputs = made if isinstance(made, list) else made.outputs()
    model = ov.Model([ops.result(y) for y in outputs], [x])
    ov.save_model(model, folder / "model.xml", compress_to_fp16=False)
    return folder / "model.xml"


@pytest.mark.parametrize("name", CASES)
def test_same_as_openvino(tmp_path, name):
    path, x = write(tmp_path, CASES[name]), noise(*SHAPE)
    assert_same_stream(path, load(path), {"x": np.stack([x, -x])})


def test_a_new_axis_between_dropped_ones(tmp_path):
    """Against NumPy, since OpenVINO 2026.5 gives stray values here."""
    bounds = [-1, 0, 2, 0], [0, 0, 3, 2], [1] * 4
    path = write(tmp_path, lambda x: ops.strided_slice(x, *bounds, *masks("0000 0000 0100 1010")))
    (y,) = step(load(path), {"x": noise(*SHAPE)}).values()
    np.testing.assert_array_equal(y, noise(*SHAPE)[-1, None, 2, :2], strict=True)


def test_the_rounds_of_a_loop_share_widened_weights(tmp_path):
    nodes = load(write(tmp_path, iterate)).graph.nodes
    places = [node.weights.ctypes.data for node in nodes if hasattr(node, "weights")]
    assert (len(places), len(set(places))) == (4, 1)  # the first round's product is a constant


def test_unknown_types_are_listed_at_once(tmp_path):
    path = write(tmp_path, lambda x: ops.acos(ops.asin(x, name="inner"), name="outer"))
    with pytest.raises(ModelError, match=r"types: Acos \(layer 'outer'\), Asin \(layer 'inner'\)"):
        load(path)
