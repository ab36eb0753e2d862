"""`voxloom bench calls`: how many live telephone calls one worker holds."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path

import click
import numpy as np
import soundfile

from benchmarks import calls_plain
from benchmarks.timing import one_core, race
from voxloom.engine import Engine
from voxloom.stream import Client, Pipeline
from voxloom.stream.extras import needing
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.worker.service import Limits
from voxloom.stream.runtime.slots import MAX_SLOTS
from voxloom.stream.server.roles import CoordinatorRole, ProxyRole, WorkerRole
from voxloom.stream.server.supervisor import Supervisor
from voxloom.tools.bench import calls_load
from voxloom.tools.bench.calls_load import RATE, Scripts, Trial
from voxloom.tools.common import report
from voxloom.tools.output.table import print_table
from voxloom.tools.peers import runtimes
from voxloom.tools.peers.signals import SPEECH, babble

_BATCH = 1000  # streams, for timing the network alone
_PRECISION = 1.06  # a search ends when what holds and what does not are this close
SECONDS = click.FloatRange(0.5, 3600)


def _recording(context: click.Context, _: click.Parameter, given: Path | None) -> Path:
    """An installed package has no sample, so its callers babble."""
    if given or SPEECH.exists():
        return given or SPEECH
    path = Path(context.with_resource(tempfile.TemporaryDirectory()), "babble.wav")
    soundfile.write(path, babble(RATE, 10), RATE)
    click.echo("The callers say a made-up babble. Give --speech for real words.", err=True)
    return path


speech_option = click.option(
    "--speech",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_recording,
    help="What the callers say.  [default: the sample in a source tree, and otherwise babble]",
)


HEADINGS = ["", "calls", "p50 ms", "p99 ms", "max ms", "lost", "wrong", "CPU", "load's CPU"]
HEADINGS += ["stolen s", "MB"]
_FORMATS = ",", ".1f", ".1f", ".1f", ",", ",", ".0%", ".0%", ".1f", ".0f"  # of a trial's fields


@click.command()
@click.option("-m", "--model", default="silero-vad", show_default=True, metavar="NAME|FILE")
@click.option(
    "--calls",
    type=click.IntRange(1, MAX_SLOTS),
    help="[default: half of what the network alone allows]",
)
@click.option("--singly", is_flag=True, help="Use `feed` and `poll`, not the array calls.")
@click.option("--seconds", type=SECONDS, default=60, show_default=True, help="Of each run.")
@click.option("--runs", type=click.IntRange(0), default=3, show_default=True)
@click.option(
    "--search/--no-search",
    default=True,
    show_default=True,
    help="Then find the most calls that a worker holds, and that a plain server does.",
)
@click.option(
    "--trial-seconds", type=SECONDS, default=8, show_default=True, help="Of each try of a search."
)
@speech_option
def command(
    model: str,
    calls: int | None,
    singly: bool,
    seconds: float,
    runs: int,
    search: bool,
    trial_seconds: float,
    speech: Path,
) -> None:
    """Load one worker, on one core, with real-time calls from a `Client` on another.

    Calls are 8 kHz mu-law in 20 ms packets, evenly spread. Latency runs from when the packet that
    completes a frame is due to its result, and every result is checked. A server holds its calls
    if none loses anything and the 99th percentile is under 50 ms. The exit status is 1 unless
    every run does.

    \b
    Examples:
      voxloom bench calls
      voxloom bench calls --calls 2000 --seconds 10 --runs 1 --no-search
    """
    require_two_cores()
    pipeline, rows = Pipeline.load(model), [HEADINGS]
    allowed = network_alone(pipeline)
    calls = calls or min(math.ceil(allowed / 2), MAX_SLOTS)
    scripts = Scripts(pipeline, speech, seconds)
    trials = [shown("run", trial_of(model, scripts, calls, singly)) for _ in range(runs)]
    rows += [row_of(trial, f"run {number}") for number, trial in enumerate(trials, 1)]
    ours = plain = None
    if search:
        short = Scripts(pipeline, speech, trial_seconds)
        if ours := most(lambda n: shown("Voxloom", trial_of(model, short, n, singly)), calls):
            rows.append(row_of(ours, "most: Voxloom"))
        if model != calls_plain.MODEL or not runtimes.OnnxRuntime.installed():
            report("warning", f"the plain server needs {calls_plain.MODEL} and the `peers` extra")
        elif plain := most(lambda n: shown("plain server", _plain(short, n)), calls // 16 + 1):
            rows.append(row_of(plain, "most: plain server"))
    print_table(rows, "<>")
    if ours and plain:
        click.echo(f"A worker holds {ours.calls / plain.calls:.1f}x the plain server's calls.")
    click.echo(f"The network's step alone would allow {allowed:,} calls on the worker's core.")
    if trials:
        held, share = sum(trial.holds for trial in trials), f"{calls / allowed:.0%} of that"
        click.echo(f"{calls:,} calls, {share}, held in {held} of {runs} runs of {seconds:g} s.")
        if held < runs:
            sys.exit(1)


def network_alone(pipeline: Pipeline) -> int:
    """How many calls a core would hold if it did nothing but step the networks, in full batches."""
    stage, random, seconds = pipeline.stage_at(RATE), np.random.default_rng(0), 0.0
    for model in stage.networks:
        shapes = model.inputs.items()
        inputs = {name: random.random((_BATCH, *shape), np.float32) for name, shape in shapes}
        with one_core():
            step = partial(Engine(model, _BATCH).step, inputs)
            seconds += race({0: step}, 1, clock=time.process_time)[0]
    if not seconds:
        raise click.ClickException(f"{pipeline.name} has no network")
    return math.ceil(_BATCH * stage.layout.seconds(1) / seconds)


def most(
    attempt: Callable[[int], Trial],
    calls: int,
    holds: Callable[[Trial], bool] = lambda trial: trial.holds,
) -> Trial | None:
    """The largest load that holds: grow or shrink until it is bracketed, then bisect."""
    best, low, high = None, 0, None
    while calls not in (low, high) and (high is None or high > low * _PRECISION):
        trial = attempt(calls)
        if holds(trial):
            best, low = trial, calls
        else:
            high = calls
        calls = min(math.ceil(low * 1.6), MAX_SLOTS) if high is None else (low + high) // 2
    return best


def row_of(trial: Trial, name: str) -> list[str]:
    return [name, *map(format, astuple(trial), _FORMATS)]


def shown(name: str, trial: Trial) -> Trial:
    click.echo(f"{name}: {trial.calls:,} calls, p99 {trial.p99:.1f} ms", err=True)
    return trial


def trial_of(model: str, scripts: Scripts, calls: int, singly: bool) -> Trial:
    with served(model, calls) as (server, pid), other_core(), Client(str(server)) as client:
        return calls_load.run(client, pid, scripts, calls, singly)


def _plain(scripts: Scripts, calls: int) -> Trial:
    with one_core():
        arguments = [sys.executable, "-P", "-m", calls_plain.__name__, str(calls)]
        server = subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True)
    with server:
        try:
            if not (address := server.stdout and server.stdout.readline().strip()):
                raise click.ClickException("the plain server did not start")
            with other_core(), closing(calls_plain.PlainClient(address)) as client:
                return calls_load.run(client, server.pid, scripts, calls, singly=True)
        finally:
            server.kill()


@contextmanager
def served(model: str, calls: int, by_load: bool = False) -> Iterator[tuple[Address, int]]:
    """A server on one core: its address, and its only worker's process id."""
    limits = Limits(slots=max(calls, Limits.slots), by_load=by_load)
    with Supervisor() as supervisor:
        with one_core():
            server = serve(supervisor, [model], limits, workers=1)
        yield server, supervisor.children[-1].process.pid


def serve(supervisor: Supervisor, models: list[str], limits: Limits, workers: int) -> Address:
    bind = Address("127.0.0.1", 0)
    server = bind.with_free_ports()
    worker = WorkerRole(server=server, log_level="error", models=models, bind=bind, limits=limits)
    supervisor.start([x(server=server, log_level="error") for x in (CoordinatorRole, ProxyRole)])
    supervisor.start([worker])  # it compiles, and the others find that cached
    supervisor.start([worker] * (workers - 1))
    return server


def require_two_cores() -> None:
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        raise click.ClickException("this needs Linux and two cores")


def require_gateway() -> None:
    """A child that lacked the extra would end in a traceback."""
    with needing("gateway"):
        import picows  # noqa: F401
        import uvloop  # noqa: F401


def other_core() -> AbstractContextManager[None]:
    """Not the one that `one_core` takes by default."""
    return one_core(min)
