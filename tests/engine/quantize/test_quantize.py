from dataclasses import replace

import numpy as np
import pytest

from support.graphs import assert_same_bits, random_inputs, small_lstm
from support.targets import AVX2, AVX512, AVX_VNNI, DOTPROD, NEON, SSE2, VNNI, assembly, runnable
from voxloom.engine import Engine, Model, ModelError, load
from voxloom.engine.codegen import program
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.checks import check
from voxloom.engine.graph.nodes import IntegerAffine
from voxloom.engine.layers.convolution import SlidingWindow, convolve

LSTM = small_lstm()
DATA = [random_inputs(LSTM, frames, seed) for seed, frames in enumerate([30, 0, 50, 7])]
precisions = pytest.mark.parametrize("precision", ["int16", "int8"])


def assert_exact(model, rows=39):
    """Both kernels give the reference's very bits."""
    native, reference = Engine(model, rows), Engine(model, rows, backend="reference")
    for step in range(3):
        inputs = {name: x * (1 + 4 * step) for name, x in random_inputs(model, rows, step).items()}
        assert_same_bits(native.step(inputs), reference.step(inputs))
    assert native.saturations() == reference.saturations()


def integer_nodes(model):
    return [node for node in model.graph.nodes if isinstance(node, IntegerAffine)]


def dense(weights, rows=1):
    b = Builder()
    x = b.input("x", (*weights.shape[:-2], rows, weights.shape[-1]))
    with b.layer("dense"):
        return Model(b.finish({"y": b.affine(x, weights, np.ones(weights.shape[:-1]))}))


@pytest.mark.parametrize("precision", ["int16", "int8", "int8x8"])
def test_an_lstm_is_bit_identical_to_the_reference_and_close_to_float(precision):
    model = LSTM.quantize(precision, DATA)
    assert {node.weights.dtype.name for node in integer_nodes(model)} == {
        precision.partition("x")[0]
    }
    assert (model.inputs, model.outputs, model.states) == (LSTM.inputs, LSTM.outputs, LSTM.states)
    assert_exact(model)
    x = random_inputs(LSTM, 200, 9)
    error = np.abs(Engine(model).run(x)["y"] - Engine(LSTM).run(x)["y"]).max()
    assert 0 < error < {"int16": 1e-3, "int8": 1e-2, "int8x8": 2e-2}[precision]


@pytest.mark.parametrize("seed", range(15))
def test_affines_of_any_size_are_bit_identical_to_the_reference(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 3), rng.choice([1, 3, 8, 17, 50, 130]), rng.choice([1, 2, 33, 257, 700])
    model, precision = (
        dense(rng.standard_normal(shape), rng.integers(1, 9)),
        ["int16", "int8", "int8x8"][seed % 3],
    )
    assert_exact(model.quantize(precision, [random_inputs(model, 9)], layers={"*": precision}))


@pytest.mark.parametrize(("precision", "error"), [("int16", 0.01), ("int8x8", 0.3)])
def test_a_padded_convolution(precision, error):
    b = Builder()
    weights = np.random.default_rng(0).standard_normal((9, 15, 3)).astype(np.float32)
    window = SlidingWindow((3,), (1,), (1,), (2,), (1,))
    model = Model(b.finish({"y": convolve(b.input("x", (1, 15, 6)), weights, None, window)}))
    quantised, x = model.quantize(precision, [random_inputs(model, 20)]), random_inputs(model, 2)
    (layer,) = quantised.quantization.layers.values()
    assert (layer.precision, layer.scale > 0) == (precision, precision == "int16")
    assert_exact(quantised)
    np.testing.assert_allclose(Engine(quantised).run(x)["y"], Engine(model).run(x)["y"], atol=error)


INSTRUCTIONS = [
    ("int8", "pmaddwd", SSE2),
    ("int8", "vpmaddwd", AVX2),
    ("int8", "vpdpwssd", VNNI),
    ("int8", "smlal", NEON),
    ("int8x8", "vpdpbusd", VNNI),
    ("int8x8", "vpdpbusd", AVX_VNNI),
    ("int8x8", "sdot", DOTPROD),
    ("int8x8", "vpsignb", AVX2),
    ("int7x8", "vpaddw", AVX2),
]


