"""`python -m benchmarks gateway`: how many calls one gateway process holds, and at what cost."""

import math
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import numpy as np

from benchmarks.callers import PATIENCE, PROTOCOLS, Callers, dial
from benchmarks.peers.plain_server import MODEL
from voxloom.engine.system import open_files
from voxloom.stream import Pipeline
from voxloom.stream.extras import needing
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.subscriber import Subscriber
from voxloom.stream.net.sockets import Sockets
from voxloom.tools.bench import trials
from voxloom.tools.bench.load import BOUND, Scripts, cpu_seconds
from voxloom.tools.output.table import print_table

_OURS = Path(__file__).resolve().parents[1]
_HEADINGS = ["", "path", "calls", "events", "p50 ms", "p99 ms", "max ms", "wrong"]
_HEADINGS += ["gateway's CPU", "load's CPU"]


def require_gateway() -> None:
    """A child that lacked the extra would end in a traceback."""
    with needing("gateway"):
        import uvloop  # noqa: F401
        import websockets  # noqa: F401


@click.command()
@click.option(
    "--calls",
    type=click.IntRange(1, 10_000),
    help="[default: 500, or with --burst the most that it holds]",
)
@click.option(
    "--burst",
    is_flag=True,
    help="Offer three times --calls at once, to a gateway that has half a core.",
)
@click.option(
    "--path",
    "paths",
    type=click.Choice([*PROTOCOLS]),
    multiple=True,
    default=[*PROTOCOLS],
    help="The protocol. May be repeated.  [default: each]",
)
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Another checkout, whose gateway takes turns with this one's.",
)
@click.option("--seconds", type=trials.SECONDS, default=30, show_default=True, help="Of each run.")
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
@trials.speech_option
def command(
    calls: int | None,
    burst: bool,
    paths: list[str],
    against: Path | None,
    seconds: float,
    runs: int,
    speech: Path,
) -> None:
    """Make real-time calls to a gateway that has a core to itself.

    Each is a WebSocket with a message every 20 ms: JSON as Twilio sends it, or raw samples to
    /stream. The callers, a Silero worker and a subscriber share another core. Latency runs from
    when the packet that completes an event is due until the subscriber has that event. The exit
    status is 1 unless, in every run, all events are right and the 99th percentile is under 50 ms.
    In a burst, it is 100 ms for the calls that are admitted, and the others must get a 503.

    \b
    Example:
      python -m benchmarks gateway --calls 500 --seconds 10 --runs 1
    """
    trials.require_two_cores()
    require_gateway()
    if burst:
        from benchmarks.burst import run  # That module imports this one.

        return run(calls, paths, seconds, runs, speech)
    calls = calls or 500
    open_files(calls + 256)
    pipeline = Pipeline.load(MODEL)
    scripts = Scripts(pipeline, speech, seconds)
    checkouts = {"ours": _OURS} | ({"other": against} if against else {})
    turns = [(name, path) for _ in range(runs) for path in paths for name in checkouts]
    rows, held, costs = list[tuple[object, ...]](), 0, defaultdict(list)
    with trials.served(MODEL, calls) as (server, _), ExitStack() as stack:
        gateways = {name: stack.enter_context(gateway(server, x)) for name, x in checkouts.items()}
        for name, path in turns:
            http, pid = gateways[name]
            with trials.one_core(), Sockets() as sockets, ExitStack() as lines:
                subscriber = Subscriber(sockets, server)
                subscriber.confirm(PATIENCE)
                dialled = [lines.enter_context(dial(http, path)) for _ in range(calls)]
                load = Callers(pipeline, scripts, dialled, path)
                before = _clocks(pid)
                load.talk(subscriber)
                elapsed, *busy = _clocks(pid) - before
                wrong = load.hang_up(subscriber)
            delays = 1000 * np.percentile(load.latencies or [math.nan], [50, 99, 100])
            held += bool(name == "ours" and delays[1] < BOUND and not wrong)
            costs[name, path].append(busy[0] / calls / seconds)
            times, shares = (f"{x:.1f}" for x in delays), (f"{x / elapsed:.0%}" for x in busy)
            counts = f"{calls:,}", f"{len(load.latencies):,}"
            rows.append((name, path, *counts, *times, wrong, *shares))
    print_table([_HEADINGS, *rows], "<<>")
    for path in paths:
        ours, *other = (statistics.median(costs[name, path]) * 1e6 for name in checkouts)
        ratio = "".join(f", and the other's {x:.0f}: {x / ours:.2f}x" for x in other)
        click.echo(f"A second of a call to /{path} takes {ours:.0f} µs of the gateway{ratio}.")
    click.echo(f"{calls:,} calls held in {held} of {runs * len(paths)} runs of {seconds:g} s.")
    if held < runs * len(paths):
        sys.exit(1)


@contextmanager
def gateway(server: Address, checkout: Path = _OURS) -> Iterator[tuple[Address, int]]:
    """A checkout's `voxloom gateway` on the core that the worker leaves: its address and its id."""
    http = Address("127.0.0.1", 0).with_free_ports()
    words = [sys.executable, "-m", "voxloom.tools", "gateway", "--log-level=error"]
    words += [f"--server={server}", f"--http={http.port}", "--drain-timeout=0"]
    environment = os.environ | {"PYTHONPATH": str(checkout / ".ci")}
    with trials.other_core():
        process = subprocess.Popen(words, stdout=subprocess.PIPE, env=environment)
    with process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise click.ClickException(f"the gateway of {checkout} did not start")
            yield http, process.pid
        finally:
            process.terminate()


def _clocks(pid: int) -> np.ndarray:
    return np.array([time.perf_counter(), cpu_seconds(pid), time.process_time()])
