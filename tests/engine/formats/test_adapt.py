"""The options of `load` that serve every format."""

import numpy as np
import onnx.parser
import pytest
from scipy.special import log_softmax

from support.kaldi import CASES, assert_same, read_archive, scores
from voxloom.engine import Engine, ModelError, load

COUNTS = np.array([1, 2, 3, 10])


def frames(key="u17"):
    return read_archive(CASES / "input.ark")[key]


@pytest.mark.parametrize("key", ["u1", "u4", "u17"])
@pytest.mark.parametrize(("left", "right"), [(2, 0), (0, 3), (5, 2)])
def test_context_feeds_the_edge_frames_again(left, right, key):
    padded = np.pad(frames(key), [(left, right), (0, 0)], "edge")
    plain = load(CASES / "lstm.nnet")
    model = load(CASES / "lstm.nnet", context=(left, right))
    assert model.lookahead == plain.lookahead + left + right
    np.testing.assert_array_equal(
        scores(model, frames(key), backend="reference")["output"],
        scores(plain, padded, backend="reference")["output"][left + right :],
    )


def test_all_at_once():
    transformed = scores(load(CASES / "transform.nnet"), np.pad(frames(), [(1, 2), (0, 0)], "edge"))
    whole = scores(load(CASES / "tdnn_lstm.raw"), transformed["output"], [1.0, -1.0])["output"]
    model = load(
        CASES / "tdnn_lstm.raw",
        feature_transform=CASES / "transform.nnet",
        softmax=False,
        context=[1, 2],
        subsampling=4,
    )
    logits = scores(model, frames(), [1.0, -1.0])["output"]
    assert_same(log_softmax(logits, axis=1), whole[3::4])
    assert not np.allclose(logits, whole[3::4], atol=0.1)


def test_rows_stay_zero_until_there_is_one():
    model = load(CASES / "lstm.nnet", softmax=False, counts=CASES / "lstm.counts")
    assert not Engine(model).step({"input": frames("u1")})["output"].any()


def onnx_model(folder, body):
    text = f"""<ir_version: 8, opset_import: ["": 13]>
        g (float[1, 4] x) => (float[1, 4] y) {{ h = Tanh(x) \n {body} }}"""
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    (folder / "counts").write_text(f"{COUNTS}")
    return folder / "model.onnx"


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_softmax_and_priors_in_another_format(op, tmp_path):
    path, logits = onnx_model(tmp_path, f"y = {op}(h)"), np.tanh(frames())
    priors = np.log(COUNTS / COUNTS.sum())
    for options, expected in [
        ({"softmax": False}, logits),
        ({"softmax": False, "counts": tmp_path / "counts"}, logits - priors),
        ({"counts": tmp_path / "counts"}, log_softmax(logits, axis=1) - priors),
    ]:
        assert_same(scores(load(path, **options), frames())["y"][:, 0], expected)


@pytest.mark.parametrize("body", ["s = Softmax(h) \n y = Neg(s)", "e = Exp(h) \n y = Div(e, x)"])
def test_only_a_final_softmax_is_dropped(body, tmp_path):
    with pytest.raises(ModelError, match="no softmax to drop"):
        load(onnx_model(tmp_path, body), softmax=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"softmax": "no"}, "softmax must be True or False"),
        ({"context": 3}, "context must be two numbers"),
        ({"context": (-1, 0)}, "context must be two numbers"),
        ({"subsampling": 0}, "subsampling must be a whole number"),
        ({"counts": [1, 2]}, "counts must be a file's name"),
        ({"counts": "missing"}, "counts: missing: No such file"),
        ({"counts": "counts.txt"}, "counts for 10 classes, but output 'output' has 5"),
        ({"counts": "gru.raw"}, "holds no priors"),
        ({"counts": "input.ark"}, "expected counts between"),
        ({"feature_transform": "pooling.nnet"}, "gives 5 values, but the network takes 4"),
        ({"feature_transform": "counts.txt"}, "counts.txt: not a model"),
    ],
)
def test_wrong_options(options, cause, monkeypatch):
    monkeypatch.chdir(CASES)
    with pytest.raises(ModelError, match=f"lstm.nnet: .*{cause}"):
        load("lstm.nnet", **options)
