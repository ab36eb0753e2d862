"""The Vosk and Kaldi examples of docs/recognition.md, run with the model of tones."""

import shlex
import shutil
import tomllib

import pytest
import soundfile

from support import tones
from support.commands import run
from support.manual import MANUAL, blocks
from support.tones import CASES, RATE, transcripts
from voxloom.stream import Pipeline

PAGE = MANUAL / "recognition.md"
AUDIO = tones.speak("eat a tea")[0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tones.copy(tmp_path / "vosk-model-small-en-us-0.15")
    soundfile.write("talk.wav", AUDIO, RATE)
    return tmp_path


def test_the_commands():
    lines = [x for x in "".join(blocks(PAGE, "sh")).splitlines() if "vosk:" in x]
    subtitles, restricted = (run(*shlex.split(line)[1:]).stdout for line in lines)
    assert "\neat a tea\n" in subtitles
    assert "tea" in restricted
    assert "eat" not in restricted


@pytest.mark.parametrize("kind", ["nnet3", "nnet1"])
def test_the_manifests(folder, kind):
    table, nnet1 = map(tomllib.loads, blocks(PAGE, "toml"))
    model = tones.copy(folder / "model", "const")
    for source, name in ("graph", "graph"), ("ivector", "ivector_extractor"):
        (model / source).rename(name)
    shutil.copy(model / "am/final.mdl", folder)
    if kind == "nnet1":
        shutil.copytree(CASES / "nnet1", folder, dirs_exist_ok=True)
        shutil.move("HCLG.fst", "graph/HCLG.fst")
        shutil.move("counts", "ali_train_pdf.counts")
        (folder / "final.feature_transform").write_text("<Nnet> <Splice> 8 8 [ 0 ] </Nnet>\n")
        table |= nnet1
        del table["decoder"]["ivector"], table["decoder"]["acoustic_scale"]
    table["frontend"] |= {"num_mel_bins": 23, "num_ceps": 8, "high_freq": 0}
    pipeline = Pipeline.from_settings(table | {"rates": RATE})
    assert transcripts(pipeline.score(AUDIO, RATE).events) == ["eat a tea"]
