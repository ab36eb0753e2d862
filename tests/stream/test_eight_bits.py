"""8-bit files and int8x8 in pipelines and commands, and what a release stored with such a file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support.commands import run
from support.pipelines import assert_same, bursts, streamed
from voxloom.engine import cache, load
from voxloom.stream import Pipeline, StreamError

STORED = Path(__file__).with_name("eight_bits")
MANIFEST, NETWORK = STORED / "model.toml", STORED / "model.int8.onnx"
FLOAT = STORED / "model.vlm"
AUDIO = bursts(1)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", AUDIO, 8000)
    np.savez("features.npz", a=AUDIO.reshape(-1, 32) / np.float32(32768))


@pytest.fixture(scope="module")
def pipeline():
    return Pipeline.load(MANIFEST)


@pytest.fixture(scope="module")
def rounded():
    return Pipeline.load(FLOAT).quantize("int8x8")


@pytest.fixture(scope="module")
def former():
    """These are the scores that the release gave, whose `.vlm` has float weights."""
    stored = Pipeline.load(FLOAT)
    assert stored.precision == "float32"
    return stored.score(AUDIO, 8000).scores


def test_each_form_streams_and_is_near_to_float(pipeline, rounded, former):
    np.testing.assert_allclose(
        pipeline.quantize("float32").score(AUDIO, 8000).scores, former, 0, 1e-5
    )
    for narrow in pipeline, rounded:
        whole = narrow.score(AUDIO, 8000)
        assert narrow.precision == "int8x8"
        assert 0 < np.abs(whole.scores - former).mean() < 0.01
        with narrow.hub(2) as hub:
            assert_same(streamed(hub, AUDIO, [7, 500], rate=8000), whole)


def test_a_snapshot_of_the_release_goes_on(pipeline, rounded, former):
    saved = (STORED / "model.snapshot").read_bytes()
    with pipeline.hub(2) as hub:
        rest = streamed(hub, AUDIO[4000:], [800], snapshot=saved).scores
    assert np.abs(rest[0] - former[125]) < 0.005 < np.abs(former[0] - former[125])
    assert np.abs(rest - former[125:]).mean() < 0.01
    with rounded.hub(2) as hub, pytest.raises(StreamError, match="other weights"):
        hub.open("a", snapshot=saved)


@pytest.mark.parametrize(
    ("kind", "model", "given"),
    [("pipeline", MANIFEST, "a.wav"), ("network", NETWORK, "features.npz")],
)
def test_a_job_of_the_release_is_resumed(kind, model, given):
    def resume(*more, status):
        Path(".out.npz.voxloom-job").mkdir(exist_ok=True)
        shutil.copy(STORED / f"{kind}-job.json", ".out.npz.voxloom-job/job.json")
        return run(
            "score", given, "-m", model, "--scores", "out.npz", "--resume", *more, status=status
        )

    assert "differs in its model" in resume("--precision", "int8x8", status=2).stderr
    resume(status=0)
    assert len(np.load("out.npz")["a"]) == 250


def test_the_commands_need_no_data_for_int8x8(rounded):
    narrow, expected = ["--precision", "int8x8"], rounded.score(AUDIO, 8000).scores
    assert "int8x8 pipeline" in run("compile", FLOAT, *narrow, "-o", "narrow.vlm").stderr
    for model, *options in [FLOAT, *narrow], ["narrow.vlm"]:
        run("score", "a.wav", "-m", model, *options, "--scores", "out.npz")
        np.testing.assert_array_equal(np.load("out.npz")["a"], expected)
    load(FLOAT).save("network.vlm")
    run("score", "features.npz", "-m", "network.vlm", *narrow, "--scores", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["a"], expected)
    Path("a.rttm").write_text("SPEAKER a 1 0.2 0.6 <NA> <NA> ann <NA> <NA>\n")
    assert run("evaluate", "a.wav", "--reference", "a.rttm", "-m", FLOAT, *narrow).stdout
    assert "against float32: ok" in run("verify", FLOAT, "a.wav", *narrow).stdout


def test_the_commands_take_an_8_bit_file():
    lines = run("inspect", NETWORK).stdout.splitlines()
    assert "  precision   int8x8" in lines
    assert any("as in the file" in x or "too small to gain" in x for x in lines)
    assert "no verdict" in run("verify", NETWORK, "--precision", "float32").stdout
    calibrated = "--precision", "int16", "--calibrate", "a.wav"
    assert "against float32: ok" in run("verify", MANIFEST, "a.wav", *calibrated).stdout
    shaped = "--state", "h=h_out", "--state", "c=c_out", "--subsampling", 2
    assert "frames against" in run("verify", NETWORK, "--against", NETWORK, *shaped).stdout


def test_a_large_pipeline_is_known_as_its_file_is(rounded, tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "LARGE", 1000)
    rounded.save("narrow.vlm")
    again = [Pipeline.load(FLOAT).quantize("int8x8") for _ in range(2)]
    marks = {x.stage_at(8000).fingerprint for x in (rounded, *again, Pipeline.load("narrow.vlm"))}
    assert len(marks) == 1
    assert Pipeline.load(MANIFEST).quantize("int8x8").stage_at(8000).fingerprint not in marks
