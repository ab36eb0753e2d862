"""From archives of features to a model's inputs, an utterance at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import click
import numpy as np

from voxloom.engine.graph.cells import Array, Shape
from voxloom.tools.common import options
from voxloom.tools.inputs.matrices import MatrixError, Source, Table, entries, parse_source
from voxloom.tools.inputs.recordings import Inputs

Utterance = tuple[str, dict[str, Array]]


@dataclass(frozen=True)
class Features:
    """`main` feeds the one input that `others` leaves. Those are paired with it by key."""

    main: Sequence[Source]
    others: Mapping[str, Source] = field(default_factory=dict)
    period: int = 1  # frames for each row of the others

    @property
    def sources(self) -> list[Source]:
        return [*self.main, *self.others.values()]


def utterances(
    features: Features, shapes: Mapping[str, Shape], inputs: Inputs
) -> Iterator[Utterance]:
    """`(key, {input: frames})` for a model whose inputs have these shapes.

    One that cannot be read, or does not fit, is reported to `inputs` and left out.
    """
    listed = ", ".join(map(repr, shapes))
    if unknown := [name for name in features.others if name not in shapes]:
        raise click.UsageError(f"--input names {unknown[0]!r}, but the model has {listed}")
    rest = [name for name in shapes if name not in features.others]
    if len(rest) != 1:
        raise click.UsageError(
            f"the model has the inputs {listed}: the features feed one, and each of the others "
            f"needs --input {rest[-1] if rest else 'NAME'}=ark:FILE or --constant"
        )
    return _paired(features, rest[0], shapes, inputs)


def _paired(
    features: Features, main: str, shapes: Mapping[str, Shape], inputs: Inputs
) -> Iterator[Utterance]:
    tables = {name: Table(source, inputs) for name, source in features.others.items()}
    for entry in entries(features.main, inputs):
        try:
            frames = {main: _fitted(entry.key, main, entry.read(), shapes[main])}
            for name, table in tables.items():
                rows = _fitted(entry.key, name, table.take(entry.key), shapes[name])
                frames[name] = _stretched(entry.key, name, rows, len(frames[main]), features.period)
        except MatrixError as error:
            inputs.fail(error)
        else:
            yield entry.key, frames
    for table in tables.values():
        if table.source.path is None:
            table.unused()


def _fitted(key: str, name: str, rows: Array, shape: Shape) -> Array:
    size = math.prod(shape)
    if len(rows) and rows.shape[1] != size:
        raise MatrixError(f"{key}: a row has {rows.shape[1]} values, but {name!r} takes {size}")
    with np.errstate(all="ignore"):
        return rows.astype(np.float32, copy=False).reshape(len(rows), *shape)


def _stretched(key: str, name: str, rows: Array, frames: int, period: int) -> Array:
    """A row for each frame. One row, such as an i-vector, serves the whole utterance."""
    needed = -(-frames // period)
    slack = period > 1  # as in Kaldi, the last period may have no row, or there may be one more
    if len(rows) != 1 and (abs(len(rows) - needed) > slack or (frames and not len(rows))):
        raise MatrixError(
            f"{key}: {name!r} has {len(rows)} rows for {frames} frames, where 1 or {needed} "
            "are needed; if a row stands for several frames, give --input-period"
        )
    return np.asarray(rows[np.minimum(np.arange(frames) // period, len(rows) - 1)])


def _parse_others(
    context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Source]:
    others = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name or not equals or name in others:
            raise click.BadParameter("give each input once, as in ivector=ark:ivectors.ark")
        others[name] = parse_source(text)
    return others


input_options = options(
    click.option(
        "--input",
        "others",
        metavar="NAME=ARCHIVE",
        multiple=True,
        callback=_parse_others,
        help="Feed another input, by key: a row for each frame, or one for the utterance.",
    ),
    click.option(
        "--input-period",
        "period",
        type=click.IntRange(1, 1_000_000),
        metavar="N",
        help="Each of its rows serves N frames, as online i-vectors do.",
    ),
)
