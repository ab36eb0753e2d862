"""`python -m benchmarks frozen`: how soon a worker that stops without ending is replaced."""

import logging
import os
import signal
import sys
import time
from collections.abc import Hashable
from pathlib import Path

import click

from voxloom.stream import Client, Pipeline, Result
from voxloom.stream.net.worker.service import Limits
from voxloom.stream.results import joined
from voxloom.stream.server.supervisor import Supervisor
from voxloom.tools.bench.load import PACKET, PERIOD, RATE, encoded
from voxloom.tools.bench.trials import serve, speech_option

_BOUND = 20.0  # seconds
_BEFORE, _AFTER = 3.0, 2.0  # seconds of calls before the worker freezes, and after it is replaced


@click.command()
@click.option("-m", "--model", default="silero-vad", show_default=True, metavar="NAME|FILE")
@click.option("--calls", type=click.IntRange(1, 2048), default=16, show_default=True)
@click.option("--workers", type=click.IntRange(1, 64), default=2, show_default=True)
@speech_option
def command(model: str, calls: int, workers: int, speech: Path) -> None:
    """Stop a worker with SIGSTOP under live calls, and time its replacement.

    The exit status is 1 if that takes over 20 s, or if any result differs from that of a hub.

    \b
    Examples:
      python -m benchmarks frozen
      python -m benchmarks frozen --workers 1 --model dtln
    """
    logging.getLogger("voxloom").setLevel(logging.CRITICAL)  # a worker is lost on purpose
    pipeline, sound = Pipeline.load(model), encoded(speech, RATE, "mulaw").tobytes()
    sound *= round(3 * _BOUND * RATE / len(sound)) + 2
    results: dict[Hashable, list[Result]] = {call: [] for call in range(calls)}
    with (
        Supervisor() as supervisor,
        Client(str(serve(supervisor, [model], Limits(), workers))) as client,
    ):
        streams = [client.open(call, RATE, "mulaw") for call in range(calls)]
        victim, started = supervisor.children[-1], time.monotonic()
        frozen = replaced = None
        while (now := time.monotonic() - started) < (replaced or _BEFORE + 2 * _BOUND) + _AFTER:
            for call, stream in enumerate(streams):
                stream.feed(sound[call * PACKET :][stream.offset : round(now * RATE)])
            for id, result in client.poll().items():
                results[id].append(result)
            supervisor.supervise(PERIOD)
            if frozen is None and now > _BEFORE:
                frozen = now
                os.kill(victim.process.pid, signal.SIGSTOP)
            elif not replaced and victim.ends and victim.ready:
                replaced = victim.ready - started
        ends = [stream.finish() for stream in streams]
    wrong = 0
    for call, stream in enumerate(streams):
        with pipeline.hub(1) as hub:
            alone = hub.open(0, RATE, "mulaw")
            alone.feed(sound[call * PACKET :][: stream.offset])
            wrong += _facts(alone.finish()) != _facts(joined([*results[call], ends[call]]))
    if not (frozen and replaced):
        raise click.ClickException("the frozen worker was not replaced")
    click.echo(f"The frozen worker was replaced in {replaced - frozen:.1f} s.")
    click.echo(f"{wrong} of {calls} calls had any result changed.")
    if wrong or replaced - frozen > _BOUND:
        sys.exit(1)


def _facts(result: Result) -> object:
    audio = b"" if result.audio is None else result.audio.tobytes()
    return result.scores.tobytes(), audio, result.events, result.error
