"""`python -m benchmarks recognition`, on the model of tones, which Vosk itself can run."""

import soundfile

from benchmarks import recognition
from support import data, tones
from support.benchmarks import bench


def test_every_figure_is_shown(tmp_path, monkeypatch):
    data.package("vosk")
    monkeypatch.setattr(recognition, "_RUNS", 1)
    monkeypatch.setattr(recognition, "_WORKERS", 1)
    soundfile.write(tmp_path / "talk.wav", tones.speak("eat a kite . tin")[0], tones.RATE)
    (tmp_path / "text").write_text("talk eat a kite ten\n")
    shown = bench("recognition", tones.CASES / "model", tmp_path).stdout
    for row in "16 streams", "0.0% of the characters", "AUC", "second start", "opening", "MB":
        assert row in shown
    assert shown.count("25.0%") == 2
