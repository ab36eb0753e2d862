"""What an editor asks for: silences cut out, clips of cleaned audio, and a video with new sound."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from support import media, stages
from support.commands import run
from support.corpus import ECHO, contents, write_corpus
from support.pipelines import TINY
from voxloom.stream import Event
from voxloom.stream.corpus import silences
from voxloom.stream.corpus.clips import widened
from voxloom.stream.corpus.job import Cutting

SCENE = ("-", 1), ("t", 0.5), ("-", 0.3), ("t", 0.4), ("-", 2), ("t", 0.6), ("-", 1)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("echo.toml").write_text(ECHO)
    stages.write(tmp_path, "filter", "vad")
    talk = stages.scene(48000, *SCENE)
    soundfile.write("talk.wav", np.stack([talk, talk * 0.9], axis=1) * 0.8, 48000, "PCM_24")


def samples(path):
    return soundfile.read(path, dtype="int32", always_2d=True)[0]


def holds(whole, part):
    return part.tobytes() in whole.tobytes()


@pytest.mark.parametrize("model", [TINY, "list.toml"])
def test_silences_go_and_every_sample_of_speech_stays(model):
    call = ["score", "talk.wav", "-m", model]
    printed = run(*call, "--cut-silence", "--audio", "short.flac", "-f", "jsonl").stdout
    assert printed == run(*call, "-f", "jsonl").stdout
    if model != TINY:
        run(*call, "--audio", "clean.wav")
    whole, short = samples("talk.wav" if model == TINY else "clean.wav"), samples("short.flac")
    found = soundfile.info("short.flac")
    assert (found.samplerate, found.channels, found.subtype) == (48000, 2, "PCM_24")
    times = [(x["start"], x["end"]) for x in map(json.loads, printed.splitlines())]
    assert all(holds(short, whole[round(a * 48000) : round(b * 48000)]) for a, b in times)
    expected = times[-2][1] - times[0][0] + times[-1][1] - times[-1][0] + 1 + silences.FADE
    assert found.duration == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_joins_have_no_click_whatever_the_blocks(seed):
    random, rate, length = np.random.default_rng(seed), 8000, 40_000
    hum = np.sin(np.arange(length) * 2 * np.pi * 50 / rate)[:, None] + random.uniform(-1, 1)
    speech = np.sort(random.uniform(-0.5, 5.5, 12).clip(0, 5)).reshape(-1, 2).tolist()
    stretches = silences.kept(speech, random.choice([0, 0.1, 0.5]), rate)
    blocks = np.split(hum, np.sort(random.integers(length, size=20)))
    short = np.concatenate([*silences.spliced(iter(blocks), stretches, rate, length)])
    assert abs(np.diff(short, axis=0)).max() < 2.5 * abs(np.diff(hum, axis=0)).max()
    assert all(holds(short, hum[round(a * rate) : round(b * rate)]) for a, b in speech)
    inside = sum(min(last, length) - max(first, 0) for first, last in stretches)
    assert len(short) == inside - 160 * (len(stretches) - 1)


def test_channels_are_cut_together_or_picked_and_no_speech_is_named():
    talk = stages.scene(8000, ("t", 0.5), ("-", 4))
    soundfile.write("call.wav", np.stack([talk, talk[::-1]], axis=1), 8000)
    call = ["score", "call.wav", "-m", TINY, "--cut-silence", "--audio", "short.wav"]
    shapes = []
    for option in "--channel=split", "--channel=1", "--mono":
        run(*call, option)
        shapes.append((round(soundfile.info("short.wav").duration), samples("short.wav").shape[1]))
    assert shapes == [(2, 2), (1, 1), (2, 1)]
    soundfile.write("call.wav", np.zeros(8000), 8000)
    assert "no speech was found" in run(*call[:-1], "short.flac").stderr
    assert soundfile.info("short.flac").duration == 0.26


@pytest.mark.parametrize("options", [["-m", "echo.toml"], ["-m", TINY, "--cut-silence"]])
def test_an_empty_input_leaves_no_broken_flac(options):
    soundfile.write("empty.wav", np.zeros(0), 8000)
    told = run("score", "empty.wav", *options, "--audio", "a.flac", status=1).stderr
    assert "a.flac cannot be empty" in told
    assert not Path("a.flac").exists()


def test_a_transcripts_clip_takes_in_the_edges_of_its_speech():
    said = [Event("transcript", *x) for x in [(1.1, 2), (2.2, 3.9), (6, 7), (9, 10)]]
    speech = [Event("speech", *x) for x in [(1, 3), (3.5, 4), (4.1, 4.2), (5, 8), (9.1, 9.9)]]
    times = [(x.start, x.end) for x in widened(said, speech)]
    assert times == [(1, 2), (2.2, 4), (5.7, 7.3), (9, 10)]


@pytest.mark.parametrize("options", ["", "--channel=1", "--channel=split", "--original"])
def test_clips_are_of_the_cleaned_audio_unless_the_original_is_asked_for(options):
    call = ["score", "talk.wav", "-m", "list.toml"]
    run(*call, "--clips", "clips", *options.split())
    run(*call, "--audio", "clean.wav")
    whole = samples("talk.wav" if options == "--original" else "clean.wav")
    lines = [*map(json.loads, Path("clips/index.jsonl").read_text().splitlines())]
    assert len(lines) > 1
    for line in lines:
        own = [int(not line["source_id"].endswith("ch0"))] if "channel" in options else [0, 1]
        expected = whole[round(line["start"] * 48000) : round(line["end"] * 48000), own]
        np.testing.assert_array_equal(samples(Path("clips", line["audio_filepath"])), expected)


def test_a_corpus_is_cut_alike_by_any_jobs_and_resumes():
    write_corpus("in", 4)
    call = ["score", "in", "-m", "list.toml", "--cut-silence", "--audio=o/", "--clips=o/clips"]
    run(*call, "--jobs", 2)
    whole = contents("o")
    shutil.rmtree("o")
    run(*call, "--jobs", 1)
    assert contents("o") == whole
    Path("o/000.wav").unlink()
    Path("o/001.wav").write_bytes(b"mine")
    run(*call, "--resume")
    assert contents("o") == whole | {"001.wav": b"mine"}
    assert "--overwrite" in run(*call, status=2).stderr
    assert Cutting(join=3).described() == {"split": None, "join": 3, "gap": None}


def write_video(path, codec, start, aspect=None):
    """A turned picture with a title, chapters and two languages, whose sound begins at `start`."""
    made = media.encode(
        "matroska", codec, [media.VOICE[:32000]] * 2, rate=48000, start=start, video=3, default=0,
        languages=["eng", "deu"],
    )  # fmt: skip
    Path("made.mkv").write_bytes(made)
    with av.open("made.mkv") as old, av.open(path, "w") as new:
        copies = [new.add_stream_from_template(x, opaque=True) for x in old.streams]
        for copy, stream in zip(copies, old.streams, strict=True):
            copy.metadata["language"] = stream.language or "und"
        copies[-1].set_display_rotation(90)
        if aspect:
            copies[-1].codec_context.sample_aspect_ratio = aspect
        new.metadata["title"] = "Monday"
        chapter = {"id": 1, "start": 0, "end": 2000, "time_base": old.streams[0].time_base}
        new.set_chapters([chapter | {"metadata": {"title": "One"}}])
        for packet in old.demux():
            if packet.size:
                packet.stream = copies[packet.stream.index]
                new.mux(packet)


def all_but_the_sound(path):
    with av.open(path) as file:
        found = [file.metadata["title"], [x["metadata"] for x in file.chapters()]]
        found += [x.language for x in file.streams.audio]
        packets = [x for x in file.demux(file.streams.video[0], file.streams.audio[1]) if x.size]
        pictures = [x for x in packets if x.stream.type == "video"]
        found += [bytes(x) for x in packets if x not in pictures]
        found += [(bytes(x), (x.pts - pictures[0].pts) * x.time_base) for x in pictures]
        return [*found, pictures[0].decode()[0].rotation]


@pytest.mark.parametrize(
    ("old", "new", "codec", "start"),
    [("mp4", "mp4", "aac", 0), ("mov", "mkv", "aac", 1), ("mkv", "mp4", "libopus", 1)],
)
def test_a_video_keeps_all_but_its_sound_and_that_is_in_sync(old, new, codec, start):
    write_video(old := f"old.{old}", codec, start)
    call = ["score", old, "-m", "echo.toml", "--audio", new := f"new.{new}"]
    run(*call)
    assert all_but_the_sound(new) == all_but_the_sound(old)
    assert all_but_the_sound(new)[-1] == 90
    part = media.VOICE[8000:30000]
    places = [media.place_of(part, *media.read(x, track=0), start + 0.5) for x in (old, new)]
    assert places[0] == pytest.approx(places[1], abs=1e-3)
    shutil.copy(
        new, call[-1] + new
    )  # A copy is the user's, and is let be if it has the same bytes.
    run(*call[:-1], call[-1] + new)


def test_a_stretched_picture_keeps_its_shape_or_is_refused():
    write_video("old.mp4", "aac", 0, Fraction(4, 3))
    run(*(call := ["score", "old.mp4", "-m", "echo.toml", "--audio"]), "new.mov")
    with av.open("new.mov") as file:
        assert file.streams.video[0].sample_aspect_ratio == Fraction(4, 3)
    assert "write a .mp4 or .mov" in run(*call, "new.mkv", status=1).stderr
    assert not list(Path().glob("*new.mkv*"))


def test_videos_in_a_folder_and_one_that_cannot_be_copied():
    Path("in").mkdir()
    write_video("in/a.mov", "aac", 0)
    shutil.copy("talk.wav", "in/b.wav")
    Path("in/c.ts").write_bytes(media.encode("mpegts", "aac", [media.VOICE[:16000]], video=1) * 2)
    call = ["score", "in", "-m", "echo.toml", "--audio", "in/clean", "--keep-video"]
    for _ in range(2):
        assert "error: in/c.ts: " in run(*call, status=1).stderr
        assert sorted(contents("in/clean")) == ["a.mov", "b.wav"]
    told = run("score", "in/a.mov", *call[2:5], "a.webm", status=1).stderr
    assert "cannot hold the input's video track" in told
    assert not list(Path().glob("*a.webm*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("talk.wav --cut-silence", "needs --audio"),
        ("talk.wav --cut-silence --audio a.mp4", "without encoding its picture"),
        ("talk.wav --cut-silence --audio a.wav -m echo.toml", "+silero-vad"),
        ("- --cut-silence --audio a.wav", "save the pipe"),
        ("- --audio a.mp4 -m echo.toml", "not from a pipe"),
        ("talk.wav --audio a.wav --keep-video -m echo.toml", "needs --audio to be a folder"),
        ("talk.wav --original", "needs --clips"),
    ],
)
def test_wrong_calls(arguments, message):
    assert message in run("score", *arguments.split(), status=2).stderr
