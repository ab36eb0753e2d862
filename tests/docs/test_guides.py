"""The guides' examples run as they are written, on stand-ins for the user's files and models."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import data, media, whisper
from support.commands import SPEECH, run
from support.manual import MANUAL, blocks, executed
from support.pipelines import place_weights
from support.words import said
from voxloom.stream import Pipeline
from voxloom.tools.main import COMMANDS

RATE = 16000

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def sherpa(folder):
    (folder / "sherpa").symlink_to(data.shared("models/zipformer"))


def with_small_models(text):
    if "whisper:base" in text:
        whisper.manifest()
    text = re.sub(r"sherpa:(FOLDER|sherpa-onnx\S*)", "sherpa:./sherpa", text)
    return text.replace("whisper:base", "whisper:tiny")


def section(page, heading=None):
    """The text under a heading, or else under the title, up to the next heading."""
    text = (MANUAL / f"{page}.md").read_text()
    return re.split(r"\n##+ ", text.split(f"# {heading}\n")[1] if heading else text)[0]


def printed(page, heading=None, input=None):
    """Run a section's commands, except on the microphone, and return what each prints."""
    lines = re.findall(r"^(?:\$ |curl .*\| )?voxloom (?!listen)(.*)", section(page, heading), re.M)
    assert lines
    commands = [shlex.split(with_small_models(line), comments=True) for line in lines]
    return [run(*command, input=input).stdout for command in commands]


def shown(page, heading):
    """The output that a section shows below its command."""
    return re.search(r"^\$ voxloom [^\n]*\n(.*?)^```", section(page, heading), re.S | re.M)[1]


def copy_sample(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SPEECH, name)  # A file's format is told by its content.


def test_every_command_is_listed():
    listed = re.findall(r"^\| \[`voxloom (\w+)`\]", section("commands"), re.M)
    assert sorted(listed) == sorted(COMMANDS)


def test_score_finds_speech_writes_subtitles_and_denoises():
    place_weights("gtcrn")
    assert printed("commands", "score")[0] == shown("commands", "score")
    assert "thank you for calling" in Path("talk.srt").read_text()
    assert soundfile.info("clean.wav").frames == soundfile.info(SPEECH).frames


