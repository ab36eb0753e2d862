"""Pipelines that take a far end, and whose results can be worked out by hand."""

import numpy as np

from support.onnx_models import Net
from voxloom.stream import Pipeline

RATE = 8000
_MANIFEST = """
name = "echo"
rates = {rate}
frontend = {{ type = "stft", size = {size}, hop = {hop}, window = "rectangular" }}
decoder = {{ type = "audio", window = false }}

[network]
path = "model.onnx"
takes = {{ near = "samples", far = "far_end_samples" }}
gives = "samples"
"""


def write(folder, rate=RATE, keep=1.0):
    """Its audio is `keep` times the microphone, less the far end as that has been lined up."""
    n, size, hop = Net(), rate * 32 // 1000, rate * 8 // 1000
    both = n.Sub(n.Mul(n.input("near", (size,)), keep), n.input("far", (size,)))
    n.save(folder, n.Slice(both, [size - hop], [size]))
    (path := folder / "echo.toml").write_text(_MANIFEST.format(rate=rate, size=size, hop=hop))
    return path


def subtracting(folder):
    """It seeks no delay, so its audio is just the difference."""
    return Pipeline.load(write(folder), {"frontend.max_delay_ms": 0})


def late(samples, by):
    return np.pad(samples, (by, 0))[: len(samples)]


def echoed(seconds, delay, seed=0):
    """Give int16 of a microphone and its far end: bursts of noise, and their echo."""
    random, length = np.random.default_rng(seed), round(seconds * RATE)
    loudness = random.choice([0, 300, 3000], length // 300 + 1).repeat(300)[:length]
    far_end = random.normal(size=length) * loudness
    microphone = late(far_end, delay) / 2 + random.normal(0, 10, length)
    return microphone.astype(np.int16), far_end.astype(np.int16)
