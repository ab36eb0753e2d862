"""Networks against the results of Kaldi itself."""

import re

import numpy as np
import pytest

from support.data import shared
from support.kaldi import CASES, assert_same, read_archive, scores
from voxloom.engine import ModelError, load
from voxloom.engine.formats import custom


def compare(model, folder, expected):
    ivectors = read_archive(folder / "ivectors.txt", "Vector") if len(model.inputs) > 1 else {}
    results = read_archive(folder / expected)
    for key, frames in read_archive(folder / "input.ark").items():
        assert_same(scores(model, frames, ivectors.get(key))["output"], results.pop(key))
    assert not results


@pytest.mark.parametrize("file", ["model.nnet", "model.txt"])
@pytest.mark.parametrize("name", ["nnet1_cnn", "nnet1_dnn", "nnet1_lstm"])
def test_nnet1(name, file):
    folder = shared(f"kaldi/{name}")
    compare(load(folder / file), folder, "output.ark")
    compare(load(folder / file, softmax=False), folder, "output_nosoftmax.ark")
    counts = folder / "model.counts"
    compare(load(folder / file, softmax=False, counts=counts), folder, "output_loglikes.ark")


def test_the_large_lstm():
    folder = shared("kaldi/nnet1_lstm_large")
    compare(load(folder / "model.nnet", softmax=False), folder, "output_nosoftmax.ark")


@pytest.mark.parametrize("file", ["model.raw", "model.txt"])
@pytest.mark.parametrize("name", ["nnet3_fast_lstmp", "nnet3_tdnn", "nnet3_tdnnf"])
def test_nnet3(name, file):
    folder = shared(f"kaldi/{name}")
    model = load(folder / file)
    assert f"right-context: {model.lookahead}\n" in (folder / "info.txt").read_text()
    compare(model, folder, "output.ark")
    compare(load(folder / file, subsampling=3), folder, "output_sub3.ark")


OWN = sorted(
    path.name
    for path in CASES.iterdir()
    if path.suffix in (".raw", ".nnet", ".mdl", ".txt") and path.with_suffix(".ark").exists()
)


@pytest.mark.parametrize("file", OWN)
def test_every_component_on_short_and_long_utterances(file):
    compare(load(CASES / file), CASES, (CASES / file).with_suffix(".ark").name)


@pytest.mark.parametrize(
    ("file", "options", "expected"),
    [
        ("tdnn_lstm.mdl", {"counts": "tdnn_lstm.mdl", "subsampling": 3}, "tdnn_lstm_priors_sub3"),
        ("tdnn_lstm.raw", {"counts": "tdnn_lstm.txt", "subsampling": 3}, "tdnn_lstm_priors_sub3"),
        ("tdnn_lstm.raw", {"counts": "counts.txt", "subsampling": 3}, "tdnn_lstm_priors_sub3"),
        ("lstm.nnet", {"feature_transform": "transform.nnet"}, "lstm_transformed"),
        ("lstm.nnet", {"counts": "lstm.counts"}, "lstm_log_priors"),
        ("pooling.nnet", {"softmax": False}, "pooling_no_softmax"),
    ],
)
def test_options_match_kaldis(file, options, expected, monkeypatch):
    monkeypatch.chdir(CASES)
    compare(load(file, **options), CASES, f"{expected}.ark")


def test_an_ivector_can_be_a_constant():
    frames = read_archive(CASES / "input.ark")["u17"]
    ivector = read_archive(CASES / "ivectors.txt", "Vector")["u17"]
    model = load(CASES / "cnn_attention.raw", constants={"ivector": ivector})
    assert model.inputs == {"input": (4,)}
    assert_same(scores(model, frames)["output"], read_archive(CASES / "cnn_attention.ark")["u17"])


def test_a_delay_of_three_frames_is_one_memory_of_three_rows():
    assert load(CASES / "tdnn_lstm.raw").states["l2.cm[0:3]"] == (3, 3)


def test_inner_layers_keep_time_with_the_output():
    frames = read_archive(CASES / "input.ark")["u17"]
    both = scores(load(CASES / "gru.raw", outputs=["s", "oc", "output"]), frames)
    assert_same(both["output"], read_archive(CASES / "gru.ark")["u17"])
    np.testing.assert_array_equal(both["oc"], both["output"][:, :2])
    np.testing.assert_array_equal(both["s"][2:], both["output"][:-2, 2:])

    both = scores(load(CASES / "lstm.nnet", outputs=["lstmprojected1", "splice2"]), frames)
    np.testing.assert_array_equal(both["lstmprojected1"][1:], both["splice2"][:-1, 3:])


def test_files_of_older_releases(tmp_path):
    """They have no <Nnet>, no <!EndOfComponent> and no training settings."""
    (tmp_path / "old").write_text("<affinetransform> 1 2\n [\n 1 2 ]\n [ 3 ]\n<sigmoid> 1 1\n")
    result = scores(load(tmp_path / "old"), np.array([[1, -1.5]]))["output"]
    assert_same(result, np.array([[1 / (1 + np.exp(-1))]]))


