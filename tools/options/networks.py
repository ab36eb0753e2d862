"""The options that name a network: a model file and how to load it, or a pipeline's networks."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from voxloom.engine import Model, ModelError, load
from voxloom.stream import Pipeline, catalogue
from voxloom.stream.catalogue import vosk
from voxloom.stream.stages import bundles
from voxloom.stream.stages.stage import Stage
from voxloom.tools.common import options


@dataclass(frozen=True)
class Network:
    title: str
    path: Path | None  # None if it is inside a compiled pipeline
    options: dict[str, Any]  # for `load`
    model: Model
    rate: int = 0  # of the pipeline that it is part of, and its place there
    number: int = 0
    slides: bool = False  # the model takes frames, where the file takes a window of them
    part: Stage | None = None  # its stage


def pairs(convert: Callable[[str], object]) -> Callable[..., dict[str, object] | None]:
    def parse(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
        try:
            split = [text.rsplit("=", 1) for text in given]
            return {name: convert(value) for name, value in split} or None
        except ValueError:
            raise click.BadParameter(f"write it as {option.metavar}") from None

    return parse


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
    *(
        click.option(flag, name, metavar=form, multiple=True, callback=pairs(convert), help=text)
        for flag, name, form, convert, text in _FLAGS
    ),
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
        callback=lambda _, __, given: given or None,
        help="Each step is a window of its own, so recurrences and padding start afresh.",
    ),
)
LOAD_OPTIONS = [
    *(flag[1] for flag in _FLAGS),
    *("outputs", "feature_transform", "softmax", "counts", "context", "subsampling"),
    "separate_windows",
]


def is_pipeline(name: str) -> bool:
    """Whether a command's model is a catalogue name, a manifest or a compiled pipeline."""
    path = Path(name)
    bare = name == path.stem and not path.exists()
    named = catalogue.has(name) or path.suffix.lower() == ".toml"
    listed = "+" in name and not path.exists()
    return named or bare or listed or bundles.is_pipeline(path) or vosk.is_model(path)


def open_model(
    name: str, loading: Mapping[str, Any], settings: Mapping[str, object] | None = None
) -> Model | Pipeline:
    """What a command's MODEL stands for, given the values of `load_options` and of `--set`."""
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
    """A model file's network, or all those of a pipeline from its highest rate down."""
    if isinstance(source, Model):
        return [Network(Path(name).name, Path(name), _chosen(loading), source)]
    found = []
    for part, rate in ((x, own) for x in source.stage_list for own in reversed(x.rates)):
        manifest, models = part.manifest, part.at(rate).networks
        for number, network in enumerate(manifest.recipes[rate].networks):
            title = Path(network.path).name + f" at {rate} Hz" * (len(part.rates) > 1)
            path = None if manifest.compiled else manifest.locate(network.path)
            options = {} if manifest.compiled else network.options(manifest.locate)
            slides = network.window_axis is not None
            found.append(Network(title, path, options, models[number], rate, number, slides, part))
    return found


def files_of(name: str, source: Model | Pipeline, loading: Mapping[str, Any]) -> list[Path]:
    """Every file that a command's MODEL is read from."""
    files = [] if catalogue.has(name) else [Path(name)]
    for network in networks_of(name, source, loading):
        named = network.path, *map(network.options.get, ("feature_transform", "counts"))
        files += [*map(Path, filter(None, named)), *network.model.companions]
    if isinstance(source, Pipeline):
        files += (Path(x.manifest.source) for x in source.stage_list)
        files += (
            path
            for x in source.stage_list
            for rate in x.rates
            for path in x.at(rate).files.values()
        )
    return files


def _chosen(loading: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in loading.items() if value not in (None, ())}
