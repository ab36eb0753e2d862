import json
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support.commands import SPEECH, run
from support.corpus import ECHO, contents, write_corpus
from support.pipelines import TINY, bursts, from_catalogue
from voxloom.stream.corpus import clips
from voxloom.stream.corpus.job import Item
from voxloom.tools.output.clips import Indexing

SCORE = ["score", "in", "-m", TINY, "--clips", "clips"]


@pytest.fixture(autouse=True)
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_corpus("in", 8, longest=9)


def index(name="clips/index.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def segments(*arguments):
    lines = map(json.loads, run(*arguments, "-f", "jsonl").stdout.splitlines())
    return [(line["id"], line["start"], line["end"]) for line in lines]


def assert_cut_from_the_source(line, channel=slice(None)):
    clip, rate = soundfile.read(Path("clips", line["audio_filepath"]), dtype="int32")
    whole, own_rate = soundfile.read(line["source"], dtype="int32", always_2d=True)
    expected = whole[round(line["start"] * rate) : round(line["end"] * rate), channel]
    assert rate == own_rate
    np.testing.assert_array_equal(clip, expected.squeeze())


@pytest.mark.parametrize("channel", ["mix", "0", "split"])
def test_clips_are_the_samples_of_the_original(channel):
    found = segments(*SCORE, "--channel", channel)
    assert found == segments(*SCORE[:-2], "--channel", channel)
    lines = index()
    listed = sorted((line["source_id"], line["start"], line["end"]) for line in lines)
    assert listed == [(id, round(a, 6), round(b, 6)) for id, a, b in sorted(found)]
    assert sorted(contents("clips")) == [*sorted(x["audio_filepath"] for x in lines), "index.jsonl"]
    for line in lines:
        own = slice(None) if channel == "mix" else int(line["source_id"].endswith("-ch1"))
        assert_cut_from_the_source(line, own)


def test_the_clips_of_spans_are_placed_in_their_source_and_can_be_scored():
    soundfile.write("long.flac", bursts(9), 8000)
    Path("data").mkdir()
    Path("data/wav.scp").write_text("talk long.flac\n")
    Path("data/segments").write_text("early talk 1 3\nlate talk 5 8\n")
    run("score", "data", *SCORE[2:])
    assert [int(line["start"]) for line in index()] == [1, 2, 5, 6, 7]
    for line in index():
        assert_cut_from_the_source(line)
    assert len(segments("score", "clips/index.jsonl", "-m", TINY)) == 5


def test_24_bits_are_kept_on_request():
    low = np.random.default_rng(0).integers(256, size=96_000, dtype=np.int32) << 8
    soundfile.write("deep.wav", (bursts(2, 48000).astype(np.int32) << 16) + low, 48000, "PCM_24")
    run("score", "deep.wav", *SCORE[2:], "--clip-bits", 24)
    assert len(index()) == 2
    for line in index():
        assert_cut_from_the_source(line)


def test_jobs_and_shards_give_the_same_files():
    call = [*SCORE, "--join", 3, "--split", 3]
    run(*call, "--jobs", 1)
    whole = contents("clips")
    shutil.rmtree("clips")
    run(*call, "--jobs", 2)
    assert contents("clips") == whole
    shutil.rmtree("clips")
    for part in range(1, 11):
        run(*call, "--shard", f"{part}/10")
    parts = contents("clips")
    names = sorted(name for name in parts if name.startswith("index"))
    assert {"index.jsonl": b"".join(map(parts.pop, names))} | parts == whole


def test_a_resume_cuts_again_only_what_is_gone(monkeypatch):
    run(*SCORE)
    whole, opened, original = contents("clips"), set(), Item._open
    shutil.rmtree("clips")
    with monkeypatch.context() as patch:
        patch.setattr(Indexing, "_tidy", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        assert "add --resume" in run(*SCORE, status=130).stderr
    assert not Path("clips/index.jsonl").exists()
    assert "its way of cutting" in run(*SCORE, "--resume", "--join", 5, status=2).stderr
    min(Path("clips").glob("004-*")).unlink()
    monkeypatch.setattr(Item, "_open", lambda *a: opened.add(a[0].name) or original(*a))
    run(*SCORE, "--resume")
    assert (opened, contents("clips")) == ({"in/004.wav"}, whole)


def test_an_input_that_fails_gives_no_clips(paths):
    paths[0].write_bytes(paths[0].read_bytes()[:-999])
    run(*SCORE, status=1)
    assert index()
    assert not list(Path("clips").glob("000*"))


def test_clips_are_not_taken_for_inputs_and_older_ones_are_named():
    call = [*SCORE[:-1], "in/clips"]
    assert segments(*call) == segments(*call)
    assert "clips of an earlier run" in run(*call, "--join", 9).stderr
    assert "is an input" in run("score", "in/clips", *call[2:], status=2).stderr


@pytest.mark.parametrize("seed", range(20))
def test_splitting_loses_nothing_and_joining_keeps_its_limits(seed):
    random = np.random.default_rng(seed)
    longest, gap, scores = random.uniform(0.5, 30), random.uniform(0, 3), random.random(4000)
    parts = clips.split((1.5, 120.0), longest, scores if seed % 2 else np.ones(4000), 0.032)
    assert (parts[0][0], parts[-1][1]) == (1.5, 120)
    assert all(a[1] == b[0] and b[1] - a[0] > longest for a, b in pairwise(parts))
    assert all(min(longest / 4, 2) - 0.001 <= end - start <= longest for start, end in parts)

    given = random.uniform(0, 2, 80).cumsum().reshape(-1, 2).tolist()
    joined = clips.join(given, longest, gap)
    groups = [[x for x in given if start <= x[0] < end] for start, end in joined]
    assert [segment for group in groups for segment in group] == given
    for group in groups:
        assert len(group) == 1 or group[-1][1] - group[0][0] <= longest
        assert all(b[0] - a[1] <= gap for a, b in pairwise(group))
    for a, b in pairwise(groups):
        assert b[0][1] - a[0][0] > longest or b[0][0] - a[-1][1] > gap


def test_a_pause_is_a_better_cut_than_one_low_frame():
    scores = np.ones(1000)
    scores[500], scores[300:312] = 0.1, 0.5
    (_, cut), _ = clips.split((0, 10), 8, scores, 0.01)
    assert 3 < cut < 3.12


def test_real_speech_is_split_between_its_sentences():
    spoken = [x for x in from_catalogue("silero-vad").score(SPEECH).events if x.end]
    parts = segments("score", SPEECH, "--min-silence-duration-ms", 5000, "--split", 4)
    assert len(parts) > 2
    assert not [cut for _, cut, _ in parts[1:] if any(x.start < cut < x.end for x in spoken)]
    joined = [times for _, *times in segments("score", SPEECH, "--join", 5)]
    assert joined == [[spoken[0].start, spoken[1].end], [spoken[2].start, spoken[3].end]]
    assert len(segments("score", SPEECH, "--join", 30, "--max-gap", 0.9)) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("- --rate 8000 --clips clips", "save the pipe"),
        ("in --clips echo.toml", "a folder is needed"),
        ("in --max-gap 1", "needs --join"),
        ("in --split nan", "number of seconds"),
        ("in --clip-bits 24", "name of a folder"),
        ("in -m echo.toml --clips clips", "gives no events"),
        ("in -m echo.toml --join 9", "need a model like silero-vad"),
    ],
)
def test_wrong_calls(arguments, message):
    Path("echo.toml").write_text(ECHO)
    assert message in run("score", *arguments.split(), status=2).stderr
    assert not Path("clips").exists()
