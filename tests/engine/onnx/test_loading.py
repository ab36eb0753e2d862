"""The options of `load`, and what it says of files that it cannot take."""

import contextlib
import os
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from support.data import ROOT
from support.onnx_models import Net, assert_close, assert_same_step, save
from voxloom.engine import Engine, ModelError, load
from voxloom.engine.formats.onnx.rewriter import EXPANSIONS, MS
from voxloom.engine.formats.states import pair_states
from voxloom.engine.operators.call import LOWERINGS


def cell(shape=("batch", 3)):
    net = Net()
    x, h = net.input("x", shape), net.input("h", ("batch", 3))
    mixed = net.MatMul(net.Add(x, h, outputs=["sum"]), net.normal(3, 3), name="mix")
    net.Tanh(mixed, outputs=["h_out"])
    return net.model([net.Sigmoid(mixed, outputs=["y"]), "h_out"])


def refusal(path, **options):
    with pytest.raises(ModelError) as caught:
        load(path, **options)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value)


def test_states_are_inferred_given_or_turned_off(tmp_path):
    path = save(tmp_path, cell())
    assert repr(load(path)) == (
        "Model(inputs={'x': (1, 3)}, outputs={'y': (1, 3)}, states={'h': (1, 3)})"
    )
    assert list(load(path, states={"h": "y"}).outputs) == ["h_out"]
    assert list(load(path, states={}).inputs) == ["x", "h"]
    assert not load(path, constants={"h": 0}).states
    assert load(path, shapes={"x": (2, 3)}).states == {"h": (2, 3)}


def test_an_inner_tensor_as_output_keeps_the_state(tmp_path):
    model = load(save(tmp_path, cell()), outputs=["sum"])
    rows = Engine(model).run({"x": np.ones((2, 3), "f")})["sum"]
    assert_close(rows[0], np.ones((1, 3)))
    assert np.abs(rows[1] - 1).max() > 0.1


A, B, C = (1, 8), (1, 4), (1, 2)


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ({"x": A}, {"x_out": A}, {}),
        ({"x": A, "h0": B, "c0": B}, {"y": A, "cn": B, "hn": B}, {"h0": "hn", "c0": "cn"}),
        ({"h_in": B, "x": B}, {"newH": B, "y": B}, {"h_in": "newH"}),
        ({"x": A, "h": B}, {"h_out": B}, {"h": "h_out"}),
        ({"x": A, "a": B, "b": C}, {"7": A, "8": C, "9": B}, {"a": "9", "b": "8"}),
        ({"x": A, "a": B}, {"8": B, "9": C}, {"a": "8"}),
        ({"x": A, "in_1": B, "in_2": B}, {"y": C, "out_1": B, "out_2": B}, None),
        ({"x": A, "speaker": B}, {"y": B}, {}),
        ({"near": A, "far": A}, {"clean": A, "level": C}, {}),
        ({"near": A, "far": A}, {"clean": A, "echo": A}, None),
        ({"conv_in": B, "audio": A}, {"conv_out": B, "y": C}, None),
    ],
)
def test_pairing(inputs, outputs, expected):
    feeds = {(i, o) for i in inputs for o in outputs}
    if expected is None:
        with pytest.raises(ModelError, match=r'pass states=\{".*, or states=\{\} if'):
            pair_states(inputs, outputs, feeds)
    else:
        assert pair_states(inputs, outputs, feeds) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shapes": {"z": (1, 3)}}, "shapes names 'z', which is no input; the model has 'x', 'h'"),
        ({"shapes": {"x": (1, 4)}}, "the shape (1, 4), but the file says (batch, 3)"),
        ({"shapes": {"x": (0, 3)}}, "positive whole numbers"),
        ({"shapes": {"x": (10**9, 3)}}, "input 'x': shape (1000000000, 3) is too large"),
        ({"shapes": (1, 3)}, "shapes must map"),
        ({"constants": {"h": "zero"}}, "must be a number"),
        ({"constants": {"h": [1, 2]}}, "the file says (batch, 3)"),
        ({"constants": {"h": 0, "x": 0}}, "no input that changes"),
        ({"constants": {"h": 0}, "states": {"h": "y"}}, "in both constants and states"),
        ({"states": {"h": "h_new"}}, "states names 'h_new'"),
        ({"outputs": ["sun"]}, "'sum'"),
        ({"outputs": []}, "one or more names"),
        ({"time": {"x": 2}}, "time names axis 2 of 'x'"),
        ({"time": {"x": 0}, "states": {"h": "h_out"}}, "a state goes into a recurrence"),
    ],
)
def test_wrong_options(tmp_path, options, cause):
    assert cause in refusal(save(tmp_path, cell()), **options)


