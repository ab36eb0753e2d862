"""`python -m benchmarks shrunk`: quantised and float16 ONNX files against their originals."""

import functools
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from benchmarks.figures import OURS, Figure, show
from benchmarks.network import chosen
from benchmarks.peers import runtimes
from benchmarks.timing import race, seconds_option
from voxloom.engine import Engine, Model, load
from voxloom.stream import extras
from voxloom.tools.bench.trials import one_core
from voxloom.tools.options.networks import Network
from voxloom.tools.peers.runtimes import can_run, noise

_ORIGINAL = "its float original"


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@seconds_option
def command(models: tuple[str, ...], seconds: float) -> None:
    """Shrink each network with ONNX Runtime's tools, and time our step on the result.

    MODEL is as for `python -m benchmarks network`; by default, lstm.
    """
    if not runtimes.OnnxRuntime.installed():
        raise click.ClickException(f"this needs ONNX Runtime; {extras.advice('peers')}")
    logging.disable(logging.WARNING)  # the quantiser's advice
    click.get_current_context().call_on_close(lambda: logging.disable(logging.NOTSET))
    figures = []
    with one_core():
        for title, network in (each for name in models or ["lstm"] for each in chosen(name, {})):
            for form, model in _forms(network).items():
                for count in 256, 1:
                    frame = noise(model, count)
                    steps = {
                        name: functools.partial(Engine(each, count).step, frame)
                        for name, each in {OURS: model, _ORIGINAL: network.model}.items()
                    }
                    times = {name: taken / count for name, taken in race(steps, seconds).items()}
                    figures.append(Figure(f"{title}, {form}, {count} at once", times))
    show(figures, cost=True)


def _forms(network: Network) -> dict[str, Model]:
    from benchmarks.peers import shrinking

    if network.path is None or not can_run(network) or network.options.get("constants"):
        raise click.ClickException(f"{network.title}: give an ONNX file that needs no constants")
    shapes = network.model.inputs | network.model.states
    random = np.random.default_rng(0)
    feeds = [{name: random.random(shape, np.float32) for name, shape in shapes.items()}]
    tools: dict[str, Callable[[Path, Path], None]] = {
        "dynamic": shrinking.dynamic,
        "QDQ": functools.partial(shrinking.static, feeds=feeds),
        "float16": shrinking.half,
    }
    models = {}
    with tempfile.TemporaryDirectory() as folder:
        for form, shrink in tools.items():
            shrink(network.path, path := Path(folder, "shrunk.onnx"))
            models[form] = load(path, **network.options)
    return models
