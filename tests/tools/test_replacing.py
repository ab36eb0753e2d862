"""One rule decides whether a file may be replaced."""

import os
import random
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import soundfile

from support import tones
from support.commands import run, start
from support.corpus import ECHO, contents, until, write_corpus
from support.data import package
from support.media import usual
from support.pipelines import TINY, bursts
from voxloom.stream import ledger, outputs
from voxloom.stream.corpus import pools
from voxloom.stream.corpus.scratch import scratch_folder
from voxloom.stream.ledger import Finished, Ledger

SCORE, DENOISE = ["score", "in", "-m", TINY], ["score", "in", "-m", "echo.toml"]
DEEPER = ["--bits", 24]


@pytest.fixture(autouse=True)
def book(tmp_path, monkeypatch):
    """A ledger of the test's own."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(ledger, "home", lambda: tmp_path)
    Path("echo.toml").write_text(ECHO)
    write_corpus("in", 4, longest=3)
    return Ledger().path


def refused(*arguments, name):
    before = contents("."), sorted(Path().rglob("*"))
    error = run(*arguments, status=2).stderr
    assert f"{name}: " in error
    assert "--overwrite" in error
    assert (contents("."), sorted(Path().rglob("*"))) == before


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        ([*SCORE, "--output", "out/"], "001.txt"),
        ([*SCORE, "--clips", "out"], "001-*.wav"),
        ([*SCORE, "--clips", "out", "--channel", "split"], "001-ch1-*.wav"),
        ([*SCORE, "--clips", "out"], "index.jsonl"),
        ([*DENOISE, "--audio", "out"], "001.wav"),
        ([*DENOISE, "--audio", "out", "--output", "new/"], "003.wav"),
    ],
)
def test_a_file_whose_name_was_not_given_is_replaced_only_if_it_is_ours(book, call, pattern):
    run(*call)
    written, victim = contents("out"), min(Path("out").glob(pattern))
    run(*call)
    status = victim.stat()
    victim.write_bytes(victim.read_bytes()[:-1] + b"!")
    os.utime(victim, ns=(status.st_atime_ns, status.st_mtime_ns))  # as a tag editor may
    shutil.rmtree("new", ignore_errors=True)
    refused(*call, name=victim)
    book.unlink()
    refused(*call, name=victim)
    run(*call, "--overwrite")
    assert contents("out") == written
    book.unlink()
    run(*call)  # The very same bytes are no loss.
    assert contents("out") == written


def test_a_file_that_only_had_the_same_bytes_stays_the_users(book):
    run(*DENOISE, "--audio", "out")
    run(*DENOISE, "--audio", "out", *DEEPER)
    shutil.copytree("out", "masters")
    assert "compares them first" in run(*DENOISE, "--audio", "masters", *DEEPER).stderr
    refused(*DENOISE, "--audio", "masters", name="masters/000.wav")


def test_workers_follow_the_rule():
    run(*DENOISE, "--audio", "out", "--jobs", 2)
    run(*DENOISE, "--audio", "out", "--jobs", 1, *DEEPER)
    Path("out/002.wav").write_text("mine")
    run(*DENOISE, "--audio", "out", "--jobs", 2, "--overwrite")
    assert soundfile.info("out/002.wav").frames


def test_the_workers_of_a_cluster_share_a_ledger_in_the_jobs_folder():
    ours, theirs, job = Path("in/a.txt").absolute(), Path("in/b.txt").absolute(), Path("job")

    def write(path, text, rule):
        with outputs.following(rule), outputs.open_output(path) as file:
            file.write(text)

    write(ours, b"first", own := outputs.Rule())
    with outputs.following(own):
        lent = own.as_json(pools.lend_ledger(job, [ours]))
        write(ours, b"second", outputs.Rule.from_json(lent))
        write(theirs, b"new", outputs.Rule.from_json(lent))
        assert not own.owns(ours)
        pools.learn_from(job)
        assert own.owns(ours)
        assert own.owns(theirs)


@pytest.mark.parametrize("name", ["master.wav", "master.txt", "call.ulaw", "a.raw", "link.csv"])
@pytest.mark.parametrize(
    "call",
    [
        ["score", "in/000.wav", "-m", TINY, "--output", "{}"],
        ["score", "in/000.wav", "-m", TINY, "--scores", "ark,scp:a.ark,{}"],
        ["features", "in/000.wav", "--frontend", "mfcc", "--output", "ark:{}"],
        ["compile", TINY, "--output", "{}"],
    ],
    ids=["events", "index", "features", "compile"],
)
def test_naming_a_recording_does_not_replace_it(call, name):
    soundfile.write("master.wav", bursts(1), 8000)
    Path("master.txt").write_bytes(usual("a.m4a"))
    Path("call.ulaw").write_bytes(b"U" * 800)
    Path("a.raw").write_bytes(bursts(1).tobytes())
    Path("link.csv").symlink_to("master.wav")
    refused(*(str(each).format(name) for each in call), name=name)


def test_a_glob_does_not_make_the_first_master_the_output():
    call = ["score", "-m", "echo.toml", "--audio", "in/000.wav", "in/001.wav"]
    refused(*call, name="in/000.wav")
    run(*call, "--overwrite")
    run(*call, *DEEPER)
    assert soundfile.info("in/000.wav").channels == 2


def test_a_named_file_that_is_no_recording_is_replaced_and_keeps_its_mode():
    Path("notes.csv").write_text("older")
    Path("notes.csv").chmod(0o600)
    Path("empty.wav").touch()
    run("score", "in/000.wav", "-m", "echo.toml", "-o", "notes.csv", "--audio", "empty.wav")
    assert Path("notes.csv").read_text().startswith("id,")
    assert Path("notes.csv").stat().st_mode & 0o777 == 0o600
    assert soundfile.info("empty.wav").frames


def test_pictures_graphs_and_compiled_models_follow_the_rule(book):
    package("matplotlib")
    Path("out").mkdir()
    Path("out/000.png").write_text("a photograph")
    shutil.copy("in/000.wav", "a.dot")
    refused("score", "in/000.wav", "-m", TINY, "--plot", "out/", name="out/000.png")
    refused("inspect", TINY, "--graph", "a.dot", name="a.dot")
    run("compile", TINY)
    book.unlink()
    run("compile", TINY)
    before = Path("tiny.vlm").read_bytes()
    assert "--overwrite" in run("compile", TINY, "--set", "threshold=0.9", status=1).stderr
    assert Path("tiny.vlm").read_bytes() == before


def test_no_option_replaces_an_input():
    run(*SCORE, "--clips", "clips")
    clip = min(Path("clips").glob("000-*"))
    clip.unlink()
    clip.symlink_to(Path("in/003.wav").absolute())
    before = contents("in")
    for call in [*DENOISE, "--audio", "in"], [*SCORE, "--clips", "clips"]:
        assert "is an input" in run(*call, "--overwrite", status=2).stderr
    assert contents("in") == before


def test_no_file_of_a_models_folder_is_replaced():
    call = ["score", "in/003.wav", "-m", shutil.copytree(tones.CASES / "model", "model"), "-o"]
    assert "is an input" in run(*call, "model/conf/mfcc.conf", "--overwrite", status=2).stderr
    for _ in range(2):
        run(*call, "model/heard.txt")


def test_audio_beside_its_source_is_not_the_next_runs_input():
    Path("m").mkdir()
    shutil.copy("in/002.flac", "m/ep1.flac")
    for _ in range(2):
        run("score", "m", "-m", "echo.toml", "--audio", "m")
    assert sorted(contents("m")) == ["ep1.flac", "ep1.wav"]


def test_a_file_that_appears_during_the_work_is_left():
    with start("score", "-", "--rate", 8000, "-m", TINY, "-o", "out/") as process:
        process.stdin.write(bursts(2).tobytes())
        process.stdin.flush()
        until(lambda: list(Path("out").glob(".*.part")))
        Path("out/stdin.txt").write_text("typed")
        assert b"--overwrite" in process.communicate()[1]
    assert (process.returncode, contents("out")) == (1, {"stdin.txt": b"typed"})


def test_a_kill_on_either_side_of_the_rename_leaves_a_file_of_ours(monkeypatch):
    call = ["score", "in/000.wav", "-m", TINY, "-o", "out/"]
    run(*call)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run(*call, "-f", "audacity", status=130)
    run(*call, "-f", "audacity")


def test_a_ledger_that_is_damaged_or_cannot_be_written_stops_nothing(book):
    call = [*SCORE, "--output", "out/"]
    book.parent.write_text("no folder")
    run(*call)
    run(*call)
    book.parent.unlink()
    book.parent.mkdir()
    book.write_bytes(b"damaged " * 999)
    shutil.rmtree("out")
    run(*call)
    run(*call, "-f", "audacity")


def test_damage_anywhere_in_the_ledger_gives_no_error_and_no_wrong_record(book):
    def use(own):
        own.note("gone", "digest", None)
        own.finish("job", "gone", [Finished("id", "key", "gone", b"record")], anew=True)

    with closing(Ledger()) as own:
        use(own)
    whole, rng = book.read_bytes(), random.Random(0)
    for place in rng.sample([at for at, byte in enumerate(whole) if byte], 300):
        book.write_bytes(whole[:place] + rng.randbytes(1) + whole[place + 1 :])
        with closing(Ledger()) as own:
            assert own.record("key") in (b"record", None)
            own.listed("job")
            own.digests("gone")
            use(own)


def test_a_ledger_with_other_tables_is_started_again(book):
    book.parent.mkdir()
    with closing(sqlite3.connect(book)) as other:
        other.execute("CREATE TABLE files (name)")
    run(*SCORE, "--output", "out/")
    run(*SCORE, "--output", "out/", "-f", "audacity")


def test_the_ledger_is_private_in_a_folder_that_is_not(book):
    book.parent.mkdir(0o755)
    run(*SCORE, "--output", "all.csv")
    assert {path.stat().st_mode & 0o777 for path in book.parent.iterdir()} == {0o600}


@pytest.mark.parametrize("output", ["all.csv", "out/"])
def test_the_records_of_a_job_whose_inputs_come_and_go_do_not_pile_up(book, monkeypatch, output):
    monkeypatch.setattr(ledger, "_UNSEEN", -1)
    for day in range(3):
        for path in Path("in").iterdir():
            path.rename(path.with_stem(f"{path.stem}-{day}"))
        for path in Path("out").glob("*"):
            path.unlink()
        run(*SCORE, "--output", output)
    with closing(sqlite3.connect(book)) as tables:
        assert len(list(tables.execute("SELECT id FROM results"))) == 4


def test_the_ledger_forgets_files_that_have_long_been_gone(book, monkeypatch):
    with closing(Ledger()) as own:
        for name in "gone", "echo.toml":
            own.note(name, "digest", None)
            own.finish(name, name, [Finished("id", name, name, b"record")], anew=True)
    monkeypatch.setattr(ledger, "_UNSEEN", -1)
    with closing(Ledger()) as own:
        own.note("in", "digest", None)
        own.finish("job", "in", [], anew=True)
    with closing(sqlite3.connect(book)) as tables:
        assert sorted(tables.execute("SELECT path FROM files")) == [(b"echo.toml",), (b"in",)]
        assert list(tables.execute("SELECT key FROM results")) == [("echo.toml",)]


def test_a_scratch_folder_is_removed_once_its_owner_has_gone(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    with scratch_folder(shared=False) as live:
        killed = shutil.copytree(live, f".killed{live.suffix}")
        run(*SCORE)
        assert (live.exists(), Path(killed).exists()) == (True, False)
