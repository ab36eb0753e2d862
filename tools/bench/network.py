"""`voxloom bench network`: `Engine.step` against the peers."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from voxloom.engine import Engine, Model, load
from voxloom.engine.codegen.target import host
from voxloom.engine.probe import largest_error
from voxloom.tools import peers
from voxloom.tools.bench import peak
from voxloom.tools.bench.timing import Work, one_core, race, seconds_option
from voxloom.tools.common import report
from voxloom.tools.networks import Network, load_options, networks_of, open_model
from voxloom.tools.table import print_table

_RUNTIMES = (peers.OnnxRuntime, peers.OpenVino)
_BATCHES = (16, 32, 64, 128, 256, 512)
_CHECKED_STEPS = 5
_TOLERANCE = 1e-4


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
@seconds_option
@load_options
def command(
    models: tuple[str, ...], streams: tuple[int, ...], seconds: float, **given: Any
) -> None:
    """Time a step of each network on one core, beside each peer at its best batch size.

    MODEL is a model file, a manifest, a catalogue name (by default silero-vad), or `lstm`: an
    acoustic model of 43 inputs, two 512-cell layers and 1494 outputs, with random weights.

    \b
    Examples:
      voxloom bench network silero-vad dtln lstm --streams 1 --streams 256
      voxloom bench network vad.onnx --shape input=1,576 --constant sr=16000
    """
    names = [runtime.name for runtime in _RUNTIMES]
    rows: list[list[object]] = [["µs a frame", "streams", "Voxloom", *names, "ratio", "of peak"]]
    if not any(runtime.installed() for runtime in _RUNTIMES):
        report("warning", "no peer is installed: add the `peers` extra to compare with them")
    with one_core():
        flops = peak.flops()
        for network in chosen_networks(models or ("silero-vad",), given):
            model = network.model
            for count in streams:
                rows.append(
                    [network.title, count, *_figures(network, model, count, seconds, flops)]
                )
    print_table(rows, "<>")
    click.echo(
        f"One core of {host().cpu}, peak {flops / 1e9:.0f} GFLOP/s. Batch sizes in brackets."
    )


def chosen_networks(names: tuple[str, ...], given: dict[str, Any]) -> Iterator[Network]:
    for name in names:
        if name == "lstm":
            from voxloom.tools.bench import lstm

            with tempfile.TemporaryDirectory() as folder:
                lstm.write(path := Path(folder, "lstm.onnx"))
                yield Network("lstm", path, {}, load(path))
        else:
            found = networks_of(name, open_model(name, given), given)
            yield from (network for network in found if network.rate == found[0].rate)


def best_peer(
    runtime: type[peers.Runtime], network: Network, model: Model, count: int, tolerance: float
) -> tuple[int, Work, float] | None:
    """The fastest batch size at which a peer's results equal ours, its step, and its error."""
    if not runtime.installed() or not peers.can_run(network) or network.options.get("time"):
        return None
    engine, frames = (
        Engine(model, count),
        [peers.noise(model, count, t) for t in range(_CHECKED_STEPS)],
    )
    *_, expected = (engine.step(frame) for frame in frames)
    sizes = {size for size in _BATCHES if count % size == 0} | {min(count, _BATCHES[-1])}
    steps, errors, trouble = dict[int, Work](), dict[int, float](), ""
    for batch in sorted(sizes | {1}, reverse=True) if peers.batch_axes(network, model) else [1]:
        if batch == 1 and steps and count > _BATCHES[0]:
            break  # one by one is of use only if the open axis turned out to be no batch
        try:
            streams = peers.Streams(runtime, network, model, count, batch)
            for frame in frames:
                streams.step(frame)
            made = streams.outputs()
            errors[batch] = max(
                largest_error(y, made[name][:count]) for name, y in expected.items()
            )
        except Exception as error:  # each peer has exceptions of its own
            trouble = f"it fails: {str(error).strip().splitlines()[-1]}"
            continue
        if errors[batch] <= tolerance:
            steps[batch] = functools.partial(streams.step, frames[0])
        else:
            trouble = f"its results differ by {errors[batch]:.1e}"
    if not steps:
        report("warning", f"{network.title}: {runtime.name} is left out, since {trouble}")
        return None
    times = race(steps, 0.2, turns=5) if len(steps) > 1 else dict.fromkeys(steps, 0.0)
    batch = min(times, key=lambda size: times[size])
    return batch, steps[batch], errors[batch]


def _figures(network: Network, model: Model, count: int, seconds: float, flops: float) -> list[str]:
    found = {r.name: best_peer(r, network, model, count, _TOLERANCE) for r in _RUNTIMES}
    contenders: dict[str, Work] = {name: peer[1] for name, peer in found.items() if peer}
    contenders[""] = functools.partial(Engine(model, count).step, peers.noise(model, count))
    times = {name: taken / count for name, taken in race(contenders, seconds).items()}
    ours = times.pop("")
    operations = sum(node.operations for node in model._optimised.nodes)
    return [
        f"{ours * 1e6:.1f}",
        *(f"{times[name] * 1e6:.1f} ({peer[0]})" if peer else "-" for name, peer in found.items()),
        f"{min(times.values()) / ours:.2f}x" if times else "-",
        f"{operations / ours / flops:.0%}",
    ]
