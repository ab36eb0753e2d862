"""`python -m benchmarks transducers`: that it runs and that it checks, never how fast."""

import re

from benchmarks import transducers
from support import data
from support.benchmarks import bench


def test_speed_and_accuracy_are_shown_beside_sherpa_onnx(monkeypatch):
    data.package("sherpa_onnx"), data.shared("models/zipformer"), data.shared("audio/librispeech")
    for name, value in ("_STREAMS", 2), ("_BATCHES", (1,)), ("_RUNS", 1):
        monkeypatch.setattr(transducers, name, value)
    rows = [f"--only={row}" for row in ("live", "file", "words", "confidences", "hotwords")]
    shown = bench("transducers", "--clips=2", "--seconds=3", *rows).stdout
    assert re.search(r"a beam of 4, 2 streams +[\d.]+ +[\d.]+ \(batch 1\) +[\d.]+x", shown)
    for row in "greedy, 1 stream", "a file of 24 s", "WER", "AUC", "missed":
        assert row in shown


def test_a_folder_with_no_transducer_is_refused(tmp_path):
    data.package("sherpa_onnx")
    assert str(tmp_path) in bench("transducers", tmp_path, status=1).stderr
