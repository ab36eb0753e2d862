"""A model is judged on its outputs, and its file is no larger for being quantised."""

import numpy as np
import pytest

from support.commands import run
from support.graphs import assert_same_bits, random_inputs
from support.onnx_models import Net
from voxloom.engine import Engine, Model, load
from voxloom.engine.graph.builder import Builder, Tensor

NOISE = np.random.default_rng(0).standard_normal((200, 64)).astype(np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape) / np.sqrt(shape[-1])


def precisions(model):
    return {name: layer.precision for name, layer in model.quantization.layers.items()}


def cancelling(activation=None):
    """Each layer's own error is small, but the output is a small difference of the first's rows."""
    b, weights = Builder(), normal(16, 64)
    x = b.input("x", (64,))
    with b.layer("fragile"):
        y = b.affine(x, np.vstack([weights, weights + normal(16, 64)[::-1] / 100]))
    y = (y[:16] - y[16:]) * 100
    with b.layer("robust"):
        y = y + b.affine(x, normal(17, 64)[1:])
    return Model(b.finish({"y": b.map(activation, y - 18) if activation else y}))


@pytest.mark.parametrize("precision", ["int8", "int8x8"])
def test_layers_are_widened_until_the_outputs_are_right(precision):
    model = cancelling()
    fixed = model.quantize(precision, [{"x": NOISE[:100]}])
    ours, truth = (Engine(each).run({"x": NOISE[100:]})["y"] for each in (fixed, model))
    assert (ours - truth).std() < 0.03 * truth.std()
    assert precisions(fixed)["fragile"] == "int16"
    assert fixed.quantization.layers["fragile"].reason == "int8 makes the result worse"


def test_harm_shows_in_probabilities_that_stay_near_zero():
    model = cancelling("sigmoid")
    fixed = model.quantize("int8", [{"x": NOISE}])
    ours, truth = (Engine(each).run({"x": NOISE})["y"] for each in (fixed, model))
    assert truth.max() < 1e-4
    assert np.log(ours / truth).std() < 0.1


def test_neither_an_offset_nor_a_masked_class_hides_harm():
    b = Builder()
    b.nodes = list((graph := cancelling().graph).nodes)
    y = Tensor(b, graph.outputs["y"]) - np.r_[1.8e19, np.full(15, 15)]
    fixed = Model(b.finish({"y": y})).quantize("int8", [{"x": NOISE}])
    assert precisions(fixed)["fragile"] == "int16"


def test_a_harmful_override_is_kept_and_told_and_verify_fails_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := cancelling()).save("float.vlm")
    with pytest.warns(UserWarning, match="worse than float: output 'y'"):
        forced = model.quantize("int8", [{"x": NOISE}], layers={"fragile": "int8"})
    assert precisions(forced)["fragile"] == "int8"
    forced.save("forced.vlm")
    np.savez("x.npz", a=NOISE)
    assert (
        "WORSE" in run("verify", "forced.vlm", "x.npz", "--against", "float.vlm", status=1).stdout
    )
    flags = "--precision", "int8", "--calibrate", "x.npz"
    assert "The result against float32: ok" in run("verify", "float.vlm", "x.npz", *flags).stdout


def test_a_spectrum_stays_in_float_on_its_way_to_a_logarithm():
    b = Builder()
    with b.layer("fourier"):
        parts = b.affine(b.input("x", (64,)), normal(128, 64)) * 2
    with b.layer("mel"):
        mel = b.affine(parts[:64] * parts[:64] + parts[64:] * parts[64:], abs(normal(32, 64)))
    with b.layer("dense"):
        y = b.affine(b.map("log", b.map("max", mel, 1e-10)), normal(8, 32))
    fixed = Model(b.finish({"y": y})).quantize("int16", [{"x": NOISE}])
    assert precisions(fixed) == {"fourier": "float32", "mel": "float32", "dense": "int16"}


@pytest.mark.parametrize(("width", "precision"), [(8, "int8"), (32, "int16"), (32, "int8x8")])
def test_an_unrolled_recurrence_is_no_larger_than_in_float(width, precision, tmp_path):
    net = Net()
    weights = (each / 4 for each in net.recurrent_weights("GRU", width, width))
    y = net.GRU(net.input("x", (6, 1, width)), *weights, hidden_size=width)
    model = load(net.save(tmp_path, y))
    fixed = model.quantize(precision, [x := random_inputs(model, 20)])
    model.save(plain := tmp_path / "float.vlm")
    fixed.save(small := tmp_path / "small.vlm")
    assert small.stat().st_size <= plain.stat().st_size
    assert_same_bits(*(Engine(each, backend="reference").run(x) for each in (load(small), fixed)))
