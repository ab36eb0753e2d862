import json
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


def spans(*arguments):
    return [(item.id, str(item.source), item.span) for item in expand(arguments).found]


def test_a_data_folder_stands_for_its_segments_or_else_its_recordings(capsys):
    touch("data/a.wav", "data/b.wav", "data/unlisted.wav")
    Path("data/wav.scp").write_text("A a.wav\nB b.wav\n")
    whole = [("A", "data/a.wav", None), ("B", "data/b.wav", None)]
    assert spans("data") == whole
    assert "left out audio files that wav.scp omits: 1" in capsys.readouterr().err
    Path("data/segments").write_bytes(b"\xef\xbb\xbfy B 1 2.5\r\n\r\nx\tA  0 -1 1\r\n")
    assert spans("data") == [("y", "data/b.wav", (1, 2.5, None)), ("x", "data/a.wav", (0, None, 1))]
    assert spans("data/wav.scp") == whole
    with pytest.raises(click.UsageError, match="is an input"):
        expand(["data"]).protect([Path("data/segments")])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b A 1", "expected an id, a recording's id"),
        ("b A 1 2 left", "expected an id, a recording's id"),
        ("b Z 1 2", "wav.scp has no recording Z"),
        ("b A 1,5 2", "its start is '1,5'"),
        ("b A 1 nan", "its end is 'nan'"),
        ("b A 2 2", "is not after its start"),
        ("a A 1 2", "given again"),
    ],
)
def test_a_bad_segment_is_reported(capsys, line, message):
    Path("wav.scp").write_text("A a.wav\n")
    Path("segments").write_text(f"a A 0 1\n{line}\nc A 2 3\n")
    assert ids(".") == ["a", "c"]
    error = capsys.readouterr().err
    assert "segments, line 2" in error
    assert message in error


def test_the_ids_and_spans_of_a_nemo_manifest():
    touch("in/x/a.wav", "in/y/a.wav", "in/é.wav", "in/c.wav")
    lines = [
        {"audio_filepath": "x/a.wav", "duration": 2, "text": "word " * 20_000},
        {"audio_filepath": "y/a.wav", "offset": 0, "duration": None},
        {"audio_filepath": "é.wav", "offset": "1.5", "duration": 1},
        {"audio_filepath": "c.wav", "duration": 1},
        {"audio_filepath": "c.wav", "offset": 1},
    ]
    Path("in/m.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    assert spans("in/m.jsonl") == [
        ("x/a", "in/x/a.wav", (0, 2, None)),
        ("y/a", "in/y/a.wav", None),
        ("é-00001500-00002500", "in/é.wav", (1.5, 2.5, None)),
        ("c-00000000-00001000", "in/c.wav", (0, 1, None)),
        ("c-00001000", "in/c.wav", (1, None, None)),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"audio_filepath": "b.wav"', "not valid JSON"),
        ('{"path": "b.wav"}', "audio_filepath"),
        ('{"audio_filepath": ["b.wav", "c.wav"]}', "audio_filepath"),
        ('{"audio_filepath": "b.wav", "offset": -1}', "its offset is -1"),
        ('{"audio_filepath": "b.wav", "duration": "00:01"}', "its duration is '00:01'"),
    ],
)
def test_a_bad_line_of_a_nemo_manifest_is_reported(capsys, line, message):
    Path("m.json").write_text(f'{{"audio_filepath": "a.wav"}}\n{line}\n')
    assert ids("m.json") == ["a"]
    error = capsys.readouterr().err
    assert "m.json, line 2" in error
    assert message in error
