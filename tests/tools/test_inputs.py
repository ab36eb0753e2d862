import os
import random
from pathlib import Path

import click
import pytest

from voxloom.tools.inputs.ids import token
from voxloom.tools.inputs.recordings import expand


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def ids(*arguments):
    return [item.id for item in expand(arguments).found]


def test_an_id_is_the_shortest_name_that_tells_inputs_apart():
    assert ids("x/call.wav", "other.flac", "-") == ["call", "other", "stdin"]
    assert ids("x/a/call.wav", "x/b/call.wav") == ["a/call", "b/call"]
    assert ids("x/call.wav", "x/call.flac") == ["call.wav", "call.flac"]
    assert ids("a b.wav", "a_b.wav", "a_b-2.wav") == ["a b", "a_b-3", "a_b-2"]
    assert ids(os.fsdecode(b"caf\xe9.wav")) == ["caf\\xe9"]


def test_ids_differ_in_every_format_and_stay_inside_a_folder():
    choose = random.Random(0).choice
    folders = ["", "a/", "A/", "a/a/", "../a/", "/a/", "a b/", "a_b/"]
    names = ["a", "A", "a-2", "a.wav", "a b", "a\nb", "a_b", "stdin", "\udce9", "\\xe9"]
    for _ in range(200):
        paths = {choose(folders) + choose(names) + choose([".wav", ".WAV"]) for _ in range(12)}
        found = ids("-", *sorted(paths))
        assert len({token(id).casefold() for id in found}) == len(paths) + 1
        assert not any(id.startswith("/") or ".." in id for id in found)


def test_a_file_given_twice_is_read_once():
    with pytest.warns(UserWarning, match="given again"):
        assert ids("a.wav", "./a.wav") == ["a"]


def test_a_folder_is_searched_in_order():
    touch("in/b.WAV", "in/a.flac", "in/deep/a.opus", "in/notes.txt", "in/._a.flac", "in/.x/c.wav")
    Path("in/deep/loop").symlink_to("..")
    assert ids("in") == ["a", "b", "deep/a"]


@pytest.mark.parametrize(
    "text",
    [
        "in/a.wav\nin/b c.wav\n",
        "\ufeffin/a.wav\r\nin/b c.wav",
        '# calls\r\r  a.wav \r"b c.wav"\r',
    ],
)
def test_a_list_as_people_save_it(text):
    touch("in/a.wav", "in/b c.wav")
    for name, argument in [("in/calls.TXT", "in/calls.TXT"), ("in/calls", "@in/calls")]:
        Path(name).write_bytes(text.encode())
        inputs = expand([argument])
        assert [str(item.source) for item in inputs.found] == ["in/a.wav", "in/b c.wav"]
        assert not inputs.failures


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\ngone.wav", "line 2: gone.wav: no such file"),
        (b"a.wav", "both here and beside the list"),
        ("a.wav".encode("utf-16"), "save it as UTF-8"),
        (b"x" * 100_000, "not a list of paths"),
        (b"\n", "this list is empty"),
        (b"empty", "no audio files in this folder"),
    ],
    ids=range(6),
)
def test_what_a_list_does_not_make_clear_is_reported(capsys, content, message):
    touch("a.wav", "in/a.wav", "empty/notes")
    Path("in/list.txt").write_bytes(content)
    inputs = expand(["in/list.txt"])
    assert (inputs.found, inputs.failures) == ([], 1)
    assert message in capsys.readouterr().err


def test_lists_may_name_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    touch("home/a.wav", "home/b.wav")
    Path("list.txt").write_text("~/a.wav")
    Path("wav.scp").write_text("b ~/b.wav")
    found = expand(["list.txt", "wav.scp"]).found
    assert [item.source for item in found] == [tmp_path / "home/a.wav", tmp_path / "home/b.wav"]


def test_an_scp_of_paths_alone_is_a_list(capsys):
    touch("a.wav")
    Path("htk.scp").write_text("a.wav")
    assert ids("htk.scp") == []
    assert "@FILE" in capsys.readouterr().err
    assert ids("@htk.scp") == ["a"]


def test_no_name_of_an_input_can_be_an_output():
    touch("a.wav")
    Path("list.txt").write_text("a.wav")
    Path("soft.wav").symlink_to("a.wav")
    Path("hard.wav").hardlink_to("a.wav")
    inputs = expand(["list.txt"])
    for name in ("a.wav", "soft.wav", "hard.wav", "list.txt", "new/../a.wav"):
        with pytest.raises(click.UsageError, match="is an input"):
            inputs.protect([Path(name)])
    with pytest.raises(click.UsageError, match="is another output"):
        inputs.protect([Path("b.wav"), Path("b.wav").absolute()])


@pytest.mark.parametrize(
    "text",
    ["x in/a.wav\nX in/b c.wav\n", '\ufeff# calls\r\n\r\n x\ta.wav \r\nX  "b c.wav"'],
)
def test_a_wav_scp_as_people_save_it(text):
    touch("in/a.wav", "in/b c.wav")
    Path("in/wav.scp").write_bytes(text.encode())
    for argument in ("in/wav.scp", "scp,s,cs:in/wav.scp"):
        found = [(item.id, str(item.source)) for item in expand(["x.wav", argument]).found]
        assert found == [("x-2", "x.wav"), ("x", "in/a.wav"), ("X", "in/b c.wav")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b", "expected an id and then a path"),
        ("a other.wav", "given again"),
        ("b sox a.sph -t wav - |", "commands are never run"),
        ("b feats.ark:17", "features need a model file"),
    ],
)
def test_a_bad_line_of_a_wav_scp_is_reported(capsys, line, message):
    Path("wav.scp").write_text(f"a a.wav\n{line}\nc c.wav\n")
    assert ids("wav.scp") == ["a", "c"]
    error = capsys.readouterr().err
    assert "wav.scp, line 2" in error
    assert message in error
