"""`python -m benchmarks large`: what a model of many millions of weights costs."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import click
import numpy as np

from benchmarks import bounds, seeded
from benchmarks.figures import OURS, Figure, show
from benchmarks.rivals import check
from benchmarks.timing import Work, race, seconds_option
from voxloom.engine import Engine, Model, load
from voxloom.engine.graph.nodes import weight_bytes
from voxloom.stream import Client
from voxloom.stream.net.worker.service import Limits
from voxloom.stream.server.supervisor import Supervisor
from voxloom.tools.bench.trials import one_core, serve
from voxloom.tools.output.table import print_table
from voxloom.tools.peers.runtimes import noise

_READY = """
import sys, numpy
from voxloom.engine import Engine, load
engine = Engine(load(sys.argv[1]), streams := int(sys.argv[2]))
engine.step({"features": numpy.zeros((streams, 80), numpy.float32)})
"""
_MANIFEST = """
[frontend]
type = "kaldi-fbank"
num_mel_bins = 80

[network]
path = "model.onnx"
"""
_WORKERS, _CALLS = 4, 4  # calls for each worker
_STREAMS, _STRIDE = 64, 3


@click.command()
@click.option("--layers", type=click.IntRange(1, 48), default=12, show_default=True)
@click.option(
    "--subsampled",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Instead, time this Kaldi model with and without subsampling by 3.",
)
@seconds_option
def command(layers: int, subsampled: Path | None, seconds: float) -> None:
    """Time a streaming transformer's start, and weigh four workers that serve a wider one.

    With 12 layers, they have 21 and 72 million seeded weights. This needs Linux.

    \b
    Examples:
      python -m benchmarks large
      python -m benchmarks large --subsampled vosk-model-small-en-us-0.15/am/final.mdl
    """
    if subsampled:
        with one_core():
            show(_subsampling(subsampled, seconds))
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seeded.transformer(folder / "model.onnx", layers)
        rows = [(f"{streams} at once", *_starts(folder, streams)) for streams in (1, 32)]
        print_table([("seconds to the first result", "first", "from the cache"), *rows], "<>")
        seeded.transformer(folder / "model.onnx", layers, width=704)
        with mock.patch.dict(os.environ, VOXLOOM_HOME=str(folder / "home")):
            used = _workers(folder)
            weights = weight_bytes(load(folder / "model.onnx").graph.nodes) / 1e6
    most = 2.5 * weights + 150 * _WORKERS
    row = f"{_WORKERS} workers, proportionally", *(f"{x:,.0f}" for x in (weights, used, most))
    click.echo()
    print_table([("MB", "weights", "memory", "at most"), row], "<>")


def _starts(folder: Path, streams: int) -> list[str]:
    """A whole process, with nothing cached and then with everything."""
    command = [sys.executable, "-c", _READY, str(folder / "model.onnx"), str(streams)]
    environment = os.environ | {"VOXLOOM_HOME": str(folder / f"home{streams}")}
    times = [time.perf_counter()]
    for _ in range(4):
        subprocess.run(command, env=environment, check=True)
        times.append(time.perf_counter())
    first, *later = np.diff(times)
    return [f"{first:.1f}", f"{np.median(later):.2f}"]


def _workers(folder: Path) -> float:
    """Megabytes, after calls have run alone and together."""
    (manifest := folder / "large.toml").write_text(_MANIFEST)
    sound = np.random.default_rng(0).normal(0, 0.05, 4000).astype(np.float32)
    with Supervisor() as supervisor:
        server = serve(supervisor, [str(manifest)], Limits(by_load=False), _WORKERS)
        with Client(str(server)) as client:
            calls = [client.open(n, 16000, "f32le") for n in range(_WORKERS * _CALLS)]
            for call in calls:
                call.run(sound)
            for call in calls:
                call.feed(sound)
            for call in calls:
                call.run(sound)
            return sum(proportional(x.process.pid) for x in supervisor.children[-_WORKERS:])


def proportional(pid: int) -> float:
    """A process's megabytes, with each shared page divided among those that share it."""
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except FileNotFoundError:
        raise click.ClickException("measuring memory needs Linux") from None
    return int(rollup.partition("\nPss:")[2].split()[0]) * 1024 / 1e6


def _subsampling(path: Path, seconds: float) -> list[Figure]:
    whole, strided = load(path), load(path, subsampling=_STRIDE)
    frames = noise(whole, whole.lookahead + 30)
    for name, rows in Engine(whole).run(frames).items():
        check("without subsampling", rows[::_STRIDE], Engine(strided).run(frames)[name])
    figures = []
    for title, apart in ("in phase", False), ("out of phase", True):
        contenders = {OURS: _steps(strided, apart), "without subsampling": _steps(whole, apart)}
        times = {key: t / _STREAMS / _STRIDE for key, t in race(contenders, seconds).items()}
        work = f"{path.name}, {_STREAMS} streams {title}"
        figures.append(Figure(work, times, bounds.of_step(strided, _STREAMS), target=2))
    return figures


def _steps(model: Model, apart: bool) -> Work:
    """A round of the phases, once the streams are past their first steps."""
    engine, frames = Engine(model, _STREAMS), noise(model, _STREAMS)
    for slot in range(_STREAMS):
        engine.run(noise(model, model.schedule.early + 1 + slot % _STRIDE * apart), slot)
    return lambda: list(map(engine.step, itertools.repeat(frames, _STRIDE)))
