"""Layers that find their own scales: those of 8-bit files, and int8x8 with no data."""

from dataclasses import replace

import numpy as np
import pytest

from support.data import package, shared
from support.graphs import assert_same_bits, random_inputs, small_lstm
from support.onnx_models import Net, save, session, streamed
from voxloom.engine import Engine, Model, ModelError, cache, load, vlm
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.nodes import Affine, DynamicAffine
from voxloom.engine.quantize import dynamic
from voxloom.engine.runtime.runnable import Runnable

TIME = {"time": {"x": 2}}
FRAMES = Net().normal(30, 1, 16, 1)


@pytest.fixture(scope="module", params=["QInt8", "QUInt8", "QInt8 channels", "QUInt8 channels"])
def files(request, tmp_path_factory):
    """A float file and its 8-bit form. The weights are off centre, so zero points matter."""
    kinds, tools = package("onnxruntime.quantization"), package("benchmarks.peers.shrinking")
    n, folder = Net(17), tmp_path_factory.mktemp("shrunk")
    y = n.Conv(n.input("x", (1, 16, "time")), n.normal(32, 16, 3) / 2 + 0.1, pads=[2, 0])
    y = n.Transpose(n.Tanh(y), perm=[2, 0, 1])
    y = n.LSTM(y, *(x / 2 + 0.03 for x in n.recurrent_weights("LSTM", 32, 32)), hidden_size=32)
    model = n.model(n.Add(n.MatMul(n.Squeeze(y, [1]), n.normal(32, 9) - 0.3), n.normal(9)))
    model.graph.output[0].type.tensor_type.elem_type = 1
    source, target, (kind, *channels) = save(folder, model), folder / "int8", request.param.split()
    tools.dynamic(source, target, weight_type=kinds.QuantType[kind], per_channel=bool(channels))
    assert all(
        x in target.read_bytes() for x in (b"ConvInteger", b"MatMulInteger", b"QuantizeLSTM")
    )
    return source, target


def affines(model):
    return [node for node in model.graph.nodes if isinstance(node, Affine)]


def rows(model, backend="reference"):
    (y,) = Engine(model, backend=backend).run({"x": FRAMES}).values()
    return y.ravel()


def test_a_file_keeps_its_integers_and_errs_no_more_than_onnx_runtime(files):
    model = load(files[1], **TIME)
    assert model.precision == "int8x8"
    assert {node.weights.dtype.name for node in affines(model)} == {"int8"}
    given = {"x": FRAMES.transpose(3, 2, 0, 1)[..., 0]}
    true, theirs = (session(path).run(None, given)[0].ravel() for path in files)
    ours, widened = rows(model), rows(model.quantize("float32"))
    assert np.linalg.norm(ours - true) <= 1.1 * np.linalg.norm(theirs - true)
    # With the weights alike, what is left is the rounding of the inputs.
    assert 0 < np.linalg.norm(ours - widened) <= np.linalg.norm(theirs - widened)


@pytest.mark.parametrize(("bits", "precision"), [("QUInt8", "int8x8"), ("QUInt16", "float32")])
def test_a_file_with_fixed_ranges_is_as_narrow_as_its_activations(bits, precision, tmp_path):
    kinds, tools = package("onnxruntime.quantization"), package("benchmarks.peers.shrinking")
    n, target = Net(21), tmp_path / "static"
    model = n.model(n.MatMul(n.input("x", (1, 32)), n.normal(32, 8)))
    model.graph.output[0].type.tensor_type.elem_type = 1
    feeds = [{"x": n.normal(1, 32)}]
    tools.static(save(tmp_path, model), target, feeds, activation_type=kinds.QuantType[bits])
    assert load(target).precision == precision


def test_no_batch_or_chunking_changes_a_bit(files):
    model = load(files[1], **TIME)
    ((name, alone),) = streamed(model, {"x": FRAMES}).items()
    engine = Engine(model)
    parts = [engine.run({"x": x})[name] for x in np.split(FRAMES, [1, 4, 21])]
    np.testing.assert_array_equal(np.concatenate(parts), alone)
    engine, levels = Engine(model, 3), np.float32([1e3, 1, 0]).reshape(3, 1, 1, 1)
    together = [engine.step({"x": x * levels})[name][1] for x in FRAMES]
    np.testing.assert_array_equal(together, alone)


def test_a_vlm_holds_the_integers(files, tmp_path):
    (model := load(files[1], **TIME)).save(path := tmp_path / "model.vlm")
    again = load(path)
    assert again.quantization == model.quantization
    assert path.stat().st_size < files[0].stat().st_size / 2
    np.testing.assert_array_equal(rows(again), rows(model))


