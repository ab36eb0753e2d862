"""`python -m benchmarks recognition`, on the model of tones, which Vosk itself can run."""

import soundfile

from benchmarks import recognition
from support import data, tones
from support.benchmarks import bench


def test_every_figure_is_shown(tmp_path, monkeypatch):
    data.package("vosk")
    monkeypatch.setattr(recognition, "_RUNS", 1)
    monkeypatch.setattr(recognition, "_WORKERS", 1)
    soundfile.write(talk := tmp_path / "talk.wav", tones.speak("eat a kite . tin")[0], tones.RATE)
    shown = bench("recognition", tones.CASES / "model", talk).stdout
    for row in "16 streams", "0.0% of the characters", "second start", "opening", "MB":
        assert row in shown
