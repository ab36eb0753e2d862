"""`python -m benchmarks live`: from packets of real speech to results, through the public calls."""

import io
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import click
import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.figures import OURS, Figure, show
from benchmarks.peers import loops, runtimes
from benchmarks.rivals import TOLERANCE, check, installed
from benchmarks.signals import packets_of, speech
from benchmarks.timing import race_over, seconds_option
from voxloom.engine import Engine
from voxloom.engine.graph.cells import Array
from voxloom.stream import Pipeline, Result, extras
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.errors import WeightsError
from voxloom.stream.results import Batch
from voxloom.tools.bench.trials import one_core
from voxloom.tools.common import report
from voxloom.tools.options.networks import networks_of


@dataclass(frozen=True)
class _Case:
    model: str
    loop: Callable[..., loops.Loop]  # made from the peer's networks
    target: float
    rate: int = 16000
    delay: int = 0  # samples by which the loop's audio is late
    tolerance: float = TOLERANCE


_CASES = {
    "silero-vad": _Case("silero-vad", loops.silero, 2.5),
    "dtln": _Case("dtln", loops.dtln, 1.5, delay=384),
    "gtcrn": _Case("gtcrn", loops.gtcrn, 5, delay=256),
    # No two resamplers give the same samples, and Silero magnifies the difference.
    "microphone": _Case("silero-vad", loops.resampling_silero, 2, 48000, tolerance=0.01),
}
_CALLS = {"8-calls": 8, "1000-calls": 1000}
ROWS = [*_CASES, *_CALLS]

_CALL_RATE, _PACKET, _HOP, _CONTEXT = 8000, 160, 256, 32  # samples, which are bytes in mu-law
_CHECKED_TICKS = 64  # packets of each call


@click.command()
@click.argument("rows", metavar="[ROW]...", nargs=-1, type=click.Choice(ROWS))
@seconds_option
def command(rows: tuple[str, ...], seconds: float) -> None:
    """Time `feed` and `poll` on real speech, by CPU time.

    The rows silero-vad, dtln, gtcrn and microphone (Silero from 48 kHz) are one stream, fed a
    frame at a time. Beside it is a plain loop from bytes to results on each peer.

    The rows 8-calls and 1000-calls are Silero on mu-law calls in 20 ms packets. Beside them is the
    step alone: `Engine.step` of the bare network on as many streams, with its input ready. The
    calls begin together, so both sides take the same steps.

    \b
    Examples:
      python -m benchmarks live
      python -m benchmarks live silero-vad 1000-calls --seconds 0.3
    """
    with one_core():
        measure(rows or ROWS, seconds)


def measure(rows: Sequence[str], seconds: float, markdown: bool = False) -> list[Figure]:
    """Print the tables, and return the figures that have peers."""
    figures = []
    for name in filter(_CASES.__contains__, rows):
        try:
            figures.append(_one_stream(_CASES[name], seconds))
        except WeightsError as error:
            report("warning", f"{name} is left out: {error}")
    show(figures, markdown, "CPU µs a frame")
    calls = [each for name in rows if name in _CALLS for each in _calls(_CALLS[name], seconds)]
    show(calls, markdown, "CPU µs a frame", cost=True)
    return figures


def _one_stream(case: _Case, seconds: float) -> Figure:
    pipeline = Pipeline.load(case.model)
    packets = packets_of(speech(case.rate), round(pipeline.frame_seconds * case.rate))
    with pipeline.hub() as hub:
        stream = hub.open("microphone", case.rate)

        def ours(packet: bytes) -> dict[Hashable, Result]:
            stream.feed(packet)
            return hub.poll()

        results = [result for packet in packets for result in ours(packet).values()]
        expected = np.concatenate([r.scores if r.audio is None else r.audio for r in results])
        expected = expected[:-2]  # which a peer's resampler may still be holding back
        peers = _peer_loops(case, pipeline)
        for name, loop in peers.items():
            made = np.concatenate([loop(packet) for packet in packets])[case.delay :]
            check(name, made[: len(expected)], expected, case.tolerance)
        times = race_over(packets, {OURS: ours, **peers}, seconds)
    work = f"{case.model}, feed and poll, {case.rate // 1000} kHz"
    return Figure(work, times, target=case.target)


