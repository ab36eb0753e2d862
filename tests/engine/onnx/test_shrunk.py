"""Files that ONNX Runtime's tools have quantised, halved or optimised, against their originals."""

import contextlib
import functools

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support.commands import run
from support.data import package, shared, silero, speech
from support.onnx_models import Net, assert_close, assert_same_step, save, session, streamed
from voxloom.engine import Engine, ModelError, load

MS = {"domain": "com.microsoft"}


def optimise(path):
    runtime = package("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target := path.with_name("optimised.onnx"))
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    runtime.InferenceSession(str(path), options)
    return target


def shrunk(source, folder, form, feeds):
    """`form` is a tool's name, and then words that vary it."""
    kinds, tools = package("onnxruntime.quantization"), package("benchmarks.peers.shrinking")
    (tool, *words), target = form.split(), folder / "shrunk.onnx"
    settings = {
        "channels": {"per_channel": True},
        "unsigned": {"weight_type": kinds.QuantType.QUInt8},
        "16-bit": {"activation_type": kinds.QuantType.QUInt16},
        "4-bit": {"weight_type": kinds.QuantType.QInt4},
        "operators": {
            "quant_format": kinds.QuantFormat.QOperator,
            "activation_type": kinds.QuantType.QUInt8,
        },
        "float-weights": {"extra_options": {"AddQDQPairToWeight": True}},
        "inside": {"keep_io_types": True},
        "optimised": {},
    }
    chosen = {key: value for word in words for key, value in settings[word].items()}
    getattr(tools, tool)(source, target, *[feeds] * (tool == "static"), **chosen)
    return optimise(target) if "optimised" in words else target


def theirs(path, model, rows, options):
    """ONNX Runtime's first output, flat, and all that it was fed."""
    oracle, (name,), (output, *_) = session(path), model.inputs, model.outputs
    types = {x.name: np.float16 if "float16" in x.type else np.float32 for x in oracle.get_inputs()}
    feed = {key: np.zeros(shape, types[key]) for key, shape in model.states.items() if key in types}
    feed |= {key: np.array(value) for key, value in options.get("constants", {}).items()}
    pairs = {key: memory.fed_by for key, memory in model.graph.memories.items() if memory.fed_by}
    if "time" in options:
        rows = [np.concatenate(list(rows), options["time"][name])]
    results, feeds = [], []
    for row in rows:
        feeds.append({**feed, name: row.astype(types[name])})
        result, *new = oracle.run([output, *pairs.values()], feeds[-1])
        feed |= {key: x.reshape(feed[key].shape) for key, x in zip(pairs, new, strict=True)}
        results.append(result.ravel())
    return np.concatenate(results).astype(float), feeds


def assert_like_its_original(source, folder, form, rows, **options):
    original = load(source, **options)
    ((name, shape),) = original.inputs.items()
    rows = rows.astype(np.float32).reshape(-1, *shape)
    true, feeds = theirs(source, original, rows, options)
    path = shrunk(source, folder, form, feeds)
    model = load(path, **options)
    assert (model.inputs, model.outputs) == (original.inputs, original.outputs)
    assert (model.lookahead, model.stride) == (original.lookahead, original.stride)
    assert sorted(model.states.values()) == sorted(original.states.values())

    engine = Engine(model, backend="reference")
    ours = np.concatenate(
        [next(iter(y.values())) for y in (engine.run({name: rows}), engine.flush())]
    )
    our_error, their_error = ours.ravel() - true, theirs(path, model, rows, options)[0] - true
    assert 0 < np.linalg.norm(our_error) <= 1.5 * np.linalg.norm(their_error)


def frames(size, hop, count=30):
    return sliding_window_view(speech(), size)[::hop][:count]


def spectra(count):
    return np.fft.rfft(frames(512, 256, 40 + count)[40:] * np.hanning(512) ** 0.5)


def filterbanks():
    features = package("python_speech_features").logfbank(speech()[4000:9000] * 32768, nfilt=80)
    return (features - features.mean(0)) / features.std()


def real(name):
    """A model's file, its rows and its options."""
    match name:
        case "silero":
            options = {"shapes": {"input": (1, 576)}, "constants": {"sr": 16000}}
            return silero(), frames(576, 512), options
        case "silero sequence":
            return silero("silero_vad_16k_sequence.onnx"), frames(576, 512), {"time": {"input": 0}}
        case "dtln/model_1":
            rows, options = np.abs(spectra(20)), {}
        case "dtln/model_2":
            rows, options = frames(512, 128, 100)[80:] * 4, {}
        case "gtcrn/gtcrn_simple":
            rows, options = spectra(4).view(float), {}
        case "firered/fireredvad_stream_vad":
            rows, options = filterbanks(), {"time": {"feat": 1}}
        case "firered/fireredvad_stream_vad_with_cache":
            rows, options = filterbanks(), {"shapes": {"feat": (1, 1, 80)}}
        case "kws/GRU_S" | "kws/LSTM_S":
            rows, options = np.load(shared("models/kws/clips.npz"))["hop640"][100], {}
    return shared(f"models/{name}.onnx"), rows, options


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("silero", "dynamic unsigned"),
        ("silero", "half"),
        ("silero sequence", "dynamic channels optimised"),
        ("silero sequence", "static operators"),
        ("dtln/model_1", "dynamic"),
        ("dtln/model_2", "static"),
        ("gtcrn/gtcrn_simple", "dynamic channels optimised"),
        ("firered/fireredvad_stream_vad", "static channels optimised"),
        ("firered/fireredvad_stream_vad_with_cache", "half"),
        ("kws/GRU_S", "static"),
        ("kws/LSTM_S", "static operators"),
    ],
)
def test_real_models(tmp_path, name, form):
    source, rows, options = real(name)
    assert_like_its_original(source, tmp_path, form, rows, **options)


