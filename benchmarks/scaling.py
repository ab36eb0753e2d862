"""`python -m benchmarks scaling`: more slots, and more threads."""

import functools
import os
from typing import Any

import click

from benchmarks.network import chosen
from benchmarks.timing import race, seconds_option
from voxloom.engine import Engine, Model
from voxloom.tools.options.networks import load_options
from voxloom.tools.output.table import print_table
from voxloom.tools.peers.runtimes import noise

_CASES = [(256, 1), (1_000, 1), (10_000, 1), (256, 2)]  # streams and threads


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@seconds_option
@load_options
def command(models: tuple[str, ...], seconds: float, **loading: Any) -> None:
    """Time a step of 256, 1,000 and 10,000 streams, and of 256 on two threads.

    \b
    Example:
      python -m benchmarks scaling silero-vad lstm
    """
    if (os.cpu_count() or 1) < 2:
        raise click.ClickException("this needs two cores")
    rows = [["µs a frame", "256 streams", "1,000", "10,000", "256 on two threads", "gain"]]
    for name in models or ["silero-vad"]:
        for title, network in chosen(name, loading):
            times = _times(network.model, seconds)
            rows.append([title, *(f"{t * 1e6:.1f}" for t in times), f"{times[0] / times[-1]:.2f}x"])
    print_table(rows, "<>")


def _times(model: Model, seconds: float) -> list[float]:
    steps = {
        case: functools.partial(Engine(model, *case).step, noise(model, case[0])) for case in _CASES
    }
    return [taken / streams for (streams, _), taken in race(steps, seconds).items()]