@pytest.mark.parametrize(("precision", "instruction", "target"), INSTRUCTIONS)
def test_each_cpu_gets_its_integer_instructions(precision, instruction, target):
    assert instruction in assembly(LSTM.quantize(precision, DATA), target)


@pytest.mark.parametrize("precision", ["int8", "int8x8"])
@pytest.mark.parametrize(
    "target", runnable(SSE2, AVX2, VNNI, NEON, DOTPROD), ids=lambda target: target.cpu
)
def test_each_cpu_gets_exact_sums(target, precision, monkeypatch):
    model = LSTM.quantize(precision, DATA)
    monkeypatch.setattr(program, "host", lambda: target)
    assert_exact(model)


BYTE_WORD = replace(AVX512, features=f"{AVX512.features},+avx512bw")


@pytest.mark.parametrize("precision", ["int8x8", "int7x8"])
@pytest.mark.parametrize("target", runnable(AVX2, BYTE_WORD), ids=lambda target: target.cpu)
def test_the_worst_bytes_cannot_saturate_a_short_sum(target, precision, monkeypatch):
    rng = np.random.default_rng(0)
    signs = np.vstack([np.ones((2, 43)) * [[1], [-1]], rng.choice([-1.0, 1.0], (37, 43))])
    model = dense(signs * rng.uniform(0.9, 1, signs.shape))
    model = model.quantize(precision, [random_inputs(model, 9)], layers={"*": precision})
    monkeypatch.setattr(program, "host", lambda: target)
    for x in signs[:1, None], signs[:3, None], signs[:, None]:
        native, reference = (Engine(model, len(x), backend=b) for b in ("native", "reference"))
        assert_same_bits(native.step({"x": x}), reference.step({"x": x}))


@pytest.mark.parametrize("target", runnable(AVX2), ids=lambda target: target.cpu)
def test_a_weight_that_cannot_be_negated_is_exact(target, monkeypatch):
    model = dense(-np.ones((8, 32)))
    graph = model.quantize("int8x8", [random_inputs(model, 9)], layers={"*": "int8x8"}).graph
    lowest = [
        replace(x, weights=x.weights - 1) if isinstance(x, IntegerAffine) else x
        for x in graph.nodes
    ]
    monkeypatch.setattr(program, "host", lambda: target)
    assert_exact(Model(replace(graph, nodes=tuple(lowest))))


def test_a_layer_on_magnitudes_has_16_bits_at_any_level():
    b = Builder()
    weights = np.random.default_rng(0).standard_normal((48, 48, 3)).astype(np.float32)
    magnitudes = b.map("sqrt", b.map("abs", b.input("x", (1, 48, 4))))
    window = SlidingWindow((3,), (1,), (1,), (1,), (1,))
    model = Model(b.finish({"y": convolve(magnitudes, weights, None, window)}))
    quantised = model.quantize("int8x8", [random_inputs(model, 20)])
    (layer,) = quantised.quantization.layers.values()
    assert (layer.precision, layer.scale, layer.reason) == ("int16", 0, "takes a spectrum")
    assert [node.shape for node in integer_nodes(quantised)] == [(4, 2, 48)]  # Winograd's products
    for level in 1e-12, 1e12:
        x = {"x": random_inputs(model, 3)["x"] * level}
        made, true = (Engine(each).run(x)["y"] for each in (quantised, model))
        assert abs(made - true).max() < 1e-3 * abs(true).max()


@pytest.mark.parametrize("size", [0, 1e-12, 1, 1e12])
def test_bytes_follow_the_size_of_each_frame(size):
    b = Builder()
    model = Model(b.finish({"y": b.affine(b.input("x", (64,)), np.eye(64))}))
    x = random_inputs(model, 3)["x"]
    engine = Engine(model.quantize("int8x8", [{"x": x}]), 3)
    errors = abs(engine.step({"x": x * size})["y"] - x * size)
    assert (errors <= abs(x * size).max(axis=1, keepdims=True) / 253).all()
    assert engine.saturations() == {}


