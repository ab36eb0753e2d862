"""These options say how to load a model file. The rest finds the networks behind a MODEL."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from voxloom.engine import Model, ModelError, load
from voxloom.stream import Pipeline, catalogue
from voxloom.stream.stages import bundles
from voxloom.stream.stages.stage import Stage
from voxloom.tools.common import options


@dataclass(frozen=True)
class Network:
    title: str
    path: Path | None  # None if it is inside a compiled pipeline
    options: dict[str, Any]  # for `load`
    model: Model
    rate: int = 0  # at which its stage runs it, or 0 for a model file
    number: int = 0  # among its stage's networks
    slides: bool = False  # the model takes frames, where the file takes a window of them
    stage: Stage | None = None


def pair_option(
    flag: str, name: str, form: str, convert: Callable[[str], object], text: str
) -> Any:
    """Make an option that is repeated as KEY=VALUE. It gives a dict, or None if it is absent."""

    def parse(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> object:
        try:
            return {key: convert(value) for key, value in (x.rsplit("=", 1) for x in given)} or None
        except ValueError:
            raise click.BadParameter(f"write it as {form}") from None

    return click.option(flag, name, metavar=form, multiple=True, callback=parse, help=text)


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(dim) for dim in text.strip("()[] ").replace("x", ",").split(",") if dim)


def _numbers(text: str) -> object:
    return msgspec.json.decode(text if text[:1] == "[" or "," not in text else f"[{text}]")


def _context(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is not None and not re.fullmatch(r"[0-9]{1,9}, ?[0-9]{1,9}", text):
        raise click.BadParameter("give two numbers of frames, as in 5,5")
    return None if text is None else _shape(text)


_FLAGS: list[tuple[str, str, str, Callable[[str], object], str]] = [
    ("--shape", "shapes", "INPUT=D,D,...", _shape, "One stream's shape, where it is open."),
    ("--constant", "constants", "INPUT=VALUE", _numbers, "Fix an input."),
    ("--state", "states", "INPUT=OUTPUT", str, "Feed an output back to an input."),
    ("--time", "time", "INPUT=AXIS", int, "The time axis of a whole-sequence model."),
]

load_options = options(
    *(pair_option(*row) for row in _FLAGS),
    click.option(
        "--output-layer",
        "outputs",
        metavar="NAME",
        multiple=True,
        help="Compute this output or inner layer. May be repeated.",
    ),
    click.option("--feature-transform", metavar="FILE", help="A model to run before this one."),
    click.option(
        "--no-softmax",
        "softmax",
        is_flag=True,
        callback=lambda _, __, dropped: False if dropped else None,
        help="Drop a final softmax or log-softmax.",
    ),
    click.option("--counts", metavar="FILE", help="Class counts or a .mdl: divide by its priors."),
    click.option(
        "--context",
        metavar="LEFT,RIGHT",
        callback=_context,
        help="Feed the first and last frames so many more times.",
    ),
    click.option("--subsampling", type=click.IntRange(1), metavar="N", help="Keep one row in N."),
    click.option(
        "--separate-windows",
        is_flag=True,
        default=None,
        help="Each step is a window of its own, so recurrences and padding start afresh.",
    ),
)
LOAD_OPTIONS = list(inspect.signature(load).parameters)[1:]  # They are named as its keywords are.


def is_pipeline(name: str) -> bool:
    """Say whether a command's MODEL is a catalogue name, a manifest or a compiled pipeline."""
    path = Path(name)
    bare = name == path.stem and not path.exists()
    named = catalogue.has(name) or path.suffix.lower() == ".toml"
    listed = "+" in name and not path.exists()
    return named or bare or listed or bundles.is_pipeline(path) or bool(catalogue.prefix_of(path))


def open_model(
    name: str, loading: Mapping[str, Any], settings: Mapping[str, object] | None = None
) -> Model | Pipeline:
    """Load a command's MODEL, given the values of `load_options` and of `--set`."""
    chosen = _chosen(loading)
    if is_pipeline(name):
        if chosen:
            raise click.UsageError(f"{name} is a pipeline, whose manifest says how to load it")
        return Pipeline.load(name, settings)
    if settings:
        raise click.UsageError(f"--set changes a manifest, and {name} is a model file")
    try:
        return load(name, **chosen)
    except ModelError as error:  # it speaks of Python's keywords
        flags = [f"{flag} {form}" for flag, key, form, *_ in _FLAGS if f"{key}=" in str(error)]
        hint = f"\nOn the command line, write {' and '.join(flags)}" if flags else ""
        hint += ", or --separate-windows" * ("separate_windows=" in str(error))
        raise ModelError(f"{error}{hint}") from None


def networks_of(name: str, source: Model | Pipeline, loading: Mapping[str, Any]) -> list[Network]:
    """List a model file's network, or all those of a pipeline from its highest rate down."""
    if isinstance(source, Model):
        return [Network(Path(name).name, Path(name), _chosen(loading), source)]
    found = []
    for stage, rate in ((x, own) for x in source.stage_list for own in reversed(x.rates)):
        manifest, models = stage.manifest, stage.at(rate).networks
        for number, network in enumerate(manifest.recipes[rate].networks):
            title = Path(network.path).name + f" at {rate} Hz" * (len(stage.rates) > 1)
            path = None if manifest.compiled else manifest.locate(network.path)
            options = {} if manifest.compiled else network.options(manifest.locate)
            model, slides = models[number], network.window_axis is not None
            found.append(Network(title, path, options, model, rate, number, slides, stage))
    return found


def files_of(name: str, source: Model | Pipeline, loading: Mapping[str, Any]) -> list[Path]:
    """List every file that a command's MODEL is read from."""
    files = [] if catalogue.has(name) else [Path(name)]
    for network in networks_of(name, source, loading):
        named = network.path, *map(network.options.get, ("feature_transform", "counts"))
        files += [*map(Path, filter(None, named)), *network.model.companions]
    for stage in source.stage_list if isinstance(source, Pipeline) else ():
        files.append(Path(stage.manifest.source))
        files += (path for rate in stage.rates for path in stage.at(rate).files.values())
    return files


def _chosen(loading: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in loading.items() if value not in (None, ())}