def typed(net, outputs):
    """With the types of its outputs, which the tools want, and with their own domain."""
    model = net.model(outputs)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    for port in model.graph.output:
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def whole_sequence(opset=21):
    """Padding of both kinds, activations that quantisers drop, and a state that is cut up."""
    n = Net(opset)
    x, h = n.input("x", (1, 8, "time")), n.input("h", (2, 1, 12))
    y = n.Relu(n.Conv(n.Pad(x, [0, 0, 2, 0, 0, 0]), n.normal(12, 8, 3), n.normal(12)))
    y = n.Clip(n.Conv(y, n.normal(12, 3, 3), group=4, pads=[1, 1]), -1.0, 2.0)
    y = n.MaxPool(n.Pad(y, [0, 0, 1, 0, 0, 0]), kernel_shape=[2], strides=[2])
    y, finals = n.Transpose(y, perm=[2, 0, 1]), []
    for layer, kind in enumerate(["LSTM", "GRU"]):
        weights, start = n.recurrent_weights(kind, 12, 12), n.Slice(h, [layer], [layer + 1], [0])
        y, last = getattr(n, kind)(y, *weights, "", start, hidden_size=12, outputs=2)
        y, finals = n.Squeeze(y, [1]), [*finals, last]
    y = n.Softmax(n.LeakyRelu(n.Add(n.MatMul(y, n.normal(12, 6)), n.normal(6))))
    return typed(n, [y, n.Concat(*finals, axis=0, outputs=["h_out"])])


def one_step():
    n = Net(21)
    x, h = n.input("x", (1, 16)), n.input("h", (1, 24))
    y = n.Gemm(n.Concat(x, h, axis=1), n.normal(48, 40) / 2, n.normal(48), transB=1)
    gate, new = n.Split(y, axis=1, num_outputs=2, outputs=2)
    new = n.Add(n.Mul(n.Sigmoid(gate), n.Tanh(new)), n.Mul(h, 0.5), outputs=["h_out"])
    left, right = (n.MatMul(new, n.normal(24, 8)) for _ in range(2))  # these share a quantisation
    return typed(n, [n.Relu(n.Add(left, right)), new])


FORMS = [
    "dynamic",
    "dynamic unsigned channels optimised",
    "static",
    "static channels optimised",
    "static 16-bit 4-bit",
    "static float-weights",
    "static operators channels",
    "half",
    "half inside optimised",
]


