import csv
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import python_speech_features as psf
import soundfile

from support.commands import run
from support.data import ROOT, package, shared
from support.features import assert_close
from voxloom.stream import Pipeline

FOLDER = ROOT / "samples" / "keywords"
MANIFEST, RECORDING = FOLDER / "keywords.toml", FOLDER / "commands.flac"


def test_it_hears_the_sample():
    lines = run("score", RECORDING, "--model", MANIFEST, "--format", "jsonl").stdout.splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["yes", "no", "left", "right"]


def test_streaming_matches_the_whole_sequence_on_the_features_it_was_trained_on():
    features = psf.logfbank(soundfile.read(RECORDING, dtype="int16")[0], nfilt=32)
    stacked = np.pad(features, ((0, -len(features) % 3), (0, 0)), "edge").reshape(1, -1, 96)
    session = package("onnxruntime").InferenceSession(FOLDER / "keywords.onnx")
    expected = session.run(None, {"features": stacked.astype(np.float32)})[0][0]
    assert_close(Pipeline.load(MANIFEST).score(RECORDING).scores, expected, 1e-4)


@pytest.fixture
def speech_commands(tmp_path):
    """The clips in the data set's usual layout."""
    source = shared("audio/commands")
    with (source / "index.tsv").open() as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    for name in {row["file"] for row in rows}:
        samples = soundfile.read(source / name, dtype="float32")[0].clip(-1, 32767 / 32768)
        folder = tmp_path / name.removesuffix(".opus").replace("silence", "_silence_")
        folder.mkdir()
        for row in (row for row in rows if row["file"] == name):
            path = folder / f"{row['speaker']}_nohash_{row['second']}.wav"
            soundfile.write(path, samples[int(row["second"]) * 16000 :][:16000], 16000)
    return tmp_path


def test_accuracy_on_unheard_speakers(speech_commands):
    command = [sys.executable, "-B", FOLDER / "measure.py", speech_commands]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    figures = re.findall(r"([\d.]+)% of 749 clips", report)
    assert [float(figure) for figure in figures] == pytest.approx([88.3, 88.0], abs=0.5)