def test_open_axes_are_asked_for(tmp_path):
    message = refusal(save(tmp_path, cell(("frames", 3))))
    assert 'shapes={"x": (frames, 3)}' in message
    assert 'time={"x": 0}' in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"RIFF\0\0\0\0WAVE", "not a model in a known format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04", "export it to ONNX"),
    ],
)
def test_other_files(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "model.onnx")


def test_paths_that_are_no_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "No such file" in refusal(tmp_path / "missing.onnx")
    assert "folder" in refusal(tmp_path)
    assert "not a regular file" in refusal(tmp_path / "pipe")


def test_every_truncation(tmp_path):
    content, path = cell().SerializeToString(), tmp_path / "cut.bin"
    for size in range(1, len(content)):
        path.write_bytes(content[:size])
        assert "truncated" in refusal(path)


def test_nodes_out_of_order(tmp_path):
    model = cell()
    model.graph.node.reverse()
    assert_same_step(save(tmp_path, model), states={})


def test_a_long_chain_needs_no_recursion(tmp_path):
    net = Net()
    x = net.input("x", [1])
    for _ in range(3000):
        x = net.Identity(x)
    net.nodes.reverse()
    assert load(net.save(tmp_path, x)).outputs == {x: (1,)}


def test_a_cycle(tmp_path):
    model = cell()
    model.graph.node[0].input[1] = "h_out"
    assert "cycle" in refusal(save(tmp_path, model))


def test_a_missing_tensor_and_a_misfit_name_the_node(tmp_path):
    model = cell()
    model.graph.node[1].input[1] = "lost"
    assert "'mix' (MatMul): nothing in the model makes the tensor 'lost'" in refusal(
        save(tmp_path, model)
    )
    model.graph.node[1].input[1] = "x"
    assert "'mix' (MatMul): cannot multiply" in refusal(save(tmp_path, model))


def test_all_unsupported_operators_are_listed(tmp_path):
    net = Net()
    x = net.Det(net.NonZero(net.input("x", ["open"]), name="first"))
    message = refusal(net.save(tmp_path, net.Own(x, domain="lab")))
    assert all(part in message for part in ["Det", "NonZero (node 'first')", "lab.Own"])


def test_only_the_branch_that_is_taken_has_to_be_supported(tmp_path):
    net, yes, no = Net(), Net(), Net()
    x, mode = net.input("x", [2]), net.input("mode", [], TensorProto.INT64)
    branches = {"then_branch": yes.graph(yes.Neg(x)), "else_branch": no.graph(no.Det(x))}
    path = net.save(tmp_path, net.If(net.Equal(mode, 1), **branches))
    assert load(path, constants={"mode": 1}).inputs == {"x": (2,)}
    assert "unsupported operator: Det" in refusal(path, constants={"mode": 0})
    assert "does not fit the input's type" in refusal(path, constants={"mode": 0.5})


def endless(n, x):
    body = Net()
    ports = [body.input(name, []) for name in ("turn", "going", "carried")]
    return n.Loop("", True, x, body=body.graph(ports[1:]))


@pytest.mark.parametrize(
    "layer",
    [
        lambda n, x: n.ConstantOfShape([10**6, 10**6]),
        lambda n, x: n.Expand(x, [10**12, 1, 1]),
        lambda n, x: n.Tile(x, [10**5, 10**5, 1]),
        lambda n, x: n.Range(0, 10**15, 1),
        lambda n, x: n.Pad(x, [0, 0, 0, 0, 0, 10**12]),
        lambda n, x: n.ConvTranspose(x, n.normal(1, 1, 1), strides=[10**12]),
        lambda n, x: n.MaxPool(x, kernel_shape=[10**6], pads=[10**6, 10**6]),
        lambda n, x: n.Add(n.ConstantOfShape([10**6, 1]), n.ConstantOfShape([10**6])),
        lambda n, x: n.Resize(x, "", [1.0, 1.0, 1e12]),
        lambda n, x: n.DFT(x, 10**9),
        endless,
    ],
)
def test_absurd_sizes(tmp_path, layer):
    net = Net()
    message = refusal(net.save(tmp_path, layer(net, net.input("x", (1, 1, 2)))))
    assert "node" in message
    assert "too large" in message or "from 1 to" in message


def test_weights_that_claim_an_absurd_size(tmp_path):
    model = cell()
    model.graph.initializer[0].dims[0] = 10**12
    assert "too large" in refusal(save(tmp_path, model))


