import shutil

import numpy as np
import pytest

from support.pipelines import TINY, assert_same, bursts, tiny, tiny_table, write_tiny_model
from voxloom.stream import ManifestError, Pipeline, catalogue
from voxloom.stream.stages import manifest


@pytest.fixture
def edited(tmp_path):
    def write(old="", new="", encoding="utf-8"):
        shutil.copy(TINY.with_suffix(".onnx"), tmp_path)
        (tmp_path / "mine.toml").write_bytes(TINY.read_text().replace(old, new).encode(encoding))
        return tmp_path / "mine.toml"

    return write


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[decoder]", "[decodr]", "unknown key 'decodr': did you mean 'decoder'"),
        ("rates", "rate", "unknown key 'rate': did you mean 'rates'"),
        ("hop =", "hopp =", "unknown key 'frontend.hopp': did you mean 'hop'"),
        ("hop = 80", 'window = "han"', "frontend.window cannot be 'han': did you mean 'hann'"),
        ("hop = 80", "cmvn = { men = 1 }", "'frontend.cmvn.men': did you mean 'mean'"),
        ("hop = 80", 'hop = "80"', "frontend.hop: expected int, got text"),
        ("hop = 80", "hop = 0", "frontend.hop: expected int >= 1"),
        ("hop = 80", "hop = true", "frontend.hop: expected int, got bool"),
        ("hop = 80", "scale = nan", "frontend.scale: expected float > 0, got nan"),
        ("hop = 80", "splice = [1]", "frontend.splice: expected a list of length 2, got 1"),
        ("hop = 80", "splice = [1, -1]", "frontend.splice.1: expected int >= 0, got -1"),
        ("hop = 80", "cmvn = 1", "frontend.cmvn: expected text or a table, got int"),
        ("hop = 80", "cmvn = { mean = [], std = 1 }", "frontend.cmvn: mean has 0 numbers"),
        ("size = 96", "size = 1", "frontend: lead .* must be less than size"),
        ("hop = 80", '"a` - at `$.b" = 1', r"unknown key 'frontend.a` - at `\$.b'"),
        ("[8000]", "[]", "rates: expected a list of length 1 to 16, got 0"),
        ("[8000]", '[8000, "x"]', "rates.1: expected int, got text"),
        ("[decoder]", '[files.a]\nsha256 = "0"\n[decoder]', "files.a.sha256: expected text that"),
        ('"window"', '"windw"', "frontend.type cannot be 'windw': did you mean 'window'"),
        ('type = "speech"', "", "'decoder.type' is missing"),
        ("min_speech_duration_ms", "min_speech", "did you mean 'min_speech_duration_ms'"),
        ('path = "tiny.onnx"', "", "'network.path' is missing"),
        ("tiny.onnx", "tin.onnx", "tin.onnx is not a file"),
        ("size = 96", "size = 100", r"shape \(1, 96\), but a frame of features has 100"),
        ("[decoder]", 'gives = "mask"\n[decoder]', "gives no spectrum"),
        ("min_speech_duration_ms = 200", "column = 1", "no column 1"),
        ('"speech"\nmin_speech_duration_ms = 200', '"audio"', "last network needs gives"),
        ('"speech"\nmin_speech_duration_ms = 200', '"ctc"\nlabels = ["a", "b"]', "2 labels"),
        ("version = 1", "version = 3\nnew = 1", "its version is 3"),
        ("[decoder]", "[at.800.decoder]", r"\[at.800\] is for a rate that is not"),
        ("[decoder]", "[at.8000.decodr]", "'at.8000.decodr': did you mean 'decoder'"),
        ("[decoder]", "[decoder", "not valid TOML.*line 15"),
        ("[8000]", "[" * 5000, "nested too deeply"),
        ("# A", "#" * (1 << 20), "larger than 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(edited, old, new, message):
    with pytest.raises(ManifestError, match=f"mine.toml: .*{message}"):
        Pipeline.load(edited(old, new))


def test_wrong_names_get_advice(tmp_path):
    for name, message in [
        ("silero", "did you mean 'silero-vad'"),
        (tmp_path / "none.toml", "none.toml: No such file"),
        (TINY.with_suffix(".onnx"), "give a manifest"),
    ]:
        with pytest.raises(ManifestError, match=message):
            Pipeline.load(name)


def test_windows_text_reads_the_same_and_paths_start_at_the_manifest(edited):
    pipeline = Pipeline.load(edited("\n", "\r\n", "utf-8-sig"))
    assert pipeline.name == "mine"
    assert_same(pipeline.score(bursts(1), 8000), tiny().score(bursts(1), 8000))
    with pytest.raises(ManifestError, match="save it as UTF-8"):
        Pipeline.load(edited(encoding="utf-16"))


def test_settings_win_over_every_rate_and_reach_into_a_chain():
    path = catalogue.entry("silero-vad").path
    recipes = manifest.read(path, {"decoder.threshold": 0.6, "frontend.lead": 8}).recipes
    found = [(r.frontend.size, r.frontend.lead, r.decoder.threshold) for r in recipes.values()]
    assert found == [(288, 8, 0.6), (576, 8, 0.6)]
    assert list(manifest.read(path, {"rates": 16000}).recipes) == [16000]
    path = catalogue.entry("dtln").path
    networks = manifest.read(path, {"network.1.path": "b"}).recipes[16000].networks
    assert [network.path for network in networks] == ["model_1.onnx", "b"]
    with pytest.raises(ManifestError, match="say which item"):
        manifest.read(path, {"network.path": "b"})


def test_settings_may_be_paths_and_numpy_numbers():
    settings = {"network.path": TINY.with_suffix(".onnx"), "decoder.threshold": np.float32(0.5)}
    assert manifest.read(TINY, settings).recipes[8000].decoder.threshold == 0.5
    with pytest.raises(ManifestError, match="cannot be a setting"):
        manifest.read(TINY, {"decoder.threshold": object()})


def test_each_native_rate_has_its_own_graph_and_they_share_the_slots():
    table = {"rates": [8000, 16000], "frontend": {"type": "window", "size": 4}}
    pipeline = Pipeline.from_settings(table | {"at": {"8000": {"frontend": {"size": 2}}}})
    with pipeline.hub(3) as hub:
        for rate in 8000, 16000, 12000:
            hub.open(rate, rate).feed(np.zeros(100))
        widths = {rate: result.scores.shape[1] for rate, result in hub.poll().items()}
        assert widths == {8000: 2, 16000: 4, 12000: 4}
        with pytest.raises(RuntimeError, match="all 3 slots"):
            hub.open("more", 8000)


def test_outputs_can_be_activated(tmp_path):
    write_tiny_model(tmp_path / "tiny.onnx")
    table, plain = tiny_table(), tiny().score(bursts(1), 8000).scores
    for activation, expected in ("sigmoid", 1 / (1 + np.exp(-plain))), ("softmax", plain * 0 + 1):
        table["network"]["activation"] = activation
        scores = Pipeline.from_settings(table, tmp_path).score(bursts(1), 8000).scores
        np.testing.assert_allclose(scores, expected, atol=1e-6)
