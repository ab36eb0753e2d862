"""`voxloom score` with a model file: its options and its report."""

import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from voxloom.engine import Model, ModelError
from voxloom.engine.formats.loading import format_of
from voxloom.engine.storage import writing_to
from voxloom.stream.corpus.entries import Clip, End, Piece
from voxloom.stream.corpus.features import FRAME_RATE
from voxloom.stream.corpus.job import BareNetwork, Input, JobSettings
from voxloom.stream.corpus.matrices import MatrixError
from voxloom.tools.common import options, printable
from voxloom.tools.inputs.matrices import Table, is_source, parse_source
from voxloom.tools.inputs.recordings import Inputs, script_of
from voxloom.tools.inputs.utterances import Features, input_options
from voxloom.tools.options.networks import (
    LOAD_OPTIONS,
    files_of,
    is_pipeline,
    load_options,
    open_model,
)
from voxloom.tools.options.precision import Precision
from voxloom.tools.output.archives import Target
from voxloom.tools.output.sinks import Sink, Started
from voxloom.tools.peers.deviation import Deviation
from voxloom.tools.scoring.corpus import plan_job, run_job
from voxloom.tools.scoring.outputs import Outputs
from voxloom.tools.scoring.sharing import Sharing

FEATURE_OPTIONS = ["others", "period", "reference", "tolerance", *LOAD_OPTIONS]
_COMMON_OPTIONS = [
    "arguments",
    "model",
    "scores",
    "style",
    "overwrite",
    *(each.name for each in (*fields(Precision), *fields(Sharing))),
]

feature_options = options(
    input_options,
    click.option(
        "--reference",
        metavar="ARCHIVE",
        callback=lambda _, __, text: None if text is None else parse_source(text),
        help="Print how far the scores are from these.",
    ),
    click.option(
        "--tolerance",
        type=click.FloatRange(0),
        metavar="E",
        help="Fail if a score is further than this from the reference.",
    ),
    load_options,
)


def wants_features(arguments: Sequence[str], model: str) -> bool:
    """Whether the inputs are features. Refuses the options that are for the other kind."""
    sources, context = [*filter(is_source, arguments)], click.get_current_context()
    # An scp lists audio or features: the model tells which.
    features = bool(sources) and (not all(map(script_of, sources)) or _is_model_file(model))
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if given and option.name not in _COMMON_OPTIONS:
            if features and option.name not in FEATURE_OPTIONS:
                raise click.UsageError(f"{option.opts[-1]} is for audio, not for features")
            if not features and option.name in FEATURE_OPTIONS:
                advice = "`voxloom features` makes them from audio"
                if option.name in LOAD_OPTIONS:
                    advice = "with audio, a manifest sets up the network"
                raise click.UsageError(f"{option.opts[-1]} is for features; {advice}")
    if features and is_pipeline(model):
        raise click.UsageError(f"features need --model to name a model file, which {model} is not")
    if not features and _is_model_file(model):
        raise click.UsageError(
            f"{model} is a model file, which takes features (ark:FILE, scp:FILE or FILE.npz). "
            "For audio, give a manifest that names it and a front end"
        )
    return features


def _is_model_file(name: str) -> bool:
    if is_pipeline(name) or not Path(name).is_file():
        return False
    try:
        return bool(format_of(Path(name)))
    except ModelError:
        return False


def score_features(
    arguments: Sequence[str],
    path: str,
    scores: Target | None,
    style: str | None,
    precision: Precision,
    sharing: Sharing,
    given: Mapping[str, Any],
) -> int:
    """Do as the values of `feature_options` say. Returns the exit status."""
    features = Features([*map(parse_source, arguments)], given["others"], given["period"] or 1)
    reference, tolerance = given["reference"], given["tolerance"]
    if tolerance is not None and reference is None:
        raise click.UsageError("--tolerance needs --reference")
    if style not in (None, "table", "jsonl"):
        raise click.UsageError("features give no events: --format is table or jsonl")
    sources = [*features.sources, *([reference] if reference else [])]
    if sum(source.path is None for source in sources) > 1:
        raise click.UsageError("only one archive can come from standard input")
    inputs = Inputs([Input(str(source), source.path or "-") for source in sources])
    piped = any(source.piped for source in features.sources)
    if piped and (sharing.shard or sharing.scheduler):
        raise click.UsageError("a pipe cannot be shared out: save its features to a file first")
    where = Outputs(scores=scores)
    where.check(inputs, sharing)

    loading = {name: given[name] for name in LOAD_OPTIONS}
    model = open_model(path, loading)
    assert isinstance(model, Model)
    inputs.guard(*files_of(path, model, loading), *precision.files)
    if len(model.outputs) > 1 and not given["outputs"]:
        listed = ", ".join(map(repr, model.outputs))
        raise click.UsageError(f"the model has the outputs {listed}: choose with --output-layer")
    model = precision.of_model(model, given["others"], given["period"])
    network = features.feeding(model)
    references = Table(reference, inputs) if reference else None
    # With nothing to share out or to resume, a job's folder would only hold the scores twice.
    shared = sharing.shard or sharing.scheduler or (sharing.jobs or 1) > 1
    at_once = piped or not (shared or where.job_folder(sharing))
    coming = features.utterances(inputs, at_once)
    found = [] if at_once else list(coming)
    job = plan_job(network, JobSettings(scores=bool(reference)), found, sharing, where)
    if at_once:
        job = replace(job, passing=coming, folder=None)
    report = _Report(
        network, references, tolerance, inputs, style, bool(scores and not scores.path)
    )
    run_job(job, inputs, where, [report])
    report.total()
    elsewhere = {each.id for each in found} - {each.id for each in job.inputs}  # in other shards
    if references and (keys := [key for key in references.unused() if key not in elsewhere]):
        named = ", ".join(keys[:5]) + (f" and {len(keys) - 5:,} more" if len(keys) > 5 else "")
        warnings.warn(f"{references.source}: not compared, having no scores: {named}", stacklevel=2)
    return int(bool(inputs.failures))


