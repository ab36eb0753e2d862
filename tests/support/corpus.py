"""A small corpus, and ways to watch a job from outside."""

import time
from pathlib import Path

import numpy as np
import soundfile

from support.pipelines import bursts

# A pipeline that makes audio with no network: its output is its input.
ECHO = """
rates = [16000]
[frontend]
type = "window"
size = 64
hop = 64
[decoder]
type = "audio"
"""


def write_corpus(folder, count, longest=4):
    """Files of unequal length, rate and number of channels."""
    random, paths = np.random.default_rng(0), []
    Path(folder).mkdir()
    for number in range(count):
        rate = (8000, 16000, 22050)[number % 3]
        samples = bursts(random.uniform(0, longest), rate, number)
        if number % 5 == 1:
            samples = np.stack([samples, samples[::-1]], axis=1)
        paths.append(Path(folder, f"{number:03}.{'flac' if number % 7 == 2 else 'wav'}"))
        soundfile.write(paths[-1], samples, rate)
    return paths


def contents(folder):
    """Every file's bytes, hidden ones included."""
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value
