"""`python -m benchmarks network`: the engine against the peers."""

import functools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from benchmarks import bounds, seeded
from benchmarks.figures import OURS, Figure, show
from benchmarks.peers import runtimes
from benchmarks.rivals import checked, rivals
from benchmarks.timing import Work, race, seconds_option
from voxloom.engine import Engine, load
from voxloom.engine.debug.probe import largest_error
from voxloom.engine.precisions import PRECISIONS
from voxloom.tools.bench.trials import one_core
from voxloom.tools.options.networks import Network, load_options, networks_of, open_model
from voxloom.tools.peers.runtimes import noise

_UTTERANCE = 1024  # frames


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option(
    "--streams",
    type=click.IntRange(1, 100_000),
    multiple=True,
    default=(256, 1),
    show_default=True,
    help="Streams in a step. May be repeated.",
)
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS[::-1]),
    default="float32",
    help="Quantise first, on noise. Errors are then shown, against float32.",
)
@click.option("--utterance", is_flag=True, help="Also time one long utterance, through `run`.")
@seconds_option
@load_options
def command(
    models: tuple[str, ...],
    streams: tuple[int, ...],
    precision: str,
    utterance: bool,
    seconds: float,
    **loading: Any,
) -> None:
    """Time `Engine.step` on one core, beside each peer at its best batch size (in brackets).

    MODEL is a model file, a manifest, a catalogue name (by default silero-vad), or one of three
    acoustic models with seeded weights. `lstm` has two layers of 512 cells. `transformer` has 12
    layers and 21 million weights, and `transformer-chunks` is the same with 16 frames a step.

    \b
    Examples:
      python -m benchmarks network silero-vad dtln lstm --streams 1 --streams 256
      python -m benchmarks network vad.onnx --shape input=1,576 --constant sr=16000
    """
    with one_core():
        figures = []
        for name in models or ["silero-vad"]:
            for title, network in chosen(name, loading):
                figures += [step(title, network, count, seconds, precision) for count in streams]
                figures += [run(title, network, seconds)] if utterance else []
        show(figures)


def chosen(name: str, loading: Mapping[str, Any]) -> Iterator[tuple[str, Network]]:
    """The networks that a name stands for, at their highest rate, each with a title."""
    if name in seeded.MODELS:
        with tempfile.TemporaryDirectory() as folder:
            seeded.MODELS[name](path := Path(folder, f"{name}.onnx"))
            yield name, Network(name, path, {}, load(path))
        return
    found = networks_of(name, open_model(name, loading), loading)
    own = [network for network in found if network.rate == found[0].rate]
    for number, network in enumerate(own, 1):
        yield Path(name).name + f" stage {number}" * (len(own) > 1), network


def step(
    title: str, network: Network, count: int, seconds: float, precision: str = "float32"
) -> Figure:
    model, others = network.model, rivals(network, count, int8=precision.endswith("8"))
    notes = {name: str(rival.batch) for name, rival in others.items() if count > 1}
    if precision != "float32":
        model = model.quantize(precision, [noise(model, 200, seed=99)])
        (_, made), (_, true) = checked(model, count), checked(network.model, count)
        error = max(largest_error(made[name], true[name]) for name in true)
        title, notes[OURS] = f"{title}, {precision}", f"error {error:.0e}"
        if rival := others.get(name := runtimes.OnnxRuntimeInt8.name):
            notes[name] = f"error {rival.error:.0e}"
    ours = functools.partial(Engine(model, count).step, noise(model, count))
    contenders: dict[str, Work] = {OURS: ours, **{name: r.step for name, r in others.items()}}
    times = {name: taken / count for name, taken in race(contenders, seconds).items()}
    work = f"{title}, {count:,} stream{'s' * (count > 1)}"
    return Figure(work, times, bounds.of_step(model, count), notes)


def run(title: str, network: Network, seconds: float) -> Figure:
    """The peers go frame by frame, since their models take one frame."""
    model, others = network.model, rivals(network, 1)
    model.frame_groups.build()  # as it would do by itself after some seconds of work
    ours = functools.partial(Engine(model).run, noise(model, _UTTERANCE))
    times = race({OURS: ours, **{name: rival.step for name, rival in others.items()}}, seconds)
    times[OURS] /= _UTTERANCE
    return Figure(f"{title}, one utterance", times, bounds.of_file(model))
