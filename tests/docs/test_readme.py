"""The README's examples run, and its figures are the manual's."""

import re
import shlex
import shutil
from pathlib import Path

import soundfile

from support import media, whisper
from support.commands import SPEECH, run
from support.data import ROOT
from support.manual import MANUAL, blocks, executed
from support.pipelines import place_weights

README = ROOT / "README.md"


def test_the_readmes_commands_run_and_print_what_it_shows(folder):
    whisper.manifest()
    place_weights("deepfilternet3")
    shutil.copy(SPEECH, "talk.m4a")  # A file's format is told by its content.
    samples, rate = soundfile.read(SPEECH, 32_000)
    soundfile.write("call.wav", samples[:, None] * [1, 0], rate)
    Path("talk.mp4").write_bytes(media.encode("mp4", "aac", video=10))
    lines = re.findall(r"^voxloom (score .*)", "".join(blocks(README, "sh")), re.M)
    calls = [shlex.split(x.replace("whisper:base", "whisper:tiny"), comments=True) for x in lines]
    assert [run(*call).stdout for call in calls][:2] == blocks(README, "text")
    assert {"talk.srt", "clean.mp4", "speech.rttm", "clips"} <= {x.name for x in folder.iterdir()}


def test_the_readmes_python_runs(folder, capsys):
    executed(README)
    printed = capsys.readouterr().out
    assert "0.578 1.79" in printed
    assert printed.count("call-1 speech_start") == 4


def test_the_readmes_figures_are_those_of_the_page_on_performance():
    table = README.read_text().split("## Which model?")[1].split("\n\n")[2]
    figures = re.findall(r"(?<![\w:.-])\d(?:[\d,.]*\d)?", table)
    assert len(figures) > 20
    assert not [x for x in figures if x not in (MANUAL / "performance.md").read_text()]
