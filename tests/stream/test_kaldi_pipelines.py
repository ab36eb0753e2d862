"""Kaldi's networks behind a front end."""

import shutil

import pytest

from support import pipelines
from support.kaldi import CASES, assert_same, scores
from support.network import Server
from voxloom.engine import load
from voxloom.stream import Pipeline

NNET1 = """
rates = 8000
frontend = { type = "kaldi-fbank", num_mel_bins = 4, cmvn = { mean = 15, std = 10 } }
[network]
path = "lstm.nnet"
feature_transform = "transform.nnet"
softmax = false
counts = "lstm.counts"
context = [2, 1]
"""
NNET3 = """
rates = 8000
frontend = { type = "kaldi-mfcc", num_ceps = 4, cmvn = { std = 10 } }
[network]
path = "tdnn_lstm.mdl"
constants = { ivector = [0.5, -1] }
counts = "tdnn_lstm.mdl"
subsampling = 3
"""
AUDIO = pipelines.bursts(1)


def manifest(folder, text):
    shutil.copytree(CASES, folder, dirs_exist_ok=True)
    (folder / "am.toml").write_text(text)
    return folder / "am.toml"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (
            NNET1,
            {
                "path": CASES / "lstm.nnet",
                "feature_transform": CASES / "transform.nnet",
                "softmax": False,
                "counts": CASES / "lstm.counts",
                "context": (2, 1),
            },
        ),
        (
            NNET3,
            {"path": CASES / "tdnn_lstm.raw", "counts": CASES / "counts.txt", "subsampling": 3},
        ),
    ],
    ids=["nnet1", "nnet3"],
)
def test_audio_gives_what_its_features_give(text, options, tmp_path):
    front = Pipeline.load(manifest(tmp_path, text.partition("[network]")[0]))
    features = front.score(AUDIO, rate=8000).scores
    pipeline = Pipeline.load(manifest(tmp_path, text))
    result = pipeline.score(AUDIO, rate=8000)
    assert_same(result.scores, scores(load(**options), features, [0.5, -1])["output"])
    with pipeline.hub(slots=2) as hub:
        pipelines.assert_same(pipelines.streamed(hub, AUDIO, [77, 400], rate=8000), result)


def test_in_the_server(tmp_path):
    path = manifest(tmp_path, NNET3)
    with Server("--workers=1", f"--model={path}", models=[]) as server, server.client() as client:
        served = pipelines.streamed(client, AUDIO, [160], rate=8000)
    pipelines.assert_same(served, Pipeline.load(path).score(AUDIO, rate=8000))
