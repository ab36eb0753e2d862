"""`python -m benchmarks wake`: that it runs, never how fast."""

import functools
import re

from benchmarks import timing
from support import data
from support.benchmarks import bench
from support.pipelines import place_weights


def test_it_agrees_with_the_package(monkeypatch):
    data.package("openwakeword")
    place_weights("openwakeword:hey_jarvis")
    monkeypatch.setattr(timing, "race", functools.partial(timing.race, turns=1))
    shown = bench("wake", "--streams=1", "--seconds=0.001").stdout
    assert re.search(r"openWakeWord +ratio +target\n.* 1 stream( +[\d.]+x?){3} +8x\n", shown)
