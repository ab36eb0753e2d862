"""`python -m benchmarks features`: MFCC against python_speech_features."""

import click
import numpy as np

from benchmarks.figures import OURS, Figure, show
from benchmarks.timing import Work, race, seconds_option
from voxloom.stream import Pipeline
from voxloom.stream.extras import needing
from voxloom.tools.bench.trials import one_core

_RATE = 16000
_LENGTHS = (1, 3, 10, 60)  # seconds in a clip


@click.command()
@seconds_option
def command(seconds: float) -> None:
    """Time MFCC on one core: a minute of audio through `Pipeline.score`.

    The peer gets the clip length at which it is fastest.

    \b
    Example:
      python -m benchmarks features
    """
    with needing("peers"):
        import python_speech_features

    audio = np.random.default_rng(0).normal(0, 3000, _LENGTHS[-1] * _RATE).astype(np.int16)
    pipeline = Pipeline.from_settings({"rates": _RATE, "frontend": {"type": "mfcc"}})
    expected = python_speech_features.mfcc(audio, _RATE)
    error = np.abs(pipeline.score(audio, _RATE).scores - expected).max()
    if not error <= 1e-3:
        raise click.ClickException(f"the features differ from the peer's by {error:.1e}")

    def peer(length: int) -> Work:
        clips = audio.reshape(-1, length * _RATE)
        return lambda: [python_speech_features.mfcc(clip, _RATE) for clip in clips]

    with one_core():
        contenders = {0: lambda: pipeline.score(audio, _RATE)} | {n: peer(n) for n in _LENGTHS}
        times = {key: t / len(expected) for key, t in race(contenders, seconds).items()}
    show([Figure("MFCC", {OURS: times.pop(0), "python_speech_features": min(times.values())})])
