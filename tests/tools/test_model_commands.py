"""inspect, verify and compile."""

import re

import numpy as np
import pytest

from support import data
from support.commands import SPEECH, run
from support.graphs import random_inputs, small_lstm
from support.kaldi import CASES
from support.onnx_models import Net
from support.pipelines import TINY, place_weights
from voxloom.engine import Model, load, register_layer
from voxloom.engine.codegen import maths
from voxloom.engine.formats import custom
from voxloom.engine.graph.builder import Builder
from voxloom.tools.peers import runtimes


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = small_lstm()
    model.save("lstm.vlm")
    np.savez("train.npz", a=random_inputs(model, 40)["x"], b=random_inputs(model, 9, 1)["x"])
    np.savez("loud.npz", c=random_inputs(model, 30, 2)["x"] * 30)
    return tmp_path


def test_inspect_shows_ports_profile_plan_and_picture(files):
    shown = run("inspect", "lstm.vlm", "--layers", "--profile", "--plan", "--graph", "g.dot").stdout
    assert re.search(r"input +x \(40,\).*state +h \(36,\)", shown, re.S)
    assert re.search(r"\d+% +21,888 +[\d.]+ +gates", shown)
    assert "bytes for each stream of a batch" in shown
    picture = (files / "g.dot").read_text()
    assert '"gates\\naffine 76→144"' in picture
    assert picture.count("style=dashed") == 2


def test_inspect_says_what_to_pass_for_an_open_model():
    assert "--shape INPUT=D,D,..." in run("inspect", data.silero(), status=1).stderr
    shown = run("inspect", data.silero(), "--shape", "input=1,288", "--constant", "sr=8000").stdout
    assert "state (2, 1, 128)" in shown


def test_inspect_shows_parts_and_keeps_names_as_text(files, monkeypatch):
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    register_layer("Odd")(lambda layer, x: x)
    b = Builder()
    with b.layer('a"];\\'):
        x = b.input("x", (3,)) + 1
    (y,) = custom.lower(b, custom.CustomLayer(type="Odd", name="mine"), [x], 1)
    Model(b.finish({"y": y * y})).save("cut.vlm")
    shown = run("inspect", "cut.vlm", "--graph", "g.dot").stdout
    assert re.search(r"part 1 .*cut by +layer 'mine' \(Odd\).*part 2", shown, re.S)
    assert '"a\\"];\\\\\\n' in (files / "g.dot").read_text()


def test_verify_uses_onnx_runtime_or_else_the_reference(monkeypatch):
    data.package("onnxruntime")
    place_weights("silero-vad")
    assert run("verify", "silero-vad", SPEECH).stdout.count("against ONNX Runtime: ok") == 2
    monkeypatch.setattr(runtimes.OnnxRuntime, "package", "not_installed")
    assert "against the NumPy reference: ok" in run("verify", TINY).stdout


@pytest.mark.parametrize("chosen", [slice(0, 1), slice(1, 2), slice(0, 2)])
def test_verify_takes_a_result_from_the_last_frame(tmp_path, chosen):
    data.package("onnxruntime")
    n = Net()
    frames = n.Conv(n.input("x", (1, 4, "time")), n.normal(3, 4, 5))
    path = n.save(tmp_path, [frames, n.Softmax(n.Gather(frames, -1, axis=2))][chosen])
    assert "against ONNX Runtime: ok" in run("verify", path, "--time", "x=2").stdout


def test_verify_names_the_first_layer_that_departs(files, monkeypatch):
    monkeypatch.setitem(maths.OPERATORS, "tanh", lambda x: maths.tanh(x) * 1.01)
    shown = run("verify", "lstm.vlm", "train.npz", status=1).stdout
    assert "FAILED" in shown
    assert re.search("The first layer to depart from the reference is 'cell'", shown)


