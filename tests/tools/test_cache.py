"""`voxloom cache` and `voxloom models`."""

import hashlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

from support import pipelines, tones, whisper
from support.commands import run
from support.network import Server
from support.pipelines import TINY
from voxloom.engine import cache, folders
from voxloom.stream import catalogue
from voxloom.stream.stages import archives, weights

KINDS = "code", "mapped", "unpacked", "weights"


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def kinds_in(folder):
    return {name.partition("/")[0] for name in files_in(folder)}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A cache with files of every kind, each written as Voxloom writes it."""
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
    folders.write_code("key", bytes(300_000))
    cache.kept("key", lambda: np.arange(9))
    weights.unpacked(b"labels")
    for form, unpack in ("zip", archives.unzipped), ("gztar", archives.untarred_files):
        made = shutil.make_archive(tmp_path / "model", form, tones.CASES, "model")
        unpack(tmp_path / made, lambda name: True)
    pipelines.place_weights("silero-vad")
    return tmp_path / "home"


def test_it_shows_the_place_and_each_kinds_size(home):
    lines = run("cache").stdout.splitlines()
    assert lines[0] == f"The cache is {home}"
    sizes = {line.split()[0]: float(line.split()[1]) for line in lines[3:]}
    assert (tuple(sizes), sizes["code"]) == (KINDS, 0.3)
    assert sizes["weights"] > 1


def test_a_cache_that_is_not_there_is_not_made(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
    assert run("cache").stdout.count("0.0 MB") == 4
    run("cache", "clear", *KINDS, "--yes")
    assert not (tmp_path / "home").exists()


def test_weights_go_only_by_name_and_after_a_question(home):
    run("cache", "clear", "code")
    assert kinds_in(home) == {"mapped", "unpacked", "weights"}
    run("cache", "clear")
    assert "placed by hand" in run("cache", "clear", "weights", status=1).stderr  # with no answer
    assert kinds_in(home) == {"weights"}
    run("cache", "clear", "weights", input="y\n")
    assert not [*home.glob("*/*")]


def test_the_users_own_files_stay(home):
    own = {"notes.txt", "outputs/ledger.sqlite", "user-1.key_secret", "code/main.py"}
    own |= {f"code/{'a' * 40}/README", "mapped/map.png", "unpacked/zip-photos/a.jpg"}
    own |= {
        "weights/mine.onnx",
        "weights/0123456789abcdef/best.pt",
        "weights/whisper-mine/model.bin",
    }
    for name in own:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(b"mine")
    linked = f"weights/{hashlib.sha256(b'mine').hexdigest()[:16]}"
    (home / linked).symlink_to(home / "weights/0123456789abcdef")
    run("cache", "clear", *KINDS, "--yes")
    assert files_in(home) == own
    assert (home / linked / "best.pt").exists()


def test_a_running_server_keeps_what_it_needs_and_a_killed_one_does_not(home):
    audio = np.sin(np.arange(16_000) ** 2.0).astype(np.float32)
    with Server("--workers", 1, models=["silero-vad"]) as server, server.client() as client:
        assert "running server" in run("cache", "clear", *KINDS, "--yes", status=1).stderr
        assert kinds_in(home) == {"unpacked", "weights", "voxloom-running"}
        call = client.open("call", rate=8000)
        call.feed(audio)
        assert len(call.finish().scores) == 63
        (mark,) = (home / "voxloom-running").iterdir()
        shutil.copytree(mark, mark.with_name(f".killed{mark.suffix}"))
    run("cache", "clear", *KINDS, "--yes")
    assert not files_in(home)


def test_a_file_that_cannot_be_removed_is_told_of(home, monkeypatch):
    def refuse(path, missing_ok):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(type(home), "unlink", refuse)
    assert "code keeps 1 of its files" in run("cache", "clear", "code", status=1).stderr


def test_the_models_in_hugging_faces_cache_are_shown_as_its_own():
    whisper.manifest()
    own, theirs = run("cache").stdout.split("Hugging Face's own cache")
    assert "openai/whisper-tiny" in theirs
    assert "whisper" not in own.partition("\n")[2]


def test_every_kind_of_model_is_listed():
    names = [line.split()[0] for line in run("models").stdout.splitlines() if line]
    prefixes = {name.partition(":")[0] for name in names if ":" in name}
    assert prefixes == set(catalogue._PUBLISHED)
    assert set(catalogue.names()) < set(names)
    _, row = run("models", "whisper:base").stdout.splitlines()
    assert row.startswith("whisper:SIZE  transcripts")


@pytest.mark.parametrize(
    "name", ["gtcrn+silero-vad", "openwakeword:alexa+silero-vad", "smart-turn"]
)
def test_a_pipeline_is_fetched_with_its_detector(tmp_path, monkeypatch, name):
    for each in "gtcrn", "silero-vad", "openwakeword", "smart-turn":
        pipelines.place_weights(each)
    source = folders.folder("weights")

    def download(fetcher, file, described):
        folder = weights.place(file, described).parent
        shutil.copytree(source / folder.name, folder)

    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path))
    monkeypatch.setattr(weights, "_fetch", download)
    run("models", "--fetch", name)
    assert catalogue.entry("silero-vad").cached
    assert catalogue.entry(name.partition("+")[0]).cached


def test_a_forked_child_leaves_its_parents_mark(home):
    script = f"""if True:
        import os
        from voxloom.stream import Pipeline, housekeeping
        Pipeline.load({str(TINY)!r})
        if os.fork():
            os.wait()
            print(housekeeping.is_in_use())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
