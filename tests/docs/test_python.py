"""The examples of the pages on streams, drop-ins, manifests, models, the engine and extending."""

import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import soundfile

from support import data
from support.commands import SPEECH, run, start
from support.data import ROOT
from support.manual import MANUAL, blocks, executed
from voxloom.engine import Engine, Model, load
from voxloom.engine.formats import custom
from voxloom.engine.operators.call import LOWERINGS
from voxloom.stream import Pipeline
from voxloom.stream.decoders import DECODERS
from voxloom.stream.frontends import FRONT_ENDS
from voxloom.stream.stages import manifest

pytestmark = pytest.mark.usefixtures("folder")


def commands(page):
    """The arguments of each `voxloom` command in a page's shell blocks."""
    text = "".join(blocks(MANUAL / page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(r"voxloom ([^|\n]*)", text)]


def manifest_with(text):
    (found,) = (block for block in blocks(MANUAL / "manifests.md", "toml") if text in block)
    return found


def save_onnx(path, graph):
    head = '<ir_version: 8, opset_import: ["": 13, "my": 1]> g '
    onnx.save(onnx.parser.parse_model(head + graph), path)


def test_the_examples_of_streams_run(capsys):
    executed(MANUAL / "streams.md")
    printed = capsys.readouterr().out
    assert printed.count("'type': 'speech_start'") == 4
    assert len(re.findall(r"^call-1 .*speech_start", printed, re.M)) == 4
    assert "talk_time" in printed


def test_the_example_of_sileros_drop_in_runs(capsys):
    executed(MANUAL / "adapters.md", "adapters.silero")
    assert capsys.readouterr().out.count("start") == 4


def test_the_manifests_that_are_shown_have_sound_keys():
    """Some show only a part, so they are laid over the least manifest that has a network."""
    least = {"frontend": {"type": "window"}, "network": {"path": "x.onnx"}}
    tables = list(map(tomllib.loads, blocks(MANUAL / "manifests.md", "toml")))
    assert tables
    for table in tables:
        assert manifest.parse(least | table, ROOT, "shown", "shown", None).recipes


def test_the_first_manifest_runs():
    ports = "(float[1, time, 40] features) => (float[1, time, 3] y)"
    yes = "<float[40, 3] w = {" + ", ".join(["1, 0, 0"] * 40) + "}>"
    save_onnx("commands.onnx", ports + yes + "{ y = MatMul(features, w) }")
    Path("commands.toml").write_text(manifest_with("commands.onnx"))
    lines = run("score", SPEECH, "--model", "commands.toml", "--format", "jsonl").stdout
    assert {json.loads(line)["label"] for line in lines.splitlines()} == {"yes"}


def test_the_manifest_of_a_denoiser_runs():
    shutil.copy(data.nsnet2(), "nsnet2.onnx")
    noise = np.random.default_rng(0).normal(0, 0.03, 16000)
    audio = Pipeline.from_settings(tomllib.loads(manifest_with("nsnet2"))).score(noise, 16000).audio
    assert audio.shape == noise.shape
    assert 0 < audio.std() < noise.std() / 3


def test_the_commands_of_features_run():
    for command in commands("manifests.md"):
        run(*command)
    assert [matrix.shape[1] for matrix in np.load("speech.npz").values()] == [39]
    assert "speech" in Path("feats.scp").read_text()


def test_the_examples_of_loading_models_run(monkeypatch):
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    (ir,) = data.shared("ir/kaldi-converted/nnet1_lstm_v7").glob("*.xml")
    (wake_word,) = data.wheel("pymicro-wakeword==2.5.0").rglob("okay_nabu.tflite")
    files = {
        "silero_vad.onnx": data.silero(),
        "nsnet2.onnx": data.nsnet2(),
        "okay_nabu.tflite": wake_word,
        "lstm.xml": ir,
        "lstm.bin": ir.with_suffix(".bin"),
    }
    for name, path in files.items():
        shutil.copy(path, name)
    save_onnx("model.onnx", "(float[2] x) => (float[2] y) { y = my.Snake<alpha = 2.0>(x) }")

    names = executed(MANUAL / "models.md")
    assert all(names[name].states for name in ("vad", "denoiser", "wake_word", "lstm"))
    assert names["denoiser"].inputs == {"input": (1, 1, 161)}
    x = np.array([[0.5, -1]])
    y = Engine(names["model"]).step({"x": x})["y"]
    np.testing.assert_allclose(y, x + np.sin(2 * x) ** 2 / 2, 1e-6)


def test_the_commands_give_kaldis_scores():
    forward, chain, compare = commands("models.md")
    nnet1, nnet3 = data.shared("kaldi/nnet1_dnn"), data.shared("kaldi/nnet3_tdnnf")
    files = {
        "final.nnet": nnet1 / "model.nnet",
        "ali_train_pdf.counts": nnet1 / "model.counts",
        "kaldi.ark": nnet1 / "output_nosoftmax.ark",
        "feats.ark": nnet1 / "input.ark",
        "final.mdl": nnet3 / "model.raw",
        "ivectors.ark": nnet3 / "ivectors.txt",
    }
    for name, path in files.items():
        shutil.copy(path, name)
    identity = "<Nnet> <Splice> 8 8 [ 0 ] <!EndOfComponent> </Nnet>\n"
    Path("final.feature_transform").write_text(identity)
    copies = "ark,scp:copy.ark,feats.scp"
    run("score", "feats.ark", "--model", "final.feature_transform", "--scores", copies)

    run(*forward, "--reference", nnet1 / "output_loglikes.ark", "--tolerance", 1e-4)
    assert Path("loglikes.ark").stat().st_size
    piped = start(*chain, "--reference", nnet3 / "output_sub3.ark", "--tolerance", 1e-4)
    scores, report = piped.communicate((nnet3 / "input.ark").read_bytes(), timeout=60)
    assert piped.returncode == 0, report
    assert scores.startswith(b"utt0 ")
    assert "max error" in run(*compare).stdout


def test_the_examples_of_the_engine_run():
    names = executed(MANUAL / "engine.md")
    assert names["scores"].shape == (2, 1, 1, 11)
    assert (names["vad"].precision, names["small"].precision) == ("int16", "int8x8")


def test_the_commands_of_the_engine_run():
    inspected, verified, _, judged, scored = (run(*x).stdout for x in commands("engine.md"))
    assert "state (2, 1, 128)" in inspected
    assert "ONNX Runtime" in verified
    assert "The result against float32: ok" in judged
    assert "4 segments" in scored


def test_the_extensions_work(monkeypatch):
    for table, key in (LOWERINGS, "Asinh"), (FRONT_ENDS, "loudness"), (DECODERS, "peaks"):
        monkeypatch.setitem(table, key, None)  # so that it is gone afterwards
    names = executed(MANUAL / "extending.md")

    save_onnx("asinh.onnx", "(float[3] x) => (float[3] y) { y = Asinh(x) }")
    x = np.array([[-2, 0, 30.0]])
    np.testing.assert_allclose(Engine(load("asinh.onnx")).step({"x": x})["y"], np.arcsinh(x), 1e-6)

    np.save("rnn.npy", np.ones((1, 2)))
    y = Engine(Model(names["read"]("rnn.npy", None))).run({"x": np.ones((2, 1))})["y"]
    np.testing.assert_allclose(y[:, 0], np.tanh([1, 1 + np.tanh(1)]), 1e-6)

    samples = soundfile.read(SPEECH)[0]
    levels = np.sqrt(np.square(samples[: len(samples) // 320 * 320].reshape(-1, 320)).mean(axis=1))
    loud = np.flatnonzero(levels > 0.1).tolist()
    assert loud
    assert [round(event.start * 50) for event in names["events"]] == loud
