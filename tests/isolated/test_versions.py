"""The main use of each dependency, for environments that hold other versions and no extras."""

import json
import os

import numpy as np
import pytest
import python_speech_features

from support import media
from support.commands import SPEECH, run, start
from support.data import ROOT
from support.ir import Ir, noise, step
from support.network import Server
from support.pipelines import assert_same, bursts, streamed, tiny
from voxloom.engine import load
from voxloom.stream import Pipeline

STARTS = [0.578, 2.626, 6.018, 8.706]


def starts(jsonl):
    return [json.loads(line)["start"] for line in jsonl.splitlines()]


def test_a_first_run_fetches_compiles_and_scores(tmp_path):
    env = os.environ | {"VOXLOOM_HOME": str(tmp_path)}
    found, said = start("score", SPEECH, "--format", "jsonl", env=env).communicate()
    assert said.decode().startswith("voxloom: fetching")
    assert len(said.splitlines()) == 1
    assert starts(found) == pytest.approx(STARTS)


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.mp4", "browser.webm"])
def test_compressed_audio(name, tmp_path):
    (tmp_path / name).write_bytes(media.usual(name))
    found = run("score", tmp_path / name, "--format", "jsonl").stdout
    assert starts(found) == pytest.approx(STARTS, abs=0.1)


@pytest.mark.parametrize(("kind", "codec"), [("ipod", "aac"), ("opus", "libopus")])
def test_eight_channels(kind, codec, tmp_path):
    (tmp_path / "a").write_bytes(media.encode(kind, codec, layout="7.1"))
    found = run("score", tmp_path / "a", "--format", "jsonl").stdout
    assert starts(found) == pytest.approx(STARTS, abs=0.1)


def test_an_encrypted_server_gives_the_bits_of_a_file(tmp_path):
    run("keys", tmp_path, "--client", "me")
    with (
        Server("--workers", 1, keys=tmp_path / "server") as server,
        server.client(keys=tmp_path / "me") as client,
    ):
        call = client.open("a", rate=11025)
        call.feed(bursts(2, 11025))
        assert_same(call.finish(), tiny().score(bursts(2, 11025), 11025))


def test_a_stored_pipeline_streams():
    with Pipeline.load(ROOT / "tests/stream/version1/tiny.vlm").hub(2) as hub:
        result = streamed(hub, bursts(2), [160, 7], rate=8000)
    assert len(result.scores) == len(tiny().score(bursts(2), 8000).scores)
    assert np.isfinite(result.scores).all()


def test_features():
    ours = Pipeline.from_settings({"frontend": {"type": "mfcc"}}).score(bursts(1, 16000), 16000)
    theirs = python_speech_features.mfcc(bursts(1, 16000))
    np.testing.assert_allclose(ours.scores, theirs, atol=1e-2)


def test_an_ir_layer_in_fixed_point(tmp_path):
    ir, weights, x = Ir(), noise(8, 32), noise(1, 32)
    given = ir.input("x", 1, 32)
    ir.add("FullyConnected", [given], (1, 8), blobs={"weights": weights}, **{"out-size": 8})
    model = load(ir.save(tmp_path)).quantize("int16", [{"x": x[None]}])
    (y,) = step(model, {"x": x}).values()
    np.testing.assert_allclose(y, x @ weights.T, atol=1e-2)
