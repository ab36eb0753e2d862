"""`--resume` after a job has ended."""

import json
from pathlib import Path

import pytest
import soundfile

from support.commands import run
from support.corpus import ECHO, contents, write_corpus
from support.data import package
from support.pipelines import TINY, bursts
from voxloom.stream.corpus.job import Item
from voxloom.tools.scoring.history import History

SCORE, DENOISE = ["score", "in", "-m", TINY], ["score", "in", "-m", "echo.toml"]


@pytest.fixture(autouse=True)
def opened(tmp_path, monkeypatch):
    """The files that have been read since `add` was called."""
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    Path("echo.toml").write_text(ECHO)
    write_corpus("in", 4, longest=3)
    names, original = set(), Item._open
    monkeypatch.setattr(Item, "_open", lambda *a: names.add(a[0].name) or original(*a))
    return names


def add(opened, name="in/001a.wav"):
    soundfile.write(name, bursts(2, seed=9), 8000)
    opened.clear()


def edit(path):
    Path(path).write_bytes(edited := Path(path).read_bytes() + b"corrected")
    return edited


@pytest.mark.parametrize(
    "call",
    [
        [*SCORE, "-o", "out/a/", "-f", "srt"],
        [*SCORE, "-o", "out/a.csv", "--scores", "ark,scp:out/a.ark,out/a.scp"],
        [*SCORE, "--scores", "out/a.npz", "--channel", "split"],
        [*SCORE, "--clips", "out/a", "--join", 2],
        [*DENOISE, "--audio", "out/a", "--scores", "out/a.npz"],
        ["features", "in", "--frontend", "mfcc", "--resample", 8000, "-o", "ark,t:out/a.ark"],
    ],
    ids=["folder", "file", "scores", "clips", "audio", "features"],
)
def test_the_new_file_alone_is_scored_and_all_is_as_after_one_run(opened, call):
    run(*call)
    add(opened)
    resumed = run(*call, "--resume").stdout, contents("out")
    assert opened == {"in/001a.wav"}
    opened.clear()
    assert (run(*call, "--resume").stdout, contents("out")) == resumed
    assert not opened
    assert (run(*call).stdout, contents("out")) == resumed
    assert len(opened) == 5


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        ([*SCORE, "-o", "out/"], "000.txt"),
        ([*SCORE, "--clips", "out"], "000-*"),
        ([*DENOISE, "--audio", "out"], "000.wav"),
    ],
)
def test_a_correction_stays_until_its_input_changes(opened, call, pattern):
    run(*call)
    edited = edit(corrected := min(Path("out").glob(pattern)))
    (deleted := min(Path("out").glob("001*"))).unlink()
    add(opened, "in/new.wav")
    run(*call, "--resume")
    assert opened == {"in/001.wav", "in/new.wav"}
    assert deleted.exists()
    run(*call, "--resume")
    assert "--overwrite" in run(*call, "--resume", "--set", "frontend.scale=1.01", status=2).stderr
    Path("in/000.wav").touch()
    assert "--overwrite" in run(*call, "--resume", status=2).stderr
    assert corrected.read_bytes() == edited
    opened.clear()
    run(*call, "--resume", "--overwrite")
    assert (opened, corrected.read_bytes()) == ({"in/000.wav"}, edited.removesuffix(b"corrected"))


def test_a_correction_stays_while_another_file_of_its_input_is_made_again():
    call = [*DENOISE, "--audio", "out", "-o", "out/"]
    run(*call)
    edit("out/000.txt")
    expected = contents("out")
    Path("out/000.wav").unlink()
    run(*call, "--resume")
    assert contents("out") == expected


