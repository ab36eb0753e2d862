"""A path may hold the "+" between stages, and the "," between heads."""

import shutil

import pytest

from support import tones
from support.onnx_models import Net, save
from support.pipelines import TINY
from voxloom.stream import ManifestError, loading


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    net = Net()
    y = net.MatMul(net.Flatten(net.input("x", [1, 5, 96])), net.normal(480, 1))
    head = save(tmp_path, net.model(y))
    for folder in "a+b", "my+dir", "one, two", "dtln+x,alexa", "my":
        (tmp_path / folder).mkdir()
        shutil.copy(head, tmp_path / folder / "head.onnx")
        shutil.copy(TINY, tmp_path / folder / "m.toml")
    shutil.make_archive("c++/v+1", "zip", tones.copy(tmp_path / "c++/model"))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("my+dir/m.toml", ["m"]),
        ("dtln+x,alexa/m.toml", ["m"]),
        ("silero-vad + my+dir/m.toml+dtln", ["silero-vad", "m", "dtln"]),
        ("vosk:~/c++/model", ["vosk:model"]),
        ("vosk:c++/v+1", ["vosk:v+1"]),
        ("gtcrn+vosk:c++/model", ["gtcrn", "vosk:model"]),
        ("c++/model+gtcrn", ["vosk:model", "gtcrn"]),
        ("openwakeword:alexa,a+b/head.onnx", ["openwakeword:alexa,head"]),
        ("openwakeword:one, two/head.onnx, alexa", ["openwakeword:head,alexa"]),
        ("dtln+openwakeword:dtln+x,alexa/head.onnx+dtln", ["dtln", "openwakeword:head", "dtln"]),
    ],
)
def test_a_separator_in_a_path_is_part_of_it(text, names):
    assert [part.manifest.name for part in loading.load(text, {})[1]] == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gtcrn+vosk:c++/modle", r": c\+\+/modle: there is no such folder"),
        ("openwakeword:alexa,a+c/head.onnx", r"'a\+c/head.onnx' is neither a file"),
        ("silero-vda+gtcrn", "did you mean 'silero-vad'"),
        ("gtcrn++dtln", "a stage is missing"),
        ("gtcrn+", "a stage is missing"),
    ],
)
def test_a_mistake_is_quoted_whole(text, message):
    with pytest.raises(ManifestError, match=message):
        loading.load(text, {})
