"""`python -m benchmarks reading`: what a compressed recording costs, beyond its decoding."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import click
import numpy as np
import soundfile

from benchmarks.timing import Work, race
from voxloom.stream import Pipeline
from voxloom.stream.audio.files import open_audio
from voxloom.tools.bench.trials import one_core
from voxloom.tools.output.table import print_table
from voxloom.tools.peers.signals import babble

_TARGET = 1.3
_SHAPES = (16000, "mono"), (48000, "mono"), (44100, "stereo")
# A parent's own peak would count, so a small process in between reads that of the command.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, "
    "check=True); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@click.command()
@click.option("--minutes", type=click.IntRange(1, 600), default=60, show_default=True)
@click.option(
    "--memory", is_flag=True, help="Also show the peak memory, at this length and ten times it."
)
def command(minutes: int, memory: bool) -> None:
    """Time `Pipeline.score` of AAC, against decoding it and scoring its WAV, on one core.

    The decoding is PyAV's bare loop, which does nothing with the samples.

    \b
    Example:
      python -m benchmarks reading --minutes 10
    """
    pipeline = Pipeline.load("silero-vad")
    rows = [
        [f"seconds for {minutes} minutes", "decode", "score WAV", "score AAC", "cost", "at most"]
    ]
    with tempfile.TemporaryDirectory() as folder, one_core():
        aac, wav = Path(folder, "long.m4a"), Path(folder, "long.wav")
        for rate, layout in _SHAPES:
            _write(aac, rate, layout, minutes)
            _convert(aac, wav)
            # The WAV has 16 bits, as people's do, so its samples are the AAC's rounded.
            found = [pipeline.score(path).scores for path in (aac, wav)]
            if found[0].shape != found[1].shape or abs(found[0] - found[1]).mean() > 1e-3:
                raise click.ClickException("the AAC file and its WAV give different scores")
            work: list[Work] = [functools.partial(_decode, aac)]
            work += [functools.partial(pipeline.score, path) for path in (wav, aac)]
            decode, plain, whole = times = [*race(dict(enumerate(work)), 0, turns=3).values()]
            cells = [*(f"{each:.2f}" for each in times), f"{whole / (decode + plain):.2f}x"]
            rows.append([f"{rate} Hz {layout}", *cells, f"{_TARGET}x"])
        print_table(rows, "<>")
        for length in (minutes, 10 * minutes) if memory else ():
            _write(aac, *_SHAPES[0], length)
            click.echo(f"Peak memory of `voxloom score` on {length} minutes: {_peak(aac):.0f} MB")


def _write(path: Path, rate: int, layout: str, minutes: int) -> None:
    """One minute's packets, over and over."""
    with av.open(path, "w") as container:
        stream = container.add_stream("aac", rate, layout=layout)
        samples = np.tile(babble(rate, 60).astype(np.float32), (stream.layout.nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, stream.bit_rate = rate, 64_000 * len(samples)
        minute = [bytes(packet) for packet in stream.encode(frame)]
        for number in range(minutes * len(minute)):
            packet = av.Packet(minute[number % len(minute)])
            packet.stream, packet.time_base = stream, stream.codec_context.time_base
            packet.pts = packet.dts = number * stream.frame_size
            packet.duration = stream.frame_size
            container.mux(packet)


def _convert(source: Path, target: Path) -> None:
    with (
        open_audio(source) as audio,
        soundfile.SoundFile(target, "w", audio.rate, audio.channels, format="RF64") as file,
    ):
        for block in audio.blocks():
            file.write(block)


def _decode(path: Path) -> None:
    with av.open(path) as container:
        for _ in container.decode(audio=0):
            pass


def _peak(path: Path) -> float:
    score = [sys.executable, "-m", "voxloom.tools", "score", str(path), "--jobs", "1"]
    peak = int(subprocess.check_output([sys.executable, "-c", _PEAK, *score]))
    return peak / (1e6 if sys.platform == "darwin" else 1e3)
