"""From archives of features to a model's inputs, an utterance at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import click

from voxloom.engine import Model
from voxloom.stream.corpus.job import BareNetwork, Input
from voxloom.stream.corpus.matrices import MatrixError, Place
from voxloom.tools.common import options
from voxloom.tools.inputs.matrices import MatrixSource, MatrixTable, entries, parse_source
from voxloom.tools.inputs.recordings import Inputs


@dataclass(frozen=True)
class FeatureSources:
    """`main` feeds the one input that `others` leaves. Those are paired with it by key."""

    main: Sequence[MatrixSource]
    others: Mapping[str, MatrixSource] = field(default_factory=dict)
    period: int = 1  # frames for each row of the others

    @property
    def sources(self) -> list[MatrixSource]:
        return [*self.main, *self.others.values()]

    def feeding(self, model: Model) -> BareNetwork:
        """The model, with its inputs in the order of an utterance's matrices."""
        listed = ", ".join(map(repr, model.inputs))
        if unknown := [name for name in self.others if name not in model.inputs]:
            raise click.UsageError(f"--input names {unknown[0]!r}, but the model has {listed}")
        rest = [name for name in model.inputs if name not in self.others]
        if len(rest) != 1:
            raise click.UsageError(
                f"the model has the inputs {listed}: the features feed one, and each of the others "
                f"needs --input {rest[-1] if rest else 'NAME'}=ark:FILE or --constant"
            )
        return BareNetwork(model, (*rest, *self.others), self.period)

    def utterances(self, inputs: Inputs, at_once: bool) -> Iterator[Input]:
        """One that lacks a matrix is reported to `inputs` and left out.

        Those that are used `at_once` keep what has been read. Others have only their places.
        """
        tables = [MatrixTable(source, inputs) for source in self.others.values()]
        for entry in entries(self.main, inputs):
            try:
                paired = [entry, *(table.take(entry.key) for table in tables)]
                found = tuple(each.at_hand() if at_once else each.locate() for each in paired)
            except MatrixError as error:
                inputs.fail(error)
            else:
                source = found[0].path if isinstance(found[0], Place) else "-"
                yield Input(entry.key, source, matrices=found)
        for table in tables:
            if table.source.path is None:
                table.unused()


def _parse_others(
    context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, MatrixSource]:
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
