"""Every cache lies under VOXLOOM_HOME, mends itself, and is tidied."""

import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import tones
from voxloom.engine import cache, folders
from voxloom.stream import Pipeline, WeightsError
from voxloom.stream.recognition import compiling
from voxloom.stream.stages import weights

AUDIO = tones.speak("eat a")[0]
DAMAGE = {
    "deleted": None,
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "changed": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
}


def heard(model):
    return tones.transcripts(Pipeline.load(model).score(AUDIO, tones.RATE).events)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damage(path, how):
    data = path.read_bytes()
    path.unlink()
    if DAMAGE[how]:
        path.write_bytes(DAMAGE[how](data))


@pytest.fixture
def home(tmp_path, monkeypatch):
    heard(tones.CASES / "model")  # This process then has the kernels, and need not compile them.
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def archive(tmp_path):
    return shutil.make_archive(tmp_path / "model", "zip", tones.CASES, "model")


def total(values):
    return values[0] + values[1]


def test_a_kernel_is_compiled_once_and_again_if_its_file_is_damaged(home):
    def compiles():
        kernel = compiling.kernel(total)
        assert kernel(np.array([2, 3])) == 5
        return not kernel.stats.cache_hits

    assert [compiles(), compiles()] == [True, False]
    (entry,) = files_in(home)
    for how in DAMAGE:
        damage(entry, how)
        assert [compiles(), compiles()] == [True, False]
    assert compiling.kernel(total)(np.array([0.5, 1])) == 1.5
    assert not [*Path(__file__).parent.rglob("test_caches*.nb?")]


@pytest.mark.parametrize("how", DAMAGE)
def test_an_unpacked_zip_is_mended(home, archive, monkeypatch, how):
    monkeypatch.setattr(cache, "LARGE", 10_000)  # so that some checksums are remembered
    assert heard(archive) == ["eat a"]
    sound = files_in(home / "unpacked")
    for path in sound:
        damage(path, how)
    assert heard(archive) == ["eat a"]
    assert files_in(home / "unpacked") == sound


@pytest.mark.parametrize("how", DAMAGE)
def test_a_compiled_pipelines_file_is_mended(home, how):
    damage(weights.unpacked(content := b"a file inside a .vlm"), how)
    path = weights.unpacked(content)
    assert files_in(home) == {path: content}


def test_a_mapped_entry_does_not_pass_for_another(home):
    for key in 1, 2:
        cache.kept(key, lambda key=key: np.full(3, key))
    first, second = (x for x in files_in(home) if not x.suffix)
    shutil.copy(first, second)
    assert [cache.kept(key, lambda key=key: np.full(3, key))[0] for key in (1, 2)] == [1, 2]


def test_what_a_killed_writer_left_is_removed_but_a_live_one_is_left_alone(home):
    script = (
        "from voxloom.engine import folders\n"
        "top = folders.folder('unpacked')\n"
        "with folders.writing(top / 'large', top) as file:\n"
        "    file.write(bytes(1 << 20)), print(flush=True), input()"
    )

    def start():
        folders._tidied.cache_clear()  # as in a new process
        folders.read_code("anything")

    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as writer:
        writer.stdout.readline()
        (home / "unpacked" / "the user's.part").touch()
        start()
        assert {x.name for x in files_in(home)} == {".lock", "draft", "the user's.part"}
        writer.kill()
    start()
    assert [x.name for x in (home / "unpacked").iterdir()] == ["the user's.part"]


def test_a_cache_that_cannot_be_written_is_blamed_and_not_the_zip(home, archive):
    home.write_text("a file in the way")
    with pytest.raises(WeightsError, match=r"cannot keep the files of .* set VOXLOOM_HOME"):
        Pipeline.load(archive)
    assert heard(tones.CASES / "model") == ["eat a"]


def test_a_full_cache_is_named_and_left_tidy(home, archive):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # Python's default
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(WeightsError, match=r"File too large.*has room"):
            Pipeline.load(archive)
        assert cache.kept(0, lambda: np.ones(5000)).sum() == 5000
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [x for x in home.rglob("*scratch*") if x.parent.name != "voxloom-running"]
    assert heard(archive) == ["eat a"]
