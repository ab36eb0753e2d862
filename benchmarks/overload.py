"""`voxloom bench overload`: what becomes of a worker that is offered far more than it holds."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click

from voxloom.stream import Client, Pipeline
from voxloom.stream.net.addresses import Address
from voxloom.stream.runtime.slots import MAX_SLOTS
from voxloom.tools.bench import calls, calls_load
from voxloom.tools.bench.calls_load import Scripts
from voxloom.tools.output.table import print_table

_OFFERED = 3  # times the worker's capacity
_BOUND = 100.0  # milliseconds, at the 99th percentile
_SHARE = 0.7  # of the capacity, that must be admitted
_FILES = """
import sys
from voxloom.stream import Client
audio = bytes(range(256)) * 4096
with Client(sys.argv[1], buffer_seconds=30) as client:
    streams = [client.open(n, 8000, "mulaw", want=["events"], timeout=None) for n in range(64)]
    while True:
        for stream in streams:
            stream.feed(audio, timeout=None)
        client.poll()
"""


@click.command()
@click.option("-m", "--model", default="silero-vad", show_default=True, metavar="NAME|FILE")
@click.option(
    "--capacity",
    type=click.IntRange(1, MAX_SLOTS // _OFFERED),
    metavar="N",
    help="The calls that a worker holds.  [default: search for it]",
)
@click.option("--seconds", type=calls.SECONDS, default=20, show_default=True, help="Of each call.")
@click.option(
    "--trial-seconds",
    type=calls.SECONDS,
    default=8,
    show_default=True,
    help="Of each try of the search.",
)
@click.option("--files", is_flag=True, help="Keep sending 64 files at full speed meanwhile.")
@calls.speech_option
def command(
    model: str,
    capacity: int | None,
    seconds: float,
    trial_seconds: float,
    files: bool,
    speech: Path,
) -> None:
    """Offer one worker three times the calls that it holds: gradually, and then all at once.

    Calls are those of `voxloom bench calls`. The capacity is the most that a worker which refuses
    none holds with the 99th percentile under 100 ms. The exit status is 1 unless, both ways, those
    admitted stay under that and number 70% of the capacity.

    \b
    Examples:
      voxloom bench overload
      voxloom bench overload --model dtln --seconds 6 --trial-seconds 2
    """
    calls.require_two_cores()
    pipeline, rows, good = Pipeline.load(model), [calls.HEADINGS], True
    if capacity is None:
        short, guess = Scripts(pipeline, speech, trial_seconds), calls.network_alone(pipeline) // 2
        found = calls.most(
            lambda n: calls.shown("no admission", calls.trial_of(model, short, n, False)),
            min(guess + 1, MAX_SLOTS // _OFFERED),
            lambda trial: trial.within(_BOUND),
        )
        if found is None:
            raise click.ClickException(f"a worker cannot hold one call of {pipeline.name}")
        capacity = min(found.calls, MAX_SLOTS // _OFFERED)
        rows.append(calls.row_of(found, "capacity"))
    scripts, offered, lines = Scripts(pipeline, speech, seconds), _OFFERED * capacity, []
    for name, over in ("gradually", seconds / 2), ("all at once", 0.0):
        with (
            calls.served(model, offered + 64 * files, by_load=True) as (server, pid),
            calls.other_core(),
            _sending_files(server) if files else nullcontext(),
            Client(str(server)) as client,
        ):
            trial = calls_load.run(client, pid, scripts, offered, False, over)
        rows.append(calls.row_of(trial, name))
        good &= trial.within(_BOUND) and trial.calls >= _SHARE * capacity
        share = f"{trial.calls / capacity:.0%} of the capacity of {capacity:,}"
        lines.append(f"Of {offered:,} calls {name}, {trial.calls:,} were admitted: {share}.")
    print_table(rows, "<>")
    click.echo("\n".join(lines))
    if not good:
        sys.exit(1)


@contextmanager
def _sending_files(server: Address) -> Iterator[None]:
    """From a program that does not say that they are files."""
    with subprocess.Popen([sys.executable, "-P", "-c", _FILES, str(server)]) as sender:
        try:
            yield
            if sender.poll() is not None:
                raise click.ClickException("the sender of files has failed")
        finally:
            sender.kill()
