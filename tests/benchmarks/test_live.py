"""`python -m benchmarks live`: that it runs and that it checks, never how fast."""

import re

import numpy as np
import pytest

from benchmarks.peers import loops, runtimes
from support import data
from support.benchmarks import bench
from support.pipelines import place_weights


@pytest.fixture(autouse=True)
def peers():
    for name in "onnxruntime", "openvino", "soxr":
        data.package(name)
    place_weights("silero-vad")


@pytest.mark.parametrize("row", ["silero-vad", "dtln", "gtcrn", "microphone"])
def test_one_stream_agrees_with_both_plain_loops(row):
    place_weights("silero-vad" if row == "microphone" else row)
    result = bench("live", row, "--seconds=0.001")
    assert re.search(r"ONNX Runtime +OpenVINO +ratio +target\n.*Hz( +[\d.]+x?){5}\n", result.stdout)
    assert not result.stderr


def test_calls_agree_with_the_step_alone():
    shown = bench("live", "8-calls", "--seconds=0.001").stdout
    assert "cost  at most" in shown
    assert len(re.findall(r"8 mu-law calls, \w+ and \w+( +[\d.]+){3}x +2x\n", shown)) == 2


def test_a_loop_with_other_results_is_refused(monkeypatch):
    monkeypatch.setattr(loops, "_SCALE", np.float32(1 / 30000))
    assert "the results differ by" in bench("live", "silero-vad", status=1).stderr


def test_missing_peers_are_named(monkeypatch):
    monkeypatch.setattr(runtimes.Runtime, "installed", classmethod(lambda _: False))
    result = bench("live", "silero-vad", "--seconds=0.001")
    assert "pip install onnxruntime openvino soxr" in result.stderr
    assert "16 kHz" in result.stdout