def test_a_closing_tag_with_no_slash(tmp_path):
    content = (CASES / "gru.raw").read_bytes().replace(b"</NaturalGradient", b"<NaturalGradient")
    (tmp_path / "old").write_bytes(content)
    compare(load(tmp_path / "old"), CASES, "gru.ark")


@pytest.mark.parametrize("file", ["parallel.txt", "tdnn_lstm.txt"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_text_as_an_editor_saves_it(file, newline, tmp_path):
    (tmp_path / file).write_text((CASES / file).read_text(), "utf-8-sig", newline=newline)
    compare(load(tmp_path / file), CASES, file.replace(".txt", ".ark"))


@pytest.mark.parametrize("file", ["model.nnet", "model.txt"])
def test_a_bidirectional_nnet1_is_refused(file):
    with pytest.raises(ModelError, match="bidirectional: it needs the whole utterance"):
        load(shared("kaldi/nnet1_blstm") / file)


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        ("bidirectional.raw", {}, "is bidirectional: 'b.*needs the whole utterance"),
        ("statistics.raw", {}, "StatisticsExtractionComponent, StatisticsPoolingComponent"),
        ("gaussians.mdl", {}, "Gaussian mixtures"),
        ("tdnn_lstm.raw", {"outputs": ["output-xent"]}, "unsupported component: Distribute"),
        ("tdnn_lstm.raw", {"constants": {"ivector": [1, 2, 3]}}, "takes 2 values.* has 3"),
        ("tdnn_lstm.raw", {"constants": {"ivector": [1, np.nan]}}, "not finite"),
        ("tdnn_lstm.raw", {"constants": {"vector": 0}}, "'vector', which is no input"),
        ("lstm.nnet", {"outputs": ["splice1"]}, "the model has .*'splice2'"),
        ("lstm.nnet", {"shapes": {"input": [4]}}, "shapes does not apply"),
    ],
)
def test_refusals(file, options, cause):
    with pytest.raises(ModelError, match=f"{file}: .*{cause}"):
        load(CASES / file, **options)


def nnet3(source, kind="NoOpComponent", fields="<Dim> 2"):
    return (
        f"<Nnet3>\ninput-node name=input dim=2\ncomponent-node name=a component=a input={source}\n"
        "output-node name=output input=a\n\n"
        f"<NumComponents> 1 <ComponentName> a <{kind}> {fields} </{kind}> </Nnet3>"
    )


def nnet1(*components):
    return "<Nnet> " + "".join(f"{text} <!EndOfComponent> " for text in components) + "</Nnet>"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (nnet1("<Odd> 2 2 <X> 1", "<Tanh> 2 2", "<Odder> 2 2"), "components: Odd, Odder."),
        (nnet1("<Tanh> 2 2", "<Tanh> 3 3"), "tanh2: it takes 3 values, but is given 2"),
        (nnet1("<AddShift> 2 2 [ 1 inf ]"), "addshift1: its array 1 holds NaN or infinity"),
        (nnet1("<AddShift> 2 2 [ 1,5 2 ]"), "addshift1: expected a number, but found '1,5'"),
        (nnet1("<Splice> 2 2 [ 1001 ]"), "further than 1,000 frames"),
        (nnet1("<Tanh> 2 2") * 2, "expected a component"),
        (nnet1("<Tanh> 2 2")[:-7], "cut short"),
        (nnet3("Sum(input, Offset(a, -1))"), "has no IfDefined"),
        (nnet3("Sum(input, IfDefined(a))"), "'a' reads its own value"),
        (nnet3("IfDefined(Offset(a, -1))"), "has no start"),
        (nnet3("Round(input, 3)"), "Round is supported on 'ivector' only"),
        (nnet3("Switch(input, input)"), "unsupported descriptor: 'Switch'"),
        (nnet3("Append(input, input)"), "node 'a': it takes 2 values, but is given 4"),
        (nnet3("b"), "it reads 'b', which is no input or component node"),
        (nnet3("IfDefined(" * 40 + "input" + ")" * 40), "nested more than 32 deep"),
        (nnet3("input", "BatchNormComponent", "<Count> 0"), "no statistics"),
    ],
)
def test_faults_are_named(text, cause, tmp_path):
    (tmp_path / "model").write_text(text)
    with pytest.raises(ModelError, match=re.escape(cause)):
        load(tmp_path / "model")


@pytest.mark.parametrize(
    "text",
    [
        nnet1("<Tilt> 2 2 <Gain> 0.5 <Bias> [ 1 2 ]"),
        nnet3("input", "Tilt", "<Dim> 2 <Gain> 0.5 <Bias> [ 1 2 ]"),
    ],
)
def test_a_component_written_in_python(text, tmp_path, monkeypatch):
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    tilt = custom.register_layer("Tilt")
    tilt(lambda layer, x: x * layer.attributes["Gain"] + layer.weights["Bias"])
    (tmp_path / "model").write_text(text)
    frames = np.arange(10.0).reshape(5, 2)
    assert_same(scores(load(tmp_path / "model"), frames)["output"], frames / 2 + [1, 2])