def _peer_loops(case: _Case, pipeline: Pipeline) -> dict[str, loops.Loop]:
    networks = [n for n in networks_of(case.model, pipeline, {}) if n.rate == pipeline.rates[-1]]
    try:
        return {
            runtime.name: case.loop(*(runtimes.one_stream(runtime, each) for each in networks))
            for runtime in installed()
        }
    except extras.MissingExtraError as error:
        report("warning", error)
        return {}


def _calls(count: int, seconds: float) -> list[Figure]:
    """Call n is n packets further into the speech, so that events are spread as in real use."""
    pipeline = Pipeline.load("silero-vad")
    soundfile.write(raw := io.BytesIO(), speech(_CALL_RATE), _CALL_RATE, "ULAW", format="RAW")
    once = packets_of(np.frombuffer(raw.getvalue(), np.uint8), _PACKET)
    packets = once * (2 + count // len(once))
    audio, ids = memoryview(b"".join(packets)), list(range(count))
    (model,) = (n.model for n in networks_of("", pipeline, {}) if n.rate == _CALL_RATE)
    engine = Engine(model, count)
    with pipeline.hub(count) as hub, pipeline.hub(count) as bulk:
        streams = [hub.open(id, _CALL_RATE, "mulaw") for id in ids]
        for id in ids:
            bulk.open(id, _CALL_RATE, "mulaw")

        def singly(tick: int) -> dict[Hashable, Result]:
            for stream, packet in zip(streams, packets[tick : tick + count], strict=True):
                stream.feed(packet)
            return hub.poll()

        def together(tick: int) -> list[Batch]:
            bulk.feed_many(ids, audio[tick * _PACKET : (tick + count) * _PACKET])
            return bulk.poll_batches()

        frames = _frames(audio, count)
        expected = np.hstack([engine.step({"input": frame})["output"][:, 0] for frame in frames])
        ticks = range(_CHECKED_TICKS)
        check("feed and poll", _scores((singly(t).items() for t in ticks), count), expected)
        batches = (batch.results() for tick in ticks for batch in together(tick))
        check("feed_many and poll_batches", _scores(batches, count), expected)

        ready = {"input": frames[-1].copy()}  # always the same, so that it is in the cache

        def step(tick: int) -> None:
            if tick * _PACKET % _HOP + _PACKET >= _HOP:  # this packet completes a frame
                engine.step(ready)

        ways = {"step": step, "feed and poll": singly, "feed_many and poll_batches": together}
        times = race_over(range(len(once)), ways, seconds)
    frame = {way: taken * _HOP / _PACKET / count for way, taken in times.items()}
    alone = frame.pop("step")
    return [
        Figure(f"{count:,} mu-law calls, {way}", {OURS: taken, "step alone": alone}, target=1 / 2)
        for way, taken in frame.items()
    ]


def _frames(audio: memoryview, count: int) -> Array:
    """The network's inputs for the packets that are checked, by step and call."""
    samples = ENCODINGS["mulaw"].decode(audio)
    calls = sliding_window_view(samples, _CHECKED_TICKS * _PACKET)[::_PACKET][:count]
    padded = np.pad(calls, [(0, 0), (_CONTEXT, 0)])
    return sliding_window_view(padded, _CONTEXT + _HOP, axis=1)[:, ::_HOP].swapaxes(0, 1)


def _scores(polled: Iterable[Iterable[tuple[Hashable, Result]]], count: int) -> Array:
    """A row for each call."""
    rows: dict[Hashable, list[float]] = {id: [] for id in range(count)}
    for id, result in itertools.chain.from_iterable(polled):
        rows[id] += result.scores.ravel().tolist()
    return np.array(list(rows.values()))