def test_a_function_that_calls_itself(tmp_path):
    net = Net()
    model = net.model(net.Again(net.input("x", [1]), domain="own", outputs=["y"]))
    model.functions.append(onnx.helper.make_function("own", "Again", ["x"], ["y"], net.nodes, []))
    assert "nested more than" in refusal(save(tmp_path, model))


def test_external_weights(tmp_path):
    folder = tmp_path / "inner"
    folder.mkdir()
    path, data = folder / "model.onnx", folder / "weights"
    onnx.save(cell(), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_same_step(path, states={})

    outside = data.rename(tmp_path / "weights")
    assert "'weights' is missing" in refusal(path)
    data.write_bytes(outside.read_bytes()[:-1])
    assert "'weights' is truncated" in refusal(path)
    data.unlink()
    data.symlink_to(outside)
    assert "outside the model's folder" in refusal(path)
    model = onnx.load(path, load_external_data=False)
    for location in "../weights", str(outside):
        model.graph.initializer[0].external_data[0].value = location
        assert "outside the model's folder" in refusal(save(folder, model))


def varied():
    net = Net()
    x, h = net.input("x", (1, 2, "time")), net.input("h", (1, 1, 2))
    y = net.Conv(net.Pad(x, [0, 0, 2, 0, 0, 0]), net.normal(2, 1, 3), group=2, pads=[1, 1])
    y = net.MaxPool(net.Slice(y, [1], [-1], [2]), kernel_shape=[2], pads=[1, 0])
    weights = net.recurrent_weights("GRU", 2, 2)
    y, last = net.GRU(net.Transpose(y, perm=[2, 0, 1]), *weights, "", h, hidden_size=2, outputs=2)
    shape = net.Concat(net.Gather(net.Shape(x), [2]), [-1], axis=0)
    y = net.Softmax(net.Gemm(net.Reshape(y, shape), net.normal(2, 2), net.normal(2)))
    return net.model([net.ReduceSum(y, [1]), last])


def damage_bytes(model, random):
    content = bytearray(model.SerializeToString())
    for place in random.integers(len(content), size=random.integers(1, 4)):
        content[place] = random.integers(256)
    return bytes(content)


def damage_structure(model, random):
    def pick(items):
        return items[random.integers(len(items))]

    graph = model.graph
    node, other, odd = pick(graph.node), pick(graph.node), pick([-(2**62), -3, -1, 0, 1, 5, 2**62])
    match random.integers(6):
        case 0:
            node.op_type = pick(sorted(LOWERINGS))
        case 1:
            node.input[random.integers(len(node.input))] = pick(["", *other.input, *other.output])
        case 2:
            del node.input[-1]
        case 3:
            name = pick(["axis", "axes", "group", "strides", "pads", "layout", "direction"])
            node.attribute.append(onnx.helper.make_attribute(name, pick([odd, [odd], "x", 0.5])))
        case 4:
            node.output.append("more")
        case 5:
            tensor = pick(graph.initializer)
            values = onnx.numpy_helper.to_array(tensor).copy()
            values.flat[random.integers(values.size)] = odd
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model.SerializeToString()


WINDOWS = {"shapes": {"x": (1, 2, 3)}, "separate_windows": True}


@pytest.mark.parametrize("damage", [damage_bytes, damage_structure])
@pytest.mark.parametrize("options", [WINDOWS, {"time": {"x": 2}}])
def test_a_damaged_model_loads_and_runs_or_is_refused(tmp_path, damage, options):
    path, runs, tries = save(tmp_path, varied()), 0, 200
    original = path.read_bytes()
    for seed in range(tries):
        path.write_bytes(damage(onnx.load_from_string(original), np.random.default_rng(seed)))
        with contextlib.suppress(ModelError), warnings.catch_warnings(action="ignore"):
            model = load(path, **options)
            inputs = {name: np.ones((1, *shape), "f") for name, shape in model.inputs.items()}
            assert Engine(model, backend="reference").step(inputs).keys() == model.outputs.keys()
            runs += 1
            load(path, **options | {"separate_windows": False})  # which looks for restarts
    assert 0 < runs < tries


def test_the_manual_lists_every_operator():
    table = (ROOT / "docs" / "models.md").read_text().partition("| Kind | Operators |")[2]
    known = {kind.removeprefix(MS) for kind in (*LOWERINGS, *EXPANSIONS)}
    assert set(re.findall(r"`(\w+)`", table.partition("\n\n")[0])) == known
