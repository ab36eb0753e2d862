"""`python -m benchmarks echo`: DTLN-aec beside a loop round LiteRT."""

import functools
from collections.abc import Callable

import click
import numpy as np

from benchmarks.figures import OURS, Figure, show
from benchmarks.peers import dtln_aec
from benchmarks.peers.dtln_aec import DELAY, HOP
from benchmarks.signals import speech
from benchmarks.timing import fastest, race_over, seconds_option
from voxloom.engine.graph.cells import Array
from voxloom.stream import Pipeline
from voxloom.stream.catalogue.dtln_aec import PREFIX
from voxloom.tools.bench.trials import one_core

_PEER, _RATE = "LiteRT", 16000
_TARGETS = {1: 2, 64: 6}  # by the number of streams
_PACKETS = 320, HOP  # samples: the usual 20 ms, and a single frame
_LAG = 600  # samples. The peer seeks no delay, so this is one that the model itself copes with.
_CHECKED = 3 * _RATE  # samples
_LEAST_AGREEMENT = 20  # dB; each runtime rounds the inputs of 8-bit layers in its own way


@click.command()
@click.argument("folder")
@seconds_option
def command(folder: str, seconds: float) -> None:
    """Time DTLN-aec through `feed` and `poll`, for 1 and 64 streams, by CPU time.

    FOLDER has the model's two files. Ours also searches for the echo's delay, and the peer does
    not. The peer has no batches, so every row shows its time for a lone stream.

    \b
    Example:
      python -m benchmarks echo DTLN-aec/pretrained_models
    """
    pipeline = Pipeline.load(PREFIX + folder)
    far_end = speech(_RATE) // 2
    far_end = far_end[: len(far_end) - len(far_end) % np.lcm.reduce(_PACKETS)]
    microphone = np.roll(far_end, len(far_end) // 2) + np.pad(far_end // 2, (_LAG, 0))[:-_LAG]
    signals = np.stack([microphone, far_end])
    with one_core():
        make = _peer(pipeline)
        loop, hops = make(), _packets(signals, HOP)
        expected = np.concatenate([loop(*hop) for hop in hops[: _CHECKED // HOP]])[DELAY:]
        figure = functools.partial(_figure, pipeline, loop, signals, expected, seconds)
        rows = [figure(count, size) for size in _PACKETS for count in _TARGETS]
        show(rows, unit="CPU µs a frame")


def _peer(pipeline: Pipeline) -> Callable[[], dtln_aec.Loop]:
    """Give what makes the peer, with the faster of its two sets of kernels."""
    manifest, networks = pipeline.stage_list[0].manifest, []
    for network in manifest.recipes[_RATE].networks:
        takes = network.takes
        assert isinstance(takes, dict)
        port = next(port for port, signal in takes.items() if not signal.startswith("far_end"))
        networks.append(dtln_aec.Network(manifest.locate(network.path), port))
    makers = {
        x: functools.partial(dtln_aec.Loop, networks[0], networks[1], x) for x in (True, False)
    }
    hop = bytes(range(2 * HOP))
    return makers[fastest({x: functools.partial(make(), hop, hop) for x, make in makers.items()})]


def _packets(signals: Array, size: int) -> list[tuple[bytes, bytes]]:
    microphone, far_end = signals.reshape(2, -1, size)
    return [(x.tobytes(), y.tobytes()) for x, y in zip(microphone, far_end, strict=True)]


def _figure(
    pipeline: Pipeline,
    peer: dtln_aec.Loop,
    signals: Array,
    expected: Array,
    seconds: float,
    count: int,
    size: int,
) -> Figure:
    """Stream n is n packets further into the speech. Several are fed in one call."""
    packets, hops = _packets(signals, size), _packets(signals, HOP)
    with pipeline.hub(count) as hub:
        ids = range(count)
        first, *_ = [hub.open(id, _RATE, far_end=True) for id in ids]
        endless = [b"".join(each) * 2 for each in zip(*packets, strict=True)]

        def ours(tick: int) -> Array | None:
            if count == 1:
                microphone, far_end = packets[tick % len(packets)]
                first.feed(microphone, far_end=far_end)
                return results[0].audio if (results := hub.poll()) else None
            start = tick % len(packets) * 2 * size
            microphone, far_end = (x[start : start + count * 2 * size] for x in endless)
            hub.feed_many(ids, microphone, far_end=far_end)
            (batch,) = hub.poll_batches()
            return None if batch.audio is None else batch.audio[: batch.samples[0]]

        made = [audio for tick in range(_CHECKED // size) if (audio := ours(tick)) is not None]
        _check(expected, np.concatenate(made))
        contenders = {OURS: ours, _PEER: lambda tick: peer(*hops[tick])}
        times = race_over(range(len(hops)), contenders, seconds)
    times[OURS] /= count * size / HOP
    work = f"{count} stream{'s' * (count > 1)}, packets of {size * 1000 // _RATE} ms"
    return Figure(work, times, target=_TARGETS[count])


def _check(expected: Array, found: Array) -> None:
    agreement = 10 * np.log10(np.square(expected).sum() / np.square(found - expected).sum())
    if not agreement >= _LEAST_AGREEMENT:
        raise click.ClickException(f"our audio is only within {agreement:.0f} dB of {_PEER}'s")
