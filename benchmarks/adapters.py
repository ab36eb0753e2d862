"""`python -m benchmarks adapters`: each drop-in beside the class that it replaces, for one call."""

import asyncio
import importlib
import time
from collections.abc import Callable
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.figures import OURS, Figure, show
from benchmarks.peers.silero import Tensor, original
from benchmarks.rivals import check
from benchmarks.signals import packets_of, speech
from benchmarks.timing import race, seconds_option
from voxloom.stream.audio.encodings import as_samples
from voxloom.tools.bench.trials import one_core
from voxloom.tools.common import report

# Ours and the original. Each takes the whole recording, and returns what its user would see.
Calls = tuple[Callable[[], list[float]], Callable[[], list[float]]]

_RATE, _PACKET, _WINDOW = 16000, 320, 512
_TARGET = 2


def _silero(loop: asyncio.Runner) -> Calls:
    from voxloom.stream.adapters import silero

    folder = Path(str(metadata.distribution("silero-vad").locate_file("silero_vad")))
    package, weights = original(folder), str(folder / "data" / "silero_vad.onnx")
    windows = [as_samples(np.frombuffer(x, np.int16)) for x in packets_of(speech(_RATE), _WINDOW)]

    def call(iterator: Any, chunks: list[Any]) -> list[float]:
        iterator.reset_states()
        return [at for chunk in chunks if (edge := iterator(chunk)) for at in edge.values()]

    theirs = package.VADIterator(package.OnnxWrapper(weights, force_onnx_cpu=True))
    ours = silero.VADIterator(silero.load_silero_vad(onnx_file_path=weights))
    tensors = list(map(Tensor, windows))
    return lambda: call(ours, windows), lambda: call(theirs, tensors)


def _pipecat(loop: asyncio.Runner) -> Calls:
    importlib.import_module("loguru").logger.disable("pipecat")
    from pipecat.audio.vad.silero import SileroVADAnalyzer

    from voxloom.stream.adapters.pipecat import VoxloomVADAnalyzer

    packets = packets_of(speech(_RATE), _PACKET)

    async def call(analyzer: Any) -> list[float]:
        return [(await analyzer.analyze_audio(packet)).value for packet in packets]

    weights = str(resources.files("pipecat.audio.vad.data") / "silero_vad.onnx")
    ours, theirs = VoxloomVADAnalyzer(onnx_file_path=weights), SileroVADAnalyzer()
    for analyzer in ours, theirs:
        analyzer.set_sample_rate(_RATE)
    return lambda: loop.run(call(ours)), lambda: loop.run(call(theirs))


def _livekit(loop: asyncio.Runner) -> Calls:
    from livekit import rtc
    from livekit.plugins import silero

    from voxloom.stream.adapters.livekit import VAD

    frames = [
        rtc.AudioFrame(each, _RATE, 1, _PACKET) for each in packets_of(speech(_RATE), _PACKET)
    ]

    async def call(detector: Any) -> list[float]:
        stream, seen, scored = detector.stream(), list[float](), 0
        for count, frame in enumerate(frames, 1):
            stream.push_frame(frame)
            await asyncio.sleep(0)  # as in a call, each frame is dealt with before the next comes
            while scored + _WINDOW <= count * _PACKET:
                event = await anext(stream)
                scored = event.samples_index
                seen += event.probability, event.speaking
        await stream.aclose()
        return seen

    weights = str(resources.files("livekit.plugins.silero.resources") / "silero_vad.onnx")
    ours, theirs = VAD.load(onnx_file_path=weights), silero.VAD.load()
    return lambda: loop.run(call(ours)), lambda: loop.run(call(theirs))


_ROWS = {
    "silero": ("Silero's VADIterator", _silero, "onnxruntime && pip install --no-deps silero-vad"),
    "pipecat": ("Pipecat's SileroVADAnalyzer", _pipecat, "pipecat-ai"),
    "livekit": ("LiveKit's silero.VAD", _livekit, "livekit-plugins-silero"),
}


@click.command()
@click.argument("rows", metavar="[ROW]...", nargs=-1, type=click.Choice(list(_ROWS)))
@seconds_option
def command(rows: tuple[str, ...], seconds: float) -> None:
    """Time each drop-in beside the class that it replaces, by CPU time.

    The rows are silero, pipecat and livekit; each needs the original to be installed. Both get one
    call of real speech at 16 kHz, in 20 ms packets where they take packets. The times are for 32 ms
    of audio, and include the framework's own work on every thread. Silero's package runs on
    ONNX Runtime, with NumPy in place of PyTorch, which is quicker.

    \b
    Example:
      python -m benchmarks adapters pipecat livekit
    """
    figures, windows = [], len(speech(_RATE)) // _WINDOW
    with one_core(), asyncio.Runner() as loop:
        for title, prepare, packages in map(_ROWS.__getitem__, rows or _ROWS):
            try:
                ours, theirs = prepare(loop)
            except ImportError as error:
                report("warning", f"{title} is left out ({error}): pip install {packages}")
                continue
            check(title, np.array(theirs(), float), np.array(ours(), float))
            times = race({OURS: ours, "original": theirs}, seconds, clock=time.process_time)
            each = {name: taken / windows for name, taken in times.items()}
            figures.append(Figure(title, each, target=_TARGET))
        show(figures, unit="CPU µs a frame, one call")
