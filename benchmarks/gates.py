"""`python -m benchmarks gates`: what a stage costs while it waits for speech."""

from collections.abc import Callable
from contextlib import ExitStack

import click

from benchmarks.timing import race_over, seconds_option
from voxloom.stream import Pipeline
from voxloom.tools.bench.trials import one_core
from voxloom.tools.output.table import print_table

_RATE, _PACKET = 16000, bytes(1024)  # a frame of Silero's


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@seconds_option
def command(models: tuple[str, ...], seconds: float) -> None:
    """Time `feed` and `poll` on silence, by CPU time, with a model after Silero.

    The figures are what the model adds to Silero alone: when it always runs, and when it waits.
    """
    rows = [["CPU µs a packet of 32 ms", "running", "waiting", "share", "at most"]]
    for model in models or ("openwakeword:hey_jarvis", "deepfilternet3"):
        for count in 1, 256:
            with one_core(), ExitStack() as stack:
                stages = {
                    x: [{"model": model, "when": x}] * bool(x) for x in ("always", "speech", "")
                }
                ways = {when: _calls(more, count, stack) for when, more in stages.items()}
                times = race_over([_PACKET], ways, seconds)
            running, waiting = ((times[x] - times[""]) / count * 1e6 for x in ("always", "speech"))
            work = f"{model}, {count} stream{'s' * (count > 1)}"
            rows.append(
                [work, f"{running:.1f}", f"{waiting:.1f}", f"{waiting / running:.1%}", "5%"]
            )
    print_table(rows, "<>")


def _calls(more: list[dict[str, str]], count: int, stack: ExitStack) -> Callable[[bytes], object]:
    table = {"version": 2, "stage": [{"model": "silero-vad"}, *more]}
    hub = stack.enter_context(Pipeline.from_settings(table).hub(count))
    streams = [hub.open(id, _RATE) for id in range(count)]

    def take(packet: bytes) -> object:
        for stream in streams:
            stream.feed(packet)
        return hub.poll()

    return take
