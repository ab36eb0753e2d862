"""Files written by Intel's converters, or confirmed on the runtimes of their day."""

import numpy as np
import pytest

from support.data import package, shared
from support.ir import assert_same_stream, step
from support.onnx_models import assert_close
from voxloom.engine import Engine, load


def test_single_layers():
    folders = sorted(shared("ir/layers").iterdir())
    assert len(folders) >= 30
    for folder in folders:
        model, arrays = load(folder / "model.xml"), np.load(folder / "io.npz")
        outputs = step(model, {name: arrays[f"in{n}"] for n, name in enumerate(model.inputs)})
        assert len(model.inputs) + len(outputs) == len(arrays), folder.name
        for number, y in enumerate(outputs.values()):
            expected = arrays[f"expected{number}"]
            np.testing.assert_allclose(y, expected, 0, 1e-4, err_msg=folder.name, strict=True)


def test_version_1_names_its_input_and_gains_a_batch_axis():
    model = load(shared("ir/layers/version1/model.xml"))
    assert (model.inputs, model.outputs) == ({"data": (1, 4, 5, 6)}, {"fc": (1, 3)})


@pytest.mark.parametrize("version", [2, 4, 5, 7, 11])
def test_converted_kaldi_lstm_gives_kaldis_scores(version):
    def archive(name):
        path = shared(f"kaldi/nnet1_lstm/{name}.ark")
        with package("kaldi_native_io").SequentialFloatMatrixReader(f"ark:{path}") as reader:
            return [np.array(matrix) for _, matrix in reader]

    model = load(shared(f"ir/kaldi-converted/nnet1_lstm_v{version}/model.xml"))
    assert len(model.states) == 4
    engine, (name,) = Engine(model), model.inputs
    for features, expected in zip(archive("input"), archive("output_nosoftmax"), strict=True):
        engine.reset()
        (scores,) = engine.run({name: features}).values()
        np.testing.assert_allclose(scores[:, 0], expected, 0, 1e-4)


def test_bidirectional_fp16_gru_in_tensor_iterators():
    (path,) = shared("ir/gru-v6").glob("*.xml")
    model, arrays = load(path), np.load(path.with_suffix(".io.npz"))
    outputs = step(model, {"data": arrays["input"]})
    flat = np.concatenate([outputs[name].ravel() for name in sorted(outputs)])
    assert_close(flat, arrays["outputs_flat_in_name_order"])
    # Ten rounds each way, the first from a constant state, share two matrices each way.
    weights = [node.weights for node in model.graph.nodes if hasattr(node, "weights")]
    assert (len(weights), len({array.ctypes.data for array in weights})) == (38, 4)


@pytest.mark.parametrize("name", ["basic_lstm_s", "gru_s", "lstmp_s"])
def test_stateful_keyword_models(name):
    path = shared(f"ir/stateful-v11/kws_{name}_stateful.xml")
    model, clip = load(path), np.load(shared("models/kws/clips.npz"))["hop320"][7]
    assert model.states
    assert_same_stream(path, model, {"x": clip.reshape(-1, *model.inputs["x"])})
