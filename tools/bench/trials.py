"""Trials of one worker on one core under a load of calls, and the search for the most it holds."""

import math
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path

import click
import soundfile

from voxloom.engine import Engine, system
from voxloom.engine.backend import offsets
from voxloom.stream import Client, Pipeline
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.worker.service import FEW_SLOTS, Limits
from voxloom.stream.runtime.slots import MAX_SLOTS
from voxloom.stream.server.roles import CoordinatorRole, ProxyRole, WorkerRole
from voxloom.stream.server.supervisor import Supervisor
from voxloom.tools.bench.load import RATE, CallLoad, Scripts, SingleCallLoad, Trial
from voxloom.tools.peers.runtimes import noise
from voxloom.tools.peers.signals import babble

SPEECH = Path(__file__).resolve().parents[2] / "samples" / "speech.flac"  # in a checkout
_BATCH, _LANES = 1000, 32  # streams, for timing the network alone; and those of a full batch
_MEMORY = 128 << 20  # bytes of their state
_PRECISION = 1.06  # A search ends when what holds and what does not are this close.
SECONDS = click.FloatRange(0.5, 3600)


def _recording(context: click.Context, _: click.Parameter, given: Path | None) -> Path:
    """What the callers say. An installed package has no sample, so there they babble."""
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
trial_seconds_option = click.option(
    "--trial-seconds", type=SECONDS, default=8, show_default=True, help="Of each try of a search."
)

HEADINGS = ["", "calls", "p50 ms", "p99 ms", "max ms", "lost", "wrong", "CPU", "load's CPU"]
HEADINGS += ["stolen s", "MB"]
_FORMATS = ",", ".1f", ".1f", ".1f", ",", ",", ".0%", ".0%", ".1f", ".0f"  # of a trial's fields


def network_alone(pipeline: Pipeline) -> int:
    """How many calls a core would hold if it did nothing but step the networks, in full batches.

    A transducer's predictor and joiner are left out, since they belong to its search.
    """
    stage, seconds = pipeline.stage_at(RATE), 0.0
    searching = stage.layout.networks.values()
    for model in [x for x in stage.networks if x not in searching] or searching:
        batch = min(max(_MEMORY // offsets(model.graph)[1] // _LANES, 1) * _LANES, _BATCH)
        with one_core():
            step = partial(Engine(model, batch).step, noise(model, batch))
            step()  # The first one compiles.
            timer = timeit.Timer(step, timer=time.process_time)
            steps, _ = timer.autorange()
            seconds += statistics.median(timer.repeat(5, steps)) / steps / batch
    if not seconds:
        raise click.ClickException(f"{pipeline.name} has no network")
    return math.ceil(stage.layout.seconds(1) / seconds)


def most(attempt: Callable[[int], Trial], calls: int, bound: float) -> Trial | None:
    """The largest load within the bound: bracket it in widening steps, and then bisect."""
    best, low, high, factor = None, 0, None, _PRECISION
    while calls not in (low, high) and (high is None or high > math.ceil(low * _PRECISION)):
        trial, factor = attempt(calls), min(factor**2, 2)
        if trial.within(bound):
            best, low = trial, calls
        else:
            high = calls
        if high is None:
            calls = min(math.ceil(low * factor), MAX_SLOTS)
        else:
            calls = (low + high) // 2 if low else int(high / factor)
    return best


def row_of(trial: Trial, name: str) -> list[str]:
    return [name, *map(format, astuple(trial), _FORMATS)]


def shown(name: str, trial: Trial) -> Trial:
    """Report a trial on standard error as soon as it ends, and return it."""
    wrong = f", {trial.wrong:,} wrong" if trial.wrong else ""
    click.echo(f"{name}: {trial.calls:,} calls, p99 {trial.p99:.1f} ms{wrong}", err=True)
    return trial


def trial_of(model: str, scripts: Scripts, calls: int, singly: bool) -> Trial:
    with served(model, calls) as (server, pid), other_core(), Client(str(server)) as client:
        return (SingleCallLoad if singly else CallLoad)(client, scripts, calls).run(pid)


@contextmanager
def served(model: str, calls: int, by_load: bool = False) -> Iterator[tuple[Address, int]]:
    """A server on one core: its address, and its only worker's process id."""
    limits = Limits(slots=max(calls, FEW_SLOTS), by_load=by_load)
    with Supervisor() as supervisor:
        with one_core():
            server = serve(supervisor, [model], limits, workers=1)
        yield server, supervisor.children[-1].process.pid


def serve(supervisor: Supervisor, models: list[str], limits: Limits, workers: int) -> Address:
    bind = Address("127.0.0.1", 0)
    server = bind.with_free_ports()
    worker = WorkerRole(server=server, log_level="error", models=models, bind=bind, limits=limits)
    supervisor.start([x(server=server, log_level="error") for x in (CoordinatorRole, ProxyRole)])
    supervisor.start([worker])  # It compiles, and the others find that cached.
    supervisor.start([worker] * (workers - 1))
    return server


def require_two_cores() -> None:
    if not system.LINUX or len(system.allowed_cores()) < 2:
        raise click.ClickException("this needs Linux and two cores")


@contextmanager
def one_core(pick: Callable[[set[int]], int] = max) -> Iterator[None]:
    """Keep this thread, and the threads that it starts, on one core where the system allows."""
    cores = system.allowed_cores()
    system.allow_cores({pick(cores)})
    try:
        yield
    finally:
        system.allow_cores(cores)


def other_core() -> AbstractContextManager[None]:
    """Keep this thread on a core that `one_core` does not take by default."""
    return one_core(min)