@pytest.mark.parametrize("seed", range(12))
def test_stored_integers_are_found_again(seed):
    rng, b = np.random.default_rng(seed), Builder()
    integers = rng.integers(0, rng.choice([2, 20, 256]), (12, 40)) - rng.integers(0, 256, (12, 1))
    integers[0], integers[1], integers[2] = 0, 7, integers[2] // 6 * 3
    weights = integers.astype(np.float32) * np.float32(10 ** rng.uniform(-9, 9, (12, 1)))
    with b.layer("stored"):
        graph = b.finish({"y": b.affine(b.input("x", (40,)), weights)})
    narrow, report = dynamic.as_stored(graph, {"stored"})
    assert report.layers["stored"].precision == "int8x8"
    found = Engine(Model(narrow), backend="reference").run({"x": np.eye(40)})["y"].T
    assert (np.abs(found - weights) <= 1e-4 * np.abs(weights).max(axis=1, keepdims=True)).all()


def test_weights_on_no_grid_are_not_rounded():
    graph = small_lstm().graph
    assert dynamic.as_stored(graph, {node.layer for node in graph.nodes}) == (graph, None)


def test_a_tflite_file_of_dynamic_range_runs_in_8_bits():
    package("ai_edge_litert")
    model = load(shared("models/dtln-aec/dtln_aec_128_quant_1.tflite"))
    assert {node.weights.dtype.name for node in affines(model)} == {"int8"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"weights": x.weights.astype(np.int16)}, "needs int8 weights"),
        (lambda x: {"weights": x.weights[..., 1:]}, "misshapen weights"),
        (lambda x: {"scales": x.scales[:, 1:]}, "misshapen scales"),
        (lambda x: {"scales": x.scales.astype(np.int32)}, "float32 is needed"),
        (lambda x: {"bias": x.bias[:, 1:]}, "misshapen bias"),
        (lambda x: {"inputs": (x.inputs[0] + 999,)}, "past the end"),
    ],
)
def test_a_damaged_layer_with_a_right_checksum_is_refused(change, message, tmp_path):
    graph = small_lstm().quantize("int8x8").graph
    nodes = [replace(x, **change(x)) if isinstance(x, DynamicAffine) else x for x in graph.nodes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vlm.records, "remove_dead_code", lambda graph: graph)
        vlm.write(tmp_path / "m.vlm", vlm.Bundle([Runnable(replace(graph, nodes=tuple(nodes)))]))
    with pytest.raises(ModelError, match=f"m.vlm: .*{message}"):
        load(tmp_path / "m.vlm")


@pytest.mark.parametrize("level", [1e-6, 1, 1e6])
def test_int8x8_needs_no_data_at_any_level(level):
    b, weights = Builder(), Net().normal(20, 64)
    model = Model(b.finish({"y": b.affine(b.input("x", (64,)), weights)})).quantize("int8x8")
    x = Net(seed=1).normal(50, 64) * level
    error = Engine(model, backend="reference").run({"x": x})["y"] - x @ weights.T
    assert 0 < np.linalg.norm(error) < 0.01 * np.linalg.norm(x @ weights.T)


def test_weights_with_outliers_stay_in_float_unless_asked_for():
    b, weights = Builder(), Net().normal(20, 64)
    weights[:, 0] = 30
    with b.layer("spiky"):
        model = Model(b.finish({"y": b.affine(b.input("x", (64,)), weights)}))
    for layers, precision in ({}, "float32"), ({"*": "int8x8"}, "int8x8"):
        found = model.quantize("int8x8", layers=layers).quantization.layers
        assert found["spiky"].precision == precision


def test_layers_are_as_asked():
    model = small_lstm()
    narrow = model.quantize("int8x8")
    first, *others = narrow.quantization.layers
    for source in model, narrow:
        found = source.quantize("int8x8", layers={first: "float32"}).quantization.layers
        assert (found[first].precision, found[first].reason) == ("float32", "asked for")
        assert {found[name].precision for name in others} == {"int8x8"}
        with pytest.raises(ModelError, match="give calibration data"):
            source.quantize("int8x8", layers={first: "int16"})
    assert narrow.quantize("int16", [random_inputs(model, 20)]).precision == "int16"


def test_a_large_model_is_rounded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "LARGE", 1000)
    inputs = random_inputs(small_lstm(), 5)

    def result(seed):
        return Engine(small_lstm(seed=seed).quantize("int8x8"), backend="reference").run(inputs)

    first = result(0)
    assert not np.array_equal(result(1)["y"], first["y"])
    monkeypatch.setattr(dynamic, "_rounded", None)
    assert_same_bits(result(0), first)
