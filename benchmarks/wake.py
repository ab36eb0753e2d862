"""`python -m benchmarks wake`: openWakeWord through the public calls, beside its own package."""

import warnings
from collections.abc import Hashable, Iterable

import click
import numpy as np

from benchmarks.figures import OURS, Figure, show
from benchmarks.rivals import check
from benchmarks.signals import packets_of, speech
from benchmarks.timing import race_over, seconds_option
from voxloom.stream import Pipeline, Result, extras
from voxloom.tools.bench.trials import one_core

_WORD, _PEER = "hey_jarvis", "openWakeWord"
_RATE, _PACKET = 16000, 1280
_WARM = 26  # frames after which neither side remembers how it started
_TOLERANCE = 1e-3
TARGETS = {1: 8, 256: 15}


@click.command()
@click.option(
    "--streams",
    type=click.IntRange(1, 4096),
    multiple=True,
    default=list(TARGETS),
    show_default=True,
    help="How many run at once. May be repeated.",
)
@seconds_option
def command(streams: tuple[int, ...], seconds: float) -> None:
    """Time openWakeWord through `feed` and `poll`, in packets of 80 ms, by CPU time.

    Beside it is `Model.predict` of the openwakeword package. That has no batches, so it is timed
    on one stream whatever our number, which is its best case.

    \b
    Example:
      python -m benchmarks wake --streams 8
    """
    with one_core():
        measure(streams, seconds)


def measure(counts: Iterable[int], seconds: float, markdown: bool = False) -> list[Figure]:
    with extras.needing("peers"):
        import openwakeword
    pipeline = Pipeline.load(f"openwakeword:{_WORD}")
    with warnings.catch_warnings(action="ignore"):  # it asks for a GPU
        peer = openwakeword.Model([openwakeword.models[_WORD]["model_path"]])
    packets = packets_of(speech(_RATE), _PACKET)

    def theirs(packet: bytes) -> list[float]:
        return list(peer.predict(np.frombuffer(packet, np.int16)).values())

    expected = np.array([theirs(packet) for packet in packets])

    def figure(count: int) -> Figure:
        with pipeline.hub(count) as hub:
            streams = [hub.open(id, _RATE) for id in range(count)]

            def ours(packet: bytes) -> dict[Hashable, Result]:
                for stream in streams:
                    stream.feed(packet)
                return hub.poll()

            made = np.concatenate([ours(packet)[count - 1].scores for packet in packets])
            check(_PEER, made[_WARM:], expected[_WARM:], _TOLERANCE)
            times = race_over(packets, {OURS: ours, _PEER: theirs}, seconds)
        times[OURS] /= count
        work = f"openwakeword, feed and poll, {count:,} stream{'s' * (count > 1)}"
        return Figure(work, times, target=TARGETS.get(count))

    figures = [*map(figure, counts)]
    show(figures, markdown, "CPU µs a frame")
    return figures
