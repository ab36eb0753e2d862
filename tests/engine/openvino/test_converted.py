"""Real ONNX models, converted by today's OpenVINO and compared with it."""

import numpy as np
import pytest

from support import data
from support.ir import assert_same_stream, noise, request
from support.onnx_models import assert_close, streamed
from voxloom.engine import ModelError, load

CELL = {"h": "h_out", "c": "c_out"}
CACHES = {name: f"{name}_out" for name in ("conv_cache", "tra_cache", "inter_cache")}
# Each model's signal, its shape, and the states.
MODELS = {
    "silero": ("input", (1, 576), {"state": "stateN"}),
    "dtln/model_1": ("input_2", (1, 1, 257), {"input_3": "tf_op_layer_stack_2"}),
    "dtln/model_2": ("input_4", (1, 1, 512), {"input_5": "tf_op_layer_stack_5"}),
    "gtcrn/gtcrn": ("mix", (1, 257, 1, 2), CACHES),
    "firered/fireredvad_stream_vad_with_cache": ("feat", (1, 1, 80), {"caches_in": "caches_out"}),
    "kws/Basic_LSTM_S": ("x", (1, 1, 10), CELL),
    "kws/GRU_S": ("x", (1, 1, 10), {"h": "h_out"}),
    "kws/LSTM_S": ("x", (1, 10), CELL),
}


def read(name):
    named = {"silero": data.silero, "nsnet2": data.nsnet2}
    source = named[name]() if name in named else data.shared(f"models/{name}.onnx")
    return data.package("openvino").convert_model(source)


def save(model, folder, half=False):
    data.package("openvino").save_model(model, folder / "model.xml", compress_to_fp16=half)
    return folder / "model.xml"


def frames_of(name, count=25):
    signal, shape, _ = MODELS[name]
    if shape[-1] in (512, 576):
        return {signal: data.speech()[8000:][: count * shape[-1]].reshape(count, *shape)}
    return {signal: np.abs(noise(count, *shape))}


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_states_as_ports(tmp_path, name, half):
    signal, shape, states = MODELS[name]
    path = save(read(name), tmp_path, half)
    constants = {"sr": np.array(16000)} if name == "silero" else {}
    model = load(path, shapes={signal: shape}, constants=constants)
    assert list(model.states) == list(states)
    assert_same_stream(path, model, frames_of(name), states, constants)


@pytest.mark.parametrize("name", [name for name in MODELS if "kws" not in name])
def test_made_stateful(tmp_path, name):
    signal, shape, states = MODELS[name]
    source, passes = read(name), data.package("openvino.passes")
    source.reshape({signal: shape} | ({"state": (2, 1, 128)} if name == "silero" else {}))
    manager = passes.Manager()
    manager.register_pass(passes.MakeStateful(states))
    manager.run_passes(source)
    path = save(source, tmp_path, half=True)
    constants = {"sr": np.array(16000)} if name == "silero" else {}
    model = load(path, constants=constants)
    assert (list(model.inputs), len(model.states)) == ([signal], len(states))
    assert_same_stream(path, model, frames_of(name), constants=constants)


def test_silero_asks_for_what_is_open_and_takes_its_other_branch(tmp_path):
    path = save(read("silero"), tmp_path)
    with pytest.raises(ModelError, match=r'shapes=\{"input": \(1, \?\)\}.*constants=\{"sr"'):
        load(path)
    constants = {"sr": np.array(8000)}
    model = load(path, shapes={"input": (1, 288)}, constants=constants)
    frames = {"input": data.speech()[8000::2][: 20 * 288].reshape(20, 1, 288)}
    assert_same_stream(path, model, frames, {"state": "stateN"}, constants)


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize(
    ("name", "signal", "width"),
    [("nsnet2", "input", 161), ("firered/fireredvad_stream_vad", "feat", 80)],
)
def test_time_streams_a_whole_sequence_model(tmp_path, name, signal, width, half):
    path, x = save(read(name), tmp_path, half), noise(60, width)
    (ours,) = streamed(load(path, time={signal: 1}), {signal: x}).values()
    assert_close(ours[:, 0, 0], request(path).infer({signal: x[None]})[0][0])


def test_pinning_the_axis_of_a_tensor_iterator_is_refused(tmp_path):
    ov, ops = data.package("openvino"), data.package("openvino.opset13")
    x, frame, state = ops.parameter([1, -1, 4], name="x"), *map(ops.parameter, [[1, 1, 4]] * 2)
    new, node = ops.tanh(frame + state), ops.tensor_iterator()
    node.set_body(ov.Model([new], [frame, state]))
    node.set_sliced_input(frame, x.output(0), 0, 1, 1, -1, 1)
    node.set_merged_input(state, ops.constant(noise(1, 1, 4)).output(0), new.output(0))
    path = save(ov.Model([node.get_iter_value(new.output(0), -1)], [x]), tmp_path)
    with pytest.raises(ModelError, match=r"TensorIterator.*start afresh"):
        load(path, shapes={"x": (1, 3, 4)})
    model = load(path, shapes={"x": (1, 3, 4)}, separate_windows=True)
    assert_same_stream(path, model, {"x": noise(2, 1, 3, 4)})


def test_pinning_the_time_axis_is_refused(tmp_path):
    path = save(read("nsnet2"), tmp_path)
    with pytest.raises(ModelError, match=r'start afresh.*time=\{"input": 1\}'):
        load(path, shapes={"input": (1, 3, 161)})
    model = load(path, shapes={"input": (1, 3, 161)}, separate_windows=True)
    assert_same_stream(path, model, {"input": noise(2, 1, 3, 161)})


def test_low_latency_transformation(tmp_path):
    """It leaves cells, and variables whose initial values are worked out from shapes."""
    source, passes = read("nsnet2"), data.package("openvino.passes")
    source.reshape({"input": (1, 1, 161)})
    manager = passes.Manager()
    manager.register_pass(passes.LowLatency2())
    manager.run_passes(source)
    path = save(source, tmp_path)
    model = load(path)
    assert len(model.states) == 2
    assert_same_stream(path, model, {"input": noise(20, 1, 1, 161)})
