"""`python -m benchmarks adapters`: that it runs and that it checks, never how fast."""

import functools
import re

import pytest

from benchmarks import adapters, timing
from support.benchmarks import bench
from voxloom.stream.adapters.calls import CallStream


@pytest.fixture(autouse=True)
def one_turn(monkeypatch):
    monkeypatch.setattr(adapters, "race", functools.partial(timing.race, turns=1))


def test_each_drop_in_agrees_with_its_original():
    shown = bench("adapters", "--seconds=0.001").stdout
    rows = re.findall(r"(\w+)'s \S+( +[\d.]+){3}x +2x\n", shown)
    assert [name for name, _ in rows] == ["Silero", "Pipecat", "LiveKit"]


@pytest.mark.parametrize("row", ["silero", "pipecat", "livekit"])
def test_other_results_are_refused(monkeypatch, row):
    monkeypatch.setattr(CallStream, "score", lambda stream, window: 0.0)
    assert "results" in bench("adapters", row, status=1).stderr