@pytest.mark.parametrize(
    ("first", "segments", "tabled"),
    [("int16", None, True), ("float32", None, False), ("float32", 512, True)],
)
def test_a_table_follows_a_float_layer_only_if_it_is_asked_for(first, segments, tabled):
    b = Builder()
    x = b.input("x", (32,))
    for name in "first", "second", "third":
        with b.layer(name):
            x = b.affine(x, np.random.default_rng(0).normal(0, 0.2, (32, 32)))
        x = b.map("tanh", x)
    model = Model(b.finish({"y": x}))
    options = {"layers": {"first": first}, "pwl_segments": segments}
    graph = model.quantize("int16", [random_inputs(model, 20)], **options).graph
    assert any("piecewise" in getattr(node, "operators", ()) for node in graph.nodes) == tabled


def test_a_file_holds_weights_of_8_bits(tmp_path):
    for precision in "int8", "int8x8":
        (model := LSTM.quantize(precision, DATA)).save(path := tmp_path / f"{precision}.vlm")
        assert_same_bits(Engine(load(path)).run(DATA[0]), Engine(model).run(DATA[0]))


@precisions
@pytest.mark.parametrize("taps", [255, 256, 512, 3000])
def test_the_worst_input_cannot_wrap_a_sum(precision, taps):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (8, taps))
    model = dense(signs).quantize(precision, input_scales={"x": 1}, layers={"*": precision})
    for node in integer_nodes(model):
        assert np.abs(node.weights.astype(int)).sum(axis=2).max() * 32768 < 2**31
    worst = np.tile(signs, (4, 1))[:, None] * 1e9
    for rows in worst[:1], worst:
        y = Engine(model, len(rows)).step({"x": rows})["y"]
        np.testing.assert_allclose(y[0, 0, 0], taps * 32767, rtol=3e-3)


def test_weights_that_could_wrap_are_refused():
    graph = dense(np.ones((8, 64))).quantize("int16", input_scales={"x": 1}).graph
    heavier = [
        replace(n, weights=n.weights * 2) if isinstance(n, IntegerAffine) else n
        for n in graph.nodes
    ]
    with pytest.raises(ModelError, match="could overflow"):
        check(replace(graph, nodes=tuple(heavier)))


def test_saturation_is_counted_by_layer_and_slot():
    model = dense(np.eye(64)).quantize("int16", [{"x": np.full((3, 1, 64), 0.1)}])
    x = np.full((2, 64), 0.1)
    x[1, :5] *= 10 ** (30 / 20)
    engine = Engine(model, 2)
    y = engine.step({"x": x})["y"]
    assert (engine.saturations(0), engine.saturations(1)) == ({}, {"dense": 5})
    np.testing.assert_allclose(y[1, 0, :5], 1 + 32767 / model.input_scales["x"], rtol=1e-6)
    engine.reset(1)
    assert engine.saturations() == {}


@pytest.mark.parametrize("precision", ["int16", "int8x8"])
def test_rounding_does_not_hide_a_nan(precision):
    b = Builder()
    model = Model(b.finish({"y": b.affine(b.map("log", b.input("x", (64,))), np.eye(64))}))
    engine = Engine(model.quantize(precision, [{"x": np.full((2, 64), 2.0)}]))
    engine.step({"x": np.where(np.arange(64) == 5, -1.0, 2.0)[None]})
    assert engine.failed == {0}


def test_calibration_does_not_depend_on_order(tmp_path):
    loud = {"x": DATA[0]["x"] * 30}
    for name, order in ("a", [loud, *DATA]), ("b", [*DATA[::-1], loud]):
        LSTM.quantize("int8", iter(order)).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("scales", [{}, {"x": 1234.5}])