@pytest.mark.parametrize("form", FORMS)
def test_whole_sequences_stream(tmp_path, form):
    source, rows = save(tmp_path, whole_sequence()), Net().normal(24, 8)
    options = {"time": {"x": 2}, "states": {"h": "h_out"}}
    assert_like_its_original(source, tmp_path, form, rows, **options)


@pytest.mark.parametrize("form", FORMS[1::2])
def test_states_are_found(tmp_path, form):
    assert_like_its_original(save(tmp_path, one_step()), tmp_path, form, Net().normal(24, 16))


def test_a_stream_is_the_same_in_any_batch(tmp_path):
    """In ONNX Runtime, a dynamic range spans the batch, so loud neighbours change a result."""
    model = load(shrunk(save(tmp_path, one_step()), tmp_path, "dynamic", None))
    rows = Net().normal(5, 35, 1, 16) * np.logspace(-2, 2, 35)[:, None, None]
    (alone,) = streamed(model, {"x": rows[:, 17].astype(np.float16)}).values()
    for streams in slice(17, 20), slice(None):
        engine = Engine(model, len(rows[0, streams]))
        together = [engine.step({"x": x[streams].astype(np.float16)}) for x in rows]
        own = [y[17 - (streams.start or 0)] for results in together for y in results.values()]
        np.testing.assert_array_equal(own, alone)


def test_the_commands(tmp_path):
    package("onnxruntime")
    net = Net()
    source = save(tmp_path, typed(net, net.MatMul(net.input("x", (1, 8)), net.normal(8, 8))))
    assert "ONNX Runtime: ok" in run("verify", source).stdout
    assert "no verdict" in run("verify", shrunk(source, tmp_path, "dynamic", None)).stdout


def fused(n, x):
    """From x of shape (2, 3, 4)."""
    flat, row = n.Reshape(x, [6, 4]), functools.partial(n.normal, 4)
    for kind, values in ("Relu", []), ("Clip", [-0.5, 0.2]), ("HardSigmoid", [0.3, 0.4]):
        named = {"activation_params": values} if values else {}
        yield n.FusedConv(
            x, n.normal(3, 3, 3), n.normal(3), pads=[2, 0], activation=kind, **named, **MS
        )
    yield n.FusedConv(x, n.normal(3, 3, 1), n.normal(3), x, activation="Tanh", **MS)
    yield n.FusedGemm(
        flat, n.normal(4, 4), row(), activation="LeakyRelu", activation_alpha=0.3, **MS
    )
    sloped = {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.1}
    yield n.FusedGemm(flat, n.normal(5, 4), transB=1, **sloped, **MS)
    yield n.FusedMatMul(x, n.normal(4, 5), alpha=0.5, **MS)
    yield n.FusedMatMul(x, x, transB=1, **MS)
    yield n.FusedMatMul(x, n.normal(3, 5), transA=1, **MS)
    yield n.FusedMatMul(x, x, transA=1, transBatchA=1, transBatchB=1, **MS)
    yield from (n.Gelu(x, **MS), n.BiasGelu(x, row(), **MS), n.QuickGelu(x, alpha=1.2, **MS))
    yield from (n.FastGelu(x, **MS), n.FastGelu(x, row(), **MS))
    yield n.SimplifiedLayerNormalization(x, row(), epsilon=0.1)
    yield n.SkipLayerNormalization(x, n.Tanh(x), row(), **MS)
    outputs = ["norm", "", "", "sum"]
    n.SkipLayerNormalization(x, n.Tanh(x), row(), row(), row(), epsilon=0.1, outputs=outputs, **MS)
    yield from ("norm", "sum")
    yield n.SkipSimplifiedLayerNormalization(x, n.Tanh(x), row(), row(), epsilon=0.1, **MS)


def test_fused_operators(tmp_path):
    net = Net()
    outputs = list(fused(net, net.input("x", (2, 3, 4))))
    assert_same_step(save(tmp_path, typed(net, outputs)), "reference")


