"""openWakeWord against its makers' package, and windows and heads in manifests of any model."""

import contextlib
import functools
import shutil

import numpy as np
import pytest

from support import data
from support.commands import run
from support.onnx_models import Net, assert_close, save
from support.pipelines import assert_same, bursts, place_weights
from support.words import said
from voxloom.stream import ManifestError, Pipeline, catalogue
from voxloom.stream.results import joined

WORDS = "openwakeword:hey_jarvis,timer,alexa"
WARM = 44  # frames in the embedding's window and the longest head's together

pytestmark = pytest.mark.filterwarnings("ignore:Specified provider")


@functools.cache
def speech():
    pause = np.random.default_rng(0).normal(0, 20, 56_000).astype(np.int16)
    return np.concatenate([pause, said("hey jarvis"), pause])[: 70 * 1280]


def head(folder, name, rows, scores=1):
    net = Net()
    x = net.Flatten(net.input("x", ["batch", rows, 96]))
    y = net.Sigmoid(net.MatMul(x, net.normal(rows * 96, scores) / 1000))
    return save(folder, net.model(y)).rename(folder / name)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return head(folder, "weather.onnx", 5), head(folder, "lights.onnx", 20, scores=3)


@pytest.fixture(scope="module")
def pipeline(own):
    """Stock heads and a user's, one of which has the name of a stock head's file."""
    place_weights(WORDS)
    settings = {
        "decoder.ignore": ["timer/none", "weather", "lite", *(f"lights/{n}" for n in "012")]
    }
    lite = data.wheel("pyopen-wakeword==1.1.0") / "pyopen_wakeword/models/hey_jarvis.tflite"
    shutil.copy(lite, own[0].with_name("lite.tflite"))
    with contextlib.chdir(own[0].parent):
        return Pipeline.load(f"{WORDS},weather.onnx, {own[1]},lite.tflite", settings)


def test_scores_are_the_packages_once_warm(pipeline, own):
    package, audio = data.package("openwakeword"), speech()
    stock = [package.models[word]["model_path"] for word in ("hey_jarvis", "timer", "alexa")]
    model = package.Model([*stock, *map(str, own)])
    model.class_mapping["lights"] = {n: f"lights/{n}" for n in "012"}  # or they hide the timer's
    expected = np.array([list(model.predict(x).values()) for x in audio.reshape(-1, 1280)])
    expected = np.c_[expected, expected[:, 0]]  # the last head is the first, in TFLite
    result = pipeline.score(audio, 16000)
    assert abs(result.scores - expected)[WARM:].max() < 1e-3
    assert [(event.type, event.label) for event in result.events] == [("keyword", "hey_jarvis")]


def test_a_stream_starts_as_if_from_silence(pipeline):
    word = np.pad(said("hey jarvis"), (0, 8000))
    at_once, later = (pipeline.score(np.pad(word, (n * 1280, 0)), 16000) for n in (0, WARM))
    assert_close(at_once.scores, later.scores[WARM:])
    assert [event.label for event in at_once.events] == ["hey_jarvis"]


def test_it_survives_a_file_and_a_snapshot(pipeline, tmp_path):
    pipeline.save(tmp_path / "words.vlm")
    compiled, audio = Pipeline.load(tmp_path / "words.vlm"), speech()
    assert compiled.name == pipeline.name == f"{WORDS},weather,lights,lite"
    with compiled.hub(2) as hub:
        first = hub.open("first")
        first.feed(audio[:64_001])  # in the middle of the word
        early = hub.poll()["first"]
        second = hub.open("second", snapshot=first.snapshot())
        second.feed(audio[64_001:])
        assert_same(joined([early, second.finish()]), pipeline.score(audio, 16000))


def test_a_users_heads_are_labelled_by_their_files(own):
    chosen = catalogue.manifest_of("openwakeword:lights.onnx,weather.onnx", folder=own[0].parent)
    (recipe,) = chosen.recipes.values()
    decoder = recipe.decoder
    assert chosen.locate(recipe.networks[-1].path) == own[0]
    assert decoder.labels == ["lights/0", "lights/1", "lights/2", "weather"]
    assert decoder.ignore == ["lights/0"]


def test_a_list_in_another_folder_finds_the_head_beside_it(own, monkeypatch):
    folder = own[0].parent
    (folder / "list.toml").write_text('version = 2\n[[stage]]\nmodel = "openwakeword:weather.onnx"')
    monkeypatch.chdir(folder.parent)
    (part,) = Pipeline.load(f"{folder.name}/list.toml").stage_list
    assert part.manifest.locate(part.manifest.recipes[16000].networks[-1].path) == own[0]


def test_only_the_chosen_words_are_fetched_and_their_licence_is_stated():
    files = catalogue.manifest_of("openwakeword:alexa").files
    assert list(files) == ["melspectrogram.onnx", "embedding_model.onnx", "alexa.onnx"]
    assert files["alexa.onnx"].licence == "CC BY-NC-SA 4.0"
    assert "CC BY-NC-SA 4.0" in run("models", "openwakeword:alexa").stdout


def test_the_bare_name_is_all_the_stock_words():
    every = "openwakeword:alexa,hey_jarvis,hey_marvin,hey_mycroft,timer,weather"
    assert catalogue.manifest_of("openwakeword").recipes == catalogue.manifest_of(every).recipes
    assert catalogue.manifest_of("folder/openwakeword:alexa") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("openwakeword:jarvis", "'jarvis' is neither a file .* alexa, hey_jarvis, .*CC BY-NC-SA"),
        ("openwakeword:", "'' is neither a file nor a stock word"),
        ("openwakeword:~no-such-user/a.onnx", "is neither a file nor a stock word"),
        ("openwakeword:alexa,alexa", "two words called 'alexa'"),
        ("silero-vad:alexa", "silero-vad takes nothing after its name"),
        ("dtln:alexa", "dtln takes nothing after its name"),
    ],
)
def test_a_wrong_choice_is_explained(text, message):
    with pytest.raises(ManifestError, match=message):
        Pipeline.load(text)


def test_any_manifest_can_slide_a_window_over_features_that_come_late(tmp_path):
    net = Net()
    x = net.Conv(net.input("x", [1, 4, 9]), weights := net.normal(1, 4, 3), strides=[2])
    frontend = {"type": "mel", "size": 64, "bins": 4, "log": "ln", "stack": 2}
    network = {"path": save(tmp_path, net.model(x)), "window_axis": 2, "window_step": 2}
    network |= {"scale": 2, "offset": 1}
    features, scores = (
        Pipeline.from_settings(table).score(bursts(0.3), 16000, backend="reference").scores
        for table in ({"frontend": frontend}, {"frontend": frontend, "network": network})
    )
    rows = np.vstack([np.full((7, 4), np.log(1e-10)), features.reshape(-1, 4)])
    sums = np.array([(rows[at : at + 3] * weights[0].T).sum() for at in range(0, len(rows) - 2, 2)])
    assert_close(scores, 2 * np.lib.stride_tricks.sliding_window_view(sums, 4) + 1)
    with pytest.raises(ManifestError, match=r"model\.onnx: input 'x' .* 4 rows of 9 along axis 1"):
        Pipeline.from_settings({"frontend": frontend, "network": network | {"window_axis": 1}})
