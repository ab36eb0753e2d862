"""Models as their makers ship them, against ONNX Runtime, with state carried over real speech."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support.data import nsnet2, package, shared, silero, speech
from support.onnx_models import assert_close, session, streamed
from voxloom.engine import Engine, ModelError, load

pytestmark = pytest.mark.filterwarnings("error")


def frames(size, hop, seconds=10, every=1):
    return sliding_window_view(speech()[: 16000 * seconds : every], size)[::hop]


def spectra(size, hop, seconds=10):
    return np.fft.rfft(frames(size, hop, seconds) * np.hanning(size + 1)[:-1] ** 0.5)


def filterbanks():
    features = package("python_speech_features").logfbank(speech()[:160000] * 32768, nfilt=80)
    return ((features - features.mean(0)) / features.std(0)).astype(np.float32)


def assert_same_stream(path, rows, states, **options):
    """Loads with inferred states, which must be `states`."""
    model, oracle = load(path, **options), session(path)
    assert list(model.states) == list(states)
    ((name, shape),), (output,) = model.inputs.items(), model.outputs
    rows = rows.astype(np.float32).reshape(-1, *shape)
    feed = {key: np.zeros(shape, np.float32) for key, shape in model.states.items()}
    feed |= {key: np.array(value) for key, value in options.get("constants", {}).items()}
    expected = []
    for row in rows:
        result, *new = oracle.run([output, *states.values()], {**feed, name: row})
        feed.update(zip(states, new, strict=True))
        expected.append(result)
    assert np.ptp(expected) > 0.3
    assert_close(Engine(model).run({name: rows})[output], np.array(expected))


@pytest.mark.parametrize(
    ("file", "rate"),
    [("silero_vad.onnx", 16000), ("silero_vad.onnx", 8000), ("silero_vad_16k_op15.onnx", 16000)],
)
def test_silero(file, rate):
    every = 16000 // rate
    rows = frames(576 // every, 512 // every, every=every)
    options = {"shapes": {"input": (1, 576 // every)}, "constants": {"sr": rate}}
    assert_same_stream(silero(file), rows, {"state": "stateN"}, **options)


def test_silero_asks_for_all_that_is_open_and_nothing_else():
    with pytest.raises(ModelError) as caught:
        load(silero())
    message = str(caught.value)
    assert 'shapes={"input": (1, ?)}' in message
    assert 'constants={"sr": ...}' in message
    assert "state" not in message


def test_silero_sequence_export():
    path, rows = silero("silero_vad_16k_sequence.onnx"), frames(576, 512)
    zeros = np.zeros((1, 1, 128), np.float32)
    probabilities, h, c = session(path).run(None, {"input": rows, "h": zeros, "c": zeros})
    engine = Engine(load(path, time={"input": 0}))
    assert engine.model.outputs == {"speech_probs": (1,)}
    assert_close(engine.run({"input": rows})["speech_probs"][:, 0], probabilities)
    state = engine.query_state()
    assert list(state) == ["h", "c"]
    assert_close(state["h"], h)
    assert_close(state["c"], c)


def test_dtln_first_stage():
    rows = np.abs(np.fft.rfft(frames(512, 128)))
    assert_same_stream(shared("models/dtln/model_1.onnx"), rows, {"input_3": "tf_op_layer_stack_2"})


def test_dtln_second_stage():
    path = shared("models/dtln/model_2.onnx")
    assert_same_stream(path, frames(512, 128) * 4, {"input_5": "tf_op_layer_stack_5"})


@pytest.mark.parametrize(
    ("name", "features", "states"),
    [
        ("Basic_LSTM_S", "hop320", "hc"),
        ("LSTM_L", "hop320", "hc"),
        ("LSTM_S", "hop640", "hc"),
        ("GRU_S", "hop640", "h"),
    ],
)
def test_keywords(name, features, states):
    rows = np.load(shared("models/kws/clips.npz"))[features][::60]
    assert_same_stream(shared(f"models/kws/{name}.onnx"), rows, {s: f"{s}_out" for s in states})


@pytest.mark.parametrize("file", ["gtcrn.onnx", "gtcrn_simple.onnx"])
def test_gtcrn(file):
    spectrum = spectra(512, 256, seconds=4)
    states = {name: f"{name}_out" for name in ("conv_cache", "tra_cache", "inter_cache")}
    rows = np.stack([spectrum.real, spectrum.imag], -1)
    assert_same_stream(shared(f"models/gtcrn/{file}"), rows, states)


def test_firered_with_cache():
    path = shared("models/firered/fireredvad_stream_vad_with_cache.onnx")
    states = {"caches_in": "caches_out"}
    assert_same_stream(path, filterbanks(), states, shapes={"feat": (1, 1, 80)})
    with pytest.raises(ModelError, match="streams as it is: pass one step's shape in shapes="):
        load(path, time={"feat": 1})


def assert_same_sequence(path, name, rows):
    model = load(path, time={name: 1})
    (output,) = model.outputs
    assert (model.lookahead, model.stride) == (0, 1)
    (expected,) = session(path).run([output], {name: rows[None]})
    assert_close(streamed(model, {name: rows})[output][:, 0, 0], expected[0])
    with pytest.raises(ModelError, match=f'pass time={{"{name}": 1}}'):
        load(path, shapes={name: (1, 1, rows.shape[1])})


def test_firered_whole_sequence():
    assert_same_sequence(shared("models/firered/fireredvad_stream_vad.onnx"), "feat", filterbanks())


def test_nsnet2():
    rows = np.log10(np.maximum(np.abs(spectra(320, 160)) ** 2, 1e-12))
    assert_same_sequence(nsnet2(), "input", rows.astype(np.float32))
