"""Subtitles, TextGrids and Kaldi's segments, as other people's parsers read them."""

import html
import io
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import ctc
from support.commands import run
from support.corpus import contents, write_corpus
from support.data import package
from support.pipelines import TINY, bursts, tiny
from voxloom.stream import Event, Pipeline, Word
from voxloom.stream.results import said
from voxloom.tools.output.formats import FORMATS


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_srt(path):
    cues = list(package("srt").parse(Path(path).read_text()))
    assert [cue.index for cue in cues] == list(range(1, len(cues) + 1))
    return [(x.start.total_seconds(), x.end.total_seconds(), x.content) for x in cues]


def read_vtt(path):
    def seconds(time):
        return np.dot(time.to_tuple(), [3600, 60, 1, 0.001])

    cues = package("webvtt").read(str(path))
    return [(seconds(x.start_time), seconds(x.end_time), html.unescape(x.text)) for x in cues]


def read_grid(path, empty=False):
    return package("praatio.textgrid").openTextgrid(str(path), empty, reportingMode="error")


def read_textgrid(path):
    return sorted(tuple(entry) for tier in read_grid(path).tiers for entry in tier.entries)


def read_segments(path):
    with package("kaldi_native_io").SequentialTokenVectorReader(f"ark,s:{path}") as table:
        return [(float(start), float(end), id) for _, (id, start, end) in table]


READERS = {
    ".srt": read_srt,
    ".vtt": read_vtt,
    ".TextGrid": read_textgrid,
    ".segments": read_segments,
}


def assert_times(read, events):
    expected = sorted((event.start, event.end) for event in events if event.end)
    np.testing.assert_allclose(sorted(row[:2] for row in read), expected, rtol=0, atol=5.1e-4)


def write(style, events, seconds):
    file = io.BytesIO()
    printer = FORMATS[style]("events", False, file)
    printer.begin("a.wav", ['a "b"'])
    for event in events:
        printer.event('a "b"', event)
    printer.end(seconds, whole=True)
    Path("out").write_bytes(file.getvalue())
    return "out"


@pytest.mark.parametrize("suffix", READERS)
def test_a_file_for_each_input(suffix):
    paths = write_corpus("in", 6)
    soundfile.write("in/quiet.wav", np.zeros(8000), 8000)
    Path("in/cut.wav").write_bytes(paths[0].read_bytes()[:-999])
    call = "score", "in", "-m", TINY, "--format", suffix[1:].lower()
    run(*call, "--output", "out/", status=1)
    assert sorted(contents("out")) == [path.stem + suffix for path in [*paths, Path("quiet")]]
    assert READERS[suffix](f"out/quiet{suffix}") == []
    for path in paths:
        assert_times(READERS[suffix](f"out/{path.stem}{suffix}"), tiny().score(path).events)
    run("score", paths[0], "-m", TINY, "--output", f"one{suffix}")
    assert Path(f"one{suffix}").read_bytes() == contents("out")[f"000{suffix}"]


@pytest.mark.parametrize("suffix", READERS)
def test_times_far_into_a_recording(suffix):
    times = [1e-5, 59.9996, 3599.9999, 3600.5, 36_000.001, 90_061.25]
    events = [Event("speech", *times[n : n + 2]) for n in (0, 2, 4)]
    if suffix == ".vtt":  # its reader counts hours as a clock does
        events.pop()
    assert_times(READERS[suffix](write(suffix[1:].lower(), events, 100_000)), events)


@pytest.mark.parametrize("suffix", [".srt", ".vtt", ".TextGrid"])
def test_labels_stay_text(suffix):
    labels = ['say "hi"', "<b>&amp;{\\an8}", "1 --> 2", "声", "two\n\nlines"]
    events = [Event("keyword", n, n + 0.5, label) for n, label in enumerate(labels)]
    texts = [text for *_, text in READERS[suffix](write(suffix[1:].lower(), events, 9))]
    assert [text.replace("\u2060", "") for text in texts] == [*labels[:-1], "two\\n\\nlines"]
    assert suffix != ".srt" or "<b>" not in texts[1]


def test_a_textgrid_has_no_holes_and_no_overlaps():
    events = [Event("label", *times, "x") for times in [(0, 2), (1, 3), (2, 4.5)]]
    grid = read_grid(write("textgrid", events, 4.4), empty=True)
    assert [[tuple(entry) for entry in tier.entries] for tier in grid.tiers] == [
        [(0, 2, "x"), (2, 4.5, "x")],
        [(0, 1, ""), (1, 3, "x"), (3, 4.5, "")],
    ]


def test_split_channels_share_a_file():
    soundfile.write("two.wav", np.stack([bursts(9), np.roll(bursts(9), 999)], axis=1), 8000)
    for name in "a.srt", "a.TextGrid", "segments":
        run("score", "two.wav", "-m", TINY, "--channel", "split", "-o", name)
    cues = read_srt("a.srt")
    assert cues == sorted(cues)
    assert read_grid("a.TextGrid").tierNames == ("two-ch0", "two-ch1")
    for channel, tier in enumerate(read_grid("a.TextGrid").tiers):
        events = tiny().score("two.wav", channel=channel).events
        assert_times([tuple(entry) for entry in tier.entries], events)
        assert_times([cue for cue in cues if cue[2] == f"channel {channel}: speech"], events)
    assert Path("segments").read_text().startswith("two-ch0-000")


