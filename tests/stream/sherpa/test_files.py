"""A published model's folder or archive: which files run, and what is said of those it lacks."""

import re
import shutil
import tarfile
from pathlib import PurePosixPath

import pytest

from support import sherpa
from support.commands import SPEECH, run
from support.data import package
from voxloom.engine import ModelError
from voxloom.stream import ManifestError, Pipeline, catalogue
from voxloom.stream.catalogue.sherpa_files import choose
from voxloom.stream.stages import archives

NAME = "sherpa-onnx-streaming-lstm-en-2023-02-17"
ROLES = "encoder", "decoder", "joiner"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return sherpa.write(tmp_path / NAME, "lstm")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def packed(folder, kind="bztar"):
    """Put an archive in the folder's place."""
    path = shutil.make_archive(folder, kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    return path


def transcribed(model):
    return run("score", SPEECH, "--model", model, "--format", "ctm").stdout


def files_of(model):
    read = catalogue.manifest_of(model)
    return [read.locate(network.path) for network in read.recipes[16000].networks]


def exports(*suffixes, folder=""):
    return [f"{folder}{role}{suffix}.onnx" for suffix in suffixes for role in ROLES]


def chosen(names, named=None):
    choice = choose([*map(PurePosixPath, names)], named and PurePosixPath(named), "sherpa:x")
    return choice.lack or [str(name) for name in (*choice.networks, choice.tokens)]


@pytest.mark.parametrize("kind", ["bztar", "zip"])
def test_an_archive_runs_like_its_folder(folder, kind):
    expected, encoder = transcribed(folder), sherpa.first_network(folder).name
    path = packed(folder, kind)
    assert len(expected.splitlines()) > 5
    for model in path, f"sherpa:{NAME}", f"sherpa:{path}/{encoder}", f"sherpa:{NAME}/{encoder}":
        assert transcribed(model) == expected
    read = catalogue.manifest_of(f"sherpa:{path}")
    assert (read.name, read.language) == (f"sherpa:{NAME}", "en")


def test_an_archive_is_unpacked_once_and_again_after_damage(folder, home, capsys):
    (folder / "README.md").write_text("It is not needed.")
    model = f"sherpa:{packed(folder)}"
    encoder, *_ = files_of(model)
    sound = encoder.read_bytes()
    assert not [*home.rglob("README.md")]
    assert files_of(model)[0] == encoder
    assert capsys.readouterr().err.count("unpacking") == 1
    encoder.write_bytes(sound[::-1])
    assert files_of(model)[0].read_bytes() == sound


def test_no_member_of_an_archive_lands_outside_the_cache(folder, home, tmp_path):
    with tarfile.open("model.tar", "w") as archive:
        for path in folder.iterdir():
            archive.add(path, f"../../../{path.name}")
    assert all(home in path.resolve().parents for path in files_of("sherpa:model.tar"))
    assert not [*tmp_path.glob("*.onnx")]


def test_an_archive_that_is_cut_short_or_too_large_is_refused(folder, home, monkeypatch):
    path = folder.with_name(packed(folder).rpartition("/")[2])
    with monkeypatch.context() as patch:
        patch.setattr(archives, "MAX_MEMBERS", 2)
        with pytest.raises(ManifestError, match="cannot unpack it: it holds more than"):
            Pipeline.load(path)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(ManifestError, match=f"{path.name}: cannot unpack it: .* cut short"):
        Pipeline.load(path)


def test_a_compiled_pipeline_needs_no_folder(folder):
    expected = transcribed(folder)
    run("compile", f"sherpa:{NAME}", "--output", "model.vlm")
    shutil.rmtree(folder)
    assert transcribed("model.vlm") == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: (x / "tokens.txt").unlink(), "it has no tokens.txt"),
        (lambda x: next(x.glob("joiner*")).unlink(), "it has no joiner*.onnx that goes with"),
        (lambda x: next(x.glob("encoder*")).unlink(), "it has no encoder*.onnx"),
        (lambda x: (x / "tokens.txt").write_text("a 0\nb 1\n"), "there are 2 labels"),
        (lambda x: next(x.glob("encoder*")).write_text(LFS_POINTER), "git lfs pull"),
        (lambda x: (x / "tokens.txt").write_text(LFS_POINTER), "git lfs pull"),
        (shutil.rmtree, f"name its owner: sherpa:csukuangfj/{NAME}"),
    ],
)
def test_what_a_folder_lacks_is_named(folder, change, message):
    change(folder)
    with pytest.raises((ManifestError, ModelError), match=re.escape(message)):
        Pipeline.load(f"sherpa:{NAME}")


def test_tokens_may_have_been_saved_on_windows(folder):
    expected, tokens = transcribed(folder), folder / "tokens.txt"
    tokens.write_text(tokens.read_text("utf-8") + "\n", "utf-8-sig", newline="\r\n")
    assert transcribed(folder) == expected


def test_8_bits_are_chosen_but_for_the_predictor_unless_a_file_is_named():
    names = [*exports("", ".int8", ".fp16"), "tokens.txt", "._encoder.int8.onnx"]
    assert chosen(names) == ["encoder.int8.onnx", "decoder.onnx", "joiner.int8.onnx", "tokens.txt"]
    assert chosen(names, "encoder.onnx") == [*exports(""), "tokens.txt"]


def test_the_latest_export_is_chosen_with_the_usual_chunk_and_the_longest_context():
    suffixes = [
        f"-epoch-{epoch}-avg-1-chunk-{chunk}-left-{left}"
        for epoch in (12, 99)
        for chunk in (8, 16, 64)
        for left in (64, 128)
    ]
    best = exports("-epoch-99-avg-1-chunk-16-left-128")
    assert chosen([*exports(*suffixes), "tokens.txt"]) == [*best, "tokens.txt"]


def test_icefalls_own_layout_is_read():
    networks, tokens = exports("-epoch-30-avg-4", folder="exp/"), "data/lang_bpe_500/tokens.txt"
    assert chosen([*networks, tokens, "data/lang_phone/tokens.txt"]) == [*networks, tokens]
    assert "put the right one of" in chosen([*networks, tokens, "data/lang_bpe_2000/tokens.txt"])


def test_different_models_are_not_chosen_between():
    names = [*exports("", folder="de/"), *exports("", folder="fr/"), "de/tokens.txt"]
    with pytest.raises(ValueError, match=r"several models: .* as in sherpa:x/de/encoder\.onnx"):
        chosen(names)
    assert chosen(names, "de/encoder.onnx") == [*exports("", folder="de/"), "de/tokens.txt"]


def test_verify_gives_onnx_runtime_the_integers_that_it_asks_for(folder):
    package("onnxruntime")
    result = run("verify", f"sherpa:{folder}")
    assert result.stdout.count("ONNX Runtime") >= 3
    assert not result.stderr