def test_scaled_int16_input_equals_the_floats_that_it_stands_for(scales):
    model = LSTM.quantize("int16", DATA, input_scales=scales)
    scale = model.input_scales["x"]
    assert scale == scales.get("x", 4096)
    integers = np.rint(DATA[0]["x"] * np.float32(scale)).astype(np.int16)
    assert_same_bits(Engine(model).run({"x": integers}), Engine(model).run(DATA[0]))


def test_scales_can_come_from_stated_ranges():
    ranges = {
        "x": (np.array([-3.0]), np.array([100.0])),
        "cell": (np.array([-7.0]), np.array([2.0])),
    }
    model = Model(LSTM.graph, ranges).quantize("int16")
    assert model.input_scales == {"x": 128}
    assert model.quantization.layers["scores"].range == 7


def test_inputs_of_very_different_size_get_their_own_scales():
    rng, b = np.random.default_rng(0), Builder()
    x = b.concat([b.input("big", (40,)), b.input("small", (40,))])
    model = Model(b.finish({"y": b.affine(x, rng.normal(size=(8, 80)) * np.repeat([1e-4, 1], 40))}))
    data = {"big": rng.normal(0, 1e4, (50, 40)), "small": rng.normal(0, 1, (50, 40))}
    quantised = model.quantize("int16", [data])
    assert len(integer_nodes(quantised)) == 2
    np.testing.assert_allclose(
        Engine(quantised).run(data)["y"], Engine(model).run(data)["y"], atol=0.01
    )


def test_a_layer_that_fixed_point_would_harm_stays_wider_unless_told():
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((8, 64))
    weights[:, 0] = 100  # sets each row's scale, but meets only small inputs
    x = rng.standard_normal((50, 1, 64)) * np.r_[1e-3, np.ones(63)]
    model = dense(weights)

    def chosen(data, **options):
        return model.quantize("int8", [{"x": data}], **options).quantization.layers["dense"]

    assert chosen(x).precision == "int16"
    assert chosen(x).reason.startswith("int8 has an error of")
    assert chosen(np.concatenate([x, x[:1] * 1e5]) * 100).precision == "float32"
    with pytest.warns(UserWarning, match="asked for make the result worse than float"):
        assert chosen(x, layers={"d*": "int8"}).precision == "int8"
    assert chosen(x, layers={"*": "int8", "dense": "float32"}).precision == "float32"


def test_a_cell_that_grows_far_past_its_calibration_loses_nothing():
    b = Builder()
    total = b.memory("c", np.zeros(8)) + b.affine(b.input("x", (32,)), np.ones((8, 32)))
    b.write("c", total)
    model = Model(b.finish({"y": total})).quantize("int16", [{"x": np.ones((2, 32))}])
    engine = Engine(model)
    np.testing.assert_allclose(engine.run({"x": np.ones((1000, 32))})["y"][-1], 32_000, rtol=1e-3)
    assert not engine.saturations()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("int4", DATA), {}, "must be 'int16', 'int8', 'int8x8' or 'int7x8'"),
        (("int8",), {}, "give calibration data, or its scale"),
        (("int8", []), {}, "has no frames"),
        (("int8", [DATA[0], {"x": np.ones((3, 5))}]), {}, "utterance 2: input 'x' has shape"),
        (("int8", [{"x": np.full((3, 40), np.nan)}]), {}, "utterance 1 leads to NaN"),
        (("int8", DATA), {"layers": {"gatez": "int16"}}, "no affine or activation is named"),
        (("int8", DATA), {"layers": {"gates": "half"}}, "not 'half'"),
        (("int8", DATA), {"input_scales": {"x": 0}}, "must be a positive number"),
        (("int8", DATA), {"input_scales": {"y": 1}}, "there is no input 'y'"),
    ],
)
def test_wrong_requests(arguments, options, message):
    with pytest.raises(ModelError, match=message):
        LSTM.quantize(*arguments, **options)


def test_a_model_is_quantised_once():
    with pytest.raises(ModelError, match="already int16"):
        LSTM.quantize("int16", DATA).quantize("int8", DATA)
