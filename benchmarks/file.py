"""`python -m benchmarks file`: one long recording, against Silero's export for sequences."""

import functools
import tempfile
from pathlib import Path

import click
import numpy as np
import soundfile

from benchmarks import bounds
from benchmarks.figures import OURS, Figure, show
from benchmarks.peers import runtimes
from benchmarks.rivals import check, installed
from benchmarks.timing import Work, fastest, race
from voxloom.engine.graph.cells import Array
from voxloom.stream import Pipeline
from voxloom.stream.stages import weights
from voxloom.tools.bench.trials import one_core
from voxloom.tools.peers.runtimes import specialised
from voxloom.tools.peers.signals import babble

_SEQUENCE = weights.Download(
    wheel="silero-vad==6.3",
    member="silero_vad/data/silero_vad_16k_sequence.onnx",
    sha256="b8918bcf4e9e13870dd43a6eda22ab4faaa0afcb22b9c7cd6bc85900d30cffca",
)
_RATE, _HOP, _CONTEXT, _STATE = 16000, 512, 64, (1, 1, 128)
_BLOCKS = (32, 128, 512, 2048)  # frames in a peer's call
_TOLERANCE = 1e-3  # over a long run


@click.command()
@click.option("--minutes", type=click.IntRange(1, 600), default=60, show_default=True)
def command(minutes: int) -> None:
    """Time `Pipeline.score` of one long WAV with Silero, on one core.

    The peers read the same file, at their best number of frames a call (in brackets). They give
    only scores, where we find the segments too.

    \b
    Example:
      python -m benchmarks file --minutes 10
    """
    with one_core():
        show([figure(minutes)])


def figure(minutes: int) -> Figure:
    pipeline = Pipeline.load("silero-vad")
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "short.wav"), Path(folder, "long.wav")
        minute = babble(_RATE, 60)
        soundfile.write(short, minute, _RATE)
        with soundfile.SoundFile(long, "w", _RATE, 1) as file:
            for _ in range(minutes):
                file.write(minute)
        expected = pipeline.score(long).scores

        contenders: dict[str, Work] = {OURS: functools.partial(pipeline.score, long)}
        notes = {}
        for runtime in installed():
            tried = {block: _sequence(runtime, block) for block in _BLOCKS}
            trials = {n: functools.partial(_scores, peer, n, short) for n, peer in tried.items()}
            block = fastest(trials)
            work = functools.partial(_scores, tried[block], block, long)
            check(runtime.name, work()[: len(expected)], expected, _TOLERANCE)
            contenders[runtime.name], notes[runtime.name] = work, str(block)
        taken = {name: t / len(expected) for name, t in race(contenders, 0, turns=3).items()}
    least = bounds.of_file(pipeline.stage_at(_RATE).model)
    return Figure(f"silero-vad, a file of {minutes} min", taken, least, notes)


def _sequence(runtime: type[runtimes.Runtime], block: int) -> runtimes.Runtime:
    path = weights.fetch(Path(str(_SEQUENCE.member)).name, _SEQUENCE)
    shapes = {"input": (block, _CONTEXT + _HOP), "h": _STATE, "c": _STATE}
    return runtime(specialised(path, {}, shapes, ["speech_probs", "hn", "cn"]))


def _scores(peer: runtimes.Runtime, block: int, path: Path) -> Array:
    frames, h = np.zeros((block, _CONTEXT + _HOP), np.float32), np.zeros(_STATE, np.float32)
    c, scores = h, []
    for samples in soundfile.blocks(path, block * _HOP, dtype="float32", fill_value=0):
        frames[0, :_CONTEXT] = frames[-1, -_CONTEXT:]
        frames[:, _CONTEXT:] = samples.reshape(block, _HOP)
        frames[1:, :_CONTEXT] = frames[:-1, -_CONTEXT:]
        probabilities, h, c = peer.run({"input": frames, "h": h, "c": c}).values()
        scores.append(probabilities)
    return np.concatenate(scores)
