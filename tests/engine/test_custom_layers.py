"""Layers that run in Python, between compiled parts."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from support.ir import Ir, noise
from support.onnx_models import assert_close, save
from voxloom.engine import Engine, ModelError, load, register_layer
from voxloom.engine.formats import custom
from voxloom.engine.graph.nodes import Host

SCALES = noise(3)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    monkeypatch.delenv("VOXLOOM_LAYERS", raising=False)


@pytest.fixture
def path(tmp_path):
    """A recurrence that passes through the unknown layer."""
    ir = Ir()
    old = ir.add("Memory", [], (1, 3), id="h", index=1, size=2)
    total = ir.add("Eltwise", [ir.input("x", 1, 3), old], (1, 3))
    inputs, blobs = [ir.const(np.float32([0.25])), total], {"scales": SCALES}
    wave, peak = ir.add("Wave", inputs, (1, 3), (1,), name="odd", rate=2, blobs=blobs)
    ir.add("Memory", [ir.add("TanH", [wave], (1, 3))], id="h", index=0, size=2)
    ir.add("Eltwise", [wave, peak], (1, 3), name="y")
    return ir.save(tmp_path)


def wave(layer, shift, x):
    y = np.sin(x * float(layer.attributes["rate"])) * layer.weights["scales"] + shift[:, None]
    return y, y.max(axis=2)


def expected(frames):
    h, rows = 0, []
    for x in frames:
        y = np.sin((x + h) * 2) * SCALES + 0.25
        h = np.tanh(y)
        rows.append(y + y.max())
    return np.array(rows)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_state_and_batching_survive_the_cut(path, backend):
    batches = []
    register_layer("wave")(lambda layer, *x: batches.append(len(x[1])) or wave(layer, *x))
    model, x = load(path), noise(6, 37, 1, 3)
    assert len(model.graph.parts()) == 2
    engine = Engine(model, slots=37, backend=backend)
    batches.clear()
    ours = np.array([engine.step({"x": rows})["y"] for rows in x])
    assert sum(batches) == 6 * 37
    assert max(batches) >= 4
    for slot in range(37):
        assert_close(ours[:, slot], expected(x[:, slot]))
    engine.reset(5)
    np.testing.assert_array_equal(engine.run({"x": x[:, 0]}, slot=5)["y"], ours[:, 0])


def test_the_node_holds_plain_data(path):
    register_layer("Wave")(wave)
    (node,) = (node for node in load(path).graph.nodes if isinstance(node, Host))
    layer = node.function
    assert (node.layer, layer.type, layer.shapes) == ("odd", "Wave", ((1, 3), (1,)))
    copy = replace(layer, attributes=json.loads(json.dumps(layer.attributes)))
    assert copy([noise(2, 1, 3)]).shape == (2, 4)
    custom._FUNCTIONS.clear()
    with pytest.raises(ModelError, match="no function is registered for the type 'Wave'"):
        copy([noise(2, 1, 3)])


def test_it_can_be_saved(path):
    register_layer("Wave")(wave)
    load(path).save(path.with_suffix(".vlm"))
    x = noise(4, 1, 3)
    assert_close(Engine(load(path.with_suffix(".vlm"))).run({"x": x})["y"], expected(x))


def test_the_refusal_says_how_to_register(path):
    with pytest.raises(ModelError, match=r"Wave \(layer 'odd'\).*voxloom.engine.register_layer"):
        load(path)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda layer, _, x: (x[0], x), r"shape \(1, 3\) for output 0, but \(2, 1, 3\) is needed"),
        (lambda layer, _, x: x, r"returned 1 array\(s\) for 2 output"),
        (lambda layer, _, x: (x, None), "must return arrays of real numbers, not NoneType"),
        (lambda layer, x: x, "its function raised TypeError"),
    ],
)
def test_a_wrong_function_is_found_when_loading(path, function, message):
    register_layer("Wave")(function)
    with pytest.raises(ModelError, match=rf"layer 'odd' \(Wave\): .*{message}"):
        load(path)


def test_a_wrong_shape_while_running(path):
    register_layer("Wave")(wave)
    engine = Engine(load(path), slots=3)
    register_layer("Wave")(lambda layer, _, x: (x, x))
    with pytest.raises(ModelError, match=r"layer 'odd' \(Wave\): .*\(3, 1, 3\) for output 1"):
        engine.step({"x": noise(3, 1, 3)})


def test_a_file_named_in_the_environment_registers(path, monkeypatch):
    script = path.with_name("layers.py")
    monkeypatch.setenv("VOXLOOM_LAYERS", str(script))
    with pytest.raises(ModelError, match=r"layers\.py', which is not a file"):
        load(path)
    script.write_text(
        "from voxloom.engine import register_layer\n"
        "register_layer('Wave')(lambda layer, shift, x: (x, shift))\n"
    )
    x = noise(1, 1, 3)
    assert_close(Engine(load(path)).step({"x": x})["y"], x + 0.25)


@pytest.mark.parametrize("name", ["Project", "acme.Project"])
def test_an_onnx_operator_has_its_shapes_found(tmp_path, name):
    text = """
        <ir_version: 9, opset_import: ["": 17, "acme": 1]>
        net (float[1, 3] x) => (float[?, ?] y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
            p = acme.Project <gain = 0.5, shift = float[2] {1, -1}> (x, w)
            y = Relu(p)
        }"""
    path = save(tmp_path, onnx.parser.parse_model(text))
    with pytest.raises(ModelError, match="register_layer"):
        load(path)

    @register_layer(name)
    def project(layer, x, w):
        return x @ w * layer.attributes["gain"] + layer.weights["shift"]

    x = noise(5, 1, 3)
    y = np.maximum(x @ np.arange(1, 7).reshape(3, 2) * 0.5 + [1, -1], 0)
    assert_close(Engine(load(path), slots=5).step({"x": x})["y"], y)
