"""The order of several channels' events, each stretch once, and where warnings go."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import ctc, stages
from support.commands import run, start
from support.corpus import contents
from support.data import package
from support.pipelines import TINY
from support.stages import scene
from voxloom.stream import Event
from voxloom.stream.corpus.listing import Watermark, lag_of
from voxloom.stream.results import PROVISIONAL
from voxloom.tools.output.formats import FORMATS
from voxloom.tools.output.ordering import EventOrder

SPLIT = ["-m", TINY, "--channel", "split"]
# The second speaker starts and ends twice while the first goes on.
CALL = np.stack(
    [
        scene(8000, ("-", 0.5), ("t", 4), ("-", 1), ("t", 0.5), ("-", 2)),
        scene(8000, ("-", 1), ("t", 1), ("-", 1), ("t", 1), ("-", 1), ("t", 2), ("-", 1)),
    ],
    axis=1,
)
ORDER = [(0.5, 0), (1, 1), (3, 1), (5, 1), (5.5, 0)]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("call.wav", CALL, 8000)


@pytest.mark.parametrize(
    ("style", "read"),
    [
        ("table", lambda x: [(y[1], y[0]) for y in map(str.split, x) if y[-1] == "speech"]),
        ("csv", lambda x: [(y["start"], y["id"][-1]) for y in csv.DictReader(x)]),
        ("rttm", lambda x: [(y[3], int(y[2]) - 1) for y in map(str.split, x)]),
        ("jsonl", lambda x: [(y["start"], y["id"][-1]) for y in map(json.loads, x)]),
        ("audacity", lambda x: [(y[0], y[2][-2]) for y in map(str.split, x)]),
        ("segments", lambda x: [(y[2], y[1][-1]) for y in map(str.split, x)]),
    ],
)
def test_overlapping_speakers_come_in_order_of_start(style, read):
    for source, data in ("call.wav", None), ("-", Path("call.wav").read_bytes()):
        lines = run("score", source, *SPLIT, "-f", style, input=data).stdout.splitlines()
        np.testing.assert_allclose(np.array(read(lines), float), ORDER, atol=0.15)


def test_pyannote_finds_each_channel_of_a_corpus():
    soundfile.write("other.wav", CALL[:, ::-1], 8000)
    run("score", "call.wav", "other.wav", *SPLIT, "-o", "a.rttm")
    found = package("pyannote.database.util").load_rttm("a.rttm")
    counts = {"call-ch0": 2, "call-ch1": 3, "other-ch0": 3, "other-ch1": 2}
    assert {id: len(turns) for id, turns in found.items()} == counts


def test_a_live_pipe_is_listed_as_it_goes_though_a_channel_is_silent():
    raw = ["--rate", 8000, "--raw-channels", 2, "--encoding", "f32le", "-f", "jsonl"]
    with start("score", "-", *SPLIT, *raw) as process:
        process.stdin.write((CALL * np.float32([1, 0])).tobytes())
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["start"] == pytest.approx(0.5, abs=0.15)
        process.terminate()


@pytest.mark.parametrize("seed", range(4))
def test_no_event_starts_before_the_watermark(tmp_path, seed):
    random = np.random.default_rng(seed)
    settings = {"min_speech_duration_ms": 700 * seed, "max_speech_duration_s": 2.5 + seed}
    pipeline = stages.listed(tmp_path, "vad", ("whistle", stages.ON_SPEECH), **settings)
    sound = scene(
        8000, *zip(random.choice([*"-ttw"], 30), random.uniform(0.05, 2, 30), strict=True)
    )
    watermark, reached, count = Watermark(lag_of(pipeline)), -np.inf, 0
    with pipeline.hub(1) as hub:
        stream = hub.open("a", 8000)
        for at in range(0, len(sound), 800):
            stream.feed(sound[at : at + 800])
            events = result.events if (result := hub.poll().get("a")) else []
            assert all(event.start >= reached for event in events)
            count += sum(event.type not in PROVISIONAL for event in events)
            watermark.take(0, events)
            reached = max(reached, watermark.at((at + 800) / 8000))
    assert count > 2
    assert reached > len(sound) / 8000 - 12


def test_the_words_of_a_ctm_are_in_order_with_their_channels(tmp_path):
    sides = ctc.spoken("one two three" + "." * 12), ctc.spoken("..." + "four five" + "." * 13)
    soundfile.write("call.wav", np.stack(sides, axis=1), ctc.RATE)
    call = ["score", "call.wav", "-m", ctc.write_model(tmp_path), "--channel", "split"]
    lines = map(str.split, run(*call, "-f", "ctm").stdout.splitlines())
    assert " ".join(line[4] + line[1] for line in lines) == "one1 four2 two1 three1 five2"


def lines(*call):
    return [line.split() for line in run(*call).stdout.splitlines()]


@pytest.mark.parametrize("last", ["tones", "whistle", "vad2"])
def test_a_stretch_is_listed_once(tmp_path, last):
    sound = np.concatenate(
        [scene(8000, *stages.COMMANDS, ("-", 1)), ctc.spoken("hello" + "." * 12)]
    )
    soundfile.write(
        "a.wav",
        sound + scene(8000, ("t", len(sound) / 8000 + 1))[: len(sound)] * (sound != 0) / 2,
        8000,
    )
    ctc.write_model(tmp_path)
    model = stages.write(tmp_path, "vad", (last, {"name": last}))
    Path("vad2.toml").write_text(Path("vad.toml").read_text())
    call = ["score", "a.wav", "-m", model, "-f"]
    events = [*map(json.loads, run(*call, "jsonl").stdout.splitlines())]
    wanted = [x for x in events if x["stage"] == last and x.get("text") != ""]
    assert 0 < len(wanted) < len(events)

    turns = [line for line in lines(*call, "rttm") if line[0] == "SPEAKER"]
    assert turns == lines("score", "a.wav", "-m", TINY, "-f", "rttm")
    run(*call, "rttm", "-o", "a.rttm")
    assert package("pyannote.database.util").load_rttm("a.rttm")["a"].labels() == ["speech"]
    assert Path("a.rttm").read_text().count("LEXEME") == len(wanted) * (last == "whistle")
    names = [line[0] + ".wav" for line in lines(*call, "segments", "--clips", "clips")]
    assert len(names) == len(wanted)
    assert sorted(contents("clips")) == [*names, "index.jsonl"]
    if last == "tones":
        assert len(lines(*call, "audacity")) == len(wanted)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_warning_is_printed_once_for_an_input_and_is_in_no_format(tmp_path, jobs):
    for name in "ab":
        soundfile.write(f"{name}.wav", CALL[:16000].repeat(4, axis=0), 32000)
    model = stages.write(tmp_path, "filter", "vad")
    call = ["score", "a.wav", "b.wav", "-m", model, "--channel", "split", "--jobs", jobs]
    for _ in range(2):
        result = run(*call, "-f", "jsonl", "--audio", "out", "--resume")
        assert [line.split(": ")[2] for line in result.stderr.splitlines()] == ["a.wav", "b.wav"]
        assert {json.loads(line)["type"] for line in result.stdout.splitlines()} == {"speech"}


@pytest.mark.parametrize("style", FORMATS)
def test_a_listing_puts_a_live_streams_warnings_on_standard_error(style, capsys):
    order = EventOrder(FORMATS[style]("words", True, file := io.BytesIO()), "call", ["a", "b"])
    for stream in range(2):
        order.take(stream, Event("warning", 1, text=f"{stream},000 values were odd"))
    order.end(2, whole=True)
    assert b"odd" not in file.getvalue()
    assert capsys.readouterr().err == "voxloom: warning: call: 0,000 values were odd\n"