def test_several_recordings_cannot_share_subtitles():
    write_corpus("in", 2)
    assert "give --output a folder/" in run("score", "in", "-o", "a.srt", status=2).stderr


SAID = "the quick brown fox jumps over the lazy dog and then it runs far away into the dark woods"


@pytest.fixture
def tones():
    soundfile.write("a.wav", ctc.spoken(SAID + "." * 9 + "the end"), ctc.RATE)
    soundfile.write("b c.wav", ctc.spoken("..."), ctc.RATE)
    return "--model", ctc.write_model(Path())


def test_text_has_a_line_for_each_utterance_or_for_each_of_several_inputs(tones):
    assert run("score", "a.wav", *tones, "-f", "text").stdout == f"{SAID}\nthe end\n"
    run("score", "a.wav", "b c.wav", *tones, "-o", "text")
    assert Path("text").read_text() == f"a {SAID} the end\nb_c\n"
    run("score", "a.wav", "b c.wav", *tones, "-o", "out/")
    assert [Path(f"out/{x}.txt").read_text() for x in ("a", "b c")] == [f"{SAID}\nthe end\n", ""]
    assert "is for words" in run("score", "a.wav", "-m", TINY, "-f", "text", status=2).stderr


def test_words_have_their_times_in_ctm_jsonl_and_textgrids(tones):
    events = Pipeline.load(tones[1]).score("a.wav").events
    words = [(x.start, x.end, x.text) for e in events if e.type == "transcript" for x in e.words]
    for suffix in "ctm", "jsonl", "TextGrid":
        run("score", "a.wav", *tones, "-o", f"a.{suffix}")
    lines = [f"a 1 {start:.3f} {end - start:.3f} {text}" for start, end, text in words]
    assert [" ".join(x.split()[:5]) for x in Path("a.ctm").read_text().splitlines()] == lines
    found = list(map(json.loads, Path("a.jsonl").read_text().splitlines()))
    assert [each["text"] for each in found] == [SAID, "the end"]
    assert [(x["start"], x["end"], x["text"]) for each in found for x in each["words"]] == words
    grid = read_grid("a.TextGrid")
    assert [x.label for x in grid.getTier("a").entries] == [SAID, "the end"]
    assert list(map(tuple, grid.getTier("a words").entries)) == words
    assert "21 words in 10.50 s" in run("score", "a.wav", *tones).stdout


@pytest.mark.parametrize("style", ["ctm", "text", "srt", "vtt", "textgrid"])
def test_a_word_keeps_its_joiners(style):
    word, printer = "می\u200cروم", FORMATS[style]("words", False, file := io.BytesIO())
    printer.begin("a", ["a"])
    printer.event("a", said("transcript", [Word(word, 0, 1)], 1))
    printer.end(1, whole=True)
    assert word in file.getvalue().decode()


@pytest.mark.parametrize("style", ["text", "srt", "vtt", "table"])
def test_words_are_spaced_as_their_transcript_is(style):
    words = tuple(Word(text, n, n + 1) for n, text in enumerate(["你", "好", "AI", "A", "吗"]))
    printer = FORMATS[style]("words", False, file := io.BytesIO())
    printer.begin("a", ["a"])
    printer.event("a", Event("transcript", 0, 5, text="你好 AI A吗", words=words))
    assert "你好 AI A吗\n" in file.getvalue().decode()


def test_ctm_has_a_confidence_where_a_word_has_one():
    event = said("transcript", [Word("a", 0, 1, 0.25), Word("b", 1, 2)], 2)
    lines = Path(write("ctm", [event], 2)).read_text().splitlines()
    assert [line.split()[4:] for line in lines] == [["a", "0.250"], ["b"]]


def test_the_clips_of_transcripts_are_listed_with_their_text(tones):
    run("score", "a.wav", *tones, "--clips", "clips")
    (index,) = Path("clips").glob("*.jsonl")
    assert [json.loads(x)["text"] for x in index.read_text().splitlines()] == [SAID, "the end"]


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
def test_a_long_transcript_is_cut_into_readable_cues(suffix):
    random, words, now = np.random.default_rng(0), [], 0
    for number in range(400):
        start = now + random.choice([0, 0.3, 1.5], p=[0.85, 0.12, 0.03])
        now = start + random.uniform(0.1, 0.9)
        words.append(Word(str(number) + "x" * random.integers(9), round(start, 3), round(now, 3)))
    file = io.BytesIO()
    printer = FORMATS[suffix[1:]]("words", False, file)
    printer.begin("a.wav", ["a"])
    printer.event("a", Event("speech", 0, now))
    printer.event("a", said("transcript", words, now))
    Path("a" + suffix).write_bytes(file.getvalue())
    cues, left = READERS[suffix]("a" + suffix), iter(words)
    for start, end, text in cues:
        own = [next(left) for _ in text.split()]
        assert text.split() == [word.text for word in own]
        assert (start, end) == pytest.approx((own[0].start, own[-1].end))
        assert end - start <= 7
        assert all(b.start - a.end < 1 for a, b in itertools.pairwise(own))
        assert [len(line) <= 42 for line in text.split("\n")] in ([True], [True, True])
    assert not list(left)
    assert len(cues) < 400 / 5


def test_a_format_for_words_is_refused_before_any_work():
    write_corpus("in", 2)
    result = run("score", "in", "-m", TINY, "-f", "ctm", "-o", "out/", status=2)
    assert "this format is for words" in result.stderr
    assert not Path("out").exists()
