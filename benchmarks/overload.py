"""`python -m benchmarks overload`: a worker that is offered far more than it holds."""

import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import cast

import click
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import Batch, Client, Pipeline
from voxloom.stream.net.addresses import Address
from voxloom.stream.runtime.slots import MAX_SLOTS
from voxloom.tools.bench import trials
from voxloom.tools.bench.load import PERIOD, CallLoad, Scripts
from voxloom.tools.output.table import print_table

_OFFERED = 3  # times the worker's capacity
_BOUND = 100.0  # milliseconds, at the 99th percentile
_SHARE = 0.7  # of the capacity, that must be admitted
_ANSWER = 0.2  # seconds from a call's arrival to its first word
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
@click.option("--seconds", type=trials.SECONDS, default=20, show_default=True, help="Of each call.")
@trials.trial_seconds_option
@click.option("--files", is_flag=True, help="Keep sending 64 files at full speed meanwhile.")
@trials.speech_option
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
    none holds with the 99th percentile under 100 ms, or 250 ms for a model that takes chunks. The
    exit status is 1 unless, both ways, those admitted stay under that and number 70% of the
    capacity.

    \b
    Examples:
      python -m benchmarks overload
      python -m benchmarks overload --model dtln --seconds 6 --trial-seconds 2
    """
    trials.require_two_cores()
    pipeline, rows, good = Pipeline.load(model), [trials.HEADINGS], True
    scripts = Scripts(pipeline, speech, seconds)
    bound = max(scripts.bound, _BOUND)
    if capacity is None:
        short, guess = Scripts(pipeline, speech, trial_seconds), trials.network_alone(pipeline) // 2
        found = trials.most(
            lambda n: trials.shown("no admission", trials.trial_of(model, short, n, False)),
            min(guess + 1, MAX_SLOTS // _OFFERED),
            bound,
        )
        if found is None:
            raise click.ClickException(f"a worker cannot hold one call of {pipeline.name}")
        capacity = min(found.calls, MAX_SLOTS // _OFFERED)
        rows.append(trials.row_of(found, "capacity"))
    offered, lines = _OFFERED * capacity, []
    for name, over in ("gradually", seconds / 2), ("all at once", 0.0):
        with (
            trials.served(model, offered + 64 * files, by_load=True) as (server, pid),
            trials.other_core(),
            _sending_files(server) if files else nullcontext(),
            Client(str(server)) as client,
        ):
            trial = _ArrivingLoad(client, scripts, offered, over).run(pid)
        rows.append(trials.row_of(trial, name))
        good &= trial.within(bound) and trial.calls >= _SHARE * capacity
        share = f"{trial.calls / capacity:.0%} of the capacity of {capacity:,}"
        lines.append(f"Of {offered:,} calls {name}, {trial.calls:,} were admitted: {share}.")
    print_table(rows, "<>")
    click.echo("\n".join(lines))
    if not good:
        sys.exit(1)


class _ArrivingLoad(CallLoad):
    """Calls that arrive during `over` seconds, or with 0, before any speaks.

    Those that are refused as `full` are left out of the trial.
    """

    def __init__(self, client: Client, scripts: Scripts, calls: int, over: float) -> None:
        super().__init__(client, scripts, calls)
        order, times = np.random.default_rng(0).permutation(calls), np.arange(calls) / calls * over
        self._over, self._arrivals = over, deque(zip(times.tolist(), order.tolist(), strict=True))
        self._admitted = np.ones(calls, np.bool_)
        if over:
            self.starts[order] += ((times + _ANSWER) / PERIOD).astype(np.int64)

    def open(self) -> None:
        self._arrive(0)
        while not self._over and not all(stream.worker for stream in self.streams.values()):
            self.poll(PERIOD)

    def _arrive(self, until: float) -> None:
        while self._arrivals and self._arrivals[0][0] <= until:
            _, call = self._arrivals.popleft()
            self.streams[call] = self.open_call(call, wait=False)

    def feed(self, calls: Array, packets: Array, far_end: Array | None) -> None:
        admitted = self._admitted[calls]
        played = None if far_end is None else far_end[admitted]
        super().feed(calls[admitted], packets[admitted], played)

    def poll(self, timeout: float) -> None:
        self._arrive(time.perf_counter() - self.started)
        super().poll(timeout)

    def record(self, batch: Batch) -> None:
        for call in cast(dict[int, str], batch.errors):
            if (error := self.streams[call].error) and error.code == "full":
                self.streams.pop(call).abort()
                self._admitted[call] = False
                self.missing -= len(self.scripts.completing)
        super().record(batch)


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
