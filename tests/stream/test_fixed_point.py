"""Quantising a pipeline is judged on its results, at any level, and so is `verify`."""

import numpy as np
import pytest
import soundfile

from support.commands import SPEECH, run
from support.pipelines import bursts, from_catalogue
from support.words import said
from voxloom.engine import Model, ModelError
from voxloom.engine.graph.builder import Builder
from voxloom.stream import Pipeline

RATE = 8000
AUDIO = bursts(1) / 32768
FRAMES = {"rates": [RATE], "frontend": {"type": "window", "size": 64, "hop": 64}}


def network(path, function):
    b = Builder()
    with b.layer(path.stem):
        Model(b.finish({"y": function(b, b.input("x", (64,)))})).save(path)
    return {"path": path.name}


def rotated(b, x):
    return b.affine(x, np.linalg.qr(np.random.default_rng(0).standard_normal((64, 64)))[0])


def layers(pipeline, stage=0):
    networks = pipeline.stage_list[stage].at(pipeline.rates[-1]).networks
    return {name: x for model in networks for name, x in model.quantization.layers.items()}


def test_quiet_wake_words_are_all_found(tmp_path):
    name, word = "openwakeword:hey_jarvis", np.pad(said("hey jarvis"), 16000) / 32768
    plain = from_catalogue(name)
    run("compile", name, "--precision", "int8x8", "--calibrate", SPEECH, "-o", tmp_path / "q.vlm")
    fixed = Pipeline.load(tmp_path / "q.vlm")
    assert "int8x8" in {layer.precision for layer in layers(fixed).values()}
    for gain in 1, 0.1, 0.03, 0.01, 0.003, 0.001:
        ours, truth = (each.score(word * gain, 16000) for each in (fixed, plain))
        assert [x.label for x in ours.events] == [x.label for x in truth.events] == ["hey_jarvis"]
        assert abs(ours.scores - truth.scores).max() < 0.15


def test_silero_keeps_its_narrow_layers_and_is_right_at_both_its_rates():
    plain, (audio, rate) = from_catalogue("silero-vad"), soundfile.read(SPEECH)
    fixed = plain.quantize("int8", SPEECH)
    chosen = [layer.precision for layer in layers(fixed).values() if layer.reason != "a table"]
    assert (chosen.count("int8"), chosen.count("int16")) == (2, 4)
    for quiet in (audio / 30, rate), (audio[::2] / 30, rate // 2):
        assert abs(fixed.score(*quiet).scores - plain.score(*quiet).scores).mean() < 0.02


def test_a_spectrum_stays_in_float_for_the_logarithm_of_a_later_network(tmp_path):
    first = network(tmp_path / "spectrum.vlm", rotated)
    second = network(tmp_path / "log.vlm", lambda b, x: b.map("log", b.map("abs", x) + 1e-9))
    pipeline = Pipeline.from_settings(FRAMES | {"network": [first, second]}, tmp_path)
    (layer,) = layers(pipeline.quantize("int16", [(AUDIO, RATE)])).values()
    assert (layer.precision, layer.reason) == ("float32", "feeds a spectrum or a logarithm")


def test_a_denoiser_is_widened_for_a_later_stage_that_its_rounding_would_harm(tmp_path):
    """The error is small against the audio, but the next stage hears nothing else."""
    tilt = np.linalg.qr(np.random.default_rng(0).standard_normal((64, 64)))[0]
    tilt[-1] = tilt[0] + tilt[-1] / 100
    cleaner = network(tmp_path / "cleaner.vlm", lambda b, x: b.affine(x, tilt))
    listener = network(tmp_path / "listener.vlm", lambda b, x: x[:1] - x[-1:])
    audio = {
        "network": cleaner | {"gives": "samples"},
        "decoder": {"type": "audio", "window": False},
    }
    stages = [Pipeline.from_settings(FRAMES | x, tmp_path) for x in (audio, {"network": listener})]
    for number, stage in enumerate(stages):
        stage.save(tmp_path / f"{number}.vlm")
    both = Pipeline.load(f"{tmp_path}/0.vlm+{tmp_path}/1.vlm")
    assert layers(stages[0].quantize("int8", [(AUDIO, RATE)]))["cleaner"].precision == "int8"
    fixed = both.quantize("int8", [(AUDIO, RATE)])
    assert layers(fixed)["cleaner"].reason.endswith("makes the result worse")
    ours, truth = (each.score(AUDIO, RATE).scores for each in (fixed, both))
    assert (ours - truth).std() < 0.03 * truth.std()


def test_verify_fails_a_pipeline_that_is_wrong_only_at_another_level(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = Pipeline.from_settings(FRAMES | {"network": network(tmp_path / "net.vlm", rotated)})
    plain.save("float.vlm")
    plain.quantize("int16", input_scales={"x": 2**20}).save("narrow.vlm")
    plain.quantize("int16", [(AUDIO / 100, RATE)]).save("default.vlm")
    soundfile.write("quiet.wav", AUDIO / 100, RATE)
    shown = run("verify", "narrow.vlm", "quiet.wav", "--against", "float.vlm", status=1).stdout
    failed = [line for line in shown.splitlines() if line.endswith("FAILED")]
    assert "WORSE" in shown
    assert any("at full scale" in line for line in failed)
    assert not any("as given" in line for line in failed)
    assert (
        "float32: ok" in run("verify", "default.vlm", "quiet.wav", "--against", "float.vlm").stdout
    )


def test_a_model_that_fails_on_silence_in_float_too_can_be_quantised(tmp_path):
    net = network(tmp_path / "net.vlm", lambda b, x: rotated(b, b.map("log", b.map("abs", x))))
    pipeline = Pipeline.from_settings(FRAMES | {"network": net}, tmp_path)
    noise = np.random.default_rng(0).normal(0, 0.1, 6400)
    assert layers(pipeline.quantize("int16", [(noise, RATE)]))["net"].precision == "int16"
    with pytest.raises(ModelError, match="only silence"):
        pipeline.quantize("int16", [(noise * 0, RATE)])