def test_a_dialogue():
    call = np.zeros((10 * RATE, 2), np.int16)
    agent = said("Thank you for calling. How can I help you today?")
    customer = said("My card was charged twice, and I would like one of them back.")
    call[RATE // 2 :, 0][: len(agent)] = agent
    call[5 * RATE :, 1][: len(customer)] = customer
    soundfile.write("call.wav", call, RATE)

    def layout(text):  # The times and words depend on the size of the model.
        return re.sub(r"\d+", "0", re.sub(r"(\] \w+:).*", r"\1", text)).strip()

    assert layout(*printed("commands", "Dialogues")) == layout(shown("commands", "Dialogues"))


def test_clips_have_the_index_that_is_shown():
    printed("commands", "Clips")
    first = json.loads(Path("clips/index.jsonl").read_text().splitlines()[0])
    assert first == json.loads(*blocks(MANUAL / "commands.md", "json"))


def test_cutting_silences_out():
    printed("commands", "Cutting silences out")
    assert soundfile.info("short.wav").duration == pytest.approx(6.64 + 4 * 0.5, abs=0.05)


def test_cleaning_a_videos_sound():
    place_weights("deepfilternet3")
    video = media.encode("mp4", "aac", (media.VOICE[:RATE],), video=1)
    Path("videos").mkdir()
    for name in "talk.mp4", "videos/one.mp4":
        Path(name).write_bytes(video)
    printed("commands", "Cleaning a video's sound")
    assert Path("clean.mp4").read_bytes() == Path("clean/one.mp4").read_bytes() != video


def test_a_picture():
    printed("commands", "Pictures")
    assert Path("speech.png").read_bytes().startswith(b"\x89PNG")


def test_preparing_to_work_offline():
    assert printed("commands", "models")[-1] == shown("commands", "score")


def test_whisper_transcribes_by_command_and_in_python(capsys):
    assert "thank you for calling" in printed("recognition")[0]
    exec(with_small_models(*blocks(MANUAL / "recognition.md", "python")), {})
    assert "thank you for calling" in capsys.readouterr().out


@pytest.mark.usefixtures("sherpa")
def test_hotwords_and_keywords():
    soundfile.write("talk.wav", data.speech()[: 10 * RATE], RATE)
    Path("names.txt").write_text("ill disposed\n")
    assert "ILL DISPOSED" not in printed("recognition", "sherpa-onnx models")[0]
    by_whisper, by_sherpa = printed("recognition", "Hotwords")
    assert "Dashwood" in by_whisper
    assert "ILL DISPOSED" in by_sherpa
    assert "young man" in printed("recognition", "Keywords")[0]


def test_a_corpus_and_its_shards():
    names = [f"calls/{number:02}.flac" for number in range(20)]
    copy_sample(*names)
    printed("corpus")
    whole = Path("calls.rttm").read_text().splitlines()
    assert (len(whole), len(np.load("calls.npz"))) == (80, 20)

    Path("wav.scp").write_text("".join(f"{Path(name).stem} {name}\n" for name in names))
    (line,) = re.findall(r"^voxloom (.*)", section("corpus", "Array jobs"), re.M)
    run(*shlex.split(line.replace("$SLURM_ARRAY_TASK_ID", "2")))
    assert Path("part2.rttm").read_text().splitlines() == whole[4:8]


@pytest.mark.usefixtures("sherpa")
def test_evaluating_words():
    clip = min(data.shared("audio/librivox").glob("*.wav"))
    words = "and mister john dashwood had then leisure to consider"
    soundfile.write("talk.wav", soundfile.read(clip, 3 * RATE + 8000)[0], RATE)
    Path("talk.txt").write_text(words)
    Path("data/test").mkdir(parents=True)
    Path("data/test/wav.scp").write_text("talk talk.wav\n")
    Path("data/test/text").write_text(f"talk {words}\n")
    for table in printed("evaluation", "Words"):
        assert re.search(r"^talk +9 ", table, re.M)


def test_evaluating_speech():
    copy_sample("talks/talk0.flac", "talks/talk1.flac")
    spans = {"talk0": [(0.6, 1.2), (2.6, 2.4), (6, 2), (8.7, 1)], "talk1": [(0.6, 4.4), (6, 2)]}
    line = "SPEAKER {} 1 {} {} <NA> <NA> speech <NA> <NA>\n"
    Path("talks.rttm").write_text("".join(line.format(k, *x) for k in spans for x in spans[k]))
    assert printed("evaluation", "Speech") == [shown("evaluation", "Speech")]
    assert Path("sweep.png").exists()


def test_compressed_piped_and_raw_audio():
    Path("talk.m4a").write_bytes(media.encode("ipod", "aac"))
    soundfile.write("call.raw", media.VOICE[::2], 8000, "ULAW", format="RAW")
    tables = printed("audio", input=media.encode("ogg", "libopus"))
    tables += printed("audio", "Samples with no header")
    assert ["4 segments" in table for table in tables] == [True] * 3


def test_the_examples_of_stages(capsys):
    for name in "gtcrn", "openwakeword":
        place_weights(name)
    executed(page := MANUAL / "stages.md")
    *events, lengths, peaks = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("silero-vad speech_start") for line in events) == 4
    assert len(json.loads(lengths)) == peaks.count("type='peak'") == 4
    Path("list.toml").write_text(*blocks(page, "toml"))
    assert Pipeline.load("list.toml").stages == ("silero-vad", "wake")


def test_the_assistant_saves_the_command_after_its_wake_word(folder, monkeypatch):
    place_weights("openwakeword")
    pause, command = np.zeros(24_000, np.int16), said("turn on the kitchen lights")
    words = said("what a nice day"), pause, said("hey jarvis"), pause, command, pause
    soundfile.write("talk.wav", np.concatenate(words), RATE)
    monkeypatch.setattr("sys.argv", ["assistant.py", "talk.wav"])
    runpy.run_path("samples/assistant.py")
    (saved,) = folder.glob("command-*.wav")
    assert soundfile.info(saved).duration == pytest.approx(len(command) / RATE, abs=0.5)


def test_an_agent(capsys):
    place_weights("smart-turn")
    exec(with_small_models(blocks(MANUAL / "agents.md", "python")[0]), {})
    lines = capsys.readouterr().out.splitlines()
    events = Pipeline.load("silero-vad").score("samples/talk.flac").events
    assert lines.count("stop talking") == sum(x.type == "speech" for x in events) >= 3
    assert "heard: Good morning" in "\n".join(lines)
    assert lines[-1] == "answer now"


def test_echo_cancelling(folder, capsys):
    (folder / "models").symlink_to(data.shared("models/dtln-aec"))
    files = [data.shared(f"audio/echo/doubletalk_{side}.wav") for side in ("mic", "lpb")]
    both = np.stack([soundfile.read(file, 6 * RATE)[0] for file in files], axis=1)
    for name, samples in ("mic", both[:, 0]), ("played", both[:, 1]), ("call", both):
        soundfile.write(f"{name}.wav", samples, RATE)
    _, table = printed("agents", "Echo cancelling")
    assert soundfile.info("clean.wav").frames == len(both)
    executed(MANUAL / "agents.md", "far_end")
    kind, start = capsys.readouterr().out.split()[:2]
    assert (kind, float(start) > 3.5) == ("speech_start", True)  # Until then there is only echo.
    assert f"{float(start):.3f}" in table
