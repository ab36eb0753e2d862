"""Published files against LiteRT, and the commands on them."""

import numpy as np
import pytest
import soundfile

from support.commands import SPEECH, run
from support.data import wheel
from support.tflite_models import Graph, error, results, weights
from voxloom.stream import ManifestError, Pipeline


def open_wake_word(name):
    return wheel("pyopen-wakeword==1.1.0") / "pyopen_wakeword" / "models" / f"{name}.tflite"


def micro_wake_word(name):
    return wheel("pymicro-wakeword==2.5.0") / "pymicro_wakeword" / "models" / f"{name}.tflite"


def test_the_front_end_and_embedding_of_openwakeword():
    samples = soundfile.read(SPEECH, dtype="int16")[0][8000:][: 19 * 1760].reshape(19, 1, 1760)
    frames, shapes = {"input": samples.astype(np.float32)}, {"input": (1, 1760)}
    ours, mel = results(open_wake_word("melspectrogram"), frames, shapes=shapes)
    assert np.allclose(ours, mel, 1e-4, 1e-4)
    rows = (mel / 10 + 2).reshape(2, 1, 76, 32, 1)
    assert error(open_wake_word("embedding_model"), {"input_1": rows}) < 1e-4


@pytest.mark.parametrize("name", ["alexa", "hey_jarvis", "hey_mycroft", "okay_nabu"])
def test_the_heads_of_openwakeword(name):
    ours, theirs = results(open_wake_word(name), 200)
    assert np.allclose(ours, theirs, rtol=1e-3, atol=0)  # most scores are tiny
    assert np.abs(ours - theirs).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "backend"), [("hey_jarvis", "native"), ("okay_nabu", "reference")]
)
def test_microwakeword(name, backend, tmp_path):
    """Its score is nearly always zero, so the file is made to give what enters the sigmoid."""
    g = Graph()
    g.model = g.schema.ModelT.InitFromPackedBuf(micro_wake_word(name).read_bytes())
    main, g.model.signatureDefs = g.model.subgraphs[0], None
    main.outputs = main.operators[-2].inputs
    frames = {"serving_default_input_audio:0": 10 + 10 * weights(200, 1, 3, 40)}
    ours, theirs = results(g.save(tmp_path), frames, backend)
    assert len(np.unique(theirs)) > 10
    assert np.mean(np.abs(ours - theirs) < 1e-5) > 0.95


def test_the_commands(tmp_path):
    head, streaming = open_wake_word("alexa"), micro_wake_word("hey_jarvis")
    assert "100 frames against LiteRT: ok" in run("verify", head).stdout
    assert "against LiteRT: no verdict without --tolerance" in run("verify", streaming).stdout
    assert "LiteRT: ok" in run("verify", head, "--output-layer", "PartitionedCall:0").stdout
    assert run("inspect", streaming).stdout.count("/states") == 6
    run("compile", streaming, "-o", tmp_path / "word.vlm")
    assert run("inspect", tmp_path / "word.vlm").stdout.count("/states") == 6
    with pytest.raises(ManifestError, match="is a network: give a manifest"):
        Pipeline.load(head)
