"""The options that name a network: a model file and how to load it, or a pipeline's networks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from voxloom.engine import Model, load
from voxloom.stream import Pipeline, catalogue, compiled
from voxloom.tools.common import options


@dataclass(frozen=True)
class Network:
    title: str
    path: Path
    options: dict[str, Any]  # for `load`
    model: Model
    rate: int = 0  # of the pipeline that it is part of, and its place there
    number: int = 0


def _pairs(convert: Callable[[str], object]) -> Callable[..., dict[str, object] | None]:
    def parse(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
        try:
            pairs = [text.rsplit("=", 1) for text in given]
            return {name: convert(value) for name, value in pairs} or None
        except ValueError:
            raise click.BadParameter(f"write it as {option.metavar}") from None

    return parse


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(dim) for dim in text.strip("()[] ").replace("x", ",").split(",") if dim)


def _numbers(text: str) -> object:
    return msgspec.json.decode(text if text[:1] == "[" or "," not in text else f"[{text}]")


_FLAGS: list[tuple[str, str, str, Callable[[str], object], str]] = [
    ("--shape", "shapes", "INPUT=D,D,...", _shape, "One stream's shape, where it is open."),
    ("--constant", "constants", "INPUT=VALUE", _numbers, "Fix an input."),
    ("--state", "states", "INPUT=OUTPUT", str, "Feed an output back to an input."),
    ("--time", "time", "INPUT=AXIS", int, "The time axis of a whole-sequence model."),
]

load_options = options(
    *(
        click.option(flag, name, metavar=form, multiple=True, callback=_pairs(convert), help=text)
        for flag, name, form, convert, text in _FLAGS
    )
)


def is_pipeline(name: str) -> bool:
    """Whether a command's model is a catalogue name, a manifest or a compiled pipeline."""
    path = Path(name)
    bare = name == path.stem and not path.exists()
    named = name in catalogue.names() or path.suffix.lower() == ".toml"
    return named or bare or compiled.is_pipeline(path)


def networks(name: str, given: Mapping[str, Any]) -> list[Network]:
    """The model file `name` with the values of `load_options`, or every network of a pipeline."""
    chosen = {key: value for key, value in given.items() if value not in (None, ())}
    if not is_pipeline(name):
        return [Network(Path(name).name, Path(name), chosen, load(name, **chosen))]
    if chosen:
        raise click.UsageError(f"{name} is a pipeline, whose manifest says how to load it")
    return of_pipeline(Pipeline.load(name))


def of_pipeline(pipeline: Pipeline) -> list[Network]:
    """From the highest rate down."""
    source, found = pipeline._manifest, []
    for rate in reversed(pipeline.rates):
        models = pipeline._plan_for(rate).networks
        for number, network in enumerate(source.recipes[rate].networks):
            title = Path(network.path).name + f" at {rate} Hz" * (len(pipeline.rates) > 1)
            path = Path(source.source) if source.compiled else source.locate(network.path)
            options = {} if source.compiled else network.options(source.locate)
            found.append(Network(title, path, options, models[number], rate, number))
    return found
