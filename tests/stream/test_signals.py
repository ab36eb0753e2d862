"""Named signals between the networks of a manifest, and the limit on attenuation."""

import math

import numpy as np
import onnx.parser
import pytest

from support.pipelines import assert_same
from voxloom.stream import ManifestError, Pipeline

CLIP = np.random.default_rng(0).uniform(-1, 1, 32).astype(np.float32)
FRAMES = CLIP.reshape(-1, 4)
NETWORKS = {
    "split": "(float[4] x) => (float[4] a, float[4] b, float[4] c) "
    "{ a = Abs(x) b = Neg(x) c = Exp(x) }",
    "product": "(float[4] x, float[4] y) => (float[4] z) { z = Mul(x, y) }",
    "peak": "(float[4] x) => (float[1] y) { y = ReduceMax(x) }",
    "weights": "(float[3] x) => (float[8] y) "
    "{ y = Constant <value = float[8] {1, 2, 3, 4, 5, 6, 7, 8}> () }",
    "next": "(float[1, 1, T, 4] x) => (float[1, 1, T, 4] y) <float[1, 1, 3, 1] w = {0, 0, 1}> "
    "{ y = Conv <pads = [1, 0, 1, 0]> (x, w) }",
}
SPLIT = {"path": "split", "gives": {"a": "size", "b": "opposite"}}
PRODUCT = {"path": "product", "takes": {"x": "size", "y": "opposite"}, "gives": "scores"}
NEXT = {"path": "next", "time": {"x": 2}}


@pytest.fixture
def chain(tmp_path):
    for name, text in NETWORKS.items():
        header = '<ir_version: 8, opset_import: ["" : 13]>'
        onnx.save(onnx.parser.parse_model(f"{header} network {text}"), tmp_path / name)

    def load(*networks, **tables):
        table = {"frontend": {"type": "window", "size": 4}, "network": networks}
        return Pipeline.from_settings(table | tables, tmp_path)

    return load


def test_outputs_feed_several_networks_whose_scores_keep_time(chain, tmp_path):
    late = NEXT | {"takes": "size", "gives": "scores"}
    pipeline = chain(SPLIT, PRODUCT, late, {"path": "peak", "gives": "scores"})
    following = np.pad(abs(FRAMES[1:]), ((0, 1), (0, 0)))
    expected = np.hstack([-FRAMES * abs(FRAMES), following, (-FRAMES).max(1, keepdims=True)])
    np.testing.assert_array_equal(pipeline.score(CLIP, 16000).scores, expected)
    pipeline.save(tmp_path / "whole.vlm")
    saved = Pipeline.load(tmp_path / "whole.vlm")
    assert_same(saved.score(CLIP, 16000), pipeline.score(CLIP, 16000))


@pytest.mark.parametrize(
    ("networks", "message"),
    [
        ([{"path": "peak", "gives": "maks"}], "gives 'maks', which no later .* mean 'mask'"),
        ([{"path": "peak", "takes": "feature"}], "no signal 'feature' .* mean 'features'"),
        ([PRODUCT, SPLIT], "no signal 'size'"),
        ([SPLIT | {"gives": {"d": "scores"}}], r"outputs \['a', 'b', 'c'\], but gives names \['d"),
        ([SPLIT | {"gives": {}}], r"gives names \[\]"),
    ],
)
def test_a_signal_that_leads_nowhere_is_named(chain, networks, message):
    with pytest.raises(ManifestError, match=message):
        chain(*networks)


def test_a_filter_weighs_the_last_frames_of_the_lowest_bins(chain):
    frontend = {"type": "stft", "size": 4, "hop": 4, "window": "rectangular"}
    tables = {"frontend": frontend, "decoder": {"type": "audio"}}
    network = {"path": "weights", "gives": "filter", "taps": 2, "lag": 1}
    spectra = np.fft.rfft(np.pad(FRAMES, ((0, 1), (0, 0))))
    spectra[:-1, :2] = spectra[:-1, :2] * [1 + 2j, 5 + 6j] + spectra[1:, :2] * [3 + 4j, 7 + 8j]
    audio = chain(network, **tables).score(CLIP, 16000, backend="reference").audio
    np.testing.assert_allclose(audio, np.fft.irfft(spectra[:-1]).ravel(), atol=1e-5)
    for taps in 1, 3:
        with pytest.raises(ManifestError, match=f"8 values, which are not {taps} complex taps"):
            chain(network | {"taps": taps}, **tables)
    with pytest.raises(ManifestError, match="needs lag = 1"):
        chain(network, network | {"takes": "features", "lag": 0}, **tables)


@pytest.mark.parametrize(("hop", "delay"), [(4, 0), (4, 4), (3, 1), (3, 8), (1, 2)])
def test_the_limit_mixes_in_the_input_in_step_with_the_output(chain, hop, delay):
    def audio(**limit):
        frontend = {"type": "window", "size": 4, "hop": hop}
        decoder = {"type": "audio", "delay": delay, **limit}
        pipeline = chain(NEXT | {"gives": "samples"}, frontend=frontend, decoder=decoder)
        return pipeline.score(CLIP, 16000, backend="reference").audio

    np.testing.assert_array_equal(audio(attenuation_limit_db=0), CLIP)
    np.testing.assert_array_equal(audio(attenuation_limit_db=math.inf), audio())
    np.testing.assert_allclose(
        audio(attenuation_limit_db=20), 0.9 * audio() + 0.1 * CLIP, atol=1e-6
    )


def test_the_limit_is_a_memory_only_where_it_is_given(chain):
    limited = chain(decoder={"type": "audio", "attenuation_limit_db": 20}).stage_at(16000)
    memories = {name: node.initial for name, node in limited.model.graph.memories.items()}
    assert memories == pytest.approx({"decoder/dry": 0.1}) == limited.decoder.memories()
    plain = chain(decoder={"type": "audio"}).stage_at(16000)
    assert plain.model.graph.memories == plain.decoder.memories() == {}