class _Report(Sink):
    """Compares each utterance with its reference, and prints a line for it and one for them all."""

    def __init__(
        self,
        network: BareNetwork,
        references: Table | None,
        tolerance: float | None,
        inputs: Inputs,
        style: str | None,
        piped: bool,
    ) -> None:
        self._network, self._references, self._tolerance = network, references, tolerance
        self._inputs, self._jsonl, self._piped = inputs, style == "jsonl", piped
        self._figures = list(Deviation().figures()) if references else []
        self._count = self._frames = self._rows = 0
        self._all = Deviation()

    def open(self, stack: ExitStack, make_room: Callable[[], None]) -> None:
        self._make_room = make_room

    def begin(self, started: Started) -> None:
        self._key, self._own, self._at = started.input.id, Deviation(), 0
        try:
            self._expected = self._references.take(self._key).read() if self._references else None
        except MatrixError as error:  # it is scored all the same
            self._expected = None
            self._inputs.fail(error)

    def take(self, entry: Piece | Clip) -> None:
        if isinstance(entry, Piece) and entry.scores is not None and self._expected is not None:
            expected = self._expected[self._at :][: len(entry.scores)]
            self._at += len(entry.scores)
            if expected.shape == entry.scores.shape:  # else that is reported at the end
                self._own.add_rows(entry.scores, expected)

    def end(self, end: End) -> None:
        if end.error:
            return
        key, frames, figures = self._key, round(end.seconds * FRAME_RATE), {}
        shape = -(-frames // self._network.model.stride), self._network.width
        if self._references and (expected := self._expected) is not None:
            if expected.shape == shape or not (shape[0] or len(expected)):
                figures = self._own.figures()
                self._all.add(self._own)
            else:
                theirs = f"in {self._references.source} {expected.shape}"
                self._inputs.fail(f"{key}: its scores have shape {shape}, but {theirs}")
        self._add(key, frames, shape[0], figures)
        if figures and self._tolerance is not None and not self._own.largest <= self._tolerance:
            worst = f"max error {self._own.largest:.3g}"
            self._inputs.fail(f"{key}: {worst} is more than {self._tolerance:g}")

    def _add(self, key: str, frames: int, rows: int, figures: Mapping[str, float]) -> None:
        if self._jsonl:
            named = {
                n.replace(" ", "_"): x if math.isfinite(x) else None for n, x in figures.items()
            }
            self._print(json.dumps({"id": key, "frames": frames, "rows": rows, **named}))
        else:
            if not self._count:
                self._line(["frames", "rows", *self._figures], "utterance", dim=True)
            self._numbers(frames, rows, figures, printable(key))
        self._count += 1
        self._frames += frames
        self._rows += rows

    def total(self) -> None:
        if self._count > 1 and not self._jsonl:
            figures = self._all.figures() if self._all.values else {}
            self._numbers(self._frames, self._rows, figures, f"all {self._count:,} utterances")

    def _numbers(self, frames: int, rows: int, figures: Mapping[str, float], label: str) -> None:
        errors = (f"{figures[name]:.3e}" if figures else "-" for name in self._figures)
        self._line([str(frames), str(rows), *errors], label)

    def _line(self, cells: list[str], label: str, dim: bool | None = None) -> None:
        row = "".join(f" {cell:>{8 if n < 2 else 14}}" for n, cell in enumerate(cells))
        self._print(click.style(f"{row}  {label}", dim=dim) if dim else f"{row}  {label}")

    def _print(self, line: str) -> None:
        """Scores on standard output push a comparison to standard error, and silence the rest."""
        if self._figures or not self._piped:
            self._make_room()
            with writing_to("standard output"):
                click.echo(line, err=self._piped)