def test_compile_inspect_verify_and_score_in_fixed_point(files):
    run("compile", "lstm.vlm", "-o", "q.vlm", "--precision", "int8", "--calibrate", "train.npz",
        "--layer-precision", "scores=int16")  # fmt: skip
    shown = run("inspect", "q.vlm").stdout
    assert re.search(r"int8 +±[\d.]+ +4096 +0\.\d+% +gates", shown)
    assert re.search(r"int16 .* scores +\(asked for\)", shown)
    shown = run("verify", "q.vlm", "train.npz", "--against", "lstm.vlm").stdout
    assert re.search(r"0 values saturated.*%  gates.*%  cell.*%  scores.*float32: ok", shown, re.S)
    run("verify", "q.vlm", "train.npz", "--against", "lstm.vlm", "--tolerance", "1e-5", status=1)
    assert "already int8" in run("verify", "q.vlm", "--precision", "float32", status=1).stderr

    flags = "--precision", "int8", "--calibrate", "train.npz", "--layer-precision", "scores=int16"
    run("score", "--model", "q.vlm", "train.npz", "--scores", "a.npz")
    assert not run("score", "--model", "lstm.vlm", *flags, "train.npz", "--scores", "b.npz").stderr
    assert np.load("a.npz")["b"].tolist() == np.load("b.npz")["b"].tolist()
    assert re.search(r"c: [\d,]+ values saturated", run("score", "-m", "q.vlm", "loud.npz").stderr)


def test_score_and_compile_quantise_a_pipeline_alike(files):
    place_weights("silero-vad")
    run("compile", "silero-vad", "--precision", "int16", "--calibrate", SPEECH)
    assert load("silero-vad.vlm").precision == "int16"
    run("score", SPEECH, "--model", "silero-vad.vlm", "--scores", "a.npz")
    run("score", SPEECH, "--precision", "int16", "--calibrate", SPEECH, "--scores", "b.npz")
    run("score", SPEECH, "--scores", "float.npz")
    a, b, plain = (np.load(f"{name}.npz")["speech"].tolist() for name in ("a", "b", "float"))
    assert a == b != plain


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["lstm.vlm"], 2, "is an input"),
        (["lstm.vlm", "out.vlm"], 2, "use -o"),
        (["lstm.vlm", "-o", "q", "--calibrate", "train.npz"], 2, "need --precision"),
        (["lstm.vlm", "-o", "q", "--precision", "int8"], 1, "give calibration data"),
        (["lstm.vlm", "-o", "q", "--precision", "int8", "--calibrate", "a.wav"], 2, "no archive"),
        (["lstm.vlm", "-o", "q", "--precision", "int8", "--calibrate", "no.npz"], 1, "no.npz"),
        (["lstm.vlm", "-o", "nowhere/q.vlm"], 1, "nowhere/q.vlm"),
    ],
)
def test_compile_refuses_clearly_and_writes_nothing(files, arguments, status, message):
    before = set(files.iterdir())
    assert message in run("compile", *arguments, status=status).stderr
    assert set(files.iterdir()) == before


@pytest.mark.parametrize(
    ("arguments", "victim"),
    [
        ([CASES / "lstm.nnet", "--counts", "counts"], "counts"),
        ([CASES / "lstm.nnet", "--feature-transform", "transform.vlm"], "transform.vlm"),
    ],
)
def test_compile_keeps_the_files_that_a_model_reads(files, arguments, victim):
    (files / "counts").write_text("[ 1 2 3 4 5 ]")
    load(CASES / "transform.nnet").save("transform.vlm")
    before = (files / victim).read_bytes()
    assert victim in run("compile", *arguments, "-o", victim, status=2).stderr
    assert (files / victim).read_bytes() == before


def test_a_subsampled_network_is_verified_and_drawn_without_its_counters(files):
    source = CASES / "tdnn_lstm.raw"
    run("compile", source, "--subsampling", "3", "-o", "third.vlm")
    assert "subsampling" in run("verify", "third.vlm", "--against", source, status=2).stderr
    run("inspect", "third.vlm", "--graph", "g.dot")
    assert "@steps" not in (files / "g.dot").read_text()