def on_integers(n, x):
    """From x of shape (1, 4, 6)."""
    grid, fine = (0.05, np.uint8(120)), (1 / 256, np.uint8(0))
    q = n.QuantizeLinear(x, *grid, **MS)
    weights = n.random.integers(-9, 9, (6, 6)).astype(np.int8)
    columns = np.abs(n.normal(6)) / 9, np.zeros(6, np.int8)
    for result in (
        n.QLinearAveragePool(q, *grid, *grid, kernel_shape=[2], **MS),
        n.QLinearGlobalAveragePool(q, *grid, *grid, **MS),
        n.QLinearLeakyRelu(q, *grid, *grid, alpha=0.3, **MS),
        n.QLinearWhere(n.normal(6) > 0, q, *grid, np.uint8(7), *grid, *grid, **MS),
        n.Pad(q, [0, 0, 1, 0, 0, 2]),
        n.Pad(q, [0, 0, 1, 0, 0, 2], np.uint8(130)),
    ):
        yield n.DequantizeLinear(result, *grid, **MS)
    yield n.DequantizeLinear(q, *fine)  # with another grid than it was made with
    yield n.Cast(q, to=onnx.TensorProto.FLOAT)
    yield n.MatMulIntegerToFloat(
        q, weights, 0.05, columns[0], grid[1], columns[1], n.normal(6), **MS
    )
    bias = n.random.integers(-99, 99, 6).astype(np.int32)
    yield n.QGemm(n.Reshape(q, [4, 6]), *grid, weights, *columns, bias, alpha=0.5, **MS)


def test_integer_operators_are_within_a_step(tmp_path):
    net = Net()
    outputs = list(on_integers(net, net.input("x", (1, 4, 6))))
    path = save(tmp_path, typed(net, outputs))
    x = np.round(net.normal(1, 4, 6) * 200) * np.float32(0.05)  # on the grid, and some beyond it
    ours = Engine(load(path), backend="reference").step({"x": x[None]})
    for name, expected in zip(outputs, session(path).run(outputs, {"x": x}), strict=True):
        if name in outputs[:3]:  # the others leave nothing to round
            np.testing.assert_allclose(ours[name][0], expected, 0, 0.0251)
        else:
            assert_close(ours[name][0], expected)


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        ("Conv", {"domain": "com.microsoft.nchwc"}, "one kind of CPU.*ORT_ENABLE_EXTENDED"),
        ("QLinearConv", {"channels_last": 1, **MS}, "one kind of CPU"),
        ("FusedConv", {"activation": "Odd", **MS}, "activation 'Odd' is not supported"),
        ("SkipLayerNormalization", {"outputs": ["y", "mean"], **MS}, "output 1 is not supported"),
        ("QLinearSigmoid", MS, "no zero point"),
    ],
)
def test_refusals_name_the_file_and_the_node(tmp_path, kind, attributes, message):
    net = Net()
    y = getattr(net, kind)(net.input("x", (1, 1, 1)), 1.0, 1.0, name="odd", **attributes)
    with pytest.raises(ModelError, match=rf"model\.onnx: node 'odd'.*{message}"):
        load(save(tmp_path, typed(net, y)))


def test_a_range_that_is_read_for_itself_cannot_stream(tmp_path):
    net = Net()
    integers, _, _ = net.DynamicQuantizeLinear(net.input("x", ("time", 4)), outputs=3)
    with pytest.raises(ModelError, match=r"DynamicQuantizeLinear.*time= does not support"):
        load(net.save(tmp_path, integers), time={"x": 0})


@pytest.mark.parametrize("make", [fused, on_integers])
def test_a_damaged_node_is_run_or_refused(tmp_path, make):
    net, loads = Net(), 0
    outputs = list(make(net, net.input("x", (2, 3, 4) if make is fused else (1, 4, 6))))
    for seed in range(18):
        model, random = typed(net, outputs), np.random.default_rng(seed)
        node = model.graph.node[random.integers(len(model.graph.node))]
        match seed % 3:
            case 0:
                del node.input[random.integers(len(node.input)) :]
            case 1:
                node.input[random.integers(len(node.input))] = random.choice(["", "x", *node.input])
            case 2:
                name = random.choice(["activation", "activation_params", "alpha", "beta", "axis"])
                node.attribute.append(
                    onnx.helper.make_attribute(name, [7, "x", [0.5]][seed // 3 % 3])
                )
        with contextlib.suppress(ModelError):
            loads += bool(load(save(tmp_path, model)))
    assert 0 < loads < 18