def test_a_correction_stays_after_a_stopped_run(monkeypatch):
    call = [*SCORE, "-o", "out/", "--clips", "out"]
    with monkeypatch.context() as patch:
        patch.setattr(History, "save", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        run(*call, status=130)
    edited = {path: edit(path) for path in Path("out").glob("000*")}
    run(*call, "--resume")
    assert {path: path.read_bytes() for path in edited} == edited


@pytest.mark.parametrize(
    ("option", "name"),
    [(["-o", "out/a.csv"], "out/a.csv"), (["--clips", "out"], "out/index.jsonl")],
)
def test_an_edited_file_of_all_inputs_gains_the_lines_of_new_ones(opened, option, name):
    run(*SCORE, *option)
    edited = edit(name)
    for new in "in/001a.wav", "in/002a.wav":
        add(opened, new)
        run(*SCORE, *option, "--resume")
        assert opened == {new}
    added = Path(name).read_bytes().removeprefix(edited + b"\n").decode().splitlines()
    assert [("001a" in line, "002a" in line) for line in added] == [(1, 0)] * 2 + [(0, 1)] * 2
    before = contents("out")
    add(opened, "in/000.wav")
    assert "in/000.wav" in run(*SCORE, *option, "--resume", status=2).stderr
    assert contents("out") == before


def test_inputs_that_a_later_run_left_out_of_a_file_are_not_taken_to_be_in_it():
    run(*SCORE, "-o", "out/a.csv")
    run("score", "in/000.wav", "-m", TINY, "-o", "out/a.csv")
    edit("out/a.csv")
    assert "edited" in run(*SCORE, "-o", "out/a.csv", "--resume", status=2).stderr


def test_what_another_job_wrote_over_is_not_taken_for_done(opened):
    call = [*SCORE, "-o", "out/", "--scores", "out/a.npz"]
    run(*call)
    expected = contents("out")
    for other in ["-o", "out/", "-f", "audacity"], ["--scores", "out/a.npz"]:
        run("score", "in/000.wav", "-m", TINY, *other)
        run(*call, "--resume")
        assert contents("out") == expected


def test_a_correction_stays_when_its_input_moves_to_another_shard(opened):
    shards = [[*SCORE, "-o", "out/", "--shard", f"{part}/2", "--resume"] for part in (1, 2)]
    for shard in shards:
        run(*shard)
    edited = edit("out/001.txt")
    add(opened, "in/0.wav")
    for shard in shards:
        run(*shard)
    assert (opened, Path("out/001.txt").read_bytes()) == ({"in/0.wav"}, edited)


def test_pictures_are_kept_or_drawn_whole(opened):
    package("matplotlib")
    call = ["score", "in/000.wav", "-m", TINY, "-o", "out/", "--resume", "--plot"]
    for picture, scored in ("out/", set()), ("out/all.svg", {"in/000.wav"}):
        run(*call, picture)
        before = contents("out")
        opened.clear()
        assert not run(*call, picture).stderr
        assert (opened, contents("out")) == (scored, before)


@pytest.mark.parametrize("stopped", [False, True])
def test_a_command_whose_audio_has_changed_is_scored_again(opened, monkeypatch, stopped):
    Path("wav.scp").write_text("a cat in/000.wav |\nb cat in/001.wav |\n")
    call = ["score", "wav.scp", "-m", TINY, "--allow-commands", "-o", "out/a.jsonl"]
    with monkeypatch.context() as patch:
        if stopped:
            patch.setattr(History, "save", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        run(*call, status=130 * stopped)
    add(opened, "in/000.wav")
    run(*call, "--resume")
    resumed = contents("out")
    run(*call)
    assert contents("out") == resumed


def test_the_folder_of_a_job_with_more_settings_is_resumed(opened, monkeypatch):
    """Version 1 also states the bits of clips."""
    call = [*SCORE, "--clips", "out"]
    with monkeypatch.context() as patch:
        patch.setattr(History, "save", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        run(*call, status=130)
    (settings,) = Path("out").glob(".*/job.json")
    fields = json.loads(settings.read_text())
    fields["way of cutting"]["bits"] = 16
    settings.write_text(json.dumps(fields))
    run(*call, "--resume")
    assert not settings.exists()
